"""L-GATr: its blocks, the network, and their conditional forms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from torch import nn

from equifuse.lorentz import transformer
from equifuse.lorentz.attention import CrossAttention, SelfAttention
from equifuse.lorentz.config import ConfigLike, CrossAttentionConfig, MLPConfig, PrimitivesConfig, SelfAttentionConfig
from equifuse.lorentz.features import Multivectors
from equifuse.lorentz.heads import Attending, cross_layouts
from equifuse.lorentz.linear import EquiLinear
from equifuse.lorentz.mlp import GeoMLP
from equifuse.lorentz.norm import EquiLayerNorm
from equifuse.lorentz.pair import Pair, pair_layouts, pair_like
from equifuse.tracing.jets import SCOPE, SCOPES
from equifuse.tracing.opaque import Opaque
from equifuse.tracing.options import check_count
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.tracer import trace

Channels = tuple[int, int]  # Of multivectors and of scalars.
AttentionConfig = TypeVar("AttentionConfig", SelfAttentionConfig, CrossAttentionConfig)


def conditional_block(
    layer: Any,
    x: Multivectors,
    other_x: Multivectors,
    s: Scalars | None,
    other_s: Scalars | None,
    scope: Opaque | None,
    cross_scope: Opaque | None,
) -> Pair:
    """The equation of :class:`ConditionalLGATrBlock`, for any module with its children."""
    condition = trace(layer.norm_cond, other_x, other_s)
    return transformer.conditional_block(layer, layer.attention, (x, s), condition, (None, None, scope), cross_scope)


def network(
    layer: Any,
    sizes: Sequence[Channels],
    reinserted: Sequence[Sequence[int] | None],
    x: Multivectors,
    s: Scalars | None,
    scope: Opaque | None,
) -> Pair:
    """The equation of :class:`LGATr`. ``sizes`` holds the hidden channels, and those of the output.

    ``reinserted`` lists the input's multivector channels, and then its scalars, that every attention also reads.
    """
    mv_channels, s_channels = reinserted
    more_x = Multivectors.concat([x[i] for i in mv_channels]) if mv_channels else None
    more_s = Scalars.concat([s[i] for i in s_channels]) if s_channels and s is not None else None
    hidden, out = (pair_like(x, *channels) for channels in sizes)
    return transformer.network(layer, (x, s), None, (more_x, more_s, scope), hidden, out)


def conditional_network(
    layer: Any,
    sizes: Sequence[Channels],
    x: Multivectors,
    other_x: Multivectors,
    s: Scalars | None,
    other_s: Scalars | None,
    *scopes: Opaque | None,
) -> Pair:
    """The equation of :class:`ConditionalLGATr`. ``sizes`` holds the hidden channels, and those of the output."""
    hidden, out = (pair_like(x, *channels) for channels in sizes)
    return transformer.network(layer, (x, s), (other_x, other_s), scopes, hidden, out)


def _norm(channels: Channels, affine: bool) -> EquiLayerNorm:
    return EquiLayerNorm(*channels, elementwise_affine=affine)


def _residual_config(config: AttentionConfig, channels: Channels, dropout_prob: float | None) -> AttentionConfig:
    """The config of an attention whose result is added to its input: it has the same channels, and starts small."""
    mv, s = channels
    return replace(config, out_mv_channels=mv, out_s_channels=s, output_init="small", dropout_prob=dropout_prob)


def _self_attention(
    config: ConfigLike, primitives: ConfigLike, channels: Channels, dropout_prob: float | None
) -> SelfAttention:
    sized = replace(SelfAttentionConfig.cast(config), in_mv_channels=channels[0], in_s_channels=channels[1])
    return SelfAttention(_residual_config(sized, channels, dropout_prob), primitives)


def _mlp(config: ConfigLike, primitives: ConfigLike, channels: Channels, dropout_prob: float | None) -> GeoMLP:
    mv, s = channels
    return GeoMLP(replace(MLPConfig.cast(config), mv_channels=mv, s_channels=s, dropout_prob=dropout_prob), primitives)


class LGATrBlock(Attending):
    """``h = x + attention(norm1(x))`` and ``y = h + mlp(norm2(h))``, of multivectors and scalars alike."""

    def __init__(
        self,
        mv_channels: int,
        s_channels: int,
        attention: SelfAttentionConfig | ConfigLike,
        mlp: MLPConfig | ConfigLike,
        primitives: PrimitivesConfig | ConfigLike,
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
        attention: SelfAttentionConfig | ConfigLike,
        crossattention: CrossAttentionConfig | ConfigLike,
        mlp: MLPConfig | ConfigLike,
        primitives: PrimitivesConfig | ConfigLike,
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
    The arguments after it choose how lgatr runs. They change nothing, and are accepted so that its configs work.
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
        attention: SelfAttentionConfig | ConfigLike,
        mlp: MLPConfig | ConfigLike,
        primitives: PrimitivesConfig | ConfigLike | None = None,
        reinsert_mv_channels: Sequence[int] | None = None,
        reinsert_s_channels: Sequence[int] | None = None,
        dropout_prob: float | None = None,
        norm_elementwise_affine: bool = True,
        checkpoint_blocks: bool = False,
        naive_amp: bool = False,
        compile: bool = False,
        compile_kwargs: Mapping[str, object] | None = None,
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
        attention: SelfAttentionConfig | ConfigLike,
        crossattention: CrossAttentionConfig | ConfigLike,
        mlp: MLPConfig | ConfigLike,
        primitives: PrimitivesConfig | ConfigLike | None = None,
        dropout_prob: float | None = None,
        norm_elementwise_affine: bool = True,
        checkpoint_blocks: bool = False,
        naive_amp: bool = False,
        compile: bool = False,
        compile_kwargs: Mapping[str, object] | None = None,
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


def _with_additional(config: ConfigLike, mv: int, s: int) -> SelfAttentionConfig:
    return replace(SelfAttentionConfig.cast(config), additional_qk_mv_channels=mv, additional_qk_s_channels=s)


def _chosen(option: str, given: Sequence[int] | None, channels: int) -> tuple[int, ...]:
    chosen = tuple(given or ())
    if any(i not in range(-channels, channels) for i in chosen):
        raise ValueError(f"{option} must list some of the input's {channels} channels, but got {given}.")
    return chosen
