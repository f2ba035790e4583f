"""Normalisation of each row."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from equifuse.block import Block, freeze_empty
from equifuse.o3.features import Features, Layout
from equifuse.o3.irreps import EVEN, IrrepsLike, as_irreps
from equifuse.program.functions import rsqrt
from equifuse.program.value import Value, add, dot, sum_copies, zeros
from equifuse.tracing.options import check_flag
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.tracer import parameter

# An empty buffer, which a layer with one size for the whole row has. Releases up to 0.2 had a size for each term, and
# no such key. So a state dict says which function it was trained with, however it was stored, cast or averaged.
_MARK = "whole_row"


class RMSNorm(Block):
    """``y = weight ⊙ x / √(mean(x²) + eps) + bias``, with the mean over all components of the row.

    ``weight`` is one gain per copy, from 1. ``bias`` is one number per ``0e`` copy, from 0.

    Args:
        per_term: take a mean for each term instead. That magnifies the rounding noise in a term that symmetry makes
            vanish. Loading a state dict sets this to what it was when the weights were saved.
    """

    def __init__(self, irreps: IrrepsLike, eps: float = 1e-6, *, per_term: bool = False) -> None:
        super().__init__(x=Layout(irreps))
        if not 0 < eps < math.inf:
            raise ValueError(f"eps must be positive and finite, so that an all-zero row stays zero, but got {eps}.")
        self.irreps_in = self.irreps_out = as_irreps(irreps)
        self.eps = float(eps)
        self.weight = nn.Parameter(torch.ones(self.irreps_in.num_irreps))
        self.bias = nn.Parameter(torch.zeros(self.irreps_in.count(EVEN)))
        self.per_term = per_term
        freeze_empty(self)

    @property
    def per_term(self) -> bool:
        """Whether each term is divided by its own size. It can be set, and loading a state dict sets it."""
        return self._per_term

    @per_term.setter
    def per_term(self, per_term: bool) -> None:
        self._per_term = check_flag("per_term", per_term)
        if per_term:
            self._buffers.pop(_MARK, None)
        elif _MARK not in self._buffers:
            self.register_buffer(_MARK, torch.empty(0, dtype=self.bias.dtype, device=self.bias.device))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def trace(self, x: Features) -> Features:
        return self.rescaled(x, self.mean_squares(x))

    def mean_squares(self, x: Features) -> list[Value]:
        """One number for the row, or one for each term."""
        sums = [sum_copies(dot(term, term)) for term in x.blocks]
        if self.per_term:
            return [total * (1 / max(term.copies * term.dim, 1)) for total, term in zip(sums, x.blocks, strict=True)]
        return [add(zeros(1, 1), *sums) * (1 / max(x.irreps.dim, 1))]

    def rescaled(self, x: Features, squares: Sequence[Value]) -> Features:
        """The layer's result, given what :meth:`mean_squares` gives or an average of that."""
        weight = Scalars.of(parameter(self, "weight", (x.irreps.num_irreps,)))
        gains = weight.split([mul for mul, _ in x.irreps])
        squares = squares if self.per_term else [squares[0]] * len(gains)
        factors = [gain * Scalars(rsqrt(square + self.eps)) for gain, square in zip(gains, squares, strict=True)]
        return x.scale_copies(Scalars.concat(factors)).add_bias(parameter(self, "bias", (x.irreps.count(EVEN),)))

    def extra_repr(self) -> str:
        return f"{self.irreps_in}, eps={self.eps}" + (", per_term=True" if self.per_term else "")

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *others: Any, **options: Any) -> None:
        if any(prefix + name in state_dict for name in ("weight", "bias", _MARK)):
            self.per_term = prefix + _MARK not in state_dict
        super()._load_from_state_dict(state_dict, prefix, *others, **options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_per_term": True} | state)  # As in the pickles of releases up to 0.2.
