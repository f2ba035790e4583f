"""Real Clebsch–Gordan tables, with the basis and signs of e3nn 0.6.

They are computed here because e3nn's signs depend on its version, and its process-wide cache on the device that
was the default when a table was first asked for.
"""

from __future__ import annotations

from collections import Counter
from fractions import Fraction
from functools import cache
from math import comb, copysign, factorial, isclose, sqrt

import numpy as np

from equifuse.program.ops import Coefficients
from equifuse.program.value import Value, product, project

Degrees = tuple[int, int, int]


@cache
def wigner_3j(l1: int, l2: int, l3: int) -> np.ndarray:
    """The invariant tensor ``C[i, j, k]`` of three degrees, of norm 1. It is read-only."""
    spherical = np.zeros((2 * l1 + 1, 2 * l2 + 1, 2 * l3 + 1))
    for m1 in range(-l1, l1 + 1):
        for m2 in range(max(-l2, -l3 - m1), min(l2, l3 - m1) + 1):
            spherical[l1 + m1, l2 + m2, l3 + m1 + m2] = _racah(l1, l2, l3, m1, m2)
    bases = _real_basis(l1), _real_basis(l2), _real_basis(l3).conj()
    table = np.einsum("abc,ai,bj,ck->ijk", spherical, *bases, optimize=True).real
    table /= np.linalg.norm(table)
    table[np.abs(table) < 1e-15] = 0  # Rounding noise where terms cancel.
    table.flags.writeable = False
    return table


def couple(degrees: Degrees, a: Value, b: Value) -> Value:
    """``y[u, k] = Σ_ij C[i, j, k] a[u, i] b[u, j]``, once it is scaled by :func:`factor`. A single copy broadcasts."""
    return product(_sparse(degrees)[1], a, b, 2 * degrees[2] + 1)


def couple_one(degrees: Degrees, a: Value, b: Value) -> Value:
    """:func:`couple` with a single copy ``b``. That meets the table first, once for all the copies of ``a``."""
    table = _sparse(degrees)[1]
    pairs = {pair: n for n, pair in enumerate(sorted({(k, i) for k, i, _, _ in table}))}
    matrix = project([(pairs[k, i], 0, j, c) for k, i, j, c in table], [b], len(pairs))
    return product([(k, n, i, 1.0) for (k, i), n in pairs.items()], matrix, a, 2 * degrees[2] + 1)


def factor(degrees: Degrees, weight: float) -> float:
    """What :func:`couple` must be multiplied by to give ``weight · C``. Roots that cancel give exactly ±1."""
    scale = weight * _sparse(degrees)[0]
    return copysign(1, scale) if isclose(abs(scale), 1, rel_tol=1e-15) else scale


def entries(degrees: Degrees) -> int:
    """The multiply-adds of :func:`couple`, per copy."""
    return len(_sparse(degrees)[1])


@cache
def _sparse(degrees: Degrees) -> tuple[float, Coefficients]:
    """A factor and a table. Entries of the commonest size become ±1, which saves each a multiplication."""
    dense = wigner_3j(*degrees)
    sizes: dict[float, float] = {}  # Entries that differ by rounding alone get one value.
    table = [
        (int(k), int(i), int(j), float(np.sign(c)) * sizes.setdefault(round(abs(c), 14), float(abs(c))))
        for (i, j, k), c in zip(np.argwhere(dense), dense[dense != 0], strict=True)
    ]
    unit = Counter(abs(c) for *_, c in table).most_common(1)[0][0]
    return unit, tuple((k, i, j, c / unit) for k, i, j, c in table)


def _racah(l1: int, l2: int, l3: int, m1: int, m2: int) -> float:
    """``⟨l1 m1, l2 m2 | l3 m1+m2⟩`` up to a positive factor that does not depend on ``m1`` and ``m2``."""
    a, b, c = l1 + l2 - l3, l1 - l2 + l3, l2 + l3 - l1
    total = sum(
        (-1) ** z * comb(a, z) * comb(b, l1 - m1 - z) * comb(c, l2 + m2 - z) for z in range(min(l1 - m1, l2 + m2) + 1)
    )
    square = Fraction(total**2)
    for degree, m in ((l1, m1), (l2, m2), (l3, m1 + m2)):
        square *= Fraction(factorial(degree + m) * factorial(degree - m), factorial(2 * degree))
    return sqrt(square) * (1 if total > 0 else -1)


def _real_basis(degree: int) -> np.ndarray:
    """Columns: the real components in terms of the spherical ones. The overall phase makes every table real."""
    basis = np.zeros((2 * degree + 1, 2 * degree + 1), complex)
    basis[degree, degree] = 1
    for m in range(1, degree + 1):
        rows = [degree - m, degree + m]
        basis[rows, degree + m] = np.array([1, (-1) ** m]) * sqrt(0.5)
        basis[rows, degree - m] = np.array([-1j, 1j * (-1) ** m]) * sqrt(0.5)
    return basis * (1, -1j, -1, 1j)[degree % 4]
