"""Normalisation by one number for all degrees."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from equifuse.block import Block, freeze_empty
from equifuse.o3.features import Features, Layout
from equifuse.o3.irreps import EVEN, IrrepsLike, as_irreps
from equifuse.program import value as v
from equifuse.program.functions import rsqrt
from equifuse.tracing.options import check_flag, check_positive
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.tracer import parameter


def centred(x: Features) -> Features:
    """The features, with the mean of their ``0e`` copies taken off those."""
    return x.add_bias(-x.scalars().mean())


def normalized_together(x: Features, eps: float, shares: Sequence[float] | None = None) -> Features:
    """``x / √(Σ_t share_t mean(x_t²) + eps)`` over the terms ``t``. By default those with copies have equal shares."""
    if shares is None:
        filled = sum(term.copies > 0 for term in x.blocks)
        shares = [1 / max(filled, 1)] * len(x.blocks)
    square = v.fill(eps)
    for share, term in zip(shares, x.blocks, strict=True):
        square += Scalars(v.dot(term, term)).mean().value * (share / term.dim)
    return x * Scalars(rsqrt(square))


class DegreeNorm(Block):
    """``y = weight ⊙ x / √(mean_t mean(x_t²) + eps) + bias``: the norm of EquiformerV2, eSEN and UMA.

    Each term ``t`` counts equally, and all are divided by the same number. So the degrees keep their relative sizes,
    and one that vanishes by symmetry stays small. With ``centre``, the ``0e`` copies first lose their mean, unless
    there is only one, of which nothing would be left.
    """

    def __init__(self, irreps: IrrepsLike, eps: float = 1e-5, *, centre: bool = True) -> None:
        super().__init__(x=Layout(irreps))
        self.irreps_in = self.irreps_out = as_irreps(irreps)
        self.eps, self.centre = check_positive("eps", eps), check_flag("centre", centre)
        self.weight = nn.Parameter(torch.ones(self.irreps_in.num_irreps))
        self.bias = nn.Parameter(torch.zeros(self.irreps_in.count(EVEN)))
        freeze_empty(self)

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def trace(self, x: Features) -> Features:
        is_centred = self.centre and x.irreps.count(EVEN) > 1
        y = normalized_together(centred(x) if is_centred else x, self.eps)
        y = y.scale_copies(parameter(self, "weight", (x.irreps.num_irreps,)))
        return y.add_bias(parameter(self, "bias", (x.irreps.count(EVEN),)))

    def extra_repr(self) -> str:
        return f"{self.irreps_in}, eps={self.eps}"
