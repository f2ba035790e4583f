"""A fully connected product whose weights are products of two factors, as in DeepH-E3 and MANDALA."""

from __future__ import annotations

import math
from collections import Counter
from itertools import groupby

import torch
from torch import Tensor, nn

from equifuse.block import Block, freeze_empty
from equifuse.o3.clebsch_gordan import couple, factor
from equifuse.o3.features import Features, Layout
from equifuse.o3.irreps import IrrepsLike, as_irreps
from equifuse.o3.products.layers import allowed_paths
from equifuse.o3.products.paths import MODES
from equifuse.o3.weights import split_weights
from equifuse.program.value import add, mix, zeros


class FactoredTensorProduct(Block):
    """``z[w] = Σ_paths Σ_uv W₁[u, w] W₂[v, w] x[u] ⊗ y[v]``, called as ``layer(x, y)``.

    It has the paths and the normalisation of :class:`FullyConnectedTensorProduct`, but never forms weights of shape
    ``(u, v, w)``. ``weight1`` and ``weight2`` hold each path's matrix in turn, for the paths sorted by output term.
    """

    def __init__(self, irreps_in1: IrrepsLike, irreps_in2: IrrepsLike, irreps_out: IrrepsLike) -> None:
        super().__init__(x=Layout(irreps_in1), y=Layout(irreps_in2))
        irreps = as_irreps(irreps_in1), as_irreps(irreps_in2), as_irreps(irreps_out)
        self.irreps_in1, self.irreps_in2, self.irreps_out = irreps
        found = {
            (i, j, k): (irreps[0][i].mul, irreps[1][j].mul, irreps[2][k].mul) for i, j, k in allowed_paths(*irreps)
        }
        filled = [path for path, multiplicities in found.items() if 0 not in multiplicities]
        self.paths = tuple(sorted(filled, key=lambda path: path[2]))  # By the output term.
        self.shapes = tuple(found[path] for path in self.paths)
        self.sizes = {
            "weight1": sum(u * w for u, _, w in self.shapes),
            "weight2": sum(v * w for _, v, w in self.shapes),
        }
        self.weight1, self.weight2 = (nn.Parameter(torch.empty(size)) for size in self.sizes.values())
        self.reset_parameters()
        freeze_empty(self)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight1)
        nn.init.normal_(self.weight2)

    @property
    def folded(self) -> Tensor:
        """``W₁ W₂``, for a ``y`` of single copies, such as harmonics. Then it is no larger than ``W₁``."""
        for name, size in self.sizes.items():
            if (shape := tuple(getattr(self, name).shape)) != (size,):
                raise ValueError(f"FactoredTensorProduct expects {name} of shape {(size,)}, but got {shape}.")
        runs = [(len(list(run)), u, w) for (u, _, w), run in groupby(self.shapes)]
        first = self.weight1.split([n * u * w for n, u, w in runs])
        second = self.weight2.split([n * w for n, _, w in runs])
        parts = [a.view(n, u, w) * b.view(n, 1, w) for a, b, (n, u, w) in zip(first, second, runs, strict=True)]
        return torch.cat([part.flatten() for part in parts])

    def trace(self, x: Features, y: Features) -> Features:
        operands = [(x.blocks[i], y.blocks[j]) for i, j, _ in self.paths]
        degrees = [(x.irreps[i].ir.l, y.irreps[j].ir.l, self.irreps_out[k].ir.l) for i, j, k in self.paths]
        first = split_weights(self, "weight1", None, [(u, w) for u, _, w in self.shapes])
        second = split_weights(self, "weight2", None, [(v, w) for _, v, w in self.shapes])
        if all(v == 1 for _, v, _ in self.shapes):
            weights = split_weights(self, "folded", None, self.shapes)
            results = [MODES["uvw"].path(d, *pair, w) for d, pair, w in zip(degrees, operands, weights, strict=True)]
        else:
            results = [
                couple(d, mix(w1.view, a), mix(w2.view, b))
                for d, (a, b), w1, w2 in zip(degrees, operands, first, second, strict=True)
            ]
        summands: Counter[int] = Counter()
        for (*_, k), (u, v, _) in zip(self.paths, self.shapes, strict=True):
            summands[k] += u * v
        sums = [[zeros(mul, ir.dim)] for mul, ir in self.irreps_out]
        for (*_, k), d, z in zip(self.paths, degrees, results, strict=True):
            sums[k].append(z * factor(d, math.sqrt(z.dim / summands[k])))
        return Features(self.irreps_out, tuple(add(*terms) for terms in sums))

    def extra_repr(self) -> str:
        return f"{self.irreps_in1} x {self.irreps_in2} -> {self.irreps_out}"
