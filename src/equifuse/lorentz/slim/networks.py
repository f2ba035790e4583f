"""L-GATr-slim: its blocks, the network, and their conditional forms. The networks take ``(..., channels, 4)``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from equifuse.lorentz import transformer
from equifuse.lorentz.heads import Attending, cross_layouts
from equifuse.lorentz.slim.attention import SlimCrossAttention, SlimSelfAttention
from equifuse.lorentz.slim.features import Channels, Pair, Vectors, pair_layouts, pair_like
from equifuse.lorentz.slim.layers import SlimLinear, SlimMLP, SlimRMSNorm
from equifuse.tracing.jets import SCOPE, SCOPES
from equifuse.tracing.opaque import Opaque
from equifuse.tracing.options import check_count
from equifuse.tracing.scalars import Scalars


def conditional_block(
    layer: Any,
    x: Vectors,
    other_x: Vectors,
    s: Scalars,
    other_s: Scalars,
    scope: Opaque | None,
    cross_scope: Opaque | None,
) -> Pair:
    """The equation of :class:`ConditionalSlimBlock`, for any module with its children."""
    return transformer.conditional_block(layer, layer.selfattention, (x, s), (other_x, other_s), [scope], cross_scope)


def _inside(x: Vectors) -> Vectors:
    """A network's input in the order of axes that its layers take."""
    return Vectors(x.value, channels_last=True)


def network(layer: Any, sizes: Sequence[Channels], x: Vectors, s: Scalars, scope: Opaque | None) -> Pair:
    """The equation of :class:`LGATrSlim`. ``sizes`` holds the hidden channels, and those of the output."""
    y, t = transformer.network(layer, (_inside(x), s), None, [scope], *map(pair_like, sizes))
    return Vectors(y.value), t


def conditional_network(
    layer: Any,
    sizes: Sequence[Channels],
    x: Vectors,
    other_x: Vectors,
    s: Scalars,
    other_s: Scalars,
    *scopes: Opaque | None,
) -> Pair:
    """The equation of :class:`ConditionalLGATrSlim`. ``sizes`` holds the hidden channels, and those of the output."""
    own, condition = (_inside(x), s), (_inside(other_x), other_s)
    y, t = transformer.network(layer, own, condition, scopes, *map(pair_like, sizes))
    return Vectors(y.value), t


class SlimBlock(Attending):
    """``h = x + attention(norm1(x))`` and ``y = h + mlp(norm2(h))``, of vectors and scalars alike."""

    def __init__(
        self,
        v_channels: int,
        s_channels: int,
        num_heads: int,
        nonlinearity: str = "gelu",
        nonlinearity_v: str | None = "sigmoid",
        mlp_ratio: int = 2,
        attn_ratio: int = 1,
        num_layers_mlp: int = 2,
        dropout_prob: float | None = None,
        norm_elementwise_affine: bool = True,
    ) -> None:
        channels = v_channels, s_channels
        super().__init__(**pair_layouts(*channels), **SCOPE)
        self.norm1, self.norm2 = _norms(2, channels, norm_elementwise_affine)
        self.attention = SlimSelfAttention(*channels, num_heads, attn_ratio, dropout_prob)
        self.mlp = SlimMLP(*channels, nonlinearity, nonlinearity_v, mlp_ratio, num_layers_mlp, dropout_prob)

    def trace(self, *inputs: Any) -> Pair:
        return transformer.block(self, *inputs)


class ConditionalSlimBlock(Attending):
    """A :class:`SlimBlock` with ``h' = h + crossattention(norm2(h), condition)`` before its MLP."""

    def __init__(
        self,
        v_channels: int,
        v_channels_cond: int,
        s_channels: int,
        s_channels_cond: int,
        num_heads: int,
        nonlinearity: str = "gelu",
        nonlinearity_v: str | None = "sigmoid",
        mlp_ratio: int = 2,
        attn_ratio: int = 1,
        num_layers_mlp: int = 2,
        dropout_prob: float | None = None,
        norm_elementwise_affine: bool = True,
    ) -> None:
        channels, heads = (v_channels, s_channels), (num_heads, attn_ratio, dropout_prob)
        condition = pair_layouts(v_channels_cond, s_channels_cond)
        super().__init__(**cross_layouts(pair_layouts(*channels), condition), **SCOPES)
        self.norm1, self.norm2, self.norm3 = _norms(3, channels, norm_elementwise_affine)
        self.selfattention = SlimSelfAttention(v_channels, s_channels, *heads)
        self.crossattention = SlimCrossAttention(v_channels, v_channels_cond, s_channels, s_channels_cond, *heads)
        self.mlp = SlimMLP(*channels, nonlinearity, nonlinearity_v, mlp_ratio, num_layers_mlp, dropout_prob)

    def trace(self, *inputs: Any) -> Pair:
        return conditional_block(self, *inputs)


