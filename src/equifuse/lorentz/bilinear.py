"""The layer that builds new geometric features from geometric products."""

from __future__ import annotations

from typing import Any

from equifuse.block import Block
from equifuse.lorentz.config import ConfigLike, PrimitivesConfig
from equifuse.lorentz.features import Multivectors
from equifuse.lorentz.linear import EquiLinear
from equifuse.lorentz.norm import EquiLayerNorm
from equifuse.lorentz.pair import Pair, trace_pair
from equifuse.tracing.options import check_count
from equifuse.tracing.scalars import Scalars


def bilinear(
    layer: Any, x: Multivectors, s: Scalars | None, hidden_mv_channels: int, out_mv_channels: int, out_s_channels: int
) -> Pair:
    """The equation of :class:`GeometricBilinear`, for any module with its children and ``primitives``."""
    left, _ = trace_pair(layer.linear_left, x, s, hidden_mv_channels, 0)
    right, _ = trace_pair(layer.linear_right, x, s, hidden_mv_channels, 0)
    product = left * right if layer.primitives.bivector else (left * right).grade(0, 1, 3, 4)
    y, t = trace_pair(layer.linear_out, product, s, out_mv_channels, out_s_channels)
    return trace_pair(layer.norm, y, t, out_mv_channels, out_s_channels)


class GeometricBilinear(Block):
    """``(y, s') = norm(linear_out(linear_left(x, s) linear_right(x, s), s))``, with a geometric product per channel.

    The right factor starts near 1. The product has ``hidden_mv_channels`` channels, by default the output's number.
    """

    def __init__(
        self,
        in_mv_channels: int,
        out_mv_channels: int,
        primitives: PrimitivesConfig | ConfigLike,
        hidden_mv_channels: int | None = None,
        in_s_channels: int = 0,
        out_s_channels: int = 0,
    ) -> None:
        hidden = (
            out_mv_channels
            if hidden_mv_channels is None
            else check_count("hidden_mv_channels", hidden_mv_channels, least=0)
        )
        left = EquiLinear(in_mv_channels, hidden, primitives, in_s_channels)
        super().__init__(**left.layouts)
        self.primitives = left.primitives
        self.linear_left = left
        self.linear_right = EquiLinear(
            in_mv_channels, hidden, primitives, in_s_channels, initialization="almost_unit_scalar"
        )
        self.linear_out = out = EquiLinear(hidden, out_mv_channels, primitives, in_s_channels, out_s_channels)
        self.norm = EquiLayerNorm()
        self.in_mv_channels, self.in_s_channels = left.in_mv_channels, left.in_s_channels
        self.hidden_mv_channels = left.out_mv_channels
        self.out_mv_channels, self.out_s_channels = out.out_mv_channels, out.out_s_channels

    def trace(self, multivectors: Multivectors, scalars: Scalars | None) -> Pair:
        return bilinear(self, multivectors, scalars, self.hidden_mv_channels, self.out_mv_channels, self.out_s_channels)
