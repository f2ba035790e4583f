"""The Wigner matrices of a rotation that turns a vector onto e3nn's polar axis, y. No angle is ever computed."""

from __future__ import annotations

import numpy as np

from equifuse.o3.clebsch_gordan import couple, factor, wigner_3j
from equifuse.program import functions as f
from equifuse.program import value as v
from equifuse.program.value import Value

# A shorter vector has no direction. Second derivatives pass through 1 / r³, which must not overflow float32.
SHORTEST = 1e-8


def wigner_matrices(vector: Value, lmax: int) -> list[Value]:
    """For each degree, the matrix row after row in one copy. Above degree 0 they vanish with the vector."""
    rows = [[v.fill(1.0)], _axes(vector)]
    for degree in range(2, lmax + 1):
        rows.append([_row(degree, k, rows[-1], rows[1]) for k in range(2 * degree + 1)])
    return [v.stack(matrix) for matrix in rows[: lmax + 1]]


def _axes(vector: Value) -> list[Value]:
    """A right-handed basis with the direction in the middle.

    No choice is smooth on the whole sphere, so each hemisphere has its own, which is smooth well past the equator. The
    two differ by a turn about the direction, which nothing computed in the frame can see.
    """
    length = f.norm(vector)
    present = f.where(length - SHORTEST, 1.0, 0.0)
    direction = vector * (present * f.reciprocal(f.maximum(length, SHORTEST)))
    x, y, z = (v.components(direction, [i]) for i in range(3))
    side, zero = f.where(y, 1.0, -1.0), v.zeros(1, 1)
    halfway = v.stack([x, y + side, z]) * f.reciprocal(y + side)
    first = v.stack([side * present, zero, zero]) - halfway * x
    last = v.stack([zero, zero, present]) - halfway * (side * z)
    return [first, direction, last]


def _row(degree: int, k: int, lower: list[Value], axes: list[Value]) -> Value:
    """Row ``k`` of a degree's matrix. It is itself a feature of that degree: a row one degree lower, times an axis."""
    degrees = degree - 1, 1, degree
    table = wigner_3j(*degrees)[:, :, k]
    # The direction keeps the order, so it alone gives every row but the two outermost.
    pairs = [(k - 1, 1)] if 0 < k < 2 * degree else [(i, j) for i, j in np.argwhere(table)]
    size = sum(table[pair] ** 2 for pair in pairs)
    return v.add(*(couple(degrees, lower[i], axes[j]) * factor(degrees, float(table[i, j] / size)) for i, j in pairs))
