"""How each DFT code orders the orbitals of a shell, and which signs it gives them."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np

from equifuse.o3.clebsch_gordan import wigner_3j

Order = list[tuple[int, int]]  # Each orbital's m about z, and its sign. m > 0 is a cosine, and m < 0 a sine.


def _by_m(degree: int) -> Order:
    return [(m, 1) for m in range(-degree, degree + 1)]


def _pyscf(degree: int) -> Order:
    return [(1, 1), (-1, 1), (0, 1)] if degree == 1 else _by_m(degree)


def _siesta(degree: int) -> Order:
    return [(m, -1 if m % 2 else 1) for m in range(-degree, degree + 1)]


def _openmx(degree: int) -> Order:
    orders = [[0], [1, -1, 0], [0, 2, -2, 1, -1], [0, 1, -1, 2, -2, 3, -3]]
    if degree >= len(orders):
        raise ValueError(f"OpenMX's order is known up to f shells, but a shell has l = {degree}.")
    return [(m, 1) for m in orders[degree]]


_ORDERS: dict[str, Callable[[int], Order]] = {"deeph": _by_m, "openmx": _openmx, "pyscf": _pyscf, "siesta": _siesta}

CONVENTIONS = ("e3nn", *_ORDERS)


def from_e3nn(convention: str, degree: int) -> np.ndarray:
    """The orthogonal matrix whose rows are a code's orbitals, written in e3nn's harmonics of (x, y, z)."""
    if convention not in CONVENTIONS:
        raise ValueError(f"The conventions of orbitals are {', '.join(CONVENTIONS)}, but got {convention!r}.")
    if convention == "e3nn":
        return np.eye(2 * degree + 1)
    return np.stack([sign * _about_z(degree)[degree + m] for m, sign in _ORDERS[convention](degree)])


@cache
def _about_z(degree: int) -> np.ndarray:
    """The usual real harmonics about z, in e3nn's. Those are about y, so this turns (x, y, z) into (y, z, x)."""
    if degree == 0:
        return np.eye(1)
    turn, table = np.eye(3)[[1, 2, 0]], wigner_3j(degree - 1, 1, degree)
    turned = np.einsum("ia,jb,abm->ijm", _about_z(degree - 1), turn, table)
    matrix = (2 * degree + 1) * np.einsum("ijk,ijm->km", table, turned)
    return np.where(abs(matrix) < 1e-14, 0, matrix)
