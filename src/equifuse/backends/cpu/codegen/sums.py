"""Routines that keep the parts' sums apart, and add them up in a fixed order. So nothing is atomic, and results repeat.

The first part adds straight to the output. What another part does depends on the index that says where its rows add:

| The index | The part adds to |
|---|---|
| never falls | the output, except for a first entry that it shares with the part before: that sum is its *carry* |
| is in any order | *slots* of its own, one for each row of the output that it meets |
| there is none | a copy of the whole output, which counts as its carry |
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from equifuse.backends.cpu.codegen.emit import Flag, Function, Int, Pointer, Variable
from equifuse.backends.cpu.codegen.frames import CACHE_LINE, NONE, FrameWord, Header, Part, Sum, listed, tensor_word
from equifuse.backends.cpu.codegen.indices import Locate, entry_at, state_of
from equifuse.backends.cpu.codegen.records import read, size_of
from equifuse.backends.cpu.codegen.routines import Context, Routine

BYTES_PER_OPERATION = 16  # Zeroing or adding this much memory takes as long as a vector operation.


class SumState(NamedTuple):
    """The buffers of the parts after the first."""

    memory: Pointer
    buffer_bytes: int


class Summed:
    """One sum of a call, in generated code.

    A buffer of slots holds their number, then the address of the slot of each row of the output or 0, then the slots.
    """

    def __init__(self, frame: Pointer, number: Int) -> None:
        self.f, self.frame, self.about = frame.f, frame, listed(frame, Header.SUMS, Sum)[number]
        self.state = read(frame[FrameWord.SUMS].pointer() + number * size_of(SumState), SumState)

    @property
    def output(self) -> Pointer:
        return self.frame[tensor_word(self.about.tensor)].pointer()

    @property
    def has_index(self) -> Flag:
        return self.about.through.compare("!=", NONE)

    @property
    def rows(self) -> Int:
        """The rows of the output. A weight gradient counts as one."""
        rows = Variable(self.f.integer(1))
        with self.f.when(self.about.has_rows.compare("!=", 0)):
            rows.set(state_of(self.frame, self.about.through).targets)
        return rows.get()

    @property
    def has_slots(self) -> Flag:
        """Whether the sum goes through an index that is not in order."""
        is_ordered = Variable(self.f.integer(1))
        with self.f.when(self.has_index):
            is_ordered.set(state_of(self.frame, self.about.through).is_ordered)
        return is_ordered.get().compare("==", 0)

    @property
    def slots_offset(self) -> Int:
        """Where the slots start in a buffer."""
        return ((self.rows + 1) * 8).aligned(CACHE_LINE)

    def buffer(self, part: Int) -> Pointer:
        """The memory of a part after the first. Several parts may share one buffer: see :meth:`carry`."""
        return self.state.memory + (part - 1) // self.about.options * self.state.buffer_bytes

    def carry(self, part: Int, stride: Int) -> Pointer:
        """Where a part's carry starts. A gradient by species has room for as many carries as there are species."""
        return self.buffer(part) + (part - 1) % self.about.options * stride

    def carried(self, part: Int) -> Int:
        """The entry whose sum is the part's carry, or NONE."""
        f, carried = self.f, Variable(self.f.integer(NONE))
        with f.when(part.compare(">", 0) & ~self.has_index):
            carried.set(f.integer(0))
        begin = self.frame[FrameWord.CUTS].pointer()[part]
        is_inside = begin.compare(">", 0) & begin.compare("<", self.frame[FrameWord.ROWS])
        with f.when(is_inside & self.has_index & ~self.has_slots):
            before, first = (entry_at(self.frame, self.about.through, at) for at in (begin - 1, begin))
            carried.set(first.compare("==", before).select(first, NONE, first))
        return carried.get()


def add_run(target: Pointer, source: Pointer, size: Int) -> None:
    """Add this many bytes of adjacent numbers."""
    f = target.f
    vector = f.tile.target.vector_bytes
    whole = size // vector * vector
    for at in f.range(whole, step=vector):
        (target + at).store((target + at).load() + (source + at).load())
    for at in f.range(size, start=whole, step=f.tile.itemsize):
        (target + at).store((target + at).scalar() + (source + at).scalar())


class Zeroing(NamedTuple):
    tensor: int
    size: int  # The bytes of one row.
    through: int  # The index that points into the rows, and so counts them. With NONE there is one row.


@dataclass(frozen=True)
class Zero(Routine):
    """Zeroes this part's share of an output."""

    takes = Zeroing

    def emit(self, f: Function, c: Context) -> None:
        size = Variable(c.record.size)
        with f.when(c.record.through.compare("!=", NONE)):
            size.set(size.get() * state_of(c.frame, c.record.through).targets)
        lines = Part.share(c.part, size.get().units(CACHE_LINE))
        begin, end = ((line * CACHE_LINE).min(size.get()) for line in lines)
        (c.tensor(c.record.tensor) + begin).clear(end - begin)

    def work(self, record: Zeroing) -> int:
        return record.size // BYTES_PER_OPERATION if record.through == NONE else 0


