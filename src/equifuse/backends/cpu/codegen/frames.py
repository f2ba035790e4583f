"""The words that the driver and the routines read: a call's *frame*, and the header of the plan that it points to."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import NamedTuple, TypeVar

from equifuse.backends.cpu.codegen.emit import Int, Pointer
from equifuse.backends.cpu.codegen.records import Fields, Items, read

NONE = -1  # In place of a number that names something.
UNLIMITED = 2**62
CACHE_LINE = 64
PAGE = 4096

T = TypeVar("T")
Number = TypeVar("Number", int, Int)  # Known to Python, or only to the generated code.


class FrameWord(IntEnum):
    """The positions of the first words of a frame. The caller gives three, and the driver writes the others."""

    PLAN = 0
    ROWS = 1
    TEAM = 2
    INDICES = 3  # The state of each index.
    SUMS = 4  # The state of each sum.
    CUTS = 5  # Where each part's rows begin, and then where the last part's end.
    ORDER = 6  # The rows in the order in which they are visited, or 0 for their own order.
    SCRATCH = 7  # Of the first part. The others' follows.
    PACKED = 8  # The packed weights, which all parts read.
    PARTS = 9
    DIVIDES = 10  # 1 if the only part may hand slices of its large products to other threads.
    KEY = 11  # The number of the index by which the rows are sorted.
    TENSORS = 12


# Where a record names a tensor, these name the part's own scratch memory and the packed weights.
SCRATCH = -1
PACKED = (FrameWord.PACKED - FrameWord.TENSORS) // 2


def frame_of(
    plan: T, rows: T, team: T, tensors: Iterable[tuple[T, T]], counts: Mapping[int, T], indices: Iterable[int]
) -> list[T | int]:
    """The words of a call, which must lie in memory that the driver may write to.

    ``tensors`` has the address and the row stride in bytes of each argument and output. ``indices`` are the positions
    of the program's indices, and ``counts`` has the number of rows that each points into, if it points into any.
    """
    words: list[T | int] = [plan, rows, team]
    words += [0] * (FrameWord.TENSORS - len(words))
    words += [word for tensor in tensors for word in tensor]
    return words + [counts.get(index, UNLIMITED) for index in indices]


def tensor_word(tensor: Number) -> Number:
    """Where a frame holds a tensor's address. Its row stride follows."""
    return tensor * 2 + int(FrameWord.TENSORS)


class Header(IntEnum):
    """The first words of a plan. Work is counted in vector operations, and lists and tables are found by offsets."""

    PACKING = 0  # The offset of the plan that packs the weights first, or 0 in that plan itself.
    TILE_ROWS = 1
    GRAIN = 2  # Each part's rows are a multiple of this.
    TENSORS = 3  # How many.
    ROW_BYTES = 4  # Of all tensors that have the call's rows,
    SHARED_BYTES = 5  # and of all that have no rows.
    SCRATCH_BYTES = 6
    TOTAL_BYTES = 7  # Sums over rows lie first in each part's scratch memory.
    PACKED_BYTES = 8
    ROW_WORK = 9
    PACKING_GAIN = 10  # The work that each row saves, since the weights are packed.
    PREPARE_WORK = 11
    AFTER_WORK = 12
    INDICES = 13  # A list of :class:`Index`.
    SUMS = 14  # A list of :class:`Sum`.
    # The tables, in the order in which they run. Each begins with its number of commands.
    PREPARE = 15  # Checks the indices, zeroes the sums and packs the weights.
    BEFORE = 16  # For each part of the rows, before its tiles.
    EACH_TILE = 17
    MERGE = 18  # Adds up the parts' own sums, if there are several parts.
    AFTER = 19  # Adds the sums over all rows, in the first part's scratch memory, to the outputs.


class Index(NamedTuple):
    """What a plan says of an index."""

    tensor: int
    options: int  # Its entries must stay below this, and below its count in the frame.
    target_bytes: int  # Of one row of all the tensors that it points into.
    width: int  # The rows are sorted by the index whose width times its bound is largest, unless that is 0.
    cuts_tiles: int  # 1 if it chooses matrices, so that a tile ends where it changes.


class Sum(NamedTuple):
    """What a plan says of an output to which several parts may add."""

    tensor: int
    through: int  # The number of the index that says where a row adds, or NONE if any row may add anywhere.
    has_rows: int  # 1 if the index chooses a row of the output, and 0 if the output is a weight gradient.
    size: int  # The bytes of that row, or of the whole gradient.
    options: int  # How many parts can keep their own sums in one buffer of that size.


def listed(frame: Pointer, which: Header, kind: type) -> Items:
    """One of the lists of the frame's plan."""
    plan = frame[FrameWord.PLAN].pointer()
    return read(plan + plan[which] * 8, list[kind])  # type: ignore[valid-type]


class Part(NamedTuple):
    """One thread's share of a table's work."""

    number: int
    parts: int  # Each table is split among its own number of parts.
    valid: int  # The rows of this tile. A command may end the tile early.

    @staticmethod
    def share(part: Fields, length: Int) -> tuple[Int, Int]:
        """Where a part's equal share of a length begins and ends."""
        return length * part.number // part.parts, length * (part.number + 1) // part.parts
