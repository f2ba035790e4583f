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
    """Loads or stores adjacent columns of a tensor.

    For each column, ``cells`` has the strip and the copy that it holds, or ``None`` to skip it.
    """

    tensor: int
    start: int
    cells: tuple[tuple[Strip, int] | None, ...]
    store: bool

    @property
    def strips(self) -> list[Strip]:
        return list(dict.fromkeys(cell[0] for cell in self.cells if cell))


@dataclass(frozen=True)
class Members:
    """Computes these strips in one elementwise loop."""

    strips: Sequence[Strip]


@dataclass(frozen=True)
class Start:
    """Zeroes the result of a ``Put`` before its parts are added."""

    strip: Strip


Work = Chunk | Members | Start | Strip | Accumulation  # A strip here is a sum of mixes or of products.


@dataclass(eq=False)
class Item:
    """One entry of the schedule."""

    work: Work
    touches: list[Strip]  # The strips whose memory it reads or writes.
    args: list[Item] = field(default_factory=list)  # What must run before it.


def owner(strip: Strip) -> Strip:
    """The strip whose memory holds this one."""
    while isinstance(strip.op, Take):
        strip = strip.args[0]
    return strip


def needs_zeros(put: Strip) -> bool:
    """Whether the parts of a ``Put`` leave gaps or overlap, so that they must be added to zeros."""
    assert isinstance(put.op, Put)
    return not is_partition(put.op.targets, put.copies)


def schedule(fused: Fused, widths: Sequence[int], summed: Container[int], tile: Tile) -> list[Item]:
    """The work on one tile, in order. ``widths`` has each tensor's columns, and ``summed`` the outputs to add to.

    The order is depth first from the results. A store or weight gradient runs as soon as it can, to free its operands.
    """
    lowered, graph = fused.lowered, _Dependencies()
    columns = [(strip.op, strip) for strip in lowered.strips if isinstance(strip.op, Column)]
    for chunk in _chunks(columns, widths, summed, tile, store=False):
        graph.add(chunk, (), chunk.strips)
    starts: dict[Strip, Item] = {}
    for strip in lowered.strips:
        if isinstance(strip.op, Mixes | Products):
            graph.add(strip, strip.args, [strip])
        elif isinstance(strip.op, Put) and needs_zeros(strip):
            starts[strip] = graph.add(Start(strip), (), [strip])
    for loop in fused.loops:
        inside = set(loop)
        operands = [arg for x in loop for arg in x.args if arg not in inside]
        results = [fused.destination(x) for x in loop if x in fused.stored]
        item = graph.add(Members(loop), operands, results)
        item.args += [starts[x] for x in results if x in starts]
    ends = [graph.add(chunk, chunk.strips) for chunk in _chunks(lowered.writes, widths, summed, tile, store=True)]
    ends += [graph.add(each, each.operands) for each in lowered.accumulations]
    graph.link()

    position = {item: float(number) for number, item in enumerate(in_order(ends))}
    for item in ends:
        position[item] = max(position[arg] for arg in item.args) + 0.5  # Right after the last one that it needs.
    return sorted(position, key=position.__getitem__)


class _Dependencies:
    """Collects items in any order, and then links each to those that write what it reads."""

    def __init__(self) -> None:
        self.writers: dict[Strip, list[Item]] = defaultdict(list)
        self.reads: dict[Item, list[Strip]] = {}

    def add(self, work: Work, operands: Iterable[Strip], results: Sequence[Strip] = ()) -> Item:
        sources = list(dict.fromkeys(map(owner, operands)))
        item = Item(work, [*sources, *results])
        self.reads[item] = sources
        for strip in results:
            self.writers[strip].append(item)
        return item

    def link(self) -> None:
        for item, sources in self.reads.items():
            writers = dict.fromkeys(writer for strip in sources for writer in self.writers[strip])
            item.args = [*writers, *item.args]
            item.touches = [x for x in item.touches if self.writers[x]]  # Parameters and constants have no memory.


def _chunks(
    strips: Iterable[tuple[Column, Strip]], widths: Sequence[int], summed: Container[int], tile: Tile, store: bool
) -> list[Chunk]:
    """Cover the columns in use with chunks a vector wide. A chunk that would pass the end of the row moves back."""
    cells: dict[int, dict[int, tuple[Strip, int]]] = defaultdict(dict)
    for column, strip in strips:
        for u in range(strip.copies):
            cells[column.argument][column.start + u * column.step] = strip, u
    chunks = []
    for tensor, used in cells.items():
        width = min(tile.lanes, widths[tensor])
        covered = 0  # The columns before this one are done.
        for first in sorted(used):
            if first >= covered:
                start = min(first, widths[tensor] - width)
                # A store repeats the columns that it shares with the chunk before; a load or sum drops them.
                repeats = store and tensor not in summed
                chosen = [used.get(k) if repeats or k >= covered else None for k in range(start, start + width)]
                chunks.append(Chunk(tensor, start, tuple(chosen), store))
                covered = start + width
    return chunks
