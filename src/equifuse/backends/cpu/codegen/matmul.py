"""The matrix product with rows in the lanes, behind both mixes and weight gradients."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from equifuse.backends.cpu.codegen.emit import Function, Int, Real, Variable
from equifuse.backends.cpu.codegen.frames import CACHE_LINE
from equifuse.backends.cpu.codegen.records import Fields, Matrix
from equifuse.backends.cpu.codegen.routines import Context, Prefetcher, Routine
from equifuse.backends.cpu.target import Tile

_Sums = list[list[Variable[Real]]]  # The accumulators of a block, row by row.


class Factors(NamedTuple):
    """One ``a @ b``. Successive blocks of ``a`` lie ``advance`` bytes apart."""

    a: Matrix
    advance: int
    depth: int
    b: int
    rescale: float  # Multiplies everything so far.


class Multiplication(NamedTuple):
    y: int
    blocks: int
    addend: Matrix
    terms: list[Factors]


@dataclass(frozen=True)
class Matmul(Routine):
    """``y[j, :] = addend[j] + Σ_terms c Σ_k a[j, k] b[k, :]``, in blocks of ``height × vectors`` accumulators.

    ``y`` and ``b`` are dense, ``vectors`` wide; the numbers of ``a`` are broadcast, ``stride`` bytes apart in ``j``.
    The addend is shaped like ``y``, or is one number for each ``j``. With ``over_rows``, ``k`` counts the tile's
    valid rows; otherwise the rows lie in the lanes.
    """

    takes = Multiplication

    height: int
    vectors: int
    stride: int
    addend: Literal["lines", "numbers"] | None
    over_rows: bool

    def emit(self, f: Function, c: Context) -> None:
        if self.over_rows:
            self._blocks(f, c, self.vectors)
            return
        with f.when(c.vectors.compare(">", 1)):
            self._blocks(f, c, self.vectors)
        with f.when(c.vectors.compare("==", 1)):
            self._blocks(f, c, 1)

    def prefetches(self, record: Multiplication, tile: Tile) -> int:
        return _prefetches(tile) * record.blocks * sum(term.depth for term in record.terms)

    def _blocks(self, f: Function, c: Context, vectors: int) -> None:
        """Emit the loop over the blocks, of which only the first ``vectors`` vectors are computed."""
        ahead = Prefetcher(c)
        for block in f.range(c.record.blocks):
            sums = [[Variable(f.constant(0)) for _ in range(vectors)] for _ in range(self.height)]
            for term in c.record.terms:
                self._add_term(f, c, block, term, sums, ahead)
            self._store(f, c, block, sums)

    def _add_term(self, f: Function, c: Context, block: Int, term: Fields, sums: _Sums, ahead: Prefetcher) -> None:
        size = f.tile.target.vector_bytes
        pitch = self.vectors * size
        a = Variable(c.tensor(term.a.tensor) + (term.a.offset + block * term.advance))
        step = term.a.across
        depth = c.valid if self.over_rows else term.depth
        b = c.scratch + term.b
        for k in f.range(depth):
            line = [(b + (k * pitch + v * size)).load() for v in range(len(sums[0]))]
            for j, row in enumerate(sums):
                weight = (a.get() + j * self.stride).splat()
                for total, x in zip(row, line, strict=True):
                    total.set(total.get() + weight * x)
            a.set(a.get() + step)
            ahead.fetch(_prefetches(f.tile))
        factor = term.rescale
        with f.when(factor.lane(0).differs(1.0)):
            for row in sums:
                for total in row:
                    total.set(total.get() * factor)

    def _store(self, f: Function, c: Context, block: Int, sums: _Sums) -> None:
        """Write a block's sums, plus the addend, to ``y``."""
        size = f.tile.target.vector_bytes
        pitch = self.vectors * size
        y = c.scratch + (c.record.y + block * (self.height * pitch))
        step = c.record.addend.down
        addend = c.tensor(c.record.addend.tensor) + (c.record.addend.offset + block * self.height * step)
        for j, row in enumerate(sums):
            for v, total in enumerate(row):
                x = total.get()
                if self.addend == "lines":
                    x += (addend + (j * pitch + v * size)).load()
                elif self.addend == "numbers":
                    x += (addend + step * j).splat()
                (y + (j * pitch + v * size)).store(x)


def _prefetches(tile: Tile) -> int:
    """How many prefetches one turn of the inner loop issues: as many as the cache lines that it reads of ``b``."""
    return math.ceil(tile.line / CACHE_LINE)


def blocks(length: int, vectors: int, tile: Tile) -> list[tuple[int, int, int]]:
    """Splits ``length`` into runs ``(start, height, count)`` of blocks that fit the registers, as evenly as can be."""
    # A quarter of the registers hold operands. Past 16 rows, a block only makes the code longer.
    tallest = min(tile.target.registers * 3 // 4 // vectors, 16)
    # Two thirds of the tallest block still hide the latency, and one height means one routine.
    for height in range(tallest, 2 * tallest // 3 - 1, -1):
        if length % height == 0 and height * vectors >= 10:
            return [(0, height, length // height)]
    count = math.ceil(length / tallest)
    height, taller = divmod(length, count)  # This many blocks get one more row.
    runs = [(0, height + 1, taller), ((height + 1) * taller, height, count - taller)]
    return [run for run in runs if run[2]]
