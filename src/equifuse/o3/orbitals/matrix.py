"""A block of a matrix as symbolic features."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

from equifuse.o3.irreps import Irreps
from equifuse.program import value as v
from equifuse.program.program import Argument
from equifuse.program.value import Value
from equifuse.tracing.features import Features, Layout


@dataclass(frozen=True)
class MatrixLayout(Layout):
    """``(..., irreps.dim, irreps.dim)``, where both axes transform as ``irreps``.

    With ``spin``, each axis is twice as long, spin up first, and a last axis holds the real and the imaginary part.
    """

    irreps: Irreps
    spin: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        dim = self.irreps.dim
        return (2 * dim, 2 * dim, 2) if self.spin else (dim, dim)

    @property
    def argument(self) -> Argument:
        return Argument(self.shape, ((1, math.prod(self.shape)),))

    def read(self, position: int) -> Matrix:
        return Matrix(self.irreps, self.argument.read(position)[0], self.spin)

    def accept(self, features: object) -> Matrix | None:
        return features if isinstance(features, Matrix) and features.layout == self else None

    def __str__(self) -> str:
        return f"blocks between {self.irreps}{' with spin' if self.spin else ''}"


@dataclass(frozen=True, eq=False)
class Matrix(Features):
    """``value`` is one copy that holds the block row after row."""

    irreps: Irreps
    value: Value
    spin: bool = False

    @property
    def layout(self) -> MatrixLayout:
        return MatrixLayout(self.irreps, self.spin)

    @property
    def values(self) -> tuple[Value]:
        return (self.value,)

    def map_blocks(self, function: Callable[[Value], Value]) -> Matrix:
        return Matrix(self.irreps, function(self.value), self.spin)

    def plus_adjoint(self, other: Matrix) -> Matrix:
        """``self + other†``."""
        size, signs = self.layout.shape[0], (1, -1) if self.spin else (1,)
        entries = [
            ((i * size + j) * len(signs) + part, 0, (j * size + i) * len(signs) + part, sign)
            for i, j in product(range(size), repeat=2)
            for part, sign in enumerate(signs)
        ]
        return self.map_blocks(lambda value: value + v.project(entries, [other.value], value.dim))
