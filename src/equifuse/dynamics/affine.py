"""A frozen model's linear maps, found by calling it. So any chain of them costs one, whatever its classes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from equifuse.o3.features import Features
from equifuse.o3.irreps import EVEN, as_irreps
from equifuse.o3.weights import spans
from equifuse.program import value as v
from equifuse.tracing.tracer import parameter


class BySpecies(nn.Module):
    """Weights with one row for each species, which ``weights_of`` computes once that species is met."""

    weight: Tensor

    def __init__(self, weights_of: Callable[[int], Tensor], count: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.weights_of, self.shape = weights_of, (count, *shape)

    def allocate(self, dtype: torch.dtype) -> None:
        self.register_buffer("weight", torch.zeros(self.shape, dtype=dtype))
        if self.shape[0] == 1:
            self.weight[0] = self.weights_of(0)

    def include(self, species: int) -> None:
        if self.shape[0] > 1:
            self.weight[species] = self.weights_of(species)

    def view(self, species: Any) -> Any:
        weight = parameter(self, "weight")
        return weight[0] if self.shape[0] == 1 else species.choose(weight)


class Affine(BySpecies):
    """``y[v] = Σ_u W[u, v] x[u] + b[v]`` over the copies of each irrep, equal to an equivariant ``function``.

    ``function(x, species)`` takes float64 rows and an integer. With a ``count`` of 1, all species share the map.
    """

    def __init__(
        self, function: Callable[[Tensor, int], Tensor], irreps_in: Any, irreps_out: Any, count: int = 1
    ) -> None:
        self.function = function
        self.irreps_in, self.irreps_out = as_irreps(str(irreps_in)), as_irreps(str(irreps_out))
        inputs, outputs = list(enumerate(self.irreps_in)), list(enumerate(self.irreps_out))
        self.paths: list[tuple[int | None, int]] = [(i, o) for i, a in inputs for o, b in outputs if a.ir == b.ir]
        self.paths += [(None, o) for o, b in outputs if b.ir == EVEN]
        self.shapes = [(1 if i is None else self.irreps_in[i].mul, self.irreps_out[o].mul) for i, o in self.paths]
        super().__init__(self._probe, count, (sum(rows * columns for rows, columns in self.shapes),))

    def _probe(self, species: int) -> Tensor:
        """Row 0 is zero, and row ``1 + u`` has a 1 in the first component of copy ``u`` of every irrep."""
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
        parts = [firsts[o][0] if i is None else firsts[o][rows[i]] - firsts[o][0] for i, o in self.paths]
        return torch.cat([x.new_zeros(0), *(part.flatten() for part in parts)])

    def of(self, x: Features | None, species: Any = None) -> Features:
        """The map of traced features. An embedding has no input."""
        blocks = () if x is None else Features.of(x).regroup(self.irreps_in).blocks
        weight = self.view(species)
        sums = [[v.zeros(mul, ir.dim)] for mul, ir in self.irreps_out]
        for (i, o), shape, span in zip(self.paths, self.shapes, spans(self.shapes), strict=True):
            if 0 not in shape:
                sums[o].append(v.shared(weight[span]) if i is None else v.mix(weight[span].reshape(*shape), blocks[i]))
        return Features(self.irreps_out, tuple(v.add(*terms) for terms in sums))


def shared(function: Callable[[Tensor], Tensor], irreps_in: Any, irreps_out: Any) -> Affine:
    """A map that does not depend on the species."""
    return Affine(lambda x, _: function(x), irreps_in, irreps_out)


def linear(module: Any, factor: float = 1.0) -> Affine:
    """A module that states its irreps, as e3nn's ``Linear`` does, times a factor."""
    return shared(lambda x: module(x) * factor, module.irreps_in, module.irreps_out)


def one_hot(species: int, count: int, rows: int) -> Tensor:
    return torch.eye(count, dtype=torch.float64)[species].expand(rows, count)


def embedding(table: Tensor) -> Affine:
    """Invariants by species, from the rows of a table."""
    return Affine(lambda _, species: table[species][None], "", f"{table.shape[1]}x0e", len(table))
