"""Attention between four-vectors. Each equation holds for any module with the children of the class that it names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from equifuse.lorentz.algebra import METRIC
from equifuse.lorentz.heads import Attending, Heads, attend, cross_layouts, normalised_heads
from equifuse.lorentz.pair import trace_like
from equifuse.lorentz.slim.features import Channels, Metric, Pair, Vectors, pair_layouts, pair_like
from equifuse.lorentz.slim.layers import SlimDropout, SlimLinear, SlimRMSNorm, checked_channels, trace_exactly
from equifuse.program import value as v
from equifuse.tracing.jets import SCOPE
from equifuse.tracing.opaque import Opaque
from equifuse.tracing.options import check_count
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.tracer import trace


def self_attention(layer: Any, x: Vectors, s: Scalars, scope: Opaque | None, *, metric: Metric = METRIC) -> Pair:
    """The equation of :class:`SlimSelfAttention`."""
    return _attended(layer, _heads(layer, layer.linear_in, x, s, 3), scope, (len(x), len(s)), metric)


def cross_attention(
    layer: Any,
    x: Vectors,
    other_x: Vectors,
    s: Scalars,
    other_s: Scalars,
    scope: Opaque | None,
    *,
    metric: Metric = METRIC,
) -> Pair:
    """The equation of :class:`SlimCrossAttention`."""
    parts = _heads(layer, layer.linear_in_q, x, s, 1) + _heads(layer, layer.linear_in_kv, other_x, other_s, 2)
    return _attended(layer, parts, scope, (len(x), len(s)), metric)


def _heads(layer: Any, linear: nn.Module, x: Vectors, s: Scalars, parts: int) -> list[list[Pair]]:
    count = parts * layer.num_heads
    y, t = trace_exactly(linear, x, s, (count * layer.hidden_v_channels, count * layer.hidden_s_channels))
    return normalised_heads(layer.norm, y, t, parts, layer.num_heads)


def _attended(layer: Any, parts: list[list[Pair]], scope: Opaque | None, channels: Channels, metric: Metric) -> Pair:
    q, k, values = parts
    lowered = [(x.lowered(metric), s) for x, s in q]  # So that a plain dot product is the Minkowski product.
    attended = attend(_packed(lowered), _packed(k), _packed(values), scope)
    *components, s = (v.concat(blocks) for blocks in zip(*attended.heads, strict=True))
    x = Vectors(v.stack(components), channels_last=True)
    y, t = trace_like(layer.linear_out, pair_like(channels), x, Scalars(s))
    return (y, t) if layer.dropout is None else trace(layer.dropout, y, t)


def _packed(heads: Sequence[Pair]) -> Heads:
    return Heads([x.values + s.values for x, s in heads])


class _Attention(Attending):
    def _share(self, channels: Channels, num_heads: int, attn_ratio: int) -> None:
        self.num_heads, ratio = check_count("num_heads", num_heads), check_count("attn_ratio", attn_ratio)
        self.hidden_v_channels = max(ratio * channels[0] // self.num_heads, 1)
        self.hidden_s_channels = max(ratio * channels[1] // self.num_heads, 4)

    def _to_heads(self, channels: Channels, parts: int) -> SlimLinear:
        vectors, scalars = (parts * self.num_heads * n for n in (self.hidden_v_channels, self.hidden_s_channels))
        return SlimLinear(channels[0], vectors, channels[1], scalars, bias=False, initialization="small")

    def _add_output(self, channels: Channels, dropout_prob: float | None) -> None:
        vectors, scalars, heads = self.hidden_v_channels, self.hidden_s_channels, self.num_heads
        self.linear_out = SlimLinear(heads * vectors, channels[0], heads * scalars, channels[1], initialization="small")
        self.norm = SlimRMSNorm(vectors, scalars, elementwise_affine=False)
        self.dropout = None if dropout_prob is None else SlimDropout(dropout_prob)


class SlimSelfAttention(_Attention):
    """``y_i = linear_out(Σ_j softmax_j(⟨q_i, k_j⟩ / √width) v_j)``, in each head, over the particles ``j``.

    ``q``, ``k`` and ``v`` are normalised linear maps of the input, and ``⟨q, k⟩`` sums the Minkowski products of the
    vectors and the products of the scalars.
    """

    def __init__(
        self, v_channels: int, s_channels: int, num_heads: int, attn_ratio: int = 1, dropout_prob: float | None = None
    ) -> None:
        channels = checked_channels("", v_channels, s_channels)
        super().__init__(**pair_layouts(*channels), **SCOPE)
        self._share(channels, num_heads, attn_ratio)
        self.linear_in = self._to_heads(channels, 3)
        self._add_output(channels, dropout_prob)

    def trace(self, *inputs: Any) -> Pair:
        return self_attention(self, *inputs)


class SlimCrossAttention(_Attention):
    """Attention from one set of particles, the queries, to another. Otherwise it is :class:`SlimSelfAttention`."""

    def __init__(
        self,
        q_v_channels: int,
        kv_v_channels: int,
        q_s_channels: int,
        kv_s_channels: int,
        num_heads: int,
        attn_ratio: int = 1,
        dropout_prob: float | None = None,
    ) -> None:
        queries = checked_channels("q_", q_v_channels, q_s_channels)
        keys = checked_channels("kv_", kv_v_channels, kv_s_channels)
        super().__init__(**cross_layouts(pair_layouts(*queries), pair_layouts(*keys), "_q", "_kv"), **SCOPE)
        self._share(queries, num_heads, attn_ratio)
        self.linear_in_q, self.linear_in_kv = self._to_heads(queries, 1), self._to_heads(keys, 2)
        self._add_output(queries, dropout_prob)

    def trace(self, *inputs: Any) -> Pair:
        return cross_attention(self, *inputs)
