"""Writes the steps of matrix products: mixes, and weight gradients.

A weight gradient sums over rows, which lie in the lanes. So one operand is first *turned* into panels whose lanes
are copies, and the product adds into packed sums that are copied to the output when all rows are done.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from enum import Enum, auto
from itertools import groupby
from typing import Literal, NamedTuple

from equifuse.backends.cpu.driver import SCRATCH, Routine
from equifuse.backends.cpu.matmul import Matmul, blocks, encode
from equifuse.backends.cpu.matvec import Matvec
from equifuse.backends.cpu.moves import Copy, Turn
from equifuse.backends.cpu.steps import Matrix, Plan, Step
from equifuse.backends.cpu.target import Tile
from equifuse.backends.strips import Accumulation, Mixes, Strip
from equifuse.program.ops import Mix, Shared
from equifuse.program.program import Program
from equifuse.program.view import View


class _Term(NamedTuple):
    """``coefficient · a @ b``. Successive blocks of ``a`` lie ``advance`` bytes apart."""

    coefficient: float
    a: Matrix
    advance: int
    depth: int
    b: int


class Batch(Enum):
    """How many rows a plan is for, which decides how it reads the weights."""

    FEW = auto()  # Large matrices meet one row at a time.
    SOME = auto()  # Weights are read where they lie.
    MANY = auto()  # Each thread first copies the weights into the order in which they are read.


def other_routines(program: Program, plan: Plan) -> set[Routine]:
    """What the plans for few and for many rows call, besides the routines of this plan for some."""
    mixes = [routine for routine in plan.routines if isinstance(routine, Matmul) and not routine.over_rows]
    packed = {Copy(add=False, vectors=False), *(replace(routine, stride=plan.tile.itemsize) for routine in mixes)}
    return packed | matvecs(program, plan.tile)


def matvecs(program: Program, tile: Tile) -> set[Matvec]:
    return {routine for x in program.values if isinstance(x.op, Mix) and (routine := _matvec(x.op.matrix, tile))}


def _matvec(matrix: View, tile: Tile) -> Matvec | None:
    """The routine for a few rows, if the matrix has a dense axis and is large enough to pay for the copying."""
    if min(matrix.shape) < tile.lanes or matrix.size < 16 * tile.lanes**2 or 1 not in matrix.strides:
        return None
    return Matvec(dots=matrix.strides[1] != 1)


class Products:
    def __init__(self, plan: Plan, batch: Batch) -> None:
        self.plan, self.tile, self.batch = plan, plan.tile, batch
        self.packed: dict[tuple[View, int], int] = {}
        self.totals: dict[View, list[int]] = {}

    def mix(self, strip: Strip) -> None:
        assert isinstance(strip.op, Mixes)
        plan, tile = self.plan, self.tile
        later: list[Step] = []
        mixes = [
            (c, self._split(c, matrix, x, strip, later) if self.batch is Batch.FEW else matrix, x)
            for (c, matrix), x in zip(strip.op.terms, strip.args, strict=False)
        ]
        for start, height, count in blocks(strip.copies, tile.vectors, tile):
            terms = [
                _Term(c, *self._weights(matrix.T, start, height, count), matrix.shape[0], plan.line(x))
                for c, matrix, x in mixes
            ]
            addend = None
            for x in strip.args[len(terms) :]:
                if isinstance(x.op, Shared):
                    addend = plan.matrix(x.op.vector[start:, None])
                else:
                    addend = Matrix(SCRATCH, plan.line(x, start), tile.line, 0)
            self._multiply(plan.line(strip, start), height, count, tile.vectors, terms, addend, over_rows=False)
        plan.each_tile += later

    def prepare(self, accumulation: Accumulation) -> list[Hashable]:
        """Reserve the sums of a weight gradient. Returns the keys of the scratch buffers that it will use."""
        plan, tile, accumulation = self.plan, self.tile, self._oriented(accumulation)
        view = accumulation.matrix
        if view not in self.totals:
            self.totals[view] = []
            for first, vectors in self._panels(view.shape[1]):
                pitch, columns = vectors * tile.target.vector_bytes, min(tile.rows, view.shape[1] - first)
                sums = Matrix(SCRATCH, plan.scratch.reserve(view.shape[0] * pitch), pitch, tile.itemsize)
                self.totals[view].append(sums.offset)
                plan.after += self._add(plan.matrix(view[:, first:]), sums, view.shape[0], columns)
        return [(b, "turned") for _, _, b in accumulation.terms]

    def accumulate(self, accumulation: Accumulation) -> None:
        plan, tile, accumulation = self.plan, self.tile, self._oriented(accumulation)
        view, square = accumulation.matrix, tile.rows * tile.line
        turned = {b: self._turn(b) for _, _, b in accumulation.terms}
        for panel, ((_, vectors), sums) in enumerate(zip(self._panels(view.shape[1]), self.totals[view], strict=True)):
            pitch = vectors * tile.target.vector_bytes
            for start, height, count in blocks(view.shape[0], vectors, tile):
                terms = []
                for c, a, b in accumulation.terms:
                    lines = Matrix(SCRATCH, plan.line(a, start), tile.line, tile.itemsize)
                    terms.append(_Term(c, lines, height * tile.line, tile.rows, turned[b] + panel * square))
                y = sums + start * pitch
                self._multiply(y, height, count, vectors, terms, Matrix(SCRATCH, y, pitch, 0), over_rows=True)

    def _split(self, c: float, matrix: View, x: Strip, y: Strip, steps: list[Step]) -> View:
        """Add a step for as much of a mix as can go row by row. Returns the rows of the matrix that are left."""
        plan, tile = self.plan, self.tile
        if (routine := _matvec(matrix, tile)) is None:
            return matrix
        left = x.copies % tile.lanes if routine.dots else 0
        a, depth = plan.matrix(matrix[left:]), x.copies - left
        dense = plan.scratch.acquire(routine, (y.copies + depth) * tile.itemsize)
        plan.scratch.release(routine)
        record = [plan.line(y), plan.line(x, left), y.copies, depth, dense, dense + y.copies * tile.itemsize]
        steps.append(Step(routine, [*record, *a[:2], a.across if routine.dots else a.down, encode(c, tile)]))
        return replace(matrix, shape=(left, y.copies))

    def _multiply(
        self,
        y: int,
        height: int,
        count: int,
        vectors: int,
        terms: Sequence[_Term],
        addend: Matrix | None,
        over_rows: bool,
    ) -> None:
        """One step for each stride among the terms."""
        terms = sorted(terms, key=lambda term: (term.a.down, term.coefficient == 1, term.coefficient))
        for stride, members in groupby(terms, lambda term: term.a.down):
            group = list(members)
            kind: Literal["lines", "numbers"] | None = None
            if addend is not None:
                kind = "lines" if addend.tensor == SCRATCH else "numbers"
            record = [y, count, *(addend[:3] if addend else (SCRATCH, 0, 0)), len(group)]
            # The sum is rescaled between terms, so that the inner loop needs no coefficient.
            for term, following in zip(group, [*(term.coefficient for term in group[1:]), 1.0], strict=True):
                factor = encode(term.coefficient / following, self.tile)
                record += [*term.a[:2], term.advance, term.a.across, term.depth, term.b, factor]
                self.plan.work += height * count * vectors * term.depth
            self.plan.each_tile.append(Step(Matmul(height, vectors, stride, kind, over_rows), record))
            addend = Matrix(SCRATCH, y, vectors * self.tile.target.vector_bytes, 0)

    def _weights(self, view: View, start: int, height: int, count: int) -> tuple[Matrix, int]:
        """Some blocks of rows of a matrix, and the distance between them."""
        plan, depth, size = self.plan, view.shape[1], self.tile.itemsize
        if self.batch is not Batch.MANY:
            source = plan.matrix(view[start:])
            return source, height * source.down
        advance = height * depth * size
        if (view, start) not in self.packed:
            self.packed[view, start] = offset = plan.scratch.reserve(count * advance)
            for block in range(count):
                target = Matrix(SCRATCH, offset + block * advance, height * size, size)
                source = plan.matrix(view[start + block * height :].T)
                plan.before.append(Step(Copy(add=False, vectors=False), [depth, height, *target, *source]))
        return Matrix(SCRATCH, self.packed[view, start], size, height * size), advance

    def _oriented(self, accumulation: Accumulation) -> Accumulation:
        """A weight gradient, transposed if that wastes fewer lanes. Its second axis will lie in the lanes."""
        view, lanes = accumulation.matrix, self.tile.lanes

        def price(view: View) -> tuple[int, int]:
            return (view.shape[0] + 4) * -(-view.shape[1] // lanes), view.strides[1]  # Turning costs about four rows.

        if price(view) <= price(view.T):
            return accumulation
        return Accumulation(view.T, tuple((c, b, a) for c, a, b in accumulation.terms))

    def _panels(self, copies: int) -> list[tuple[int, int]]:
        """The first copy, and the width in vectors, of each panel of a turned strip."""
        tile = self.tile
        return [(first, min(tile.vectors, -(-(copies - first) // tile.lanes))) for first in range(0, copies, tile.rows)]

    def _turn(self, strip: Strip) -> int:
        plan, tile, panels = self.plan, self.tile, self._panels(strip.copies)
        fresh = (strip, "turned") not in plan.scratch.live
        start = plan.scratch.acquire((strip, "turned"), sum(vectors for _, vectors in panels) * tile.lanes * tile.line)
        for first, vectors in panels if fresh else ():
            plan.each_tile.append(Step(Turn(vectors), [plan.line(strip, first), start + first * tile.line]))
        return start

    def _add(self, target: Matrix, source: Matrix, height: int, width: int) -> list[Step]:
        """Whole vectors where both sides are dense, and single numbers for the rest."""
        size, vector = self.tile.itemsize, self.tile.target.vector_bytes
        whole = width // self.tile.lanes if target.across == source.across == size else 0
        done = whole * self.tile.lanes
        steps = []
        if whole:
            steps.append(Step(Copy(add=True, vectors=True), [height, whole, *target[:3], vector, *source[:3], vector]))
        if done < width:
            rest = [side._replace(offset=side.offset + done * size) for side in (target, source)]
            steps.append(Step(Copy(add=True, vectors=False), [height, width - done, *rest[0], *rest[1]]))
        return steps
