"""The tables of a potential's radial values, one for each pair of species that has functions of its own."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping
from itertools import accumulate, product

import torch
from torch import Tensor, nn

from equifuse.dynamics.freezing.functions import RadialFunctions, kinks, zeros
from equifuse.dynamics.freezing.radial import Needs, Radial
from equifuse.dynamics.freezing.replay import Weights
from equifuse.dynamics.splines.fitting import ORDER, Pieces, fit
from equifuse.dynamics.splines.lookup import searched_count, searched_starts
from equifuse.program.program import in_order, view_of

Pair = tuple[int, int]  # The species of a source and a target.

_SHORTEST = 1 / 12  # Of the cutoff. Closer pairs are rare, and their functions steep.
_TABLE_BYTES = 96 << 20  # Far past the caches, reading a table takes longer than computing its entries.
_MOST_KINKS = 48
_LINE = 16  # The float32 numbers in a cache line.


class Splines(nn.Module):
    """Tables end to end, as a :class:`Lookup` reads them. One that has not been added has an empty span."""

    spans: Tensor
    starts: Tensor
    polynomials: Tensor
    coefficients: Tensor

    def __init__(self, tables: int, rows: int, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("spans", torch.zeros(tables, 2, dtype=dtype))
        self.register_buffer("starts", torch.zeros(rows, dtype=dtype))
        # Rows that are never written take no memory.
        self.register_buffer("polynomials", torch.empty(rows, 1 + ORDER * (ORDER - 1), dtype=dtype))
        self.register_buffer("coefficients", torch.empty(rows, width, dtype=dtype))

    def write(self, table: int, first: int, pieces: Pieces) -> None:
        rows, columns = pieces.coefficients.shape
        self.starts[first : first + rows] = searched_starts(pieces)
        self.polynomials[first : first + rows] = pieces.polynomials
        self.coefficients[first : first + rows, :columns] = pieces.coefficients
        self.coefficients[first : first + rows, columns:] = 0
        self.spans[table] = torch.tensor([first, first + searched_count(pieces)])

    def resized(self, rows: int, used: int) -> Splines:
        """The first ``used`` rows in a new module of this many."""
        new = Splines(len(self.spans), rows, self.coefficients.shape[1], self.spans.dtype)
        new.spans.copy_(self.spans)
        for name in ("starts", "polynomials", "coefficients"):
            new.get_buffer(name)[:used] = self.get_buffer(name)[:used]
        return new


class Tables:
    """Fits tables as their pairs of species are met, and keeps them while there is room.

    With ``reserve``, the room for all pairs is set aside at once, so that new tables need no new kernels.
    """

    def __init__(
        self, radial: Radial, weights: Mapping[int, Tensor], tolerance: float, dtype: torch.dtype, reserve: bool
    ) -> None:
        potential = radial.recording.potential
        self.needs, self.tolerance, self.count = radial.needs, tolerance, len(potential.numbers)
        self.cutoff, self.shortest = potential.cutoff, potential.cutoff * _SHORTEST
        self.is_by_pair = self.needs != Needs.LENGTH

        values = sorted(radial.tabulated, key=lambda x: x.copies % _LINE > 0)  # Whole cache lines come first.
        *self.groups, width = accumulate((x.copies for x in values), initial=0)
        self.first_column = dict(zip(values, self.groups, strict=True))
        read = {view.argument for x in in_order(values) if (view := view_of(x)) is not None}
        self.weights = Weights({position: weights[position] for position in sorted(read)}, torch.float64)
        self.functions = RadialFunctions(radial, values, self.weights)
        self.switches = RadialFunctions(radial, radial.switches, self.weights) if radial.switches else None

        # An odd number of lines keeps the rows that a lookup reads out of each other's cache sets.
        width = _LINE * (-(-width // _LINE) | 1)
        self.most_rows = _TABLE_BYTES // ((width + ORDER * ORDER) * dtype.itemsize)
        self.is_reserved = reserve and self.is_by_pair
        rows = self.most_rows if self.is_reserved else 0
        self.splines = Splines(self.count**2 if self.is_by_pair else 1, rows, width, dtype)
        self._forget()

    def _forget(self) -> None:
        self.used = 0
        self.fitted: set[Pair] = set()
        self.hopeless: list[set[Pair]] = []  # Sets of pairs that get no tables.
        self.splines.spans.zero_()

    def update(self, weights: Mapping[int, Tensor]) -> None:
        """Drop the tables if a weight that they were fitted to has changed."""
        if not self.weights.equal(weights):
            self.weights.update(weights)
            self._forget()

    def missing(self, species: Collection[int]) -> set[Pair]:
        return self._pairs(species) - self.fitted

    def serve(self, species: Collection[int]) -> None:
        """Fit what these species lack. If that fails, a warning says why, and some stay missing."""
        pairs = self._pairs(species)
        if any(hopeless <= pairs for hopeless in self.hopeless):
            return
        rows_each = 0.0
        while missing := sorted(pairs - self.fitted):
            if len(pairs) * rows_each > 2 * self.most_rows:  # Even if each pair shared a table with its mirror image.
                return self._give_up(pairs, f"they would take more than {_TABLE_BYTES >> 20} MiB")
            pair = missing[0]
            if self._share_mirror_image(pair):
                continue
            if (pieces := self._fit(pair)) is None:
                return self._give_up({pair}, "its functions of a length have too many kinks, or are not finite")
            rows_each = len(pieces.starts)
            if self.used + rows_each <= self.most_rows:
                self._add(pair, pieces)
            elif self.fitted <= pairs:
                return self._give_up(pairs, f"they would take more than {_TABLE_BYTES >> 20} MiB")
            else:
                self._forget()
        return None

    def _pairs(self, species: Collection[int]) -> set[Pair]:
        """The pairs that need a table. Species 0 stands for all at an end that makes no difference."""
        sources = species if Needs.SOURCE in self.needs else [0]
        targets = species if Needs.TARGET in self.needs else [0]
        return set(product(sources, targets))

    def _give_up(self, pairs: set[Pair], reason: str) -> None:
        self.hopeless.append(pairs)
        warnings.warn(f"These elements run without radial tables, and so more slowly: {reason}.", stacklevel=2)

    def _fit(self, pair: Pair) -> Pieces | None:
        functions, breaks = self.functions.of_pair(*pair), []
        if self.switches is not None:
            candidates = zeros(self.switches.of_pair(*pair), self.shortest, self.cutoff)
            if len(candidates) > _MOST_KINKS:
                return None
            breaks = kinks(functions, self.groups, candidates, self.cutoff - self.shortest)
        return fit(functions, [self.shortest, *breaks, self.cutoff], self.tolerance, self.groups)

    def _share_mirror_image(self, pair: Pair) -> bool:
        """Give a pair the table of the same species the other way round, if that has the same functions."""
        mirrored = pair[1], pair[0]
        if mirrored not in self.fitted or Needs.SOURCE | Needs.TARGET not in self.needs:
            return False
        lengths = torch.linspace(self.shortest, self.cutoff, 64, dtype=torch.float64)[:, None]
        own, other = (self.functions.of_pair(*each)(lengths) for each in (pair, mirrored))
        if not ((own - other).abs() <= 1e-12 * own.abs().amax(dim=0)).all():
            return False
        self._mark(pair, self._number(mirrored))
        return True

    def _add(self, pair: Pair, pieces: Pieces) -> None:
        rows = self.used + len(pieces.starts)
        if not self.is_reserved:
            self.splines = self.splines.resized(rows, self.used)
        self.splines.write(self._number(pair), self.used, pieces)
        self.used = rows
        self._mark(pair, self._number(pair))

    def _mark(self, pair: Pair, table: int) -> None:
        """Point all the pairs that this one stands for at a table."""
        self.fitted.add(pair)
        if self.is_by_pair:
            source = pair[0] if Needs.SOURCE in self.needs else slice(None)
            target = pair[1] if Needs.TARGET in self.needs else slice(None)
            self.splines.spans.view(self.count, self.count, 2)[source, target] = self.splines.spans[table].clone()

    def _number(self, pair: Pair) -> int:
        return pair[0] * self.count + pair[1]
