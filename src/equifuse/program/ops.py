"""The operations of a program, as plain hashable data.

Every value is a block of shape ``(copies, dim)`` that belongs to one row. Below, ``u`` and ``v`` count
copies, ``i``, ``j`` and ``k`` count components, and ``x``, ``a`` and ``b`` are the operands.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

from equifuse.program.view import View

Positions = tuple[int, ...]
Coefficients = tuple[tuple[int, int, int, float], ...]  # The nonzero entries ``(k, i, j, c)`` of a tensor of rank 3.


@dataclass(frozen=True)
class Read:
    """The block of a per-row argument that starts at column ``start``, stored copy after copy."""

    argument: int
    start: int


@dataclass(frozen=True)
class Shared:
    """``y[u, 0] = vector[u]`` in every row."""

    vector: View


@dataclass(frozen=True)
class Fill:
    """``y[u, k] = number``."""

    number: float


@dataclass(frozen=True)
class Mix:
    """``y[v, k] = Σ_u matrix[u, v] x[u, k]``."""

    matrix: View


@dataclass(frozen=True)
class Sum:
    """``y = Σ_p coefficients[p] x_p``."""

    coefficients: tuple[float, ...]


@dataclass(frozen=True)
class Project:
    """``y[u, k] = Σ c x_p[u, i]`` over the entries ``(k, p, i, c)``: selects, joins and sums components."""

    table: Coefficients


@dataclass(frozen=True)
class Product:
    """``y[u, k] = Σ c a[u, i] b[u, j]`` over the entries ``(k, i, j, c)``."""

    table: Coefficients


@dataclass(frozen=True)
class Map:
    """An elementwise primitive of :mod:`equifuse.program.functions`."""

    function: str


@dataclass(frozen=True)
class Take:
    """``y[u] = x[positions[u]]``: slices, broadcasts and pairs of copies."""

    positions: Positions


@dataclass(frozen=True)
class Put:
    """``y[targets[p][u]] += x_p[u]``, from zero: concatenates and sums copies."""

    targets: tuple[Positions, ...]


Op = Read | Shared | Fill | Mix | Sum | Project | Product | Map | Take | Put


def progression(positions: Positions) -> tuple[int, int] | None:
    """``(start, step)`` if the positions are evenly spaced. A broadcast has step 0."""
    step = positions[1] - positions[0] if len(positions) > 1 else 1
    return (positions[0], step) if all(b - a == step for a, b in pairwise(positions)) else None


def is_run(positions: Positions) -> bool:
    """Whether the positions are consecutive, or one position repeated."""
    spacing = progression(positions)
    return spacing is not None and spacing[1] in (0, 1)


def is_partition(targets: tuple[Positions, ...], copies: int) -> bool:
    """Whether a put writes each of its copies exactly once."""
    return sum(map(len, targets)) == copies == len(set().union(*targets))
