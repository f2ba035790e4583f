"""Who attends to whom, where that is a list of groups: runs of queries, each with its own run of keys."""

from __future__ import annotations

from functools import lru_cache
from itertools import product

import numpy as np


class Groups:
    """The groups of one attention. Each row of ``bounds`` holds where its queries start and stop, then its keys.

    All axes of rows count as one. Every query lies in one group, and no key in two. A query without keys gets zero.
    """

    def __init__(self, bounds: np.ndarray, queries: int, keys: int) -> None:
        self.bounds = np.ascontiguousarray(bounds[bounds[:, 0] < bounds[:, 1]], dtype=np.int64)
        self.queries, self.keys = queries, keys
        self.sizes = self.bounds[:, 1::2] - self.bounds[:, ::2]
        self.pairs = int(self.sizes.prod(1).sum())
        self.most_keys = int(self.sizes[:, 1].max(initial=0))


@lru_cache(256)
def whole(jets: int, queries: int, keys: int) -> Groups:
    """In each of several jets of one size, all attend to all."""
    return from_offsets(jets, np.array([0, queries]), np.array([0, keys]))


def from_offsets(repeats: int, queries: np.ndarray, keys: np.ndarray) -> Groups:
    """The same cuts in each of ``repeats`` sequences. Both arrays rise from 0 to the length, in as many steps."""
    once = np.stack([queries[:-1], queries[1:], keys[:-1], keys[1:]], 1)
    shifts = np.arange(repeats)[:, None, None] * np.repeat([queries[-1], keys[-1]], 2)
    return Groups((once + shifts).reshape(-1, 4), repeats * int(queries[-1]), repeats * int(keys[-1]))


def from_mask(mask: np.ndarray, leading: tuple[int, ...], queries: int, keys: int) -> Groups | None:
    """The groups that a boolean mask describes, or ``None`` if it describes something else.

    The mask broadcasts to ``(*leading, queries, keys)``, and none of those sizes is 0.
    """
    mask = np.broadcast_to(mask, (*mask.shape[:-1], keys))
    start = mask.argmax(-1)  # Each query's first key.
    seen = np.take_along_axis(mask, start[..., None], -1)[..., 0]
    stop = np.where(seen, keys - mask[..., ::-1].argmax(-1), 0)
    if np.count_nonzero(mask) != (stop - start).sum():  # Some query's keys have a gap.
        return None
    start, stop = (np.broadcast_to(x, (*leading, queries)).reshape(-1, queries) for x in (start, stop))
    shifts = np.arange(len(start))[:, None] * keys
    runs = np.stack([(start + shifts).ravel(), (stop + shifts).ravel()], 1)
    differs = (runs[1:] != runs[:-1]).any(1)  # A new group starts where a query has other keys than the one before.
    cuts = np.concatenate([[0], np.flatnonzero(differs) + 1, [len(runs)]])
    runs = runs[cuts[:-1]]
    filled = runs[runs[:, 0] < runs[:, 1]]
    if (filled[1:, 0] < filled[:-1, 1]).any():  # Two groups share keys, or are out of order.
        return None
    return Groups(np.column_stack([cuts[:-1], cuts[1:], runs]), start.size, len(start) * keys)


def buckets(groups: Groups) -> list[np.ndarray]:
    """The bounds of the groups that have keys, sorted into lots whose sizes lie within a factor of two."""
    levels = np.frexp(groups.sizes)[1]
    pairs = product(np.unique(levels[:, 0]), np.unique(levels[:, 1]))
    lots = [groups.bounds[(levels == pair).all(1)] for pair in pairs if pair[1]]
    return [lot for lot in lots if len(lot)]
