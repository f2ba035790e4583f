"""The elementwise loop: straight-line code, run for each copy of some strips."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal

from equifuse.backends.cpu.codegen.driver import Context, Prefetcher, Routine
from equifuse.backends.cpu.codegen.emit import Function, Int, Pointer, Real
from equifuse.backends.cpu.codegen.mathlib import FUNCTIONS
from equifuse.backends.cpu.target import Tile
from equifuse.backends.strips import Polynomial
from equifuse.program.ops import Map


@dataclass(frozen=True)
class Access:
    """How the loop finds copy ``u`` of an operand, from the words of its record that start at ``word``.

    * ``lines``: the first of consecutive lines.
    * ``line``: one line for all copies.
    * ``table``: where in the record a table begins that holds each copy's line.
    * ``numbers``: a tensor, an offset and a stride; the same number in every row.
    """

    mode: Literal["lines", "line", "table", "numbers"]
    word: int


@dataclass(frozen=True)
class Instruction:
    """Computes from earlier instructions, given by position, and from memory. May store or add its result."""

    op: Polynomial | Map
    operands: tuple[int | Access, ...]
    store: Access | None
    add: bool


@dataclass(frozen=True)
class Loop(Routine):
    """Record: the number of copies, then the words of the accesses."""

    code: tuple[Instruction, ...]

    def emit(self, f: Function, c: Context) -> None:
        size, ahead = f.tile.target.vector_bytes, Prefetcher(c)
        for copy in f.range(c.record[0]):
            ahead.fetch_if_any(self._prefetches(f.tile))
            if self._cost <= _SHORT:
                _Body(f, c, copy, 0, f.tile.vectors).emit(self.code)
            else:
                for offset in f.range(c.vectors * size, step=size):
                    _Body(f, c, copy, offset, 1).emit(self.code)

    def prefetches(self, record: Sequence[int], tile: Tile) -> int:
        return record[0] * self._prefetches(tile)

    @property
    def _cost(self) -> int:
        return sum(cost(instruction.op) for instruction in self.code)

    def _prefetches(self, tile: Tile) -> int:
        """For each copy. A longer burst would only queue."""
        return min((self._cost + 2 * len(self.code)) * tile.vectors // 8 + 1, 16)


_SHORT = 32  # A body of up to this many operations handles a whole line at once, to share its address arithmetic.
_CHAINS = 8  # Independent sums in flight: two multiply-add units, times four cycles of latency.


def cost(op: Polynomial | Map) -> int:
    """Roughly, the vector operations."""
    if isinstance(op, Polynomial):
        return len(op.terms)
    return 2 if op.function in ("where", "absolute") else 16


def is_long(op: object) -> bool:
    """Whether this is a sum whose chain of additions is worth interleaving with others."""
    return isinstance(op, Polynomial) and len(op.terms) > 3


class _Body:
    """One copy. Each value is a list of the ``vectors`` that follow ``offset`` within the line."""

    def __init__(self, f: Function, c: Context, copy: Int, offset: Int | int, vectors: int) -> None:
        self.f, self.c, self.copy, self.vectors = f, c, copy, vectors
        self.anywhere = c.scratch + offset
        self.here = self.anywhere + copy * f.tile.line
        self.results: dict[int, list[Real]] = {}
        self.loaded: dict[Access, list[Real]] = {}

    def emit(self, code: Sequence[Instruction]) -> None:
        for batch in _batches(code):
            for _ in zip_longest(*(self.compute(position, code[position]) for position in batch)):
                pass
            for position in batch:
                self.store(code[position], self.results[position])
            if len(self.loaded) * self.vectors > self.f.tile.target.registers // 2:
                self.loaded.clear()  # Loading again is cheaper than spilling.

    def addresses(self, access: Access) -> list[Pointer]:
        record, word = self.c.record, self.c.record[access.word]
        if access.mode == "lines":
            line = self.here + word
        else:
            line = self.anywhere + (word if access.mode == "line" else record[word + self.copy])
        return [line, *(line + v * self.f.tile.target.vector_bytes for v in range(1, self.vectors))]

    def get(self, operand: int | Access) -> list[Real]:
        if isinstance(operand, int):
            return self.results[operand]
        if operand not in self.loaded:
            if operand.mode == "numbers":
                tensor, offset, stride = (self.c.record[operand.word + k] for k in range(3))
                number = (self.c.tensor(tensor) + (offset + self.copy * stride)).splat()
                self.loaded[operand] = [number] * self.vectors
            else:
                self.loaded[operand] = [address.load() for address in self.addresses(operand)]
        return self.loaded[operand]

    def store(self, instruction: Instruction, values: list[Real]) -> None:
        if instruction.store is not None:
            for address, x in zip(self.addresses(instruction.store), values, strict=True):
                address.store(address.load() + x if instruction.add else x)

    def compute(self, position: int, instruction: Instruction) -> Iterator[None]:
        """Pauses after each term, so that the sums of a batch interleave."""
        op, operands = instruction.op, instruction.operands
        if isinstance(op, Map):
            self.results[position] = list(map(FUNCTIONS[op.function], *map(self.get, operands)))
            return
        # Terms whose coefficients differ only in sign share one multiplication by the coefficient.
        groups: dict[float, list[tuple[float, tuple[int, ...]]]] = defaultdict(list)
        for c, factors in sorted(op.terms, key=lambda term: len(term[1])):
            groups[abs(c) if factors else 1.0].append((c, factors))
        total: list[Real] | None = None
        for magnitude in sorted(groups, key=lambda magnitude: magnitude != 1):
            partial: list[Real] | None = None
            for c, factors in groups[magnitude]:
                values = [self.get(operands[i]) for i in factors] or [[self.f.constant(abs(c))] * self.vectors]
                term = values[0] if len(values) == 1 else list(map(Real.__mul__, *values))
                partial = _accumulate(partial, term, c < 0)
                yield
            assert partial is not None
            total = _accumulate(total, partial if magnitude == 1 else [x * magnitude for x in partial], False)
        self.results[position] = total or [self.f.constant(0)] * self.vectors


def _accumulate(total: list[Real] | None, term: list[Real], subtract: bool) -> list[Real]:
    if total is None:
        return [-x for x in term] if subtract else term
    operation: Callable[[Real, Real], Real] = Real.__sub__ if subtract else Real.__add__
    return list(map(operation, total, term))


def _batches(code: Sequence[Instruction]) -> Iterator[list[int]]:
    """Runs of long sums that do not depend on each other. Every other instruction stands alone."""
    batch: list[int] = []
    for position, instruction in enumerate(code):
        long = is_long(instruction.op)
        if batch and (not long or len(batch) == _CHAINS or any(operand in batch for operand in instruction.operands)):
            yield batch
            batch = []
        if long:
            batch.append(position)
        else:
            yield [position]
    if batch:
        yield batch
