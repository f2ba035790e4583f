"""Elementwise routines with channels in the lanes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from equifuse.backends.cpu.codegen.arithmetic import Body, Instruction, cost
from equifuse.backends.cpu.codegen.emit import Function, Int, Pointer, Real, Variable
from equifuse.backends.cpu.codegen.records import Place
from equifuse.backends.cpu.codegen.routines import Context, Routine
from equifuse.backends.cpu.codegen.shuffles import fold, rezip, unzip

_SHORT, _MEDIUM = 48, 128  # Lengths of a loop's body, in vector operations.
_WORKING_REGISTERS = 12  # What a body needs besides the numbers that stay the same along a row.
_MANY_MOVES = 12  # With this many, a row is finished while it is in the cache. Fewer would make too short a loop.


class Operands(NamedTuple):
    places: list[Place]


@dataclass(frozen=True)
class Slot:
    """An operand in memory, ``offset`` bytes past the record's place of number ``place``.

    A ``single`` one is one number in each row. It is broadcast when read, and takes the sum of the copies when stored.
    """

    place: int
    offset: int
    single: bool


@dataclass(frozen=True)
class Sweep(Routine):
    """Runs straight-line code for each row and each vector of copies. With one copy, rows lie in the lanes instead."""

    takes = Operands

    copies: int
    places: int
    code: tuple[Instruction[Slot], ...]

    def emit(self, f: Function, c: Context) -> None:
        # A spilled vector that straddles two pages slows a loop severalfold.
        f.function.attributes.alignstack = f.tile.target.vector_bytes
        places = _load_places(c, self.places)
        if self.copies == 1:
            self._with_rows_in_lanes(f, c, places)
        else:
            self._with_copies_in_lanes(f, c, places)

    def _with_rows_in_lanes(self, f: Function, c: Context, places: list[tuple[Int, Int]]) -> None:
        size = f.tile.target.vector_bytes
        row = _Row([c.address(table) + offset for table, offset in places])
        for at in f.range(c.vectors * size, step=size):
            _Body(f, row, at, 1, f.tile.lanes).emit(self.code)

    def _with_copies_in_lanes(self, f: Function, c: Context, places: list[tuple[Int, Int]]) -> None:
        size, registers = f.tile.target.vector_bytes, f.tile.target.registers
        whole, tail = divmod(self.copies, f.tile.lanes)
        operands = dict.fromkeys(x for each in self.code for x in each.operands)
        singles = [x for x in operands if isinstance(x, Slot) and x.single]
        # The single numbers that are stored, each with whether it adds to what is there.
        sums = {each.store: each.add for each in self.code if each.store and each.store.single}
        room = max(registers - _WORKING_REGISTERS - len(sums), 0)  # For singles that stay in registers along a row.
        wanted = self._vectors(registers, reloads_singles=len(singles) > room, has_sums=bool(sums))
        vectors = math.gcd(whole, wanted)
        if vectors > 1 and registers <= 16:
            room = 0
        for number in f.range(c.valid):
            row = _Row([c.address(table, number) + offset for table, offset in places])
            row.singles = {slot: row.address(slot).splat() for slot in singles[:room]}
            row.sums = {slot: Variable(f.constant(0)) for slot in sums}
            if whole:
                for at in f.range(whole * size, step=vectors * size):
                    _Body(f, row, at, vectors, f.tile.lanes).emit(self.code)
            if tail:
                _Body(f, row, whole * size, 1, tail).emit(self.code)
            for slot, total in row.totals(f):
                row.address(slot).store(row.address(slot).scalar() + total if sums[slot] else total)

    def _vectors(self, registers: int, reloads_singles: bool, has_sums: bool) -> int:
        """How many vectors one iteration should take."""
        length = sum(cost(each.op) for each in self.code)
        if registers > 16:
            return 2 if length <= _SHORT and not has_sums else 1
        # With few registers, each iteration loads its single numbers again. Several vectors can share those loads.
        if not reloads_singles or length > _MEDIUM:
            return 1
        return 4 if length <= _SHORT and not has_sums else 2


def _load_places(c: Context, count: int) -> list[tuple[Int, Int]]:
    """The table and the offset of each of the record's places, loaded once before the loops."""
    return [(c.record.places[n].table, c.record.places[n].offset) for n in range(count)]