def _norms(count: int, channels: Channels, affine: bool) -> list[SlimRMSNorm]:
    return [SlimRMSNorm(*channels, elementwise_affine=affine) for _ in range(count)]


class _Network(Attending):
    def _add_layers(self, given: Channels, hidden: Channels, out: Channels, blocks: Sequence[nn.Module]) -> None:
        self._sizes = hidden, out
        self.linear_in = SlimLinear(given[0], hidden[0], given[1], hidden[1])
        self.blocks = nn.ModuleList(blocks)
        self.linear_out = SlimLinear(hidden[0], out[0], hidden[1], out[1])


class LGATrSlim(_Network):
    """A ``SlimLinear``, ``num_blocks`` of :class:`SlimBlock`, and another ``SlimLinear``.

    From ``num_heads`` on, the arguments are the blocks'. The last five are as for :class:`LGATr`.
    """

    def __init__(
        self,
        num_blocks: int,
        in_v_channels: int,
        out_v_channels: int,
        hidden_v_channels: int,
        in_s_channels: int,
        out_s_channels: int,
        hidden_s_channels: int,
        num_heads: int,
        nonlinearity: str = "gelu",
        nonlinearity_v: str | None = "sigmoid",
        mlp_ratio: int = 2,
        attn_ratio: int = 1,
        num_layers_mlp: int = 2,
        dropout_prob: float | None = None,
        norm_elementwise_affine: bool = True,
        checkpoint_blocks: bool = False,
        naive_amp: bool = False,
        compile: bool = False,
        compile_kwargs: Mapping[str, object] | None = None,
        activation_memory_budget: float | None = None,
    ) -> None:
        options = num_heads, nonlinearity, nonlinearity_v, mlp_ratio, attn_ratio, num_layers_mlp, dropout_prob
        given, hidden = (in_v_channels, in_s_channels), (hidden_v_channels, hidden_s_channels)
        super().__init__(**pair_layouts(*given, channels_last=False), **SCOPE)
        blocks = [
            SlimBlock(hidden[0], hidden[1], *options, norm_elementwise_affine)
            for _ in range(check_count("num_blocks", num_blocks, least=0))
        ]
        self._add_layers(given, hidden, (out_v_channels, out_s_channels), blocks)
        transformer.set_checkpoints(blocks, checkpoint_blocks)

    def trace(self, *inputs: Any) -> Pair:
        return network(self, self._sizes, *inputs)


class ConditionalLGATrSlim(_Network):
    """A ``SlimLinear``, ``num_blocks`` of :class:`ConditionalSlimBlock` on one condition, and a ``SlimLinear``.

    From ``num_heads`` on, the arguments are the blocks'. The last five are as for :class:`LGATr`.
    """

    def __init__(
        self,
        num_blocks: int,
        in_v_channels: int,
        v_channels_cond: int,
        out_v_channels: int,
        hidden_v_channels: int,
        in_s_channels: int,
        s_channels_cond: int,
        out_s_channels: int,
        hidden_s_channels: int,
        num_heads: int,
        nonlinearity: str = "gelu",
        nonlinearity_v: str | None = "sigmoid",
        mlp_ratio: int = 2,
        attn_ratio: int = 1,
        num_layers_mlp: int = 2,
        dropout_prob: float | None = None,
        norm_elementwise_affine: bool = True,
        checkpoint_blocks: bool = False,
        naive_amp: bool = False,
        compile: bool = False,
        compile_kwargs: Mapping[str, object] | None = None,
        activation_memory_budget: float | None = None,
    ) -> None:
        options = num_heads, nonlinearity, nonlinearity_v, mlp_ratio, attn_ratio, num_layers_mlp, dropout_prob
        given, hidden = (in_v_channels, in_s_channels), (hidden_v_channels, hidden_s_channels)
        condition = pair_layouts(v_channels_cond, s_channels_cond, channels_last=False)
        super().__init__(**cross_layouts(pair_layouts(*given, channels_last=False), condition), **SCOPES)
        blocks = [
            ConditionalSlimBlock(
                hidden[0], v_channels_cond, hidden[1], s_channels_cond, *options, norm_elementwise_affine
            )
            for _ in range(check_count("num_blocks", num_blocks, least=0))
        ]
        self._add_layers(given, hidden, (out_v_channels, out_s_channels), blocks)
        transformer.set_checkpoints(blocks, checkpoint_blocks)

    def trace(self, *inputs: Any) -> Pair:
        return conditional_network(self, self._sizes, *inputs)
