"""The MLP of an L-GATr block."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from torch import nn

from equifuse.block import Block
from equifuse.lorentz.bilinear import GeometricBilinear
from equifuse.lorentz.config import ConfigLike, MLPConfig, PrimitivesConfig
from equifuse.lorentz.dropout import GradeDropout
from equifuse.lorentz.features import Multivectors
from equifuse.lorentz.linear import EquiLinear
from equifuse.lorentz.nonlinearity import ScalarGatedNonlinearity, named_activation
from equifuse.lorentz.pair import Pair, pair_layouts, trace_pair
from equifuse.tracing.options import check_count
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.tracer import watch


def chain(layers: nn.ModuleList, x: Multivectors, s: Scalars | None, channels: Sequence[tuple[int, int]] = ()) -> Pair:
    """The equation of :class:`GeoMLP`: each layer in turn.

    ``channels`` holds the multivector and scalar channels that each layer gave when the list was built. They are
    expected of a replacement that has no equation. In a list of another length, such a layer keeps its input's.
    """
    watch(layers)
    for index, layer in enumerate(layers):
        expected = channels[index] if len(channels) == len(layers) else (len(x), len(s) if s else 0)
        x, s = trace_pair(layer, x, s, *expected)
    return x, s


class GeoMLP(Block):
    """``(y, s') = EquiLinear(gate(GeometricBilinear(x, s)))``, with a further gate and linear map per further layer.

    ``gate`` is a :class:`ScalarGatedNonlinearity`. With ``primitives.geometric_product`` off, a gate and a linear
    map stand in for the bilinear one. Unless ``config.dropout_prob`` is ``None``, a dropout follows every map.
    """

    def __init__(self, config: MLPConfig | ConfigLike, primitives: PrimitivesConfig | ConfigLike) -> None:
        config, primitives = MLPConfig.cast(config), PrimitivesConfig.cast(primitives)
        outer = (
            check_count("mv_channels", config.mv_channels, least=0),
            check_count("s_channels", config.s_channels, least=0),
        )
        ratio, depth = check_count("mlp_ratio", config.mlp_ratio), check_count("num_layers_mlp", config.num_layers_mlp)
        named_activation(config.nonlinearity)  # Refuses an unknown name, even if no gate is built.
        super().__init__(**pair_layouts(*outer))
        self.primitives = primitives
        self.in_mv_channels, self.in_s_channels = self.out_mv_channels, self.out_s_channels = outer

        inner = ratio * outer[0], ratio * outer[1]
        widths = [outer] + [inner] * (depth - 1) + [outer]
        built: list[tuple[nn.Module, tuple[int, int]]] = []  # Each layer, with the channels that it gives.
        for before, after in pairwise(widths):
            if primitives.geometric_product and not built:
                built.append((GeometricBilinear(before[0], after[0], primitives, None, before[1], after[1]), after))
            else:
                built.append((ScalarGatedNonlinearity(config.nonlinearity), before))
                built.append((EquiLinear(before[0], after[0], primitives, before[1], after[1]), after))
            if config.dropout_prob is not None:
                built.append((GradeDropout(config.dropout_prob), after))
        self.layers = nn.ModuleList(layer for layer, _ in built)
        self._channels = tuple(channels for _, channels in built)

    def trace(self, multivectors: Multivectors, scalars: Scalars | None) -> Pair:
        return chain(self.layers, multivectors, scalars, self._channels)