@dataclass(frozen=True)
class LocateSum(Locate):
    """Fills a table with the address to which each of the tile's rows adds."""

    def to_addresses(self, f: Function, c: Context, table: Pointer, stride: Int) -> None:
        summed, part = Summed(c.frame, c.record.sum), c.part.number
        is_first, has_index, has_slots = part.compare("==", 0), summed.has_index, summed.has_slots
        with f.when(is_first | ~has_index):  # The output itself, or a whole copy of it.
            start = is_first.select(summed.output, summed.buffer(part), table)
            for row in f.range(c.valid):
                table[row] = (start + table[row] * stride).address()
        with f.when(~is_first & has_index & ~has_slots):  # The output, except for the carry.
            output, carried, carry = summed.output, summed.carried(part), summed.carry(part, stride)
            for row in f.range(c.valid):
                entry = table[row]
                table[row] = entry.compare("==", carried).select(carry, output + entry * stride, carry).address()
        with f.when(~is_first & has_slots):  # Slots, each zeroed when its row is first met.
            buffer = summed.buffer(part)
            addresses, slots = buffer + 8, buffer + summed.slots_offset
            for row in f.range(c.valid):
                entry = table[row]
                with f.when(addresses[entry].compare("==", 0)):
                    slot = slots + buffer[0] * stride
                    slot.clear(stride)
                    addresses[entry], buffer[0] = slot.address(), buffer[0] + 1
                table[row] = addresses[entry]


class OneSum(NamedTuple):
    number: int


@dataclass(frozen=True)
class ClearSlots(Routine):
    """Notes that this part has no slots yet."""

    takes = OneSum

    def emit(self, f: Function, c: Context) -> None:
        summed = Summed(c.frame, c.record.number)
        with f.when(c.part.number.compare(">", 0) & summed.has_slots):
            summed.buffer(c.part.number).clear(summed.slots_offset)


@dataclass(frozen=True)
class MergeSlots(Routine):
    """Adds all parts' slots to this part's share of the output's rows."""

    takes = OneSum

    def emit(self, f: Function, c: Context) -> None:
        summed = Summed(c.frame, c.record.number)
        with f.when(summed.has_slots):
            output, size = summed.output, summed.about.size
            begin, end = Part.share(c.part, summed.rows)
            for other in f.range(c.frame[FrameWord.PARTS], start=1):
                addresses = summed.buffer(other) + 8
                for row in f.range(end, start=begin):
                    with f.when(addresses[row].compare("!=", 0)):
                        add_run(output + row * size, addresses[row].pointer(), size)


class Lines(NamedTuple):
    """Some numbers of a carry, as ``height`` lines of ``width``. All else counts bytes."""

    offset: int
    height: int
    down: int
    width: int
    across: int
    stride: int  # From one entry's lines to the next one's.


class Carry(NamedTuple):
    sum: int
    lines: list[Lines]


def _runs(f: Function, lines: Lines) -> Iterator[tuple[Int, Int]]:
    """A run-time loop over the adjacent numbers of one line: their offset from the line's start, and their bytes."""
    size, across = f.integer(lines.width) * f.tile.itemsize, f.integer(lines.across)
    is_dense = across.compare("==", f.tile.itemsize)
    run = is_dense.select(size, f.tile.itemsize, size)
    for number in f.range(is_dense.select(1, lines.width, size)):
        yield number * across, run


@dataclass(frozen=True)
class ClearCarry(Routine):
    """Zeroes this part's carry, if it has one."""

    takes = Carry

    def emit(self, f: Function, c: Context) -> None:
        summed = Summed(c.frame, c.record.sum)
        with f.when(summed.carried(c.part.number).compare("!=", NONE)):
            for lines in c.record.lines:
                start = summed.carry(c.part.number, lines.stride) + lines.offset
                for line in f.range(lines.height):
                    for offset, size in _runs(f, lines):
                        (start + (line * lines.down + offset)).clear(size)


@dataclass(frozen=True)
class MergeCarries(Routine):
    """Adds all parts' carries to the output. The parts that merge take turns at its lines."""

    takes = Carry

    def emit(self, f: Function, c: Context) -> None:
        summed, parts = Summed(c.frame, c.record.sum), c.part.parts
        for other in f.range(c.frame[FrameWord.PARTS], start=1):
            entry = summed.carried(other)
            with f.when(entry.compare("!=", NONE)):
                turn = Variable(entry)
                for lines in c.record.lines:
                    target = summed.output + (entry * lines.stride + lines.offset)
                    source = summed.carry(other, lines.stride) + lines.offset
                    first = (c.part.number + parts - turn.get() % parts) % parts
                    for line in f.range(lines.height, start=first, step=parts):
                        for offset, size in _runs(f, lines):
                            at = line * lines.down + offset
                            add_run(target + at, source + at, size)
                    turn.set(turn.get() + lines.height)
