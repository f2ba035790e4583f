"""The entry point of every kernel: splits the rows among PyTorch's threads, and steps through a plan's tables.

A kernel is a few small compiled *routines*, and tables of *steps* that call them. A step is the routine's address,
the step's length in words, what it prefetches, and a *record* of sizes and offsets. Routines know no size that a
record can hold, so layers, and their derivatives, share most of their code.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple

from equifuse.backends.cpu.codegen.emit import Function, Int, Pointer, Variable
from equifuse.backends.cpu.codegen.records import read
from equifuse.backends.cpu.target import Tile

SCRATCH = -1  # Where a record names a tensor, this names the thread's own scratch memory.
WORK_PER_THREAD = 12_000  # Vector operations that take about as long as starting a thread on them.
_ROUTINE = "pppiip"  # The record, and the fields of a context from its scratch memory to its part.


class Prefetch(NamedTuple):
    """A step's share of the next tile: an offset from this tile's rows of a tensor, and a stride."""

    tensor: int = 0
    offset: int = 0
    stride: int = 0


STEP_WORDS = 2 + len(Prefetch())  # Before its record.


class Frame(IntEnum):
    """The words that describe one call.

    Two words for each tensor follow them: its address and its row stride in bytes. Then come the *extras* of
    :mod:`equifuse.backends.cpu.codegen.indices`, which are numbered like further tensors.
    """

    PLAN = 0
    ROWS = 1
    PARTS = 2
    DIVIDES = 3  # 1 if the only part may hand pieces of its large steps to other threads.
    WORKSPACE = 4
    TENSORS = 5


class Header(IntEnum):
    """The first words of a plan. Each of its tables begins with its number of steps."""

    PARALLEL_FOR = 0
    SCRATCH_BYTES = 1
    TOTAL_BYTES = 2  # Sums over rows lie first in each part's scratch memory.
    TILE_ROWS = 3
    GRAIN = 4  # Each part's rows are a multiple of this.
    PREPARE = 5  # Once, before anything else. It may refuse the call.
    BEFORE = 6  # Once for each part.
    EACH_TILE = 7
    MERGE = 8  # Once for each part, if there are several, when all have done their tiles.
    AFTER = 9  # Once, when the first part's scratch memory holds the sums over all rows.


class Part(IntEnum):
    """The words that describe one thread's share of a call. Steps may change them."""

    NUMBER = 0
    BEGIN = 1
    END = 2
    VALID = 3  # The rows of this tile.
    FIRST_OWNED = 4
    END_OWNED = 5
    REFUSAL = 6  # The driver's result: 0, or 1 + the number of an index that is out of range.


@dataclass(frozen=True)
class Context:
    """What a routine is called with.

    ``record`` and ``prefetch`` have named fields. In a last tile, lanes past the ``valid`` rows hold anything.
    """

    record: Any
    prefetch: Any
    scratch: Pointer
    frame: Pointer
    row: Int
    valid: Int
    part: Pointer
    pieces: Any = None  # The first and the end of those that a divisible routine is to run.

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

    def address(self, table: Int, row: Int | int = 0) -> Pointer:
        """An entry of the table of row addresses that lies at this offset of the scratch memory."""
        return (self.scratch + table)[row].pointer()

    def find(self, place: Any, row: Int | int = 0) -> Pointer:
        """Where a row of a :class:`Place` starts."""
        return self.address(place.table, row) + place.offset

    def rows_of(self, number: Int) -> Pointer:
        """The tile's first row in a tensor."""
        return self.frame[number * 2 + Frame.TENSORS].pointer() + self.row * self.row_stride(number)


class Prefetcher:
    def __init__(self, c: Context) -> None:
        # After the last tile there may be no memory, and each prefetch would search the page tables in vain.
        more, zero = (c.row + c.valid).compare("<", c.frame[Frame.ROWS]), c.row.f.integer(0)
        self.stride = more.select(c.prefetch.stride, 0, zero)
        self.cursor = Variable(c.rows_of(c.prefetch.tensor) + more.select(c.prefetch.offset, 0, zero))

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
    """What a step calls."""

    takes: ClassVar[type]  # The named tuple of its record.

    def define(self, module: Any, name: str, tile: Tile) -> None:
        f = Function(module, name, _ROUTINE, tile)
        self.emit(f, self.context(*f.args))
        f.finish()

    def context(self, record: Pointer, *rest: Any) -> Context:
        return Context(read(record, self.takes), read(record + -8 * len(Prefetch()), Prefetch), *rest)

    @abstractmethod
    def emit(self, f: Function, c: Context) -> None: ...

    def prefetches(self, record: Any, tile: Tile) -> int:
        """How many it issues on a full tile: about one in four cycles."""
        return 0


