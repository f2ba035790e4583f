"""Radial tables: all that a model computes from one length and a pair of species, looked up."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from equifuse.dynamics import splines
from equifuse.dynamics.neighbours import Pairs
from equifuse.dynamics.splines import ORDER, Pieces

_SHORTEST = 1 / 12  # Of the cutoff. Closer pairs are rare, and their functions steep.
_TABLE_BYTES = 96 << 20  # Far past the caches, reading a table takes longer than computing its entries.
_CLOSE_PAIRS = 512  # More than these, too close for the table, make the whole call exact.


class Group(NamedTuple):
    """Numbers that a layer uses together: ``hidden @ matrix``, in blocks of these ``sizes``."""

    matrix: Tensor
    sizes: tuple[int, ...]


ONE_NUMBER = Group(torch.ones(1, 1, dtype=torch.float64), (1,))


@dataclass(frozen=True)
class Radial:
    """A model's functions of a length.

    Attributes:
        hidden: from ``(n, 1)`` float64 lengths and the species of senders and receivers, to each group's hidden layer.
        pairs: how they depend on the two species.
        breaks: for two species, the lengths at which they are not smooth.
    """

    hidden: Callable[[Tensor, Tensor, Tensor], Sequence[Tensor]]
    groups: Sequence[Group]
    pairs: Literal["none", "unordered", "ordered"] = "none"
    breaks: Callable[[int, int], Sequence[float]] = lambda sender, receiver: ()

    def __call__(self, lengths: Tensor, senders: Tensor, receivers: Tensor) -> Sequence[Tensor]:
        """The hidden layers. A host's products of integers and floats, as in MACE's ZBL, take the default dtype."""
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            return self.hidden(lengths, senders, receivers)
        finally:
            torch.set_default_dtype(default)

    def functions(self, senders: Tensor, receivers: Tensor) -> splines.Functions:
        def of(lengths: Tensor) -> tuple[Tensor, ...]:
            hidden = self(lengths, senders.expand(len(lengths)), receivers.expand(len(lengths)))
            return tuple(h @ group.matrix for h, group in zip(hidden, self.groups, strict=True))

        return of

    def key(self, sender: int, receiver: int) -> tuple[int, int]:
        """A pair of species that has the same functions, and stands for all that have."""
        if self.pairs == "none":
            return 0, 0
        return (receiver, sender) if self.pairs == "unordered" and receiver < sender else (sender, receiver)


class Tables:
    """The splines of the pairs of species at hand. Others are kept while there is room."""

    def __init__(self, radial: Radial, cutoff: float, count: int, tolerance: float, dtype: torch.dtype) -> None:
        self.radial, self.cutoff, self.count, self.tolerance, self.dtype = radial, cutoff, count, tolerance, dtype
        self.shortest = cutoff * _SHORTEST
        self.fitted: dict[tuple[int, int], Pieces | None] = {}
        self.species: frozenset[int] = frozenset()
        self.pieces: Pieces | None = None

    def serve(self, species: frozenset[int]) -> None:
        """Build the table for these species, unless it is there or would not pay."""
        if species == self.species or (self.pieces is not None and species < self.species):
            return
        keys = {pair: self.radial.key(*pair) for pair in product(sorted(species), repeat=2)}
        distinct = list(dict.fromkeys(keys.values()))
        parts = self._fit(distinct)
        self.species, self.pieces = species, None
        if not parts:
            return
        # The pairs' tables lie end to end on one axis, so that a single search finds a piece.
        shifts = {key: 2.0 * self.cutoff * number for number, key in enumerate(distinct)}
        self.shifts = torch.zeros(self.count, self.count, dtype=torch.float64)
        for pair, key in keys.items():
            self.shifts[pair] = shifts[key]
        self.bounds = torch.cat([part.starts + shifts[key] for key, part in zip(distinct, parts, strict=True)])[1:]
        self.pieces = splines.joined(parts)
        self.tensors = _tensors(self.pieces)

    def _fit(self, keys: Sequence[tuple[int, int]]) -> list[Pieces]:
        if sum(map(_bytes, self.fitted.values())) > _TABLE_BYTES:
            self.fitted = {key: self.fitted[key] for key in keys if key in self.fitted}
        parts: list[Pieces] = []
        for key in keys:
            if key not in self.fitted:
                breaks = {x for x in self.radial.breaks(*key) if self.shortest < x < self.cutoff}
                functions = self.radial.functions(*map(torch.tensor, key))
                fitted = splines.fit(functions, [self.shortest, *sorted(breaks), self.cutoff], self.tolerance)
                self.fitted[key] = fitted and fitted.to(self.dtype)
            if (part := self.fitted[key]) is None:
                return []
            parts.append(part)
            if sum(map(_bytes, parts)) / len(parts) * len(keys) > _TABLE_BYTES:
                return []
        return parts

    def lookup(self, pairs: Pairs, species: Tensor) -> tuple[Tensor, ...] | None:
        """Each edge's piece and first row, then the table; or ``None`` if this call should be exact."""
        if self.pieces is None:
            return None
        keys, pieces, tensors = pairs.lengths, self.pieces, self.tensors
        if self.radial.pairs != "none":
            numbers = species.index_select(0, pairs.senders).mul_(self.count)
            keys = keys + self.shifts.take(numbers.add_(species.index_select(0, pairs.receivers)))
        piece = torch.bucketize(keys, self.bounds, right=True)
        if len(keys) and pairs.lengths.min() < self.shortest:
            (close,) = (pairs.lengths < self.shortest).nonzero(as_tuple=True)
            if len(close) > _CLOSE_PAIRS:
                return None
            functions = self.radial.functions(species[pairs.senders[close]], species[pairs.receivers[close]])
            piece[close] = len(pieces.starts) + torch.arange(len(close))
            pieces = splines.joined([pieces, splines.tangents(functions, pairs.lengths[close]).to(self.dtype)])
            tensors = _tensors(pieces)
        return piece, pieces.rows.index_select(0, piece), *tensors


def _tensors(pieces: Pieces) -> tuple[Tensor, ...]:
    """Each piece's start and powers, and for each group, rows that overlap: a coefficient and the next ones."""
    return pieces.polynomials, *(c.flatten().unfold(0, ORDER * c.shape[1], c.shape[1]) for c in pieces.coefficients)


def _bytes(pieces: Any) -> int:
    return 0 if pieces is None else sum(c.nbytes for c in pieces.coefficients)
