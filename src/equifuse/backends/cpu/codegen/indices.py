"""Routines that follow indices: they check them, sort the rows, find each row's address, and keep threads' sums apart.

They work in *extras*, which lie in the workspace after the parts' scratch memory. The frame has two words for each: its
offset in the workspace, and a number.

| Extra | Holds | Its number |
|---|---|---|
| of an index | a checked copy, which nobody else can change | what the entries must stay below |
| order | the rows, sorted by the *key* index | the key's extra, or ``NONE`` to leave the rows as they are |
| starts | where each value of the key starts in that order | 1 if parts *own* runs of the key's values, else 0 |
| of a summed output | a buffer for each part but the first; offset ``NONE`` if they own rows | the output's bytes |
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from equifuse.backends.cpu.codegen.driver import Context, Divisible, Frame, Part, Routine
from equifuse.backends.cpu.codegen.emit import Function, Int, Pointer, Variable

NONE = -1
BUFFER_ALIGNMENT = 64
_PAGE = 4096


class WithExtra(NamedTuple):
    tensor: int
    extra: int


class Sorting(NamedTuple):
    """Two extras."""

    order: int
    starts: int


class Cutting(NamedTuple):
    """Two extras."""

    order: int
    by: int


class Location(NamedTuple):
    table: int
    tensor: int
    stride: int = NONE  # In place of the frame's.
    order: int = NONE  # The extras of the order, of the index to follow, and of the output's sum.
    through: int = NONE
    total: int = NONE
    padding: int = NONE  # Scratch memory for the rows that fill the last vector.


def _memory(c: Context, extra: Int) -> Pointer:
    return c.frame[Frame.WORKSPACE].pointer() + _offset(c, extra)


def _offset(c: Context, extra: Int) -> Int:
    return c.frame[extra * 2 + Frame.TENSORS]


def _number(c: Context, extra: Int) -> Int:
    return c.row_stride(extra)


def _buffer(c: Context, tensor: Int, extra: Int, part: Int) -> Pointer:
    """Where a part adds up its share of an output."""
    size = (_number(c, extra) + (BUFFER_ALIGNMENT - 1)) // BUFFER_ALIGNMENT * BUFFER_ALIGNMENT
    private, output = (_memory(c, extra) + (part - 1) * size).address(), c.tensor(tensor).address()
    private = _offset(c, extra).compare("==", NONE).select(output, private, private)
    return part.compare("==", 0).select(output, private, private).pointer()


@dataclass(frozen=True)
class Check(Routine):
    """Copies an index, and refuses the call if an entry is out of range."""

    takes = WithExtra

    def emit(self, f: Function, c: Context) -> None:
        index, copy, stride = c.tensor(c.record.tensor), _memory(c, c.record.extra), c.row_stride(c.record.tensor)
        lowest, highest = Variable(f.integer(0)), Variable(f.integer(-1))
        for row in f.range(c.frame[Frame.ROWS]):
            copy[row] = entry = (index + row * stride)[0]
            lowest.set(lowest.get().intrinsic("smin", entry))
            highest.set(highest.get().intrinsic("smax", entry))
        for wrong in (lowest.get().compare("<", 0), highest.get().compare(">=", _number(c, c.record.extra))):
            with f.when(wrong):
                c.part[Part.REFUSAL] = c.record.tensor + 1


@dataclass(frozen=True)
class Sort(Routine):
    """A stable counting sort."""

    takes = Sorting

    def emit(self, f: Function, c: Context) -> None:
        order, starts, rows = _memory(c, c.record.order), _memory(c, c.record.starts), c.frame[Frame.ROWS]
        key = _number(c, c.record.order)
        with f.when(key.compare("==", NONE)):
            for row in f.range(rows):
                order[row] = row
        with f.when(key.compare("!=", NONE)), f.when(c.part[Part.REFUSAL].compare("==", 0)):
            index, bound = _memory(c, key), _number(c, key)
            starts.clear((bound + 2) * 8)
            for row in f.range(rows):
                starts[index[row] + 2] += 1
            for value in f.range(bound + 2, start=2):
                starts[value] += starts[value - 1]
            for row in f.range(rows):  # Each start moves on to the next value's.
                order[starts[index[row] + 1]] = row
                starts[index[row] + 1] += 1


@dataclass(frozen=True)
class Own(Routine):
    """Moves a part's bounds to where the key changes, if parts own its values."""

    takes = Sorting

    def emit(self, f: Function, c: Context) -> None:
        with f.when(_number(c, c.record.starts).compare("!=", 0)):
            order, starts, key = _memory(c, c.record.order), _memory(c, c.record.starts), _number(c, c.record.order)
            for bound, owned in ((Part.BEGIN, Part.FIRST_OWNED), (Part.END, Part.END_OWNED)):
                c.part[owned] = _number(c, key)
                with f.when(c.part[bound].compare("<", c.frame[Frame.ROWS])):
                    c.part[owned] = _memory(c, key)[order[c.part[bound]]]
                    c.part[bound] = starts[c.part[owned]]
            with f.when(c.part[Part.NUMBER].compare("==", 0)):
                c.part[Part.FIRST_OWNED] = 0