class Divisible(Routine):
    """A routine of independent *pieces*. Its results do not depend on which threads run them."""

    def define(self, module: Any, name: str, tile: Tile) -> None:
        f = Function(module, f"{name}_pieces", "iip", tile)
        begin, end, closure = f.args
        given = [closure[i].pointer() if letter == "p" else closure[i] for i, letter in enumerate(_ROUTINE)]
        self.emit(f, replace(self.context(*given), pieces=(begin, end)))
        run_pieces = f.finish()

        f = Function(module, name, _ROUTINE, tile)
        c, closure, zero = self.context(*f.args), f.words(len(_ROUTINE)), f.integer(0)
        for i, argument in enumerate(f.args):
            closure[i] = argument.address() if isinstance(argument, Pointer) else argument
        count, work = self.pieces(c)
        divided = c.frame[Frame.DIVIDES] * count * work
        with f.when(divided.compare("<", 2 * WORK_PER_THREAD)):
            Pointer(f, run_pieces.value).invoke(zero, count, closure)
        with f.when(divided.compare(">=", 2 * WORK_PER_THREAD)):
            parallel_for = c.frame[Frame.PLAN].pointer()[Header.PARALLEL_FOR].pointer()
            parallel_for.invoke(zero, count, f.integer(WORK_PER_THREAD) // work + 1, run_pieces, closure)
        f.finish()

    @abstractmethod
    def pieces(self, c: Context) -> tuple[Int, Int]:
        """Their number, and about how many vector operations one takes."""


@dataclass(frozen=True)
class Driver(Code):
    """Takes a frame. Each part has its own run of tiles and its own sums, added in order, so results repeat exactly."""

    def define(self, module: Any, name: str, tile: Tile) -> None:
        run_parts = _run_parts(Function(module, f"{name}_parts", "iip", tile))
        add_parts = _add_parts(Function(module, f"{name}_add", "iip", tile))
        merge_parts = _merge_parts(Function(module, f"{name}_merge", "iip", tile))
        f = Function(module, name, "p", tile, returns=True)
        (frame,) = f.args
        plan, parts, zero, one = frame[Frame.PLAN].pointer(), frame[Frame.PARTS], f.integer(0), f.integer(1)
        first = _new_part(f, frame, zero)
        _run_table(f, frame, Header.PREPARE, first, zero)
        with f.when(first[Part.REFUSAL].compare("==", 0)):
            with f.when(parts.compare("==", 1)):  # A forked process must not enter its parent's thread pool.
                Pointer(f, run_parts.value).invoke(zero, parts, frame)
            with f.when(parts.compare(">", 1)):
                parallel_for = plan[Header.PARALLEL_FOR].pointer()
                parallel_for.invoke(zero, parts, one, run_parts, frame)
                vectors = plan[Header.TOTAL_BYTES] // tile.target.vector_bytes
                parallel_for.invoke(zero, vectors, f.integer(_ADDS_PER_THREAD) // parts + 1, add_parts, frame)
                with f.when(plan[plan[Header.MERGE]].compare(">", 0)):
                    parallel_for.invoke(zero, parts, one, merge_parts, frame)
            _run_table(f, frame, Header.AFTER, first, zero)
        f.finish(first[Part.REFUSAL])


_ADDS_PER_THREAD = 4096  # Fewer vector additions take less time than handing them to another thread.


def _new_part(f: Function, frame: Pointer, number: Int) -> Pointer:
    """With an equal share of the rows."""
    rows, parts, plan = frame[Frame.ROWS], frame[Frame.PARTS], frame[Frame.PLAN].pointer()
    grain, part = plan[Header.GRAIN], f.words(len(Part))
    grains = (rows + grain - 1) // grain
    part[Part.NUMBER], part[Part.VALID], part[Part.REFUSAL] = number, plan[Header.TILE_ROWS], 0
    part[Part.BEGIN] = grains * number // parts * grain
    part[Part.END] = (grains * (number + 1) // parts * grain).intrinsic("smin", rows)
    return part


def _scratch(frame: Pointer, part: Pointer) -> Pointer:
    return frame[Frame.WORKSPACE].pointer() + part[Part.NUMBER] * frame[Frame.PLAN].pointer()[Header.SCRATCH_BYTES]


def _run_parts(f: Function) -> Pointer:
    begin, end, frame = f.args
    plan = frame[Frame.PLAN].pointer()
    for number in f.range(end, start=begin):
        part = _new_part(f, frame, number)
        _scratch(frame, part).clear(plan[Header.TOTAL_BYTES])
        _run_table(f, frame, Header.BEFORE, part, f.integer(0))
        for row in f.range(part[Part.END], start=part[Part.BEGIN], step=lambda: part[Part.VALID]):  # noqa: B023
            part[Part.VALID] = (part[Part.END] - row).intrinsic("smin", plan[Header.TILE_ROWS])
            _run_table(f, frame, Header.EACH_TILE, part, row)
    return f.finish()


def _merge_parts(f: Function) -> Pointer:
    begin, end, frame = f.args
    for number in f.range(end, start=begin):
        _run_table(f, frame, Header.MERGE, _new_part(f, frame, number), f.integer(0))
    return f.finish()


def _add_parts(f: Function) -> Pointer:
    begin, end, frame = f.args
    first, size = frame[Frame.WORKSPACE].pointer(), f.tile.target.vector_bytes
    for part in f.range(frame[Frame.PARTS], start=1):
        other = first + part * frame[Frame.PLAN].pointer()[Header.SCRATCH_BYTES]
        for offset in f.range(end * size, start=begin * size, step=size):
            (first + offset).store((first + offset).load() + (other + offset).load())
    return f.finish()


def _run_table(f: Function, frame: Pointer, which: Header, part: Pointer, row: Int) -> None:
    plan, scratch = frame[Frame.PLAN].pointer(), _scratch(frame, part)
    table = plan + plan[which] * 8
    cursor = Variable(table + 8)
    for _ in f.range(table[0]):
        step = cursor.get()
        cursor.set(step + step[1] * 8)
        step[0].pointer().invoke(step + 8 * STEP_WORDS, scratch, frame, row, part[Part.VALID], part)
