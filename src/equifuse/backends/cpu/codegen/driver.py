"""The entry point of every kernel: splits the rows among PyTorch's threads, and steps through a plan's tables.

A kernel is a few small compiled *routines*, and tables of *steps* that call them. A step is the routine's address,
the step's length in words, what it prefetches, and a *record* of sizes and offsets. Routines know no size that a
record can hold, so layers, and their derivatives, share most of their code.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from equifuse.backends.cpu.codegen.emit import Function, Int, Pointer, Variable
from equifuse.backends.cpu.target import Tile

SCRATCH = -1  # Where a record names a tensor, this names the thread's own scratch memory.
STEP_WORDS = 5  # Before its record.


class Frame(IntEnum):
    """The words that describe one call. Each tensor's address and row stride in bytes follow them."""

    PLAN = 0
    ROWS = 1
    PARTS = 2
    WORKSPACE = 3
    TENSORS = 4


class Header(IntEnum):
    """The first words of a plan. Each of its three tables begins with its number of steps."""

    PARALLEL_FOR = 0
    SCRATCH_BYTES = 1
    TOTAL_BYTES = 2  # Sums over rows lie first in each part's scratch memory.
    BEFORE = 3  # Once for each part.
    EACH_TILE = 4
    AFTER = 5  # Once, when the first part's scratch memory holds the sums over all rows.


@dataclass(frozen=True)
class Context:
    """What a routine is called with.

    In a last tile, lanes past the ``valid`` rows hold anything.
    """

    record: Pointer
    scratch: Pointer
    frame: Pointer
    row: Int
    valid: Int

    @property
    def vectors(self) -> Int:
        """How many vectors of a line hold valid rows."""
        lanes = self.valid.f.tile.lanes
        return (self.valid + (lanes - 1)) // lanes

    def tensor(self, number: Int) -> Pointer:
        address = self.frame[number * 2 + Frame.TENSORS]
        return number.compare("==", SCRATCH).select(self.scratch.address(), address, address).pointer()

    def row_stride(self, number: Int) -> Int:
        return self.frame[number * 2 + (Frame.TENSORS + 1)]

    def rows_of(self, number: Int) -> Pointer:
        """The tile's first row in a tensor."""
        return self.frame[number * 2 + Frame.TENSORS].pointer() + self.row * self.row_stride(number)


class Prefetcher:
    """A step's share of the next tile. Its three words are a tensor, an offset from this tile's rows, and a stride."""

    def __init__(self, c: Context) -> None:
        # After the last tile there may be no memory, and each prefetch would search the page tables in vain.
        more, zero = (c.row + c.valid).compare("<", c.frame[Frame.ROWS]), c.row.f.integer(0)
        self.stride = more.select(c.record[-1], 0, zero)
        self.cursor = Variable(c.rows_of(c.record[-3]) + more.select(c.record[-2], 0, zero))

    def fetch(self, count: int) -> None:
        for _ in range(count):
            self.cursor.get().prefetch()
            self.cursor.set(self.cursor.get() + self.stride)

    def fetch_if_any(self, count: int) -> None:
        with self.stride.f.when(self.stride.compare("!=", 0)):
            self.fetch(count)


class Code(ABC):
    """Hashable data that says everything about a piece of compiled code but its tile."""

    @abstractmethod
    def define(self, module: Any, name: str, tile: Tile) -> None: ...


class Routine(Code):
    """What a step calls. Each subclass documents its record."""

    def define(self, module: Any, name: str, tile: Tile) -> None:
        f = Function(module, name, "pppii", tile)
        self.emit(f, Context(*f.args))
        f.finish()

    @abstractmethod
    def emit(self, f: Function, c: Context) -> None: ...

    def prefetches(self, record: Sequence[int], tile: Tile) -> int:
        """How many it issues on a full tile: about one in four cycles."""
        return 0


@dataclass(frozen=True)
class Driver(Code):
    """Takes a frame. Each part has its own run of tiles and its own sums, added in order, so results repeat exactly."""

    def define(self, module: Any, name: str, tile: Tile) -> None:
        run_parts = _run_parts(Function(module, f"{name}_parts", "iip", tile))
        add_parts = _add_parts(Function(module, f"{name}_add", "iip", tile))
        f = Function(module, name, "p", tile)
        (frame,) = f.args
        plan, parts, zero = frame[Frame.PLAN].pointer(), frame[Frame.PARTS], f.integer(0)
        with f.when(parts.compare("==", 1)):  # A forked process must not enter its parent's thread pool.
            Pointer(f, run_parts.value).invoke(zero, parts, frame)
        with f.when(parts.compare(">", 1)):
            parallel_for = plan[Header.PARALLEL_FOR].pointer()
            parallel_for.invoke(zero, parts, f.integer(1), run_parts, frame)
            vectors = plan[Header.TOTAL_BYTES] // tile.target.vector_bytes
            parallel_for.invoke(zero, vectors, f.integer(_ADDS_PER_THREAD) // parts + 1, add_parts, frame)
        _run_table(f, frame, Header.AFTER, frame[Frame.WORKSPACE].pointer(), zero, zero)
        f.finish()


_ADDS_PER_THREAD = 4096  # Fewer vector additions take less time than handing them to another thread.


def _run_parts(f: Function) -> Pointer:
    begin, end, frame = f.args
    plan, rows, parts = frame[Frame.PLAN].pointer(), frame[Frame.ROWS], frame[Frame.PARTS]
    tiles = (rows + (f.tile.rows - 1)) // f.tile.rows
    for part in f.range(end, start=begin):
        scratch = frame[Frame.WORKSPACE].pointer() + part * plan[Header.SCRATCH_BYTES]
        scratch.clear(plan[Header.TOTAL_BYTES])
        _run_table(f, frame, Header.BEFORE, scratch, rows, rows)
        for tile in f.range(tiles * (part + 1) // parts, start=tiles * part // parts):
            row = tile * f.tile.rows
            _run_table(f, frame, Header.EACH_TILE, scratch, row, (rows - row).intrinsic("smin", f.tile.rows))
    return f.finish()


def _add_parts(f: Function) -> Pointer:
    begin, end, frame = f.args
    first, size = frame[Frame.WORKSPACE].pointer(), f.tile.target.vector_bytes
    for part in f.range(frame[Frame.PARTS], start=1):
        other = first + part * frame[Frame.PLAN].pointer()[Header.SCRATCH_BYTES]
        for offset in f.range(end * size, start=begin * size, step=size):
            (first + offset).store((first + offset).load() + (other + offset).load())
    return f.finish()


def _run_table(f: Function, frame: Pointer, which: Header, scratch: Pointer, row: Int, valid: Int) -> None:
    plan = frame[Frame.PLAN].pointer()
    table = plan + plan[which] * 8
    cursor = Variable(table + 8)
    for _ in f.range(table[0]):
        step = cursor.get()
        cursor.set(step + step[1] * 8)
        step[0].pointer().invoke(step + 8 * STEP_WORDS, scratch, frame, row, valid)
