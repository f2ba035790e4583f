"""Which planner suits a program, from an estimate of the vector operations that each would run for one row."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum
from functools import cached_property

from equifuse.backends.cpu.codegen.arithmetic import cost
from equifuse.backends.cpu.target import Tile
from equifuse.program.ops import Map, Mix, Positions, Product, Project, Put, Read, Shared, Sum, Take, progression
from equifuse.program.program import Program, Total
from equifuse.program.value import Value
from equifuse.program.view import View

_TRANSPOSE = 8  # For each vector that enters or leaves a tile with rows in the lanes. Twice that without prefetching.
_PICK = 4  # For a number that is moved on its own.
_LONG_PICK = 512  # From this many on, the rows of a tile evict each other, and a number takes four times as long.
_MARGIN = 1.1  # Only rows in the lanes are prefetched, so they win a close race.
CACHED_WEIGHTS = 1 << 20  # Bytes. This many leave the second-level cache before the next tile reads them,
_STREAMING = 1.4  # which slows the products of short tiles by about this much.
_WIDE_MATRIX = 128 << 10  # Bytes. Its gradient takes longer to zero and add up in scratch memory
_SOME_VECTORS = 12  # than its products with this many vectors of rows can hide.


class Lanes(Enum):
    """What lies in the vector lanes."""

    ROWS = "rows"
    CHANNELS = "channels"


class Costs:
    def __init__(self, program: Program, tile: Tile) -> None:
        self.program, self.tile = program, tile

    def cheaper(self, rows: int) -> Lanes:
        if self.program.options:  # Rows that lie in the lanes must share their weights.
            return Lanes.CHANNELS
        by_rows = self.per_row[Lanes.ROWS] * self._waste(rows)
        return Lanes.CHANNELS if _MARGIN * self.per_row[Lanes.CHANNELS] < by_rows else Lanes.ROWS

    @cached_property
    def has_large_weights(self) -> bool:
        matrices = {matrix for matrix, _ in self._products()}
        return sum(matrix.size for matrix in matrices) * self.tile.itemsize >= CACHED_WEIGHTS

    def _waste(self, rows: int) -> float:
        """The factor that empty lanes cost a few rows. That is only worth another build if the matrices are large."""
        lanes = self.tile.lanes
        if 0 < rows < _SOME_VECTORS * lanes and self._largest_matrix * self.tile.itemsize >= _WIDE_MATRIX:
            return 1 + lanes / rows
        if 0 < rows < lanes and self._largest_matrix >= 16 * lanes**2:
            return lanes / rows
        return 1

    @cached_property
    def _largest_matrix(self) -> int:
        """Its size, or 0 unless all are dense."""
        return max((matrix.size for matrix, _ in self._products()), default=0) if self._is_dense else 0

    @cached_property
    def _is_dense(self) -> bool:
        """Whether each matrix has an axis to load vectors from. Others are copied number by number."""
        return all(1 in matrix.strides or 1 in matrix.shape for matrix, _ in self._products())

    @cached_property
    def per_row(self) -> dict[Lanes, float]:
        program, lanes = self.program, self.tile.lanes
        operations = [(_operations(x), x.copies) for x in program.values]
        transfers = _TRANSPOSE * program.traffic * (2 if program.indices else 1)
        by_rows = (sum(count * copies for count, copies in operations) + transfers) / lanes
        by_channels = sum(count * (1 / lanes if copies == 1 else self._vectors(copies)) for count, copies in operations)
        by_channels += sum(map(self._moves, program.values))
        by_channels += sum(self._transfer(x) for y in program.outputs if not isinstance(y, Total) for x in y.values)
        for matrix, dim in self._products():
            slowdown = _STREAMING if self.has_large_weights and self._is_dense else 1
            by_rows += slowdown * dim * (matrix.size + 2 * sum(matrix.shape)) / lanes
            by_channels += dim * (matrix.shape[0] + 4) * self._vectors(matrix.shape[1])
        return {Lanes.ROWS: by_rows, Lanes.CHANNELS: by_channels}

    def _products(self) -> Iterator[tuple[View, int]]:
        """The matrices of mixes and weight gradients, each with the number of components that meet it."""
        yield from ((x.op.matrix, x.dim) for x in self.program.values if isinstance(x.op, Mix))
        totals = [output for output in self.program.outputs if isinstance(output, Total)]
        yield from ((term.matrix, term.a.dim) for output in totals for term in output.terms)

    def _vectors(self, copies: int) -> float:
        """A row of a single vector does not hide the cost of finding it."""
        return max(-(-copies // self.tile.lanes), 1.5)

    def _transfer(self, x: Value) -> float:
        if x.copies == 1:
            return _PICK * x.dim
        return x.dim * self._vectors(x.copies) * (2 if x.dim == 1 else 6 + x.dim / 2)

    def _moves(self, x: Value) -> float:
        """With channels in the lanes, what it costs to bring a value's copies side by side."""
        match x.op:
            case Read():
                return self._transfer(x)
            case Shared(vector) if vector.strides != (1,):
                return _PICK * x.copies
            case Take(positions) if x.copies == 1 or not _is_run(positions):
                return _picks(x.copies) * x.dim
            case Put(targets):
                return x.dim * sum(_picks(1 if _is_run(each) else len(each)) for each in targets)
        return 0


def _picks(count: int) -> int:
    return _PICK * count * (4 if count >= _LONG_PICK else 1)


def _is_run(positions: Positions) -> bool:
    run = progression(positions)
    return run is not None and run[1] in (0, 1)


def _operations(x: Value) -> int:
    """For each copy, in elementwise work."""
    match x.op:
        case Product(table):
            return len(table)
        case Project(table):
            return len(table) - len({k for k, *_ in table})
        case Sum(coefficients):
            return (len(coefficients) - 1) * x.dim
        case Map():
            return cost(x.op) * x.dim
    return 0
