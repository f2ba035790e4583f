"""From strips to a plan: gives each strip its memory while it is needed, and writes the commands."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from equifuse.backends.cpu.codegen.arithmetic import Instruction
from equifuse.backends.cpu.codegen.moves import Chunks, Transfer
from equifuse.backends.cpu.codegen.panels import HEIGHT
from equifuse.backends.cpu.codegen.records import Place
from equifuse.backends.cpu.codegen.sweeps import Move, Moving, Offsets, Operands, Slot, Sweep, Zip
from equifuse.backends.cpu.planning.channels.gradients import GradientPlanner
from equifuse.backends.cpu.planning.channels.mixes import MixPlanner
from equifuse.backends.cpu.planning.channels.places import Places
from equifuse.backends.cpu.planning.channels.schedule import Loop, Work, operands, schedule
from equifuse.backends.cpu.planning.channels.singles import Singles, with_singles_joined
from equifuse.backends.cpu.planning.channels.tasks import (
    Assign,
    Interleaved,
    Multiply,
    Pick,
    Tasks,
    is_in_tensor,
    owner,
)
from equifuse.backends.cpu.planning.costs import CACHED_WEIGHTS
from equifuse.backends.cpu.planning.indices import Locator
from equifuse.backends.cpu.planning.plan import Command, Plan
from equifuse.backends.cpu.target import Tile
from equifuse.backends.strips import Accumulation, Column, Lowered, Polynomial, Strip
from equifuse.program.ops import Map
from equifuse.program.program import Program

_TILE_BYTES = 256 << 10  # The strips that are live together should take a fraction of the second-level cache.
_SHORT, _TALL = 4, 16  # Blocks of rows in a tile. One strip of a short tile stays in the first-level cache.
_OWN_PLACES = 8  # A loop with no more operands takes all their offsets from its record, and so shares its code.


class ChannelPlanner:
    """Schedules a program once. :meth:`plan` then writes its commands, with or without packed weights."""

    def __init__(self, program: Program, lowered: Lowered, tile: Tile) -> None:
        self.program, self.tile = program, tile
        outputs = enumerate(program.results, start=len(program.arguments))
        self.summed = [number for number, y in outputs if not y.per_row or y.index is not None]
        self.tasks = Tasks(lowered, self.summed)
        self.work = with_singles_joined(schedule(self.tasks), self.summed, tile.lanes)
        self.computed = {x for work in self.work if isinstance(work, Loop) for x in work.members}
        touches = [self._touches(work) for work in self.work]
        # The strips that one loop computes and another reads, so that the first must store them.
        self.kept = {x for each in touches for x in each} & self.computed
        # For each item of the work, the strips that get scratch memory before it, and those that give it up after it.
        self.acquired: list[list[Strip]] = [[] for _ in self.work]
        self.released: list[list[Strip]] = [[] for _ in self.work]
        for strip, times in self._lives(touches).items():
            is_output = isinstance(strip.op, Column) and strip.op.argument >= len(program.arguments)
            if not is_output:
                self.acquired[times[0]].append(strip)
                self.released[times[-1]].append(strip)

    def _lives(self, touches: Sequence[list[Strip]]) -> dict[Strip, list[int]]:
        """For each strip in memory, the positions in the work at which it is written or read."""
        lives = defaultdict(list)
        for time, work in enumerate(self.work):
            for strip in touches[time]:
                lives[strip].append(time)
            if isinstance(work, Loop):
                for member in work.members:
                    if isinstance(member, Strip) and member in self.kept:
                        lives[member].append(time)
        return lives

    def _touches(self, work: Work | Singles) -> list[Strip]:
        """The strips whose memory an item of work reads or writes, other than those that it computes."""
        if isinstance(work, Interleaved):
            strips = list(work.components.values())
        elif isinstance(work, Singles):
            strips = work.strips
        elif isinstance(work, Accumulation):
            strips = operands(work)
        elif not isinstance(work, Loop):
            strips = [*operands(work), work.target]
        else:
            members = set(work.members)
            strips = [x.target for x in work.members if isinstance(x, Assign)]
            outside = [x for member in work.members for x in operands(member) if x not in members]
            for x in outside:
                strips += x.args if self._is_recomputed(x) else [x]
        return [strip for strip in map(owner, strips) if not is_in_tensor(strip)]

    def _is_recomputed(self, strip: Strip) -> bool:
        """Whether the strip is so cheap that each loop which needs it computes it."""
        return self.tasks.is_inline(strip) and strip not in self.computed

    def plan(self, packs: bool) -> Plan:
        plan = Plan(self.tile, self._tile_rows(), grain=HEIGHT)
        places = Places(plan, Locator(plan, self.program, self.summed), set(self.tasks.zeroing))
        mixes, gradients = MixPlanner(places, packs), GradientPlanner(places)
        for work, acquired, released in zip(self.work, self.acquired, self.released, strict=True):
            for strip in acquired:
                plan.scratch.acquire(strip, places.size(strip))
            match work:
                case Loop():
                    self._sweep(places, work.members)
                case Multiply():
                    mixes.add(work)
                case Accumulation():
                    gradients.add(work)
                case Pick():
                    _move(places, work)
                case Singles():
                    _transfer(places, work)
                case Interleaved():
                    _zip(places, work)
            for strip in released:
                plan.scratch.release(strip)
        return plan

    def _tile_rows(self) -> int:
        """As many rows as keep the live strips in the cache."""
        live = most = 1  # Numbers in one row.
        for acquired, released in zip(self.acquired, self.released, strict=True):
            live += sum(strip.copies for strip in acquired)
            most = max(most, live)
            live -= sum(strip.copies for strip in released)
        # Each tile reads all weights and gradients once, so large ones need tall tiles even if those leave the cache.
        matrices = {work.matrix for work in self.work if isinstance(work, Multiply | Accumulation)}
        weight_bytes = sum(matrix.size for matrix in matrices) * self.tile.itemsize
        if weight_bytes >= CACHED_WEIGHTS:
            return HEIGHT * _TALL
        room = max(_TILE_BYTES, 4 * weight_bytes)
        block_bytes = HEIGHT * most * self.tile.itemsize
        return HEIGHT * min(max(room // block_bytes, 1), _SHORT)

    def _sweep(self, places: Places, members: Sequence[Strip | Assign]) -> None:
        """Write the command of one loop."""
        copies = members[0].copies if isinstance(members[0], Strip) else len(members[0].positions)
        code: list[Instruction[Place]] = []
        known: dict[Strip, int | Place] = {}  # The instruction that computes a strip, or else its place.

        def compute(strip: Strip) -> int:
            assert isinstance(strip.op, Polynomial | Map)
            arguments = tuple(map(operand, strip.args))
            store = places.of(strip) if strip in self.kept else None
            code.append(Instruction(strip.op, arguments, store, add=False))
            return len(code) - 1

        def operand(strip: Strip) -> int | Place:
            if strip not in known:
                known[strip] = compute(strip) if self._is_recomputed(strip) else places.of(strip)
            return known[strip]

        for member in members:
            if isinstance(member, Strip):
                known[member] = compute(member)
                continue
            target = places.of(member.target).at(member.positions[0])
            if len(member.reach) < copies:  # All copies are summed into one.
                target = target._replace(stride=0)
            total = Polynomial(tuple((c, (n,)) for n, (c, _) in enumerate(member.terms)))
            arguments = tuple(operand(x) for _, x in member.terms)
            code.append(Instruction(total, arguments, target, places.adds(member)))
        places.plan.each_tile.append(_sweep_command(copies, code))


def _sweep_command(copies: int, code: Sequence[Instruction[Place]]) -> Command:
    """The command that runs a loop's code, in which each place has become an offset from a place in the record.

    A short loop has all its places in the record. A long one would have too many for the registers, so the places that
    share a table of row addresses also share one entry.
    """
    used = dict.fromkeys(x for each in code for x in (*each.operands, each.store) if isinstance(x, Place))
    is_short = len(used) <= _OWN_PLACES
    bases: list[Place] = []
    numbers: dict[Place | int, int] = {}
    slots = {}
    for place in used:
        key = place if is_short else place.table
        if key not in numbers:
            numbers[key] = len(bases)
            bases.append(place)
        base = bases[numbers[key]]
        slots[place] = Slot(numbers[key], place.offset - base.offset, single=place.stride == 0)
    instructions = []
    for each in code:
        arguments = tuple(x if isinstance(x, int) else slots[x] for x in each.operands)
        store = None if each.store is None else slots[each.store]
        instructions.append(Instruction(each.op, arguments, store, each.add))
    return Command(Sweep(copies, len(bases), tuple(instructions)), Operands(bases))


def _move(places: Places, task: Pick) -> None:
    target, source = places.of(task.target), places.of(task.source)
    pairs = zip(task.positions, task.picked, strict=True)
    offsets = [Offsets(target.at(to).offset, source.at(start).offset) for to, start in pairs]
    places.plan.each_tile.append(Command(Move(places.adds(task)), Moving(target.table, source.table, offsets)))


def _transfer(places: Places, singles: Singles) -> None:
    first = places.of(singles.first)
    record = Chunks(first.table, [first.offset, *(places.of(strip).offset for strip in singles.strips)])
    routine = Transfer(len(singles.strips), singles.store, located=True, padded=False)
    places.plan.each_tile.append(Command(routine, record))


def _zip(places: Places, block: Interleaved) -> None:
    plan, dim = places.plan, block.first.step
    unused = Strip(Polynomial(()), (), block.copies, 0)  # Takes the components that nothing reads.
    plan.scratch.acquire(unused, places.size(unused))
    components = [block.components.get(k, unused) for k in range(dim)]
    record = Operands([places.of(block.first), *map(places.of, components)])
    plan.scratch.release(unused)
    routine = Zip(block.copies, dim, undo=not block.store, add=plan.is_summed(block.first.argument))
    plan.each_tile.append(Command(routine, record))
