"""The body of an elementwise loop. Each kind of loop says how its operands are loaded and stored."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Generic, TypeVar

from equifuse.backends.cpu.codegen.emit import Function, Real
from equifuse.backends.cpu.codegen.mathlib import FUNCTIONS
from equifuse.backends.strips import Polynomial
from equifuse.program.ops import Map

_CHAINS = 8  # Independent sums in flight: two multiply-add units, times four cycles of latency.

A = TypeVar("A")  # How a loop finds an operand in memory.


@dataclass(frozen=True)
class Instruction(Generic[A]):
    """Computes from earlier instructions, given by position, and from memory. May store or add its result."""

    op: Polynomial | Map
    operands: tuple[int | A, ...]
    store: A | None
    add: bool


def cost(op: Polynomial | Map) -> int:
    """About how many vector operations it takes."""
    if isinstance(op, Polynomial):
        return len(op.terms)
    return 2 if op.function in ("where", "absolute") else 16


def is_long(op: object) -> bool:
    """Whether this is a sum whose chain of additions is worth interleaving with others."""
    return isinstance(op, Polynomial) and len(op.terms) > 3


class Body(ABC, Generic[A]):
    """One iteration, in which each value is a list of ``vectors`` vectors."""

    def __init__(self, f: Function, vectors: int) -> None:
        self.f, self.vectors = f, vectors
        self.results: dict[int, list[Real]] = {}
        self.loaded: dict[A, list[Real]] = {}

    @abstractmethod
    def load(self, access: A) -> list[Real]: ...

    @abstractmethod
    def store(self, access: A, values: list[Real], add: bool) -> None: ...

    def emit(self, code: Sequence[Instruction[A]]) -> None:
        """Emit the instructions in order, with the terms of neighbouring long sums interleaved."""
        for batch in _batches(code):
            computations = [self.compute(position, code[position]) for position in batch]
            for _ in zip_longest(*computations):  # Each round emits one more term of each sum.
                pass
            for position in batch:
                if (access := code[position].store) is not None:
                    self.store(access, self.results[position], code[position].add)
            if len(self.loaded) * self.vectors > self.f.tile.target.registers // 2:
                self.loaded.clear()  # Loading again is cheaper than spilling.

    def get(self, operand: int | A) -> list[Real]:
        if isinstance(operand, int):
            return self.results[operand]
        if operand not in self.loaded:
            self.loaded[operand] = self.load(operand)
        return self.loaded[operand]

    def compute(self, position: int, instruction: Instruction[A]) -> Iterator[None]:
        """Emit one instruction. It pauses after each term, so that the sums of a batch can take turns."""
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
                term = self._product([self.get(operands[i]) for i in factors], abs(c))
                partial = _accumulate(partial, term, subtract=c < 0)
                yield
            assert partial is not None
            if magnitude != 1:
                partial = [x * magnitude for x in partial]
            total = _accumulate(total, partial, subtract=False)
        self.results[position] = total or [self.f.constant(0)] * self.vectors

    def _product(self, factors: list[list[Real]], constant: float) -> list[Real]:
        """The product of one or two factors, or the constant if there are none."""
        if not factors:
            return [self.f.constant(constant)] * self.vectors
        if len(factors) == 1:
            return factors[0]
        return [a * b for a, b in zip(*factors, strict=True)]


def _accumulate(total: list[Real] | None, term: list[Real], subtract: bool) -> list[Real]:
    if total is None:
        return [-x for x in term] if subtract else term
    return [a - b if subtract else a + b for a, b in zip(total, term, strict=True)]


def _batches(code: Sequence[Instruction[A]]) -> Iterator[list[int]]:
    """Runs of long sums that do not depend on each other. Every other instruction stands alone."""
    batch: list[int] = []
    for position, instruction in enumerate(code):
        long = is_long(instruction.op)
        needs_batch = any(operand in batch for operand in instruction.operands)
        if batch and (not long or len(batch) == _CHAINS or needs_batch):
            yield batch
            batch = []
        if long:
            batch.append(position)
        else:
            yield [position]
    if batch:
        yield batch
