"""The elementwise loop with rows in the lanes: straight-line code, run for each copy of some strips."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from equifuse.backends.cpu.codegen.arithmetic import Body, Instruction, cost
from equifuse.backends.cpu.codegen.emit import Function, Int, Pointer, Real
from equifuse.backends.cpu.codegen.routines import Context, Prefetcher, Routine
from equifuse.backends.cpu.target import Tile

_SHORT = 32  # A body of up to this many operations handles a whole line at once, to share its address arithmetic.


@dataclass(frozen=True)
class Access:
    """How the loop finds copy ``u`` of an operand, from the words of its record that start at ``word``.

    * ``lines``: the first of consecutive lines.
    * ``line``: one line for all copies.
    * ``table``: where among the words a table begins that holds each copy's line.
    * ``numbers``: a tensor, an offset and a stride; the same number in every row.
    """

    mode: Literal["lines", "line", "table", "numbers"]
    word: int


class Looping(NamedTuple):
    copies: int
    words: list[int]  # Of the accesses.


@dataclass(frozen=True)
class Loop(Routine):
    """Runs straight-line code for each copy."""

    takes = Looping

    code: tuple[Instruction[Access], ...]

    def emit(self, f: Function, c: Context) -> None:
        size, ahead = f.tile.target.vector_bytes, Prefetcher(c)
        f.function.attributes.alignstack = size  # For the vectors that a long body spills.
        for copy in f.range(c.record.copies):
            ahead.fetch_if_any(self._prefetches(f.tile))
            if self._cost <= _SHORT:
                _Body(f, c, copy, 0, f.tile.vectors).emit(self.code)
            else:
                for offset in f.range(c.vectors * size, step=size):
                    _Body(f, c, copy, offset, 1).emit(self.code)

    def prefetches(self, record: Looping, tile: Tile) -> int:
        return record.copies * self._prefetches(tile)

    @property
    def _cost(self) -> int:
        return sum(cost(instruction.op) for instruction in self.code)

    def _prefetches(self, tile: Tile) -> int:
        """How many prefetches to issue for each copy. A longer burst would only queue."""
        return min((self._cost + 2 * len(self.code)) * tile.vectors // 8 + 1, 16)


class _Body(Body[Access]):
    """One copy. Each value is a list of the ``vectors`` that follow ``offset`` within the line."""

    def __init__(self, f: Function, c: Context, copy: Int, offset: Int | int, vectors: int) -> None:
        super().__init__(f, vectors)
        self.c, self.copy = c, copy
        self.anywhere = c.scratch + offset
        self.here = self.anywhere + copy * f.tile.line

    def addresses(self, access: Access) -> list[Pointer]:
        words = self.c.record.words
        word = words[access.word]
        if access.mode == "lines":
            line = self.here + word
        elif access.mode == "line":
            line = self.anywhere + word
        else:
            line = self.anywhere + words[word + self.copy]
        return [line, *(line + v * self.f.tile.target.vector_bytes for v in range(1, self.vectors))]

    def load(self, access: Access) -> list[Real]:
        if access.mode != "numbers":
            return [address.load() for address in self.addresses(access)]
        tensor, offset, stride = (self.c.record.words[access.word + k] for k in range(3))
        return [(self.c.tensor(tensor) + (offset + self.copy * stride)).splat()] * self.vectors

    def store(self, access: Access, values: list[Real], add: bool) -> None:
        for address, x in zip(self.addresses(access), values, strict=True):
            address.store(address.load() + x if add else x)
