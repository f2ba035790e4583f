"""L-GATr: its blocks, the network, and their conditional forms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from equifuse.lorentz import transformer
from equifuse.lorentz.attention import CrossAttention, SelfAttention
from equifuse.lorentz.config import CrossAttentionConfig, MLPConfig, PrimitivesConfig, SelfAttentionConfig
from equifuse.lorentz.features import Multivectors
from equifuse.lorentz.heads import Attending, cross_layouts
from equifuse.lorentz.linear import EquiLinear
from equifuse.lorentz.mlp import GeoMLP
from equifuse.lorentz.norm import EquiLayerNorm
from equifuse.lorentz.pair import Pair, pair_layouts, pair_like
from equifuse.tracing.jets import SCOPE, SCOPES
from equifuse.tracing.options import check_count
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.tracer import trace

Channels = tuple[int, int]  # Of multivectors and of scalars.


def conditional_block(layer: Any, *inputs: Any) -> Pair:
    """The equation of :class:`ConditionalLGATrBlock`, for any module with its children."""
    x, other_x, s, other_s, scope, cross_scope = inputs
    condition = trace(layer.norm_cond, other_x, other_s)
    return transformer.conditional_block(layer, layer.attention, (x, s), condition, (None, None, scope), cross_scope)


def network(layer: Any, sizes: Sequence[Channels], reinserted: Sequence[Sequence[int] | None], *inputs: Any) -> Pair:
    """The equation of :class:`LGATr`, from the hidden and the output channels, and those that are reinserted."""
    x, s, scope = inputs
    more_x = Multivectors.concat([x[i] for i in reinserted[0]]) if reinserted[0] else None
    more_s = Scalars.concat([s[i] for i in reinserted[1]]) if reinserted[1] else None
    return transformer.network(layer, (x, s), None, (more_x, more_s, scope), *(pair_like(x, *n) for n in sizes))


def conditional_network(layer: Any, sizes: Sequence[Channels], *inputs: Any) -> Pair:
    """The equation of :class:`ConditionalLGATr`, from the hidden and the output channels."""
    x, other_x, s, other_s, *scopes = inputs
    return transformer.network(layer, (x, s), (other_x, other_s), scopes, *(pair_like(x, *n) for n in sizes))


def _norm(channels: Channels, affine: bool) -> EquiLayerNorm:
    return EquiLayerNorm(*channels, elementwise_affine=affine)


def _residual_config(config: Any, channels: Channels, dropout_prob: float | None) -> Any:
    """An attention's result starts small, since it is added to the input."""
    mv, s = channels
    return replace(config, out_mv_channels=mv, out_s_channels=s, output_init="small", dropout_prob=dropout_prob)


def _self_attention(config: Any, primitives: Any, channels: Channels, dropout_prob: float | None) -> SelfAttention:
    config = replace(SelfAttentionConfig.cast(config), in_mv_channels=channels[0], in_s_channels=channels[1])
    return SelfAttention(_residual_config(config, channels, dropout_prob), primitives)


def _mlp(config: Any, primitives: Any, channels: Channels, dropout_prob: float | None) -> GeoMLP:
    mv, s = channels
    return GeoMLP(replace(MLPConfig.cast(config), mv_channels=mv, s_channels=s, dropout_prob=dropout_prob), primitives)


class LGATrBlock(Attending):
    """``h = x + attention(norm1(x))`` and ``y = h + mlp(norm2(h))``, of multivectors and scalars alike."""

    def __init__(
        self,
        mv_channels: int,
        s_channels: int,
        attention: SelfAttentionConfig | Any,
        mlp: MLPConfig | Any,
        primitives: PrimitivesConfig | Any,
        dropout_prob: float | None = None,
        norm_elementwise_affine: bool = True,
    ) -> None:
        channels = mv_channels, s_channels
        self_attention = _self_attention(attention, primitives, channels, dropout_prob)
        super().__init__(**self_attention.layouts)
        self.norm1, self.norm2 = (_norm(channels, norm_elementwise_affine) for _ in range(2))
        self.attention = self_attention
        self.mlp = _mlp(mlp, primitives, channels, dropout_prob)

    def trace(self, *inputs: Any) -> Pair:
        return transformer.block(self, *inputs)


class ConditionalLGATrBlock(Attending):
    """An :class:`LGATrBlock` with ``h' = h + crossattention(norm2(h), norm_cond(condition))`` before its MLP."""

    def __init__(
        self,
        mv_channels: int,
        s_channels: int,
        mv_channels_cond: int,
        s_channels_cond: int,
        attention: SelfAttentionConfig | Any,
        crossattention: CrossAttentionConfig | Any,
        mlp: MLPConfig | Any,
        primitives: PrimitivesConfig | Any,
        dropout_prob: float | None = None,
        norm_elementwise_affine: bool = True,
    ) -> None:
        channels, condition = (mv_channels, s_channels), (mv_channels_cond, s_channels_cond)
        super().__init__(**cross_layouts(pair_layouts(*channels), pair_layouts(*condition)), **SCOPES)
        self.norm1, self.norm2, self.norm3 = (_norm(channels, norm_elementwise_affine) for _ in range(3))
        self.norm_cond = _norm(condition, norm_elementwise_affine)
        self.attention = _self_attention(attention, primitives, channels, dropout_prob)
        config = replace(CrossAttentionConfig.cast(crossattention), q_mv_channels=mv_channels, q_s_channels=s_channels)
        config = replace(config, kv_mv_channels=mv_channels_cond, kv_s_channels=s_channels_cond)
        self.crossattention = CrossAttention(_residual_config(config, channels, dropout_prob), primitives)
        self.mlp = _mlp(mlp, primitives, channels, dropout_prob)

    def trace(self, *inputs: Any) -> Pair:
        return conditional_block(self, *inputs)


