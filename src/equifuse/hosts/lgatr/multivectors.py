"""lgatr's multivector layers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from equifuse.hosts.adapter import Adapter, adapts, known, plain
from equifuse.hosts.calls import run
from equifuse.hosts.classes import is_a
from equifuse.hosts.lgatr.attention import HeadLayout, Heads, block_equations, run_around_attention, split_heads
from equifuse.lorentz.algebra import GRADES, SQUARES
from equifuse.lorentz.bilinear import bilinear
from equifuse.lorentz.dropout import grade_dropout
from equifuse.lorentz.features import Layout, Multivectors
from equifuse.lorentz.linear import linear
from equifuse.lorentz.mlp import chain
from equifuse.lorentz.nonlinearity import scalar_gate
from equifuse.lorentz.norm import layer_norm
from equifuse.lorentz.pair import Pair, pair_layouts, trace_pair
from equifuse.program import value as v
from equifuse.tracing.features import ScalarLayout, Scalars
from equifuse.tracing.rules import Equation
from equifuse.tracing.tracer import parameter, trace


class _Pair(Adapter):
    ranks = (2, 1)

    def forward(self, multivectors: Tensor, scalars: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        return run(self, super().forward, multivectors, scalars)


@adapts("lgatr.layers.EquiLinear")
class EquiLinear(_Pair):
    def equations(self) -> list[Equation]:
        equation = partial(linear, self, out_mv_channels=self._out_mv_channels, out_s_channels=self._out_s_channels)
        return [Equation(equation, pair_layouts(self._in_mv_channels, self._in_s_channels))]


@adapts("lgatr.layers.EquiLayerNorm")
class EquiLayerNorm(_Pair):
    def equations(self) -> list[Equation]:
        if self.mv_channel_dim != -2:
            raise ValueError(f"it averages over several rows, with mv_channel_dim={self.mv_channel_dim}")
        if bool(self.elementwise_affine) == (self.weight_mv is None):
            raise ValueError("elementwise_affine does not fit its weights")

        def equation(x: Multivectors, s: Scalars | None) -> Pair:
            # These two are buffers, which may be written at any time.
            epsilon, gain = (v.shared(parameter(self, name, ())[None]) for name in ("epsilon", "gain"))
            return layer_norm(self, x, s, epsilon, gain)

        return [Equation(equation, pair_layouts())]


@adapts("lgatr.layers.ScalarGatedNonlinearity")
class ScalarGatedNonlinearity(_Pair):
    def equations(self) -> list[Equation]:
        return [Equation(partial(scalar_gate, function=known(self.nonlinearity)), pair_layouts())]


@adapts("lgatr.layers.GradeDropout")
class GradeDropout(_Pair):
    draws = True

    def equations(self) -> list[Equation]:
        return [Equation(partial(grade_dropout, p=self._dropout_prob, training=self.training), pair_layouts())]


@adapts("lgatr.layers.GeometricBilinear")
class GeometricBilinear(_Pair):
    def equations(self) -> list[Equation]:
        left, out = (plain(self, name, "lgatr.layers.EquiLinear") for name in ("linear_left", "linear_out"))
        sizes = left._out_mv_channels, out._out_mv_channels, out._out_s_channels
        layouts = pair_layouts(left._in_mv_channels, left._in_s_channels)
        return [Equation(lambda x, s: bilinear(self, x, s, *sizes), layouts)]


@adapts("lgatr.layers.GeoMLP")
class GeoMLP(_Pair):
    def equations(self) -> list[Equation]:
        first: Any = next((module for module in self.modules() if is_a(module, "lgatr.layers.EquiLinear")), None)
        layouts = pair_layouts(first._in_mv_channels, first._in_s_channels) if first else pair_layouts()
        return [Equation(partial(chain, self.layers), layouts)]


def _attention_equations(attention: Any) -> list[Equation]:
    """The halves of a ``SelfAttention``: up to the queries, keys and values, and on from the attended values."""
    qkv = plain(attention, "qkv_module", "lgatr.layers.QKVModule", "lgatr.layers.MultiQueryQKVModule")
    config = qkv.config
    heads, hidden_mv, hidden_s = config.num_heads, config.hidden_mv_channels, config.hidden_s_channels

    def project(linear: Any, x: Multivectors, s: Scalars | None, parts: int, heads: int) -> list[list[Pair]]:
        y, t = trace_pair(linear, x, s, parts * heads * hidden_mv, parts * heads * hidden_s)
        if (len(y), len(t or ())) != (parts * heads * hidden_mv, parts * heads * hidden_s):
            raise ValueError("its projections do not fit its configuration")
        return [[trace(qkv.norm_qkv, *head) for head in part] for part in split_heads(y, t, parts, heads)]

    def before(x: Multivectors, s: Scalars | None, more_x: Multivectors | None, more_s: Scalars | None) -> Any:
        wide_x = x if more_x is None else Multivectors.concat([x, more_x])
        wide_s = s if s is None or more_s is None else Scalars.concat([s, more_s])
        if is_a(qkv, "lgatr.layers.QKVModule"):
            q, k, values = project(qkv.in_linear, wide_x, wide_s, 3, heads)
        else:
            (q,), (k,) = project(qkv.q_linear, wide_x, wide_s, 1, heads), project(qkv.k_linear, wide_x, wide_s, 1, 1)
            (values,) = project(qkv.v_linear, x, s, 1, 1)
        return _packed(q, SQUARES), _packed(k, [1] * 16), _packed(values, [1] * 16)

    def after(attended: Heads) -> Pair:
        blocks = attended.heads
        if attention.use_head_scale:
            scale = parameter(attention, "head_scale", (heads,))
            blocks = [[y * v.shared(scale[i : i + 1]) for y in head] for i, head in enumerate(blocks)]
        whole, s = (v.concat(parts) for parts in zip(*blocks, strict=True))
        x = Multivectors(tuple(v.components(whole, slots) for slots in GRADES))
        y, t = trace_pair(
            attention.out_linear, x, Scalars(s) if hidden_s else None, config.out_mv_channels, config.out_s_channels
        )
        return (y, t) if attention.dropout is None else trace(attention.dropout, y, t)

    more = config.additional_qk_mv_channels, config.additional_qk_s_channels
    layouts = {
        **pair_layouts(config.in_mv_channels, config.in_s_channels),
        "additional_qk_features_mv": Layout(more[0], optional=not more[0]),
        "additional_qk_features_s": ScalarLayout(more[1], optional=not more[1]),
    }
    attended = HeadLayout(heads, ((hidden_mv, 16), (hidden_s, 1)))
    return [Equation(before, layouts), Equation(after, {"attended": attended})]


def _packed(heads: Sequence[Pair], signs: Sequence[int]) -> Heads:
    """With the metric as the queries' signs, a plain dot product of queries and keys is their Minkowski product."""
    table = [(slot, 0, slot, float(sign)) for slot, sign in enumerate(signs)]
    return Heads([[v.project(table, x.values, 16), *(() if s is None else s.values)] for x, s in heads])


class _Attending(Adapter):
    ranks = (2, 1, 2, 1)

    def forward(
        self,
        multivectors: Tensor,
        scalars: Tensor | None = None,
        additional_qk_features_mv: Tensor | None = None,
        additional_qk_features_s: Tensor | None = None,
        **attn_kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        inputs = multivectors, scalars, additional_qk_features_mv, additional_qk_features_s
        return run_around_attention(self, super().forward, inputs, attn_kwargs)


@adapts("lgatr.layers.SelfAttention")
class SelfAttention(_Attending):
    def equations(self) -> list[Equation]:
        return _attention_equations(self)


@adapts("lgatr.layers.LGATrBlock")
class LGATrBlock(_Attending):
    def equations(self) -> list[Equation]:
        return block_equations(self, *_attention_equations(plain(self, "attention", "lgatr.layers.SelfAttention")))
