"""A neighbour list that is kept from step to step."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from equifuse.structures.search import find_pairs, full_cell


class Pairs(NamedTuple):
    """Each pair within the cutoff, in both directions. ``vectors`` lead from the receiver to the sender, in float64."""

    senders: Tensor
    receivers: Tensor
    vectors: Tensor
    lengths: Tensor

    def on_atoms(self, gradient: Tensor, count: int) -> np.ndarray:
        """A gradient in the vectors, as one in the positions of ``count`` atoms. It is summed in float64."""
        senders, receivers, axes = self.senders.numpy(), self.receivers.numpy(), gradient.numpy().T.astype(float, "C")
        sums = [np.bincount(senders, x, count) - np.bincount(receivers, x, count) for x in axes]
        return np.stack(sums, axis=1, dtype=float)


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

    def candidates(self, positions: np.ndarray, cell: np.ndarray, periodic: np.ndarray) -> Candidates:
        cell = full_cell(cell, periodic)
        if not self.searches or not self._holds(positions, cell, periodic):
            self._search(positions, cell, periodic)
        return Candidates(self._pairs, self._shifts, cell)

    def __call__(self, positions: np.ndarray, cell: np.ndarray, periodic: np.ndarray) -> Pairs:
        pairs, shifts, cell = self.candidates(positions, cell, periodic)
        receivers, senders = pairs.T
        vectors = positions[senders] - positions[receivers] + shifts @ cell
        lengths = np.linalg.norm(vectors, axis=1)
        return Pairs(*(torch.from_numpy(x[lengths < self.cutoff]) for x in (senders, receivers, vectors, lengths)))

    def _holds(self, positions: np.ndarray, cell: np.ndarray, periodic: np.ndarray) -> bool:
        if positions.shape != self._positions.shape or (periodic != self._periodic).any():
            return False
        reach, expected = self.cutoff + self.skin, self._positions
        if (cell != self._cell).any():  # Count the atoms' moves from where the cell's deformation carries them.
            deformation = np.linalg.solve(self._cell, cell)
            reach, expected = reach * np.linalg.norm(deformation, ord=-2), expected @ deformation
        return reach - 2 * np.linalg.norm(positions - expected, axis=1).max(initial=0) >= self.cutoff

    def _search(self, positions: np.ndarray, cell: np.ndarray, periodic: np.ndarray) -> None:
        found = find_pairs(positions, cell, periodic, self.cutoff + self.skin, both_ways=True)
        self._pairs, self._shifts = np.stack([found.first, found.second], axis=1), found.shifts
        self._positions, self._cell, self._periodic = positions.copy(), cell.copy(), periodic.copy()
        self.searches += 1
