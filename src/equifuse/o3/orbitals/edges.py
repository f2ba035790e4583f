"""Finding edges by their atoms and cells."""

from __future__ import annotations

import torch
from torch import Tensor

_LARGEST_KEY = 2**62


def edge_keys(edge_index: Tensor, shifts: Tensor | None = None) -> Tensor:
    """One integer for each edge. Two edges have the same one if they join the same atoms in the same cell."""
    keys, count = edge_index.new_zeros(edge_index.shape[1], dtype=torch.int64), 1
    if not len(keys):
        return keys
    for column in [*edge_index, *(() if shifts is None else shifts.T)]:
        column = column.long() - int(column.min())
        values = int(column.max()) + 1
        if count * values > _LARGEST_KEY:  # Number both from 0 without gaps, which makes room.
            keys, column = keys.unique(return_inverse=True)[1], column.unique(return_inverse=True)[1]
            count = values = len(keys)
        keys, count = keys * values + column, count * values
    return keys


def find_edges(edge_index: Tensor, shifts: Tensor, wanted_index: Tensor, wanted_shifts: Tensor) -> Tensor:
    """For each wanted edge, its number among the others, or -1 if it is not there."""
    count = edge_index.shape[1]
    keys = edge_keys(torch.cat([edge_index, wanted_index], 1), torch.cat([shifts, wanted_shifts]))
    (known, order), wanted = keys[:count].sort(), keys[count:]
    if not count:
        return torch.full_like(wanted, -1)
    if (known[1:] == known[:-1]).any():
        raise ValueError("Two edges join the same atoms in the same cell. For a crystal, pass shifts.")
    places = torch.searchsorted(known, wanted).clamp(max=count - 1)
    return torch.where(known[places] == wanted, order[places], -1)


def reverse_edges(edge_index: Tensor, shifts: Tensor | None = None) -> Tensor:
    """For each edge, the number of the one that runs back. ``shifts`` are a crystal's ``(edges, 3)`` cells."""
    if shifts is None:
        shifts = edge_index.new_zeros(edge_index.shape[1], 0)
    if shifts.is_floating_point() and not torch.equal(shifts, shifts.round()):
        raise ValueError("shifts count whole cells, but these are not integers. Are they in Å?")
    reverse = find_edges(edge_index, shifts, edge_index.flip(0), -shifts)
    if len(lonely := (reverse < 0).nonzero()):
        raise ValueError(f"A Hermitian matrix needs each edge both ways, but edge {int(lonely[0])} has no reverse.")
    return reverse
