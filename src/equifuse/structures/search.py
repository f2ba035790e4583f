"""The search for pairs of atoms within a distance of each other."""

from __future__ import annotations

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch

_MOST_IMAGES = 100_000  # Of one atom within the reach of another. A cell that small is a mistake.


class Found(NamedTuple):
    """Pairs of atoms. ``positions[second] - positions[first] + shifts @ cell`` has the length ``lengths``."""

    first: np.ndarray
    second: np.ndarray
    shifts: np.ndarray
    lengths: np.ndarray


def full_cell(cell: np.ndarray, periodic: np.ndarray) -> np.ndarray:
    """A copy of the cell in which each axis that is not periodic is a unit vector at right angles to the others."""
    from ase.geometry import complete_cell

    if not cell[periodic].any(axis=1).all():
        raise ValueError(f"Each periodic axis needs a cell vector, but pbc is {periodic} in {cell.tolist()}.")
    return cell.copy() if periodic.all() else complete_cell(cell * periodic[:, None])


def find_pairs(
    positions: np.ndarray, cell: np.ndarray, periodic: np.ndarray, reach: float, *, both_ways: bool
) -> Found:
    """The pairs closer than ``reach``, in no particular order: each once, or once in each direction."""
    first, second, shifts, lengths = search(positions, cell, periodic, reach, "ijSd", both_ways=both_ways)
    return Found(first.astype(np.int64), second.astype(np.int64), shifts, lengths)


def search(
    positions: np.ndarray, cell: np.ndarray, periodic: np.ndarray, reach: float, quantities: str, *, both_ways: bool
) -> list[np.ndarray]:
    """Find the pairs within ``reach``, and give vesin's ``quantities`` for them.

    The arrays are views of vesin's own memory, since copying them would run on one thread.
    """
    import vesin

    if not (np.isfinite(positions).all() and np.isfinite(cell).all()):
        raise ValueError("The positions and the cell must be finite numbers.")
    cell = full_cell(cell, periodic)
    faces = np.linalg.norm(np.cross(cell[[1, 2, 0]], cell[[2, 0, 1]]), axis=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        repeats = 1 + 2 * reach * faces / abs(np.linalg.det(cell))
    if not repeats[periodic].prod() <= _MOST_IMAGES:
        raise ValueError(f"The cell {cell.tolist()} is flat, or far too small for neighbours within {reach} Å.")
    found = vesin.NeighborList(cutoff=reach, full_list=both_ways, n_threads=torch.get_num_threads())
    compact = _without_gaps(positions, cell[~periodic], 2 * reach)
    views = found.compute(compact, cell, periodic, quantities, copy=False)
    # Each array keeps vesin's list alive, which owns its memory.
    return [np.asarray(SimpleNamespace(__array_interface__=x.__array_interface__, owners=(x, found))) for x in views]


def _without_gaps(positions: np.ndarray, directions: np.ndarray, widest: float) -> np.ndarray:
    """Positions with the same neighbours, and no wider gap along these unit vectors.

    vesin lays a grid over all the atoms, so one atom far away would put all the others in one box.
    """
    positions = positions.copy()
    for direction in directions:
        heights = positions @ direction
        order = np.argsort(heights)
        excess = np.cumsum((np.diff(heights[order]) - widest).clip(min=0))
        positions[order[1:]] -= excess[:, None] * direction
    return positions
