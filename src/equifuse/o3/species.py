"""The equivariant linear map with other weights for each species."""

from __future__ import annotations

import math
from typing import Any

import torch

from equifuse.o3.features import Features, Layout
from equifuse.o3.irreps import Irreps, IrrepsLike, as_irreps
from equifuse.o3.products.layers import allowed_paths
from equifuse.o3.products.paths import Instruction
from equifuse.o3.weights import Weighted, split_weights
from equifuse.program import value as v
from equifuse.tracing.indices import RowSpecies, Species


def species_linear(layer: Any, x: Features, species: RowSpecies) -> Features:
    """The equation of :class:`SpeciesLinear`, and of a fully connected product whose second input is one-hot."""
    x, paths = x.regroup(layer.irreps_in1), layer.instructions
    is_dense = all(ins.connection_mode == "uvw" and ins.has_weight for ins in paths)
    if not is_dense or layer.irreps_in2 != Irreps(f"{species.count}x0e") or not layer.shared_weights:
        raise ValueError(f"{type(layer).__name__} is not a fully connected product with {species.count}x0e")
    sums = [[v.zeros(mul, ir.dim)] for mul, ir in layer.irreps_out]
    for ins, w in zip(paths, split_weights(layer, "weight", None, [ins.path_shape for ins in paths]), strict=True):
        if w.view.size:
            y = v.mix(species.choose(w.view, axis=1), x.blocks[ins.i_in1])
            sums[ins.i_out].append(y * (ins.path_weight / math.sqrt(y.dim)))
    return Features(layer.irreps_out, tuple(v.add(*terms) for terms in sums))


class SpeciesLinear(Weighted):
    """``y[w] = Σ_u W[u, s, w] x[u] / √(fan_in · species)`` in a row of species ``s``, called as ``layer(x, species)``.

    It is ``FullyConnectedTensorProduct(irreps_in, f"{species}x0e", irreps_out)`` of ``x`` and the one-hot species, with
    the same state dict, at the cost of a single species. For fractions of species, use that product.
    """

    def __init__(self, irreps_in: IrrepsLike, irreps_out: IrrepsLike, species: int) -> None:
        irreps_in, irreps_out, kinds = as_irreps(irreps_in), as_irreps(irreps_out), Species(species)
        super().__init__(x=Layout(irreps_in), species=kinds)
        self.irreps_in = self.irreps_in1 = irreps_in
        self.irreps_in2, self.irreps_out = Irreps(f"{kinds.count}x0e"), irreps_out
        self.instructions, self.internal_weights, self.shared_weights = [], True, True
        for i, j, k in allowed_paths(irreps_in, self.irreps_in2, irreps_out):
            mul, ir = irreps_out[k]
            path_weight = math.sqrt(ir.dim / max(irreps_in.count(ir) * kinds.count, 1))
            self.instructions.append(
                Instruction(i, j, k, "uvw", True, path_weight, (irreps_in[i].mul, kinds.count, mul))
            )
        self.weight_numel = sum(math.prod(ins.path_shape) for ins in self.instructions)
        self._hold("weight", self.weight_numel)
        self.register_buffer("output_mask", torch.empty(irreps_out.dim))
        self.reset_parameters()

    def trace(self, x: Features, species: RowSpecies) -> Features:
        return species_linear(self, x, species)

    def _weighted(self) -> list[int]:
        return list(range(len(self.instructions)))

    def extra_repr(self) -> str:
        return f"{self.irreps_in} -> {self.irreps_out} | {self.irreps_in2.dim} species, {self.weight_numel} weights"
