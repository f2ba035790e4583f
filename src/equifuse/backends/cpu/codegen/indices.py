"""Routines that follow indices: they check them, end tiles where they change, and find each row's address."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from equifuse.backends.cpu.codegen.emit import Function, Int, Pointer, Variable
from equifuse.backends.cpu.codegen.frames import CACHE_LINE, NONE, FrameWord, Header, Index, Part, listed
from equifuse.backends.cpu.codegen.records import Fields, read, size_of
from equifuse.backends.cpu.codegen.routines import Context, Routine

CHECK_WORK = 4  # Vector operations that take as long as checking one entry.
_NARROW_ROW = 4 * CACHE_LINE


class IndexState(NamedTuple):
    """What the driver knows of an index in one call."""

    targets: int  # The rows that it points into.
    bound: int  # What its entries must stay below.
    entries: Pointer  # A checked copy, which nobody else can change.
    is_wrong: int
    is_ordered: int  # 1 if its entries never fall, in the order in which the rows are visited.


def state_of(frame: Pointer, index: Int) -> Fields:
    """The :class:`IndexState` of the index with this number."""
    return read(frame[FrameWord.INDICES].pointer() + index * size_of(IndexState), IndexState)


def entry_at(frame: Pointer, index: Int, position: Int) -> Int:
    """The entry of an index for the row that is visited at this position."""
    row = Variable(position)
    with frame.f.when(frame[FrameWord.ORDER].compare("!=", 0)):
        row.set(frame[FrameWord.ORDER].pointer()[position])
    return state_of(frame, index).entries[row.get()]


class OneIndex(NamedTuple):
    number: int


@dataclass(frozen=True)
class Check(Routine):
    """Copies this part's share of an index, and notes whether an entry is out of range or out of order."""

    takes = OneIndex

    def emit(self, f: Function, c: Context) -> None:
        state = state_of(c.frame, c.record.number)
        tensor = listed(c.frame, Header.INDICES, Index)[c.record.number].tensor
        index, stride, copy = c.tensor(tensor), c.row_stride(tensor), state.entries
        begin, end = Part.share(c.part, c.frame[FrameWord.ROWS])
        with f.when(begin.compare("<", end)):
            previous = Variable((index + (begin - 1).max(0) * stride)[0])
            highest, steps = Variable(f.integer(0)), Variable(f.integer(0))
            for row in f.range(end, start=begin):
                copy[row] = entry = (index + row * stride)[0]
                highest.set(highest.get().intrinsic("umax", entry))  # Without its sign, a negative entry is huge.
                steps.set(steps.get().binary("or_", entry - previous.get()))  # Negative if any step is.
                previous.set(entry)
            # Several parts may write these words, but all write the same.
            with f.when(highest.get().compare("<", 0) | highest.get().compare(">=", state.bound)):
                state.is_wrong = 1
            with f.when(steps.get().compare("<", 0)):
                state.is_ordered = 0


@dataclass(frozen=True)
class Cut(Routine):
    """Ends the tile where an index changes, so that its rows share their weights."""

    takes = OneIndex

    def emit(self, f: Function, c: Context) -> None:
        first, length = entry_at(c.frame, c.record.number, c.row), Variable(c.valid)
        last = entry_at(c.frame, c.record.number, c.row + c.valid - 1)
        with f.when(last.compare("!=", first) | state_of(c.frame, c.record.number).is_ordered.compare("==", 0)):
            for row in f.range(c.valid):
                with f.when(entry_at(c.frame, c.record.number, c.row + row).compare("!=", first)):
                    length.set(length.get().min(row))
        c.part.valid = length.get()


class Location(NamedTuple):
    """The record of :class:`Locate`."""

    table: int  # Where the table lies in the scratch memory.
    tensor: int
    stride: int = NONE  # The bytes from row to row. With NONE, the frame has them.
    follows_rows: int = 0  # 1 if the addresses depend on which rows the tile holds.
    through: int = NONE  # The number of the index to follow.
    sum: int = NONE  # The number of the output's sum.
    padding: int = NONE  # Scratch memory for the rows that fill the last vector.


@dataclass(frozen=True)
class Locate(Routine):
    """Fills a table with the address of each of the tile's rows."""

    takes = Location

    def emit(self, f: Function, c: Context) -> None:
        table, order = c.scratch + c.record.table, c.frame[FrameWord.ORDER]
        # Each entry starts as the row's position, becomes its number in the tensor, and ends as its address.
        for row in f.range(c.valid):
            table[row] = c.row + row
        with f.when((c.record.follows_rows * order).compare("!=", 0)):
            _look_up(c, table, order.pointer())
        with f.when(c.record.through.compare("!=", NONE)):
            _look_up(c, table, state_of(c.frame, c.record.through).entries)
        stride = Variable(c.record.stride)
        with f.when(stride.get().compare("==", NONE)):
            stride.set(c.row_stride(c.record.tensor))
        self.to_addresses(f, c, table, stride.get())
        is_in_order = c.record.follows_rows.compare("!=", 0) & order.compare("==", 0)
        with f.when(is_in_order & c.record.through.compare("==", NONE) & stride.get().compare("<=", _NARROW_ROW)):
            _prefetch_next_tile(c, stride.get())
        with f.when(c.record.padding.compare("!=", NONE)):
            for row in f.range(c.vectors * f.tile.lanes, start=c.valid):
                table[row] = (c.scratch + c.record.padding).address()

    def to_addresses(self, f: Function, c: Context, table: Pointer, stride: Int) -> None:
        """Replace each row's number in the table by its address."""
        start = c.tensor(c.record.tensor)
        for row in f.range(c.valid):
            table[row] = (start + table[row] * stride).address()


def _prefetch_next_tile(c: Context, stride: Int) -> None:
    """A tile reads narrow rows in one short burst, which the processor's own prefetcher does not follow."""
    following = c.address(c.record.table, c.valid - 1) + stride
    rows = (c.frame[FrameWord.ROWS] - c.row - c.valid).min(c.valid)
    for at in stride.f.range(rows * stride, step=CACHE_LINE):
        (following + at).prefetch(level=1)


def _look_up(c: Context, table: Pointer, entries: Pointer) -> None:
    """Replace each number in the table by the entry at that position."""
    for row in table.f.range(c.valid):
        table[row] = entries[table[row]]