class _Network(Attending):
    def _add_layers(self, primitives: PrimitivesConfig, channels: Sequence[Channels], blocks: list[nn.Module]) -> None:
        given, hidden, out = channels
        self.primitives, self._sizes = primitives, (hidden, out)
        self.linear_in = EquiLinear(given[0], hidden[0], primitives, given[1], hidden[1])
        self.blocks = nn.ModuleList(blocks)
        self.linear_out = EquiLinear(hidden[0], out[0], primitives, hidden[1], out[1])


class LGATr(_Network):
    """An ``EquiLinear``, ``num_blocks`` of :class:`LGATrBlock`, and another ``EquiLinear``.

    The input channels that ``reinsert_mv_channels`` and ``reinsert_s_channels`` list are every attention's additional
    features.

    With ``checkpoint_blocks``, training keeps only each block's inputs, and runs the block again in the backward pass.
    The arguments after it choose how lgatr runs. They are taken so that its configurations work, and change nothing.
    """

    def __init__(
        self,
        num_blocks: int,
        in_mv_channels: int,
        out_mv_channels: int,
        hidden_mv_channels: int,
        in_s_channels: int,
        out_s_channels: int,
        hidden_s_channels: int,
        attention: SelfAttentionConfig | Any,
        mlp: MLPConfig | Any,
        primitives: PrimitivesConfig | Any = None,
        reinsert_mv_channels: Sequence[int] | None = None,
        reinsert_s_channels: Sequence[int] | None = None,
        dropout_prob: float | None = None,
        norm_elementwise_affine: bool = True,
        checkpoint_blocks: bool = False,
        naive_amp: bool = False,
        compile: bool = False,
        compile_kwargs: Mapping[str, Any] | None = None,
        activation_memory_budget: float | None = None,
    ) -> None:
        super().__init__(**pair_layouts(in_mv_channels, in_s_channels), **SCOPE)
        group, hidden = PrimitivesConfig.cast(primitives or {}), (hidden_mv_channels, hidden_s_channels)
        more_mv = _chosen("reinsert_mv_channels", reinsert_mv_channels, in_mv_channels)
        more_s = _chosen("reinsert_s_channels", reinsert_s_channels, in_s_channels)
        self._reinserted = more_mv, more_s
        attention = _with_additional(attention, len(more_mv), len(more_s))
        blocks: list[nn.Module] = [
            LGATrBlock(*hidden, attention, mlp, group, dropout_prob, norm_elementwise_affine)
            for _ in range(check_count("num_blocks", num_blocks, least=0))
        ]
        self._add_layers(group, [(in_mv_channels, in_s_channels), hidden, (out_mv_channels, out_s_channels)], blocks)
        transformer.set_checkpoints(blocks, checkpoint_blocks)

    def trace(self, *inputs: Any) -> Pair:
        return network(self, self._sizes, self._reinserted, *inputs)


class ConditionalLGATr(_Network):
    """An ``EquiLinear``, ``num_blocks`` of :class:`ConditionalLGATrBlock` on one condition, and an ``EquiLinear``.

    The last five arguments are as for :class:`LGATr`.
    """

    def __init__(
        self,
        num_blocks: int,
        in_mv_channels: int,
        mv_channels_cond: int,
        out_mv_channels: int,
        hidden_mv_channels: int,
        in_s_channels: int,
        s_channels_cond: int,
        out_s_channels: int,
        hidden_s_channels: int,
        attention: SelfAttentionConfig | Any,
        crossattention: CrossAttentionConfig | Any,
        mlp: MLPConfig | Any,
        primitives: PrimitivesConfig | Any = None,
        dropout_prob: float | None = None,
        norm_elementwise_affine: bool = True,
        checkpoint_blocks: bool = False,
        naive_amp: bool = False,
        compile: bool = False,
        compile_kwargs: Mapping[str, Any] | None = None,
        activation_memory_budget: float | None = None,
    ) -> None:
        given, condition = (in_mv_channels, in_s_channels), (mv_channels_cond, s_channels_cond)
        super().__init__(**cross_layouts(pair_layouts(*given), pair_layouts(*condition)), **SCOPES)
        group, hidden = PrimitivesConfig.cast(primitives or {}), (hidden_mv_channels, hidden_s_channels)
        configs = _with_additional(attention, 0, 0), crossattention, mlp, group
        blocks: list[nn.Module] = [
            ConditionalLGATrBlock(*hidden, *condition, *configs, dropout_prob, norm_elementwise_affine)
            for _ in range(check_count("num_blocks", num_blocks, least=0))
        ]
        self._add_layers(group, [given, hidden, (out_mv_channels, out_s_channels)], blocks)
        transformer.set_checkpoints(blocks, checkpoint_blocks)

    def trace(self, *inputs: Any) -> Pair:
        return conditional_network(self, self._sizes, *inputs)


def _with_additional(config: Any, mv: int, s: int) -> SelfAttentionConfig:
    return replace(SelfAttentionConfig.cast(config), additional_qk_mv_channels=mv, additional_qk_s_channels=s)


def _chosen(option: str, given: Sequence[int] | None, channels: int) -> tuple[int, ...]:
    chosen = tuple(given or ())
    if any(i not in range(-channels, channels) for i in chosen):
        raise ValueError(f"{option} must list some of the input's {channels} channels, but got {given}.")
    return chosen
