"""*Routines*: the small compiled functions that a kernel is made of.

A plan's tables hold *commands* that call them. A command has the routine's address, and a *record* of sizes and
offsets. Routines know no size that a record can hold, so layers, and their derivatives, share most of their code.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from llvmlite import ir

from equifuse.backends.cpu.codegen import team
from equifuse.backends.cpu.codegen.emit import Function, Int, Pointer, Variable
from equifuse.backends.cpu.codegen.frames import SCRATCH, FrameWord, Part, tensor_word
from equifuse.backends.cpu.codegen.records import Fields, Record, read, size_of
from equifuse.backends.cpu.target import Tile

_SIGNATURE = "pppiip"  # The record, and the fields of a context from its scratch memory to its part.


class Prefetch(NamedTuple):
    """A command's share of the next tile: an offset from this tile's rows of a tensor, and a stride."""

    tensor: int = 0
    offset: int = 0
    stride: int = 0


class Head(NamedTuple):
    """The words of a command that come before its record."""

    routine: int
    words: int  # Its whole length.
    turn: int  # If it is not NONE, the parts take turns, and only the one whose turn this is runs the command.
    prefetch: Prefetch


@dataclass(frozen=True)
class Context:
    """What a routine is called with.

    Lanes past the ``valid`` rows hold anything.
    """

    record: Fields  # Of the type that the routine takes.
    prefetch: Fields  # A Prefetch.
    scratch: Pointer  # The scratch memory of this thread's part.
    frame: Pointer
    row: Int  # The tile's first row.
    valid: Int  # The tile's number of rows.
    part: Fields  # A Part.
    slices: tuple[Int, ...] = ()  # The first and the end of those that a divisible routine is to run.

    @property
    def vectors(self) -> Int:
        """How many vectors of a line hold valid rows."""
        lanes = self.valid.f.tile.lanes
        return (self.valid + (lanes - 1)) // lanes

    def tensor(self, number: Int) -> Pointer:
        """The address of an argument or output, of the scratch memory, or of the packed weights."""
        address = self.frame[tensor_word(number)]
        return number.compare("==", SCRATCH).select(self.scratch.address(), address, address).pointer()

    def row_stride(self, number: Int) -> Int:
        return self.frame[tensor_word(number) + 1]

    def address(self, table: Int, row: Int | int = 0) -> Pointer:
        """An entry of the table of row addresses that lies at this offset of the scratch memory."""
        return (self.scratch + table)[row].pointer()

    def find(self, place: Fields, row: Int | int = 0) -> Pointer:
        """Where a row of a :class:`Place` starts."""
        return self.address(place.table, row) + place.offset

    def rows_of(self, number: Int) -> Pointer:
        """The tile's first row in a tensor."""
        return self.frame[tensor_word(number)].pointer() + self.row * self.row_stride(number)


class Prefetcher:
    """Emits the prefetches of a command's share of the next tile, a few at a time."""

    def __init__(self, c: Context) -> None:
        # After the last tile there may be no memory, and each prefetch would search the page tables in vain.
        more = (c.row + c.valid).compare("<", c.frame[FrameWord.ROWS])
        zero = c.row.f.integer(0)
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
    """Hashable data that says everything about some compiled code but its tile."""

    @abstractmethod
    def define(self, module: ir.Module, name: str, tile: Tile) -> None:
        """Add a function of this name to the module."""


class Routine(Code):
    """What a command calls."""

    takes: ClassVar[type]  # The named tuple of its record.

    def define(self, module: ir.Module, name: str, tile: Tile) -> None:
        f = Function(module, name, _SIGNATURE, tile)
        self.emit(f, self.context(*f.args))
        f.finish()

    def context(
        self, record: Pointer, scratch: Pointer, frame: Pointer, row: Int, valid: Int, part: Pointer
    ) -> Context:
        prefetch = read(record + -size_of(Head), Head).prefetch
        return Context(read(record, self.takes), prefetch, scratch, frame, row, valid, read(part, Part))

    @abstractmethod
    def emit(self, f: Function, c: Context) -> None:
        """Write the routine's body into ``f``."""

    def prefetches(self, record: Record, tile: Tile) -> int:
        """How many prefetches it can issue on a full tile: about one in four cycles."""
        return 0

    def work(self, record: Record) -> int:
        """About how many vector operations it takes, if it runs once in a call and not for each tile."""
        return 0


class Divisible(Routine):
    """A routine whose work falls into independent *slices*, which idle threads may take in a call of one tile.

    Its results do not depend on which threads run them.
    """

    def define(self, module: ir.Module, name: str, tile: Tile) -> None:
        # Two functions: one runs a range of slices, and the routine itself hands it its arguments in a closure.
        f = Function(module, f"{name}_slices", "iip", tile)
        begin, end, closure = f.args
        given = [closure[i].pointer() if letter == "p" else closure[i] for i, letter in enumerate(_SIGNATURE)]
        self.emit(f, replace(self.context(*given), slices=(begin, end)))
        run_slices = f.finish()

        f = Function(module, name, _SIGNATURE, tile)
        c, closure = self.context(*f.args), f.words(len(_SIGNATURE))
        for i, argument in enumerate(f.args):
            closure[i] = argument.address() if isinstance(argument, Pointer) else argument
        count, work = self.slices(c)
        threads = c.frame[FrameWord.TEAM].pointer()
        grain = Variable(count)
        with f.when(c.frame[FrameWord.DIVIDES].compare("!=", 0)):
            grain.set(count // team.threads_for(threads, count * work))
        team.parallel(threads, count, grain.get(), run_slices, closure)
        f.finish()

    @abstractmethod
    def slices(self, c: Context) -> tuple[Int, Int]:
        """The number of slices, and about how many vector operations one takes."""
