"""Writes the steps of mixes."""

from __future__ import annotations

from dataclasses import replace
from enum import Enum, auto

from equifuse.backends.cpu.codegen.driver import SCRATCH, Routine
from equifuse.backends.cpu.codegen.matmul import Matmul, blocks, encode
from equifuse.backends.cpu.codegen.matvec import Matvec
from equifuse.backends.cpu.codegen.moves import Copy
from equifuse.backends.cpu.planning.plan import Matrix, Plan, Step
from equifuse.backends.cpu.planning.rows.products import Term, multiply
from equifuse.backends.cpu.target import Tile
from equifuse.backends.strips import Mixes, Strip
from equifuse.program.ops import Mix, Shared
from equifuse.program.program import Program
from equifuse.program.view import View


class Batch(Enum):
    """How many rows a plan is for, which decides how it reads the weights."""

    FEW = auto()  # Large matrices meet one row at a time.
    SOME = auto()  # Weights are read where they lie.
    MANY = auto()  # Each thread first copies the weights into the order in which they are read.


def other_routines(program: Program, plan: Plan) -> set[Routine]:
    """What the plans for few and for many rows call, besides the routines of this plan for some."""
    mixes = [routine for routine in plan.routines if isinstance(routine, Matmul) and not routine.over_rows]
    packed = {Copy(add=False, elements="numbers"), *(replace(routine, stride=plan.tile.itemsize) for routine in mixes)}
    return packed | matvecs(program, plan.tile)


def matvecs(program: Program, tile: Tile) -> set[Matvec]:
    return {routine for x in program.values if isinstance(x.op, Mix) and (routine := _matvec(x.op.matrix, tile))}


def _matvec(matrix: View, tile: Tile) -> Matvec | None:
    """The routine for a few rows, if the matrix has a dense axis and is large enough to pay for the copying."""
    if min(matrix.shape) < tile.lanes or matrix.size < 16 * tile.lanes**2 or 1 not in matrix.strides:
        return None
    return Matvec(dots=matrix.strides[1] != 1)


class MixPlanner:
    def __init__(self, plan: Plan, batch: Batch) -> None:
        self.plan, self.tile, self.batch = plan, plan.tile, batch
        self.packed: dict[tuple[View, int], int] = {}

    def add(self, strip: Strip) -> None:
        assert isinstance(strip.op, Mixes)
        plan, tile = self.plan, self.tile
        later: list[Step] = []
        mixes = [
            (c, self._split(c, matrix, x, strip, later) if self.batch is Batch.FEW else matrix, x)
            for (c, matrix), x in zip(strip.op.terms, strip.args, strict=False)
        ]
        for start, height, count in blocks(strip.copies, tile.vectors, tile):
            terms = [
                Term(c, *self._weights(matrix.T, start, height, count), matrix.shape[0], plan.line(x))
                for c, matrix, x in mixes
            ]
            addend = None
            for x in strip.args[len(terms) :]:
                if isinstance(x.op, Shared):
                    addend = plan.matrix(x.op.vector[start:, None])
                else:
                    addend = Matrix(SCRATCH, plan.line(x, start), tile.line, 0)
            multiply(plan, plan.line(strip, start), height, count, tile.vectors, terms, addend, over_rows=False)
        plan.each_tile += later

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
                plan.before.append(Step(Copy(add=False, elements="numbers"), [depth, height, *target, *source]))
        return Matrix(SCRATCH, self.packed[view, start], size, height * size), advance
