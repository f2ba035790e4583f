"""A frozen model's linear maps, found by calling it. So any chain of them costs one, whatever its classes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from equifuse.o3.features import Features
from equifuse.o3.irreps import EVEN, as_irreps
from equifuse.o3.weights import spans
from equifuse.program import value as v
from equifuse.tracing.indices import RowSpecies
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.tracer import parameter


class Affine(nn.Module):
    """``y[v] = Σ_u W[u, v] x[u] + b[v]`` over the copies of each irrep, equal to a given equivariant ``function``.

    ``function(x, species)`` takes float64 rows and an integer. With a ``count`` of 1, all species share the map. Else
    the weights of a species are found once an :class:`Imported` potential is prepared for it.
    """

    weight: Tensor

    def __init__(
        self, function: Callable[[Tensor, int], Tensor], irreps_in: Any, irreps_out: Any, count: int = 1
    ) -> None:
        super().__init__()
        self.function, self.count = function, count
        self.irreps_in, self.irreps_out = as_irreps(str(irreps_in)), as_irreps(str(irreps_out))
        inputs, outputs = list(enumerate(self.irreps_in)), list(enumerate(self.irreps_out))
        # Each path leads from a term of the input to one of the output. A bias comes from no term.
        self.paths: list[tuple[int | None, int]] = [(i, o) for i, a in inputs for o, b in outputs if a.ir == b.ir]
        self.paths += [(None, o) for o, b in outputs if b.ir == EVEN]
        if count == 1:
            found = {path: weights for path, weights in zip(self.paths, self._probe(0), strict=True) if weights.any()}
            self.paths = list(found)
        self.shapes = [(1 if i is None else self.irreps_in[i].mul, self.irreps_out[o].mul) for i, o in self.paths]
        # NumPy's zeros take no memory until they are written.
        self.register_buffer("weight", torch.from_numpy(np.zeros((count, sum(a * b for a, b in self.shapes)))))
        self.register_buffer("is_included", torch.zeros(count, dtype=torch.bool))
        if count == 1:
            self._write(0, found.values())

    @classmethod
    def shared(cls, function: Callable[[Tensor], Tensor], irreps_in: Any, irreps_out: Any) -> Affine:
        """A map that does not depend on the species."""
        return cls(lambda x, _: function(x), irreps_in, irreps_out)

    @classmethod
    def linear(cls, module: Any, factor: float = 1.0) -> Affine:
        """A module that states its irreps, as e3nn's ``Linear`` does, times a factor."""
        return cls.shared(lambda x: module(x) * factor, module.irreps_in, module.irreps_out)

    def include(self, present: Iterable[int]) -> None:
        """Find the weights of these species, unless they are known."""
        for species in present if self.count > 1 else ():
            if not self.get_buffer("is_included")[species]:
                self._write(species, self._probe(species))

    def _write(self, species: int, weights: Iterable[Tensor]) -> None:
        self.weight[species] = torch.cat([self.weight.new_zeros(0), *(part.flatten() for part in weights)])
        self.get_buffer("is_included")[species] = True

    @torch.no_grad()
    def _probe(self, species: int) -> list[Tensor]:
        """Each path's weights. Row 0 is zero, and row ``1 + u`` has a 1 in the first component of every copy ``u``."""
        seen: Counter[Any] = Counter()
        rows = []
        for mul, ir in self.irreps_in:
            rows.append(1 + seen[ir] + torch.arange(mul))
            seen[ir] += mul
        x = torch.zeros(1 + max(seen.values(), default=0), self.irreps_in.dim, dtype=torch.float64)
        for (mul, ir), columns, chosen in zip(self.irreps_in, self.irreps_in.slices(), rows, strict=True):
            x[chosen, columns.start + ir.dim * torch.arange(mul)] = 1
        y = self.function(x, species)
        terms = zip(self.irreps_out, self.irreps_out.slices(), strict=True)
        firsts = [y[:, columns][:, :: ir.dim] for (_, ir), columns in terms]
        return [firsts[o][0] if i is None else firsts[o][rows[i]] - firsts[o][0] for i, o in self.paths]

    def of(self, x: Features | Scalars, species: RowSpecies | None = None) -> Features:
        """The map of traced features."""
        blocks = Features.of(x).regroup(self.irreps_in).blocks
        weights = parameter(self, "weight")
        if self.count > 1 and species is None:
            raise TypeError("This map has weights by species, so it needs them: write affine.of(x, species).")
        weight = weights[0] if species is None or self.count == 1 else species.choose(weights)
        sums = [[v.zeros(mul, ir.dim)] for mul, ir in self.irreps_out]
        for (i, o), shape, span in zip(self.paths, self.shapes, spans(self.shapes), strict=True):
            if 0 not in shape:
                sums[o].append(v.shared(weight[span]) if i is None else v.mix(weight[span].reshape(*shape), blocks[i]))
        return Features(self.irreps_out, tuple(v.add(*terms) for terms in sums))
