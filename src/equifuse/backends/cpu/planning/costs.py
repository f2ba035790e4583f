"""Which planner suits a program, from an estimate of the vector operations that each would run for one row."""

from __future__ import annotations

import math
from collections.abc import Iterator
from enum import Enum
from functools import cached_property

from equifuse.backends.cpu.codegen.arithmetic import cost
from equifuse.backends.cpu.target import Tile
from equifuse.program.ops import Mix, Put, Read, Shared, Take, is_run
from equifuse.program.program import Program, Total
from equifuse.program.sharing import operations
from equifuse.program.value import Value
from equifuse.program.view import View

_TRANSPOSE = 8  # For each vector that enters or leaves a tile with rows in the lanes. Twice that without prefetching.
_PICK = 4  # For a number that is moved on its own.
_LONG_PICK = 512  # From this many on, the rows of a tile evict each other, and a number takes four times as long.
_MARGIN = 1.1  # Only rows in the lanes are prefetched, so they win a close race.
CACHED_WEIGHTS = 1 << 20  # Bytes of weights that leave the second-level cache before the next tile reads them.
_STREAMING = 1.4  # How much such weights slow the products of short tiles.
_WIDE_MATRIX = 128 << 10  # Bytes of a matrix whose gradient takes long to zero and to add up in scratch memory.
_SOME_VECTORS = 12  # Vectors of rows whose products hide that time.


class Lanes(Enum):
    """What lies in the vector lanes."""

    ROWS = "rows"
    CHANNELS = "channels"


class Costs:
    """Estimates for one program. Nothing is planned or compiled to get them."""

    def __init__(self, program: Program, tile: Tile) -> None:
        self.program, self.tile = program, tile

    def cheaper(self, rows: int) -> Lanes:
        """The planner to take for a call with this many rows."""
        if self.program.options:  # An index chooses weights, but rows that lie in the lanes must share theirs.
            return Lanes.CHANNELS
        by_rows = self.per_row[Lanes.ROWS] * self._waste(rows)
        return Lanes.CHANNELS if _MARGIN * self.per_row[Lanes.CHANNELS] < by_rows else Lanes.ROWS

    @property
    def settled_rows(self) -> int:
        """From this many rows on, :meth:`cheaper` always gives the same answer."""
        return _SOME_VECTORS * self.tile.lanes

    @cached_property
    def has_large_weights(self) -> bool:
        matrices = {matrix for matrix, _ in self._products()}
        return sum(matrix.size for matrix in matrices) * self.tile.itemsize >= CACHED_WEIGHTS

    def _waste(self, rows: int) -> float:
        """How many times slower a call of few rows is with rows in the lanes, since some lanes stay empty.

        It counts only if the matrices are large. For small ones, a second build would cost more than it saves.
        """
        lanes = self.tile.lanes
        if 0 < rows < self.settled_rows and self._largest_matrix * self.tile.itemsize >= _WIDE_MATRIX:
            return 1 + lanes / rows
        if 0 < rows < lanes and self._largest_matrix >= 16 * lanes**2:
            return lanes / rows
        return 1

    @cached_property
    def _largest_matrix(self) -> int:
        """The number of elements of the largest matrix, or 0 unless all are dense."""
        if not self._is_dense:
            return 0
        return max((matrix.size for matrix, _ in self._products()), default=0)

    @cached_property
    def _is_dense(self) -> bool:
        """Whether each matrix has an axis to load vectors from. Others are copied number by number."""
        return all(1 in matrix.strides or 1 in matrix.shape for matrix, _ in self._products())

    @cached_property
    def per_row(self) -> dict[Lanes, float]:
        """The vector operations that each planner would run for one row."""
        return {Lanes.ROWS: self._with_rows_in_lanes(), Lanes.CHANNELS: self._with_channels_in_lanes()}

    def _with_rows_in_lanes(self) -> float:
        program, lanes = self.program, self.tile.lanes
        elementwise = sum(operations(x, cost) * x.copies for x in program.values)
        transposes = _TRANSPOSE * program.traffic * (2 if program.indices else 1)
        total = (elementwise + transposes) / lanes
        slowdown = _STREAMING if self.has_large_weights and self._is_dense else 1
        for matrix, dim in self._products():
            loads_and_stores = 2 * sum(matrix.shape)
            total += slowdown * dim * (matrix.size + loads_and_stores) / lanes
        return total

    def _with_channels_in_lanes(self) -> float:
        program = self.program
        written = [x for output in program.outputs if not isinstance(output, Total) for x in output.values]
        total = sum(map(self._elementwise, program.values))
        total += sum(map(self._moves, program.values))
        total += sum(map(self._transfer, written))
        for matrix, dim in self._products():
            depth, copies = matrix.shape
            total += dim * (depth + 4) * self._vectors(copies)
        return total

    def _products(self) -> Iterator[tuple[View, int]]:
        """The matrices of mixes and weight gradients, each with the number of components that meet it."""
        yield from ((x.op.matrix, x.dim) for x in self.program.values if isinstance(x.op, Mix))
        totals = [output for output in self.program.outputs if isinstance(output, Total)]
        yield from ((term.matrix, term.a.dim) for output in totals for term in output.terms)

    def _vectors(self, copies: int) -> float:
        """The vectors that hold one row's copies. A single one counts for more, since finding the row takes time."""
        return max(math.ceil(copies / self.tile.lanes), 1.5)

    def _elementwise(self, x: Value) -> float:
        """With channels in the lanes, what it costs to compute a value. One of a single copy has rows there."""
        vectors = 1 / self.tile.lanes if x.copies == 1 else self._vectors(x.copies)
        return operations(x, cost) * vectors

    def _transfer(self, x: Value) -> float:
        """With channels in the lanes, what it costs to read a value from a tensor, or to write it to one."""
        if x.copies == 1:
            return _PICK * x.dim
        per_vector = 2 if x.dim == 1 else 6 + x.dim / 2  # Several components are interleaved, and need shuffles.
        return x.dim * self._vectors(x.copies) * per_vector

    def _moves(self, x: Value) -> float:
        """With channels in the lanes, what it costs to bring a value's copies side by side."""
        match x.op:
            case Read():
                return self._transfer(x)
            case Shared(vector) if vector.strides != (1,):
                return _PICK * x.copies
            case Take(positions) if x.copies == 1 or not is_run(positions):
                return _picks(x.copies) * x.dim
            case Put(targets):
                return x.dim * sum(_picks(1 if is_run(each) else len(each)) for each in targets)
        return 0


def _picks(count: int) -> int:
    """What it costs to move this many numbers one by one."""
    return _PICK * count * (4 if count >= _LONG_PICK else 1)
