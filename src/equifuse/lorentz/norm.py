"""Layer normalisation of multivectors and scalars."""

from __future__ import annotations

import math
from functools import reduce
from operator import add
from typing import Any

import torch
from torch import nn

from equifuse.block import Block, freeze_empty
from equifuse.lorentz.features import Layout, Multivectors
from equifuse.lorentz.pair import Pair
from equifuse.program.functions import rsqrt, where
from equifuse.program.value import Value
from equifuse.tracing.options import check_count, check_flag
from equifuse.tracing.scalars import ScalarLayout, Scalars
from equifuse.tracing.tracer import parameter

_SCALAR_EPSILON = 1e-5  # That of torch.nn.functional.layer_norm.


def layer_norm(layer: Any, x: Multivectors, s: Scalars | None, epsilon: Value | float, gain: Value | float) -> Pair:
    """The equation of :class:`EquiLayerNorm`, for any module with ``weight_mv`` and ``weight_s``."""
    q = reduce(add, (x.square(grade).apply("abs") for grade in range(5))).mean().value
    floored = where(q - epsilon, q, epsilon)  # max(q, epsilon)
    y = x * Scalars(rsqrt(floored) * gain)
    t = None if s is None else s.normalized(_SCALAR_EPSILON)
    if layer.weight_mv is not None:
        y = y.scale_grades(parameter(layer, "weight_mv", (len(y), 5)))
    if layer.weight_s is not None and t is not None:
        t = t * parameter(layer, "weight_s", (len(t),))
    return y, t


class EquiLayerNorm(Block):
    """``y = gain · x / sqrt(max(q, ε))``, where ``q`` is the channel mean of ``Σ_k |Minkowski square of ⟨x⟩_k|``.

    Scalars get an ordinary layer norm. ``elementwise_affine`` adds a weight for each channel and grade, and for each
    scalar. Without it, a channel count of 0 accepts any number.
    """

    weight_mv: nn.Parameter | None
    weight_s: nn.Parameter | None

    def __init__(
        self,
        mv_channels: int = 0,
        s_channels: int = 0,
        mv_channel_dim: int = -2,
        epsilon: float = 0.01,
        gain: float = 1.0,
        elementwise_affine: bool = False,
    ) -> None:
        mv_channels = check_count("mv_channels", mv_channels, least=0)
        s_channels = check_count("s_channels", s_channels, least=0)
        if mv_channel_dim != -2:
            raise ValueError(
                f"EquiLayerNorm averages within a row, so mv_channel_dim must be -2, but got {mv_channel_dim}. "
                "Move that axis with torch.movedim."
            )
        if not (0 <= epsilon < math.inf and math.isfinite(gain)):
            raise ValueError(f"EquiLayerNorm needs a finite epsilon ≥ 0 and gain, but got {epsilon} and {gain}.")
        super().__init__(
            multivectors=Layout(mv_channels if mv_channels or elementwise_affine else None),
            scalars=ScalarLayout(s_channels if s_channels or elementwise_affine else None, optional=True),
        )
        self.mv_channel_dim = mv_channel_dim
        self.elementwise_affine = check_flag("elementwise_affine", elementwise_affine)
        self.epsilon, self.gain = float(epsilon), float(gain)
        self.register_parameter("weight_mv", nn.Parameter(torch.ones(mv_channels, 5)) if elementwise_affine else None)
        self.register_parameter("weight_s", nn.Parameter(torch.ones(s_channels)) if elementwise_affine else None)
        freeze_empty(self)

    def trace(self, multivectors: Multivectors, scalars: Scalars | None) -> Pair:
        return layer_norm(self, multivectors, scalars, self.epsilon, self.gain)

    def reset_parameters(self) -> None:
        for weight in self.parameters(recurse=False):
            nn.init.ones_(weight)

    def extra_repr(self) -> str:
        return f"epsilon={self.epsilon}, gain={self.gain}, elementwise_affine={self.elementwise_affine}"
