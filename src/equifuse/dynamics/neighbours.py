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


class Neighbours:
    """Lists the pairs within ``cutoff + skin``, and lists them again once another could have come within ``cutoff``."""

    def __init__(self, cutoff: float, skin: float) -> None:
        self.cutoff, self.skin = cutoff, skin
        self.searches = 0
        self._shifted_by = np.zeros((3, 3))
        self._positions, self._cell, self._periodic = np.empty((0, 3)), np.eye(3), np.zeros(3, bool)

    def __call__(self, positions: np.ndarray, cell: np.ndarray, periodic: np.ndarray) -> Pairs:
        cell = full_cell(cell, periodic)
        if not self.searches or not self._holds(positions, cell, periodic):
            self._search(positions, cell, periodic)
        if (cell != self._shifted_by).any():
            self._shifts, self._shifted_by = (self._images @ torch.from_numpy(cell)).numpy(), cell
        # On rows of three numbers, NumPy is several times faster than PyTorch.
        vectors = positions.take(self._senders, axis=0)
        vectors -= positions.take(self._receivers, axis=0)
        vectors += self._shifts
        x, y, z = vectors.T
        squares = x * x + y * y + z * z
        kept = np.flatnonzero(squares < self.cutoff**2)
        *ends, squares = (x.take(kept, axis=0) for x in (self._senders, self._receivers, vectors, squares))
        return Pairs(*map(torch.from_numpy, [*ends, np.sqrt(squares)]))

    def _holds(self, positions: np.ndarray, cell: np.ndarray, periodic: np.ndarray) -> bool:
        if positions.shape != self._positions.shape or (periodic != self._periodic).any():
            return False
        reach, expected = self.cutoff + self.skin, self._positions
        if (cell != self._cell).any():  # Count the atoms' moves from where the cell's deformation carries them.
            deformation = np.linalg.solve(self._cell, cell)
            reach, expected = reach * np.linalg.norm(deformation, ord=-2), expected @ deformation
        return reach - 2 * np.linalg.norm(positions - expected, axis=1).max(initial=0) >= self.cutoff

    def _search(self, positions: np.ndarray, cell: np.ndarray, periodic: np.ndarray) -> None:
        reach = self.cutoff + self.skin
        receivers, senders, images, lengths = find_pairs(positions, cell, periodic, reach, both_ways=True)
        # A receiver's pairs in order of length read neighbouring rows of a radial table.
        order = np.argsort(receivers * (2 * reach) + lengths)
        self._senders, self._receivers = senders[order], receivers[order]
        self._images = torch.from_numpy(images.take(order, axis=0).astype(np.float64))
        self._positions, self._cell, self._periodic = positions.copy(), cell.copy(), periodic.copy()
        self._shifted_by = np.zeros((3, 3))
        self.searches += 1
