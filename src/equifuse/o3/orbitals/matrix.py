"""A block of a matrix as symbolic features."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from equifuse.o3.irreps import Irreps
from equifuse.program import value as v
from equifuse.program.program import Argument
from equifuse.program.value import Value
from equifuse.tracing.features import Features, Layout


@dataclass(frozen=True)
class MatrixLayout(Layout):
    """``(..., irreps.dim, irreps.dim)``, where both axes transform as ``irreps``."""

    irreps: Irreps

    @property
    def shape(self) -> tuple[int, int]:
        return self.irreps.dim, self.irreps.dim

    @property
    def argument(self) -> Argument:
        return Argument(self.shape, ((1, self.irreps.dim**2),))

    def read(self, position: int) -> Matrix:
        return Matrix(self.irreps, *self.argument.read(position))

    def accept(self, features: Any) -> Matrix | None:
        return features if isinstance(features, Matrix) and features.irreps == self.irreps else None

    def __str__(self) -> str:
        return f"blocks between {self.irreps}"


@dataclass(frozen=True, eq=False)
class Matrix(Features):
    """``value`` is one copy that holds the block row after row."""

    irreps: Irreps
    value: Value

    @property
    def layout(self) -> MatrixLayout:
        return MatrixLayout(self.irreps)

    @property
    def values(self) -> tuple[Value]:
        return (self.value,)

    def map_blocks(self, function: Callable[[Value], Value]) -> Matrix:
        return Matrix(self.irreps, function(self.value))

    def plus_transposed(self, other: Matrix) -> Matrix:
        dim = self.irreps.dim
        transposed = v.components(other.value, [j * dim + i for i in range(dim) for j in range(dim)])
        return Matrix(self.irreps, self.value + transposed)
