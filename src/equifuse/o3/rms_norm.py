"""Normalisation, term by term."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import nn

from equifuse.block import Block, freeze_empty
from equifuse.o3.features import Features, Layout
from equifuse.o3.irreps import EVEN, IrrepsLike, as_irreps
from equifuse.program.functions import rsqrt
from equifuse.program.value import Value, dot, sum_copies
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.tracer import parameter


class RMSNorm(Block):
    """``y = weight ⊙ x / √(mean(x²) + eps) + bias``, with the mean over all copies and components of each term.

    ``weight`` is one gain per copy, from 1. ``bias`` is one number per ``0e`` copy, from 0.
    """

    def __init__(self, irreps: IrrepsLike, eps: float = 1e-6) -> None:
        super().__init__(x=Layout(irreps))
        if not 0 < eps < math.inf:
            raise ValueError(f"eps must be positive and finite, so that an all-zero term stays zero, but got {eps}.")
        self.irreps_in = self.irreps_out = as_irreps(irreps)
        self.eps = float(eps)
        self.weight = nn.Parameter(torch.ones(self.irreps_in.num_irreps))
        self.bias = nn.Parameter(torch.zeros(self.irreps_in.count(EVEN)))
        freeze_empty(self)

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def trace(self, x: Features) -> Features:
        return self.rescaled(x, self.mean_squares(x))

    def mean_squares(self, x: Features) -> list[Value]:
        """One number for each term."""
        return [sum_copies(dot(term, term)) * (1 / max(term.copies * term.dim, 1)) for term in x.blocks]

    def rescaled(self, x: Features, squares: Sequence[Value]) -> Features:
        gains = Scalars.of(parameter(self, "weight", (x.irreps.num_irreps,))).split([mul for mul, _ in x.irreps])
        factors = [gain * Scalars(rsqrt(square + self.eps)) for gain, square in zip(gains, squares, strict=True)]
        return x.scale_copies(Scalars.concat(factors)).add_bias(parameter(self, "bias", (x.irreps.count(EVEN),)))

    def extra_repr(self) -> str:
        return f"{self.irreps_in}, eps={self.eps}"
