"""Attention between multivectors, by their Minkowski products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from equifuse.block import Block
from equifuse.lorentz.algebra import GRADES, SQUARES
from equifuse.lorentz.config import ConfigLike, CrossAttentionConfig, PrimitivesConfig, SelfAttentionConfig
from equifuse.lorentz.dropout import GradeDropout
from equifuse.lorentz.features import Layout, Multivectors
from equifuse.lorentz.heads import Attending, Heads, attend, cross_layouts, normalised_heads
from equifuse.lorentz.linear import EquiLinear
from equifuse.lorentz.norm import EquiLayerNorm
from equifuse.lorentz.pair import Pair, pair_layouts, trace_pair
from equifuse.program import value as v
from equifuse.tracing import features as tracing
from equifuse.tracing.jets import SCOPE
from equifuse.tracing.opaque import Opaque
from equifuse.tracing.options import check_flag
from equifuse.tracing.scalars import ScalarLayout, Scalars
from equifuse.tracing.tracer import parameter, trace

# The equations hold for any module with the children and the options of the class that they name.


def projection_layouts(config: SelfAttentionConfig) -> dict[str, tracing.Layout]:
    """The inputs of a self-attention, without its scope."""
    more_mv, more_s = config.additional_qk_mv_channels, config.additional_qk_s_channels
    return {
        **pair_layouts(config.in_mv_channels, config.in_s_channels),
        "additional_qk_features_mv": Layout(more_mv, optional=not more_mv),
        "additional_qk_features_s": ScalarLayout(more_s, optional=not more_s),
    }


def project(
    layer: Any,
    x: Multivectors,
    s: Scalars | None,
    more_x: Multivectors | None,
    more_s: Scalars | None,
    multi_query: bool,
) -> tuple[Heads, Heads, Heads]:
    """The equation of :class:`Projection`."""
    config, norm = layer.config, layer.norm_qkv
    wide_x = x if more_x is None else Multivectors.concat([x, more_x])
    wide_s = s if s is None or more_s is None else Scalars.concat([s, more_s])
    if multi_query:
        (q,) = _heads(layer.q_linear, norm, wide_x, wide_s, config, 1, config.num_heads)
        (k,) = _heads(layer.k_linear, norm, wide_x, wide_s, config, 1, 1)
        (values,) = _heads(layer.v_linear, norm, x, s, config, 1, 1)
    else:
        q, k, values = _heads(layer.in_linear, norm, wide_x, wide_s, config, 3, config.num_heads)
    return _packed(q, SQUARES), _packed(k), _packed(values)


def cross_attention(
    layer: Any, x: Multivectors, other_x: Multivectors, s: Scalars | None, other_s: Scalars | None, scope: Opaque | None
) -> Pair:
    """The equation of :class:`CrossAttention`."""
    config, heads = layer.config, layer.config.num_heads
    (q,) = _heads(layer.q_linear, layer.norm, x, s, config, 1, heads)
    k, values = _heads(layer.kv_linear, layer.norm, other_x, other_s, config, 2, 1 if config.multi_query else heads)
    return merge(layer, attend(_packed(q, SQUARES), _packed(k), _packed(values), scope), config, x.subgroup)


def merge(layer: Any, attended: Heads, config: Any, subgroup: bool) -> Pair:
    """The end of either attention: ``dropout(out_linear(head_scale · attended))``."""
    heads = attended.heads
    if layer.use_head_scale:
        scale = parameter(layer, "head_scale", (len(heads),))
        heads = [[y * v.shared(scale[i : i + 1]) for y in head] for i, head in enumerate(heads)]
    whole, *scalars = (v.concat(parts) for parts in zip(*heads, strict=True))
    x = Multivectors(tuple(v.components(whole, slots) for slots in GRADES), subgroup)
    s = Scalars(*scalars) if scalars else None
    y, t = trace_pair(layer.out_linear, x, s, config.out_mv_channels, config.out_s_channels)
    return (y, t) if layer.dropout is None else trace(layer.dropout, y, t)


def _heads(
    linear: nn.Module, norm: nn.Module, x: Multivectors, s: Scalars | None, config: Any, parts: int, heads: int
) -> list[list[Pair]]:
    """Project the features to ``parts`` of queries, keys and values, and normalise each head of each part."""
    sizes = parts * heads * config.hidden_mv_channels, parts * heads * config.hidden_s_channels
    y, t = trace_pair(linear, x, s, *sizes)
    got = len(y), len(t or ())
    if got != sizes:
        raise ValueError(
            f"An attention expects a projection to {sizes} multivector and scalar channels, but got {got}."
        )
    return normalised_heads(norm, y, t, parts, heads)


def _packed(heads: Sequence[Pair], signs: Sequence[int] = (1,) * 16) -> Heads:
    """Lay out each head's multivectors, times ``signs``, and then its scalars.

    The queries get the metric as their signs, so that a plain dot product with the keys is the Minkowski product.
    """
    table = [(slot, 0, slot, float(sign)) for slot, sign in enumerate(signs)]
    packed = []
    for x, s in heads:
        scalars = s.values if s else ()
        packed.append([v.project(table, x.values, 16), *scalars])
    return Heads(packed)


def _to_heads(config: Any, primitives: ConfigLike, channels: tuple[Any, int], heads: int) -> EquiLinear:
    mv, s = heads * config.hidden_mv_channels, heads * config.hidden_s_channels
    return EquiLinear(channels[0], mv, primitives, channels[1], s, bias=False)


class Projection(Block):
    """The queries, keys and values of a :class:`SelfAttention`, each head normalised, as ``(..., heads, width)``."""

    def __init__(self, config: SelfAttentionConfig, primitives: PrimitivesConfig | ConfigLike) -> None:
        super().__init__(**projection_layouts(config))
        self.config = config
        own = config.in_mv_channels or 0, config.in_s_channels
        wide = own[0] + config.additional_qk_mv_channels, own[1] + config.additional_qk_s_channels
        if check_flag("multi_query", config.multi_query):
            self.q_linear = _to_heads(config, primitives, wide, config.num_heads)
            self.k_linear = _to_heads(config, primitives, wide, 1)
            self.v_linear = _to_heads(config, primitives, own, 1)
        else:
            self.in_linear = _to_heads(config, primitives, wide, 3 * config.num_heads)
        self.norm_qkv = EquiLayerNorm()

    def trace(self, *inputs: Any) -> tuple[Heads, Heads, Heads]:
        x, s, more_x, more_s = inputs
        return project(self, x, s, more_x, more_s, self.config.multi_query)


class _Attention(Attending):
    def _add_output(self, config: Any, primitives: PrimitivesConfig | ConfigLike) -> None:
        mv, s = config.num_heads * config.hidden_mv_channels, config.num_heads * config.hidden_s_channels
        self.out_linear = EquiLinear(
            mv, config.out_mv_channels, primitives, s, config.out_s_channels, initialization=config.output_init
        )
        self.dropout = None if config.dropout_prob is None else GradeDropout(config.dropout_prob)
        self.use_head_scale = check_flag("head_scale", config.head_scale)
        if self.use_head_scale:
            self.head_scale = nn.Parameter(torch.ones(config.num_heads))

    def reset_parameters(self) -> None:
        if self.use_head_scale:
            nn.init.ones_(self.head_scale)


class SelfAttention(_Attention):
    """``y_i = out_linear(Σ_j softmax_j(⟨q_i, k_j⟩ / √width) v_j)``, in each head, over the particles ``j``.

    ``q``, ``k`` and ``v`` are normalised linear maps of the input, and ``⟨q, k⟩`` sums the Minkowski products of the
    multivector channels and the products of the scalars. The additional features are further channels of the input.
    """

    def __init__(self, config: SelfAttentionConfig | ConfigLike, primitives: PrimitivesConfig | ConfigLike) -> None:
        config = SelfAttentionConfig.cast(config)
        if config.additional_qk_s_channels and not config.in_s_channels:
            raise ValueError("SelfAttention needs in_s_channels beside additional_qk_s_channels, but got 0.")
        super().__init__(**projection_layouts(config), **SCOPE)
        self.config = config
        self.qkv_module = Projection(config, primitives)
        self._add_output(config, primitives)

    def trace(
        self,
        x: Multivectors,
        s: Scalars | None,
        more_x: Multivectors | None,
        more_s: Scalars | None,
        scope: Opaque | None,
    ) -> Pair:
        q, k, values = trace(self.qkv_module, x, s, more_x, more_s)
        return merge(self, attend(q, k, values, scope), self.config, x.subgroup)


class CrossAttention(_Attention):
    """Attention from one set of particles, the queries, to another. Otherwise it is :class:`SelfAttention`."""

    def __init__(self, config: CrossAttentionConfig | ConfigLike, primitives: PrimitivesConfig | ConfigLike) -> None:
        config = CrossAttentionConfig.cast(config)
        if config.kv_s_channels and not config.q_s_channels:
            raise ValueError("CrossAttention needs q_s_channels beside kv_s_channels, but got 0.")
        queries, keys = (config.q_mv_channels, config.q_s_channels), (config.kv_mv_channels, config.kv_s_channels)
        super().__init__(**cross_layouts(pair_layouts(*queries), pair_layouts(*keys), "_q", "_kv"), **SCOPE)
        self.config = config
        key_heads = 1 if check_flag("multi_query", config.multi_query) else config.num_heads
        self.q_linear = _to_heads(config, primitives, queries, config.num_heads)
        self.kv_linear = _to_heads(config, primitives, keys, 2 * key_heads)
        self._add_output(config, primitives)
        self.norm = EquiLayerNorm()

    def trace(self, *inputs: Any) -> Pair:
        return cross_attention(self, *inputs)