class _Row:
    """Where one row starts in each place, and the single numbers that are in registers while a loop runs along it."""

    def __init__(self, starts: Sequence[Pointer]) -> None:
        self.starts = starts
        self.singles: dict[Slot, Real] = {}
        self.sums: dict[Slot, Variable[Real]] = {}

    def address(self, slot: Slot) -> Pointer:
        return self.starts[slot.place] + slot.offset

    def totals(self, f: Function) -> Iterator[tuple[Slot, Real]]:
        """Each sum, added up across its lanes."""
        slots = list(self.sums)
        for first in range(0, len(slots), f.tile.lanes):
            group = slots[first : first + f.tile.lanes]
            folded = fold(f, [self.sums[slot].get() for slot in group])
            yield from ((slot, folded.lane(lane)) for lane, slot in enumerate(group))


class _Body(Body[Slot]):
    """One iteration, on the ``vectors`` that lie ``at`` bytes along a row. Only the first ``lanes`` of each count."""

    def __init__(self, f: Function, row: _Row, at: Int | int, vectors: int, lanes: int) -> None:
        super().__init__(f, vectors)
        self.row, self.lanes = row, lanes
        self.starts = [start + at for start in row.starts]

    def addresses(self, slot: Slot) -> list[Pointer]:
        size = self.f.tile.target.vector_bytes
        return [self.starts[slot.place] + (slot.offset + v * size) for v in range(self.vectors)]

    def load(self, access: Slot) -> list[Real]:
        if access.single:
            number = self.row.singles.get(access) or self.row.address(access).splat()
            return [number] * self.vectors
        return [address.load(self.lanes) for address in self.addresses(access)]

    def store(self, access: Slot, values: list[Real], add: bool) -> None:
        if not access.single:
            for address, x in zip(self.addresses(access), values, strict=True):
                address.store(address.load(self.lanes) + x if add else x, self.lanes)
            return
        total, lanes = self.row.sums[access], self.f.tile.lanes
        for x in values:
            if self.lanes < lanes:  # The lanes past the last copy must add zero.
                x = x.shuffle(self.f.constant(0), [lane if lane < self.lanes else lanes for lane in range(lanes)])
            total.set(total.get() + x)


class Offsets(NamedTuple):
    target: int
    source: int


class Moving(NamedTuple):
    """The tables of two places, and the numbers to move."""

    target: int
    source: int
    pairs: list[Offsets]


@dataclass(frozen=True)
class Move(Routine):
    """Copies or adds single numbers."""

    takes = Moving

    add: bool

    def emit(self, f: Function, c: Context) -> None:
        targets, sources = c.record.target, c.record.source
        has_many = c.record.pairs.count.compare(">=", _MANY_MOVES)
        with f.when(has_many):
            for row in f.range(c.valid):
                target, source = c.address(targets, row), c.address(sources, row)
                for pair in c.record.pairs:
                    self._move(target + pair.target, source + pair.source)
        with f.when(~has_many):
            for pair in c.record.pairs:
                to, start = pair.target, pair.source
                for row in f.range(c.valid):
                    self._move(c.address(targets, row) + to, c.address(sources, row) + start)

    def _move(self, target: Pointer, source: Pointer) -> None:
        target.store(target.scalar() + source.scalar() if self.add else source.scalar())


@dataclass(frozen=True)
class Zip(Routine):
    """Stores a block copy after copy, as e3nn's layout has it, or with ``undo`` loads it.

    The places are the block's, then each component's.
    """

    takes = Operands

    copies: int
    dim: int
    undo: bool
    add: bool = False

    def emit(self, f: Function, c: Context) -> None:
        size = f.tile.target.vector_bytes
        whole, tail = divmod(self.copies, f.tile.lanes)
        places = _load_places(c, 1 + self.dim)
        for row in f.range(c.valid):
            block, *components = (c.address(table, row) + offset for table, offset in places)
            if whole:
                for at in f.range(whole * size, step=size):
                    self._vector(f, block + at * self.dim, [x + at for x in components], f.tile.lanes)
            if tail:
                self._vector(f, block + whole * size * self.dim, [x + whole * size for x in components], tail)

    def _vector(self, f: Function, block: Pointer, components: list[Pointer], copies: int) -> None:
        """Move up to one vector of copies of each component."""
        lanes, count = f.tile.lanes, copies * self.dim
        vectors = [(block + first * f.tile.itemsize, min(count - first, lanes)) for first in range(0, count, lanes)]
        if self.undo:
            loaded = [address.load(width) for address, width in vectors]
            loaded += [f.constant(0)] * (self.dim - len(vectors))
            for address, x in zip(components, unzip(f, loaded), strict=True):
                address.store(x)  # A strip in the scratch memory has room for whole vectors.
            return
        interleaved = rezip(f, [each.load(copies) for each in components])
        for (address, width), x in zip(vectors, interleaved, strict=False):
            address.store(address.load(width) + x if self.add else x, width)
