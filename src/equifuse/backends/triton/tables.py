"""Helpers for the arrays of integers and numbers that kernels read."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Integers = NDArray[np.int64]

NOTHING: Integers = np.zeros(0, np.int64)


class ArrayBuilder:
    """A flat array under construction."""

    def __init__(self, dtype: type) -> None:
        self.parts: list[NDArray[Any]] = [np.zeros(0, dtype)]
        self.size = 0

    def add(self, *arrays: ArrayLike) -> int:
        """Append the arrays, and give the start of the first."""
        start = self.size
        for array in arrays:
            self.parts.append(np.asarray(array, self.parts[0].dtype).ravel())
            self.size += self.parts[-1].size
        return start

    def array(self) -> NDArray[Any]:
        return np.concatenate(self.parts)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def padded(array: NDArray[Any], *multiples: int) -> NDArray[Any]:
    """The array with zeros added, up to a multiple of the given length on each axis."""
    result = np.zeros([round_up(*pair) for pair in zip(array.shape, multiples, strict=True)], array.dtype)
    result[tuple(map(slice, array.shape))] = array
    return result


def by_target(targets: Integers, sources: Integers, count: int, padding: int) -> Integers:
    """A table with a column for each of ``count`` targets, which lists its sources in their order."""
    order = np.argsort(targets, kind="stable")
    rank = np.arange(len(targets)) - np.searchsorted(targets[order], targets[order])
    table = np.full((rank.max(initial=-1) + 1, count), padding)
    table[rank, targets[order]] = sources[order]
    return table
