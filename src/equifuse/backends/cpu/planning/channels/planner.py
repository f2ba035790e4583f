"""From strips to a plan: gives each strip its memory while it is needed, and writes the commands."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from equifuse.backends.cpu.codegen.arithmetic import Instruction
from equifuse.backends.cpu.codegen.panels import HEIGHT
from equifuse.backends.cpu.codegen.records import Place
from equifuse.backends.cpu.codegen.sweeps import Move, Moving, Offsets, Operands, Slot, Sweep, Zip
from equifuse.backends.cpu.planning.channels.gradients import GradientPlanner
from equifuse.backends.cpu.planning.channels.mixes import MixPlanner
from equifuse.backends.cpu.planning.channels.places import Places
from equifuse.backends.cpu.planning.channels.schedule import Loop, Work, operands, schedule
from equifuse.backends.cpu.planning.channels.tasks import Assign, Block, Multiply, Pick, Tasks, is_in_tensor, owner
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
    def __init__(self, program: Program, lowered: Lowered, tile: Tile) -> None:
        self.program, self.tile = program, tile
        outputs = enumerate(program.results, start=len(program.arguments))
        self.summed = [number for number, y in outputs if not y.per_row or y.index is not None]
        self.tasks = Tasks(lowered, self.summed)
        self.work = schedule(self.tasks)
        self.computed = {x for work in self.work if isinstance(work, Loop) for x in work.members}
        touches = [self._touches(work) for work in self.work]
        self.kept = {x for each in touches for x in each} & self.computed  # Read by another loop than their own.
        self.acquired: list[list[Strip]] = [[] for _ in self.work]
        self.released: list[list[Strip]] = [[] for _ in self.work]
        lives: dict[Strip, list[int]] = defaultdict(list)
        for number, work in enumerate(self.work):
            own = [x for x in work.members if isinstance(x, Strip) and x in self.kept] if isinstance(work, Loop) else []
            for strip in (*touches[number], *own):
                lives[strip].append(number)
        for strip, numbers in lives.items():
            if not isinstance(strip.op, Column) or strip.op.argument < len(program.arguments):
                self.acquired[numbers[0]].append(strip)
                self.released[numbers[-1]].append(strip)

    def _touches(self, work: Work) -> list[Strip]:
        """The strips whose memory it reads or writes, other than those that it computes."""
        if isinstance(work, Block):
            strips = list(work.components.values())
        elif isinstance(work, Accumulation):
            strips = operands(work)
        elif not isinstance(work, Loop):
            strips = [*operands(work), work.target]
        else:
            members = set(work.members)
            strips = [x.target for x in work.members if isinstance(x, Assign)]
            for x in (x for member in work.members for x in operands(member) if x not in members):
                strips += x.args if self._is_recomputed(x) else [x]
        return [strip for strip in map(owner, strips) if not is_in_tensor(strip)]

    def _is_recomputed(self, strip: Strip) -> bool:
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
                case Block():
                    _zip(places, work)
            for strip in released:
                plan.scratch.release(strip)
        return plan

    def _tile_rows(self) -> int:
        live = most = 1
        for acquired, released in zip(self.acquired, self.released, strict=True):
            live += sum(strip.copies for strip in acquired)
            most = max(most, live)
            live -= sum(strip.copies for strip in released)
        # Each tile reads all weights and gradients once, so large ones need tall tiles even if those leave the cache.
        matrices = {work.matrix for work in self.work if isinstance(work, Multiply | Accumulation)}
        weights = sum(matrix.size for matrix in matrices)
        if weights * self.tile.itemsize >= CACHED_WEIGHTS:
            return HEIGHT * _TALL
        blocks = max(_TILE_BYTES, 4 * weights * self.tile.itemsize) // (most * self.tile.itemsize * HEIGHT)
        return HEIGHT * min(max(blocks, 1), _SHORT)

    def _sweep(self, places: Places, members: Sequence[Strip | Assign]) -> None:
        copies = members[0].copies if isinstance(members[0], Strip) else len(members[0].positions)
        code: list[Instruction[Place]] = []
        known: dict[Strip, int | Place] = {}

        def compute(strip: Strip) -> int:
            assert isinstance(strip.op, Polynomial | Map)
            arguments = tuple(map(operand, strip.args))
            code.append(Instruction(strip.op, arguments, places.of(strip) if strip in self.kept else None, False))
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
            target = target._replace(stride=0) if len(member.reach) < copies else target
            total = Polynomial(tuple((c, (n,)) for n, (c, _) in enumerate(member.terms)))
            arguments = tuple(operand(x) for _, x in member.terms)
            code.append(Instruction(total, arguments, target, places.adds(member)))
        places.plan.each_tile.append(_sweep_command(copies, code))


def _sweep_command(copies: int, code: Sequence[Instruction[Place]]) -> Command:
    """A long loop has too many operands for the registers, so its code holds their distances within each table."""
    used = dict.fromkeys(x for each in code for x in (*each.operands, each.store) if isinstance(x, Place))
    bases: dict[object, tuple[int, Place]] = {}
    slots = {}
    for place in used:
        number, base = bases.setdefault(place if len(used) <= _OWN_PLACES else place.table, (len(bases), place))
        slots[place] = Slot(number, place.offset - base.offset, single=place.stride == 0)
    instructions = []
    for each in code:
        arguments = tuple(x if isinstance(x, int) else slots[x] for x in each.operands)
        instructions.append(
            Instruction(each.op, arguments, None if each.store is None else slots[each.store], each.add)
        )
    record = Operands([base for _, base in bases.values()])
    return Command(Sweep(copies, len(bases), tuple(instructions)), record)


def _move(places: Places, task: Pick) -> None:
    target, source = places.of(task.target), places.of(task.source)
    pairs = zip(task.positions, task.picked, strict=True)
    offsets = [Offsets(target.at(to).offset, source.at(start).offset) for to, start in pairs]
    places.plan.each_tile.append(Command(Move(places.adds(task)), Moving(target.table, source.table, offsets)))


def _zip(places: Places, block: Block) -> None:
    plan, dim = places.plan, block.first.step
    unused = Strip(Polynomial(()), (), block.copies, 0)
    plan.scratch.acquire(unused, places.size(unused))
    record = Operands([places.of(block.first), *(places.of(block.components.get(k, unused)) for k in range(dim))])
    plan.scratch.release(unused)
    routine = Zip(block.copies, dim, undo=not block.store, add=plan.is_summed(block.first.argument))
    plan.each_tile.append(Command(routine, record))
