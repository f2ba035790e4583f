"""A neighbour list that is kept from step to step."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from equifuse.structures.search import full_cell, search


class Candidates(NamedTuple):
    """All pairs within the cutoff, and some farther ones, each in both directions and in any order.

    In a pair ``(i, j)``, atom ``i`` has a neighbour at ``positions[j] + shift @ cell``.
    """

    pairs: np.ndarray  # (pairs, 2) int64
    shifts: np.ndarray  # (pairs, 3) int32
    cell: np.ndarray


class Neighbours:
    """Lists the pairs within ``cutoff + skin``, and lists them again once another could have come within ``cutoff``."""

    def __init__(self, cutoff: float, skin: float) -> None:
        self.cutoff, self.skin = cutoff, skin
        self.searches = 0
        self._positions, self._cell, self._periodic = np.empty((0, 3)), np.eye(3), np.zeros(3, bool)

    def __call__(self, positions: np.ndarray, cell: np.ndarray, periodic: np.ndarray) -> Candidates:
        cell = full_cell(cell, periodic)
        if not self.searches or not self._holds(positions, cell, periodic):
            self._search(positions, cell, periodic)
        return Candidates(self._pairs, self._shifts, cell)

    def _holds(self, positions: np.ndarray, cell: np.ndarray, periodic: np.ndarray) -> bool:
        if positions.shape != self._positions.shape or (periodic != self._periodic).any():
            return False
        reach, expected = self.cutoff + self.skin, self._positions
        if (cell != self._cell).any():  # Count the atoms' moves from where the cell's deformation carries them.
            deformation = np.linalg.solve(self._cell, cell)
            reach, expected = reach * np.linalg.norm(deformation, ord=-2), expected @ deformation
        moves = positions - expected
        return reach - 2 * np.sqrt(np.einsum("ij,ij->i", moves, moves).max(initial=0)) >= self.cutoff

    def _search(self, positions: np.ndarray, cell: np.ndarray, periodic: np.ndarray) -> None:
        pairs, self._shifts = search(positions, cell, periodic, self.cutoff + self.skin, "PS", both_ways=True)
        self._pairs = pairs.view(np.int64)
        self._positions, self._cell, self._periodic = positions.copy(), cell.copy(), periodic.copy()
        self.searches += 1
