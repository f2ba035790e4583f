"""Solves ``A x = b`` for a Hermitian matrix between atoms, by nested dissection.

A slab of atoms cuts the structure into two halves that do not touch. Each half is eliminated in the same way, and then
the slab. All the arithmetic is on dense matrices, in LAPACK. Atomic orbitals have hundreds of neighbours each, and
SciPy's sparse LU is many times slower on such matrices.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.linalg import lu_factor, lu_solve, qr
from scipy.sparse import csr_array

_LEAF = 500  # Orbitals. A part this small is not cut again.
_MOST_GROWTH = 1e3  # Of an entry, and of its rounding error, in one elimination.


class Sites(NamedTuple):
    """Where the atoms are along three axes, which of them the matrix joins, and each one's first row."""

    coordinates: np.ndarray
    joined: csr_array
    starts: np.ndarray

    @classmethod
    def of(cls, coordinates: np.ndarray, edges: np.ndarray, starts: np.ndarray) -> Sites:
        joined = csr_array((np.ones(edges.shape[1], bool), tuple(edges)), shape=(len(coordinates),) * 2)
        return cls(coordinates, joined + joined.T, starts)

    def rows(self, atoms: np.ndarray) -> np.ndarray:
        is_chosen = np.zeros(len(self.coordinates), bool)
        is_chosen[atoms] = True
        return np.flatnonzero(is_chosen.repeat(np.diff(self.starts)))

    def around(self, atoms: np.ndarray) -> np.ndarray:
        """The other atoms that these are joined to."""
        return np.setdiff1d(self.joined[atoms].indices, atoms)

    def cut(self, atoms: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """The thinnest slab across an axis, and the two sides that it parts."""
        cuts = []
        for heights in self.coordinates[atoms].T:
            lower, upper = np.array_split(atoms[np.argsort(heights, kind="stable")], 2)
            slab = np.intersect1d(self.around(lower), upper)
            cuts.append((slab, [lower, np.setdiff1d(upper, slab)]))
        return min(cuts, key=lambda cut: len(cut[0]))


class _Eliminated(NamedTuple):
    """Some rows of the matrix, as they stood when their turn came."""

    own: np.ndarray
    border: np.ndarray  # The later rows that they are joined to.
    factors: tuple[np.ndarray, np.ndarray]  # Of A[own, own].
    response: np.ndarray  # A[own, own]⁻¹ A[own, border].


class Dissection:
    """The factors of a matrix. No part of the structure may be exactly singular."""

    def __init__(self, matrix: csr_array, sites: Sites) -> None:
        self.matrix, self.sites = matrix, sites
        self.eliminated: list[_Eliminated] = []
        self._eliminate(np.arange(len(sites.coordinates)))

    def solve(self, b: np.ndarray) -> np.ndarray:
        x = b.astype(self.matrix.dtype)
        for own, border, factors, response in self.eliminated:
            x[border] -= (x[own].conj().T @ response).conj().T
            x[own] = lu_solve(factors, x[own], check_finite=False)
        for own, border, _, response in reversed(self.eliminated):
            x[own] -= response @ x[border]
        return x

    def _eliminate(self, atoms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Eliminate these atoms' rows. Returns the rows that this touches, and what it adds to their entries."""
        sites = self.sites
        is_leaf = len(atoms) == 1 or len(sites.rows(atoms)) <= _LEAF
        slab, sides = (atoms, []) if is_leaf else sites.cut(atoms)
        updates = [self._eliminate(side) for side in sides if len(side)]

        fresh, border = sites.rows(slab), sites.rows(sites.around(atoms))
        known = np.concatenate([fresh, border])
        postponed = [np.setdiff1d(rows, known) for rows, _ in updates]
        rows = np.concatenate([known, *postponed])
        place = np.empty(self.matrix.shape[0], int)
        place[rows] = np.arange(len(rows))
        front = np.zeros((len(rows), len(rows)), self.matrix.dtype)
        front[: len(fresh), : len(known)] = top = self.matrix[fresh][:, known].toarray()
        front[len(fresh) : len(known), : len(fresh)] = top[:, len(fresh) :].conj().T
        while updates:
            touched, update = updates.pop()
            front[np.ix_(place[touched], place[touched])] += update
        return self._reduce(front, rows, np.isin(rows, border, invert=True))

    def _reduce(self, front: np.ndarray, rows: np.ndarray, is_due: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Eliminate from a dense matrix the rows that are due, and return the rest.

        A part of the structure may be nearly singular, as a piece of graphene is at the Dirac point. The few rows
        that make it so are postponed, and join a later slab.
        """
        while is_due.any():
            factors, across = lu_factor(front[np.ix_(is_due, is_due)]), front[np.ix_(is_due, ~is_due)]
            response = lu_solve(factors, across) if across.size else across
            if abs(response).max(initial=0) <= _MOST_GROWTH:
                self.eliminated.append(_Eliminated(rows[is_due], rows[~is_due], factors, response))
                rest = front[np.ix_(~is_due, ~is_due)]
                rest -= across.conj().T @ response
                return rows[~is_due], rest
            triangle, pivots = qr(response.T, mode="r", pivoting=True)
            worst = pivots[: (abs(triangle.diagonal()) > _MOST_GROWTH).sum()]
            is_due[np.flatnonzero(is_due)[worst]] = False
        return rows, front