@dataclass(frozen=True)
class StartSum(Divisible):
    """Zeroes what this part adds to."""

    takes = WithExtra

    def pieces(self, c: Context) -> tuple[Int, Int]:
        return _number(c, c.record.extra) // _PAGE + 1, c.row.f.integer(_PAGE // 8)  # It waits for memory.

    def emit(self, f: Function, c: Context) -> None:
        tensor, extra = c.record.tensor, c.record.extra
        with f.when(_offset(c, extra).compare("==", NONE)):  # There are several parts, so the step is not divided.
            first, end, stride = c.part[Part.FIRST_OWNED], c.part[Part.END_OWNED], c.row_stride(tensor)
            (c.tensor(tensor) + first * stride).clear((end - first) * stride)
        with f.when(_offset(c, extra).compare("!=", NONE)):
            begin, end = ((page * _PAGE).intrinsic("smin", _number(c, extra)) for page in c.pieces)
            (_buffer(c, tensor, extra, c.part[Part.NUMBER]) + begin).clear(end - begin)


@dataclass(frozen=True)
class MergeSum(Routine):
    """Adds this part's slice of each buffer in turn to the output."""

    takes = WithExtra

    def emit(self, f: Function, c: Context) -> None:
        tensor, extra, size = c.record.tensor, c.record.extra, f.tile.target.vector_bytes
        parts, number, vectors = c.frame[Frame.PARTS], c.part[Part.NUMBER], _number(c, extra) // size
        with f.when(_offset(c, extra).compare("!=", NONE)):
            for other in f.range(parts, start=1):
                output, buffer = c.tensor(tensor), _buffer(c, tensor, extra, other)
                begin, end = (vectors * n // parts * size for n in (number, number + 1))
                for at in f.range(end, start=begin, step=size):
                    (output + at).store((output + at).load() + (buffer + at).load())
                with f.when(number.compare("==", 0)):
                    for at in f.range(_number(c, extra), start=vectors * size, step=f.tile.itemsize):
                        (output + at).store((output + at).scalar() + (buffer + at).scalar())


@dataclass(frozen=True)
class Cut(Routine):
    """Ends the tile where an index changes, so that its rows share their weights."""

    takes = Cutting

    def emit(self, f: Function, c: Context) -> None:
        order, index = _memory(c, c.record.order) + c.row * 8, _memory(c, c.record.by)
        for row in f.range(c.valid):
            with f.when(index[order[row]].compare("!=", index[order[0]])):
                c.part[Part.VALID] = c.part[Part.VALID].intrinsic("smin", row)


@dataclass(frozen=True)
class Locate(Routine):
    """Fills a table with the address of each of the tile's rows."""

    takes = Location

    def emit(self, f: Function, c: Context) -> None:
        tensor, stride, total, padding = c.record.tensor, c.record.stride, c.record.total, c.record.padding
        start, step = Variable(c.tensor(tensor)), Variable(stride)
        with f.when(stride.compare("==", NONE)):
            step.set(c.row_stride(tensor))
        with f.when(total.compare("!=", NONE)):
            start.set(_buffer(c, tensor, total, c.part[Part.NUMBER]))
        addresses = c.scratch + c.record.table
        for row in f.range(c.valid):
            addresses[row] = c.row + row
        for extra in (c.record.order, c.record.through):
            with f.when(extra.compare("!=", NONE)):
                entries = _memory(c, extra)
                for row in f.range(c.valid):
                    addresses[row] = entries[addresses[row]]
        for row in f.range(c.valid):
            addresses[row] = (start.get() + addresses[row] * step.get()).address()
        with f.when(padding.compare("!=", NONE)):
            for row in f.range(c.vectors * f.tile.lanes, start=c.valid):
                addresses[row] = (c.scratch + padding).address()
