"""Orders the work on one tile, so that each number is used soon after it is made and the tile stays in the cache."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field

from equifuse.backends.cpu.planning.rows.fusion import Fused
from equifuse.backends.cpu.target import Tile
from equifuse.backends.strips import Accumulation, Column, Mixes, Products, Strip
from equifuse.program.ops import Put, Take, is_partition
from equifuse.program.program import in_order


@dataclass(frozen=True)
class Chunk:
    """Adjacent columns of a tensor, each with the strip and copy that it is, or ``None`` to skip it."""

    tensor: int
    start: int
    cells: tuple[tuple[Strip, int] | None, ...]
    store: bool


@dataclass(frozen=True)
class Members:
    """An elementwise loop."""

    strips: Sequence[Strip]


@dataclass(frozen=True)
class Start:
    """Zero a put before its parts are added."""

    strip: Strip


Work = Chunk | Members | Start | Strip | Accumulation  # A strip here is a sum of mixes or of products.


@dataclass(eq=False)
class Task:
    work: Work
    touches: list[Strip]  # The strips whose memory it reads or writes.
    args: list[Task] = field(default_factory=list)


def owner(strip: Strip) -> Strip:
    """The strip whose memory holds this one."""
    while isinstance(strip.op, Take):
        strip = strip.args[0]
    return strip


def needs_zeros(put: Strip) -> bool:
    assert isinstance(put.op, Put)
    return not is_partition(put.op.targets, put.copies)


def schedule(fused: Fused, widths: Sequence[int], summed: Container[int], tile: Tile) -> list[Task]:
    """Depth first from the results. A store or weight gradient runs as soon as it can, which frees its operands."""
    lowered = fused.lowered
    makers: dict[Strip, list[Task]] = defaultdict(list)
    reads: dict[Task, list[Strip]] = {}

    def add(work: Work, operands: Iterable[Strip], results: Sequence[Strip] = ()) -> Task:
        sources = list(dict.fromkeys(map(owner, operands)))
        task = Task(work, [*sources, *results])
        reads[task] = sources
        for strip in results:
            makers[strip].append(task)
        return task

    columns = [(strip.op, strip) for strip in lowered.strips if isinstance(strip.op, Column)]
    for chunk in _chunks(columns, widths, summed, tile, store=False):
        add(chunk, (), list(dict.fromkeys(cell[0] for cell in chunk.cells if cell)))
    starts: dict[Strip, Task] = {}
    for strip in lowered.strips:
        if isinstance(strip.op, Mixes | Products):
            add(strip, strip.args, [strip])
        elif isinstance(strip.op, Put) and needs_zeros(strip):
            starts[strip] = add(Start(strip), (), [strip])
    for loop in fused.loops:
        inside = set(loop)
        results = [fused.parts[x][0] if x in fused.parts else x for x in loop if x in fused.stored]
        task = add(Members(loop), (arg for x in loop for arg in x.args if arg not in inside), results)
        task.args += [starts[x] for x in results if x in starts]
    chunks = _chunks(lowered.writes, widths, summed, tile, store=True)
    ends = [add(chunk, (cell[0] for cell in chunk.cells if cell)) for chunk in chunks]
    ends += [add(each, (x for _, *pair in each.terms for x in pair)) for each in lowered.accumulations]

    for task, sources in reads.items():
        task.args = [*dict.fromkeys(maker for strip in sources for maker in makers[strip]), *task.args]
        task.touches = [x for x in task.touches if makers[x]]  # Parameters and constants have no memory.
    position = {task: float(number) for number, task in enumerate(in_order(ends))}
    position.update({task: max(position[arg] for arg in task.args) + 0.5 for task in ends})
    return sorted(position, key=position.__getitem__)


def _chunks(
    strips: Iterable[tuple[Column, Strip]], widths: Sequence[int], summed: Container[int], tile: Tile, store: bool
) -> list[Chunk]:
    """Cover the columns in use with chunks a vector wide. A chunk that would pass the end of the row moves back."""
    cells: dict[int, dict[int, tuple[Strip, int]]] = defaultdict(dict)
    for column, strip in strips:
        cells[column.argument].update({column.start + u * column.step: (strip, u) for u in range(strip.copies)})
    chunks = []
    for tensor, used in cells.items():
        width, covered = min(tile.lanes, widths[tensor]), 0
        for first in sorted(used):
            if first >= covered:
                start = min(first, widths[tensor] - width)
                # A store repeats the columns that it shares with the chunk before; a load or sum drops them.
                repeats = store and tensor not in summed
                chosen = [used.get(k) if repeats or k >= covered else None for k in range(start, start + width)]
                chunks.append(Chunk(tensor, start, tuple(chosen), store))
                covered = start + width
    return chunks
