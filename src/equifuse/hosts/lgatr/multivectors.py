"""lgatr's multivector layers."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor

from equifuse.hosts.adapter import Adapter, adapts, known, plain
from equifuse.hosts.calls import run
from equifuse.hosts.classes import is_a
from equifuse.hosts.lgatr.attending import Attending, Conditional
from equifuse.lorentz import attention, networks, transformer
from equifuse.lorentz.bilinear import bilinear
from equifuse.lorentz.dropout import grade_dropout
from equifuse.lorentz.features import Multivectors
from equifuse.lorentz.heads import attend, cross_layouts
from equifuse.lorentz.linear import linear
from equifuse.lorentz.mlp import chain
from equifuse.lorentz.nonlinearity import scalar_gate
from equifuse.lorentz.norm import layer_norm
from equifuse.lorentz.pair import Pair, pair_layouts
from equifuse.program import value as v
from equifuse.tracing.jets import SCOPE, SCOPES
from equifuse.tracing.rules import Equation
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.tracer import parameter

_LINEAR = "lgatr.layers.EquiLinear"


class _Pair(Adapter):
    ranks = (2, 1)

    def forward(self, multivectors: Tensor, scalars: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        return run(self, super().forward, multivectors, scalars)


@adapts(_LINEAR)
class EquiLinear(_Pair):
    def equation(self) -> Equation:
        equation = partial(linear, self, out_mv_channels=self._out_mv_channels, out_s_channels=self._out_s_channels)
        return Equation(equation, pair_layouts(self._in_mv_channels, self._in_s_channels))


@adapts("lgatr.layers.EquiLayerNorm")
class EquiLayerNorm(_Pair):
    def equation(self) -> Equation:
        if self.mv_channel_dim != -2:
            raise ValueError(f"it averages over several rows, with mv_channel_dim={self.mv_channel_dim}")
        if bool(self.elementwise_affine) == (self.weight_mv is None):
            raise ValueError("elementwise_affine does not fit its weights")

        def equation(x: Multivectors, s: Scalars | None) -> Pair:
            # These two are buffers, which may be written at any time.
            epsilon, gain = (v.shared(parameter(self, name, ())[None]) for name in ("epsilon", "gain"))
            return layer_norm(self, x, s, epsilon, gain)

        return Equation(equation, pair_layouts())


@adapts("lgatr.layers.ScalarGatedNonlinearity")
class ScalarGatedNonlinearity(_Pair):
    def equation(self) -> Equation:
        return Equation(partial(scalar_gate, function=known(self.nonlinearity)), pair_layouts())


@adapts("lgatr.layers.GradeDropout")
class GradeDropout(_Pair):
    draws = True

    def equation(self) -> Equation:
        return Equation(partial(grade_dropout, p=self._dropout_prob, training=self.training), pair_layouts())


@adapts("lgatr.layers.GeometricBilinear")
class GeometricBilinear(_Pair):
    def equation(self) -> Equation:
        left, out = (plain(self, name, _LINEAR) for name in ("linear_left", "linear_out"))
        sizes = left._out_mv_channels, out._out_mv_channels, out._out_s_channels
        layouts = pair_layouts(left._in_mv_channels, left._in_s_channels)
        return Equation(lambda x, s: bilinear(self, x, s, *sizes), layouts)


@adapts("lgatr.layers.GeoMLP")
class GeoMLP(_Pair):
    def equation(self) -> Equation:
        first: Any = next((module for module in self.modules() if is_a(module, _LINEAR)), None)
        layouts = pair_layouts(first._in_mv_channels, first._in_s_channels) if first else pair_layouts()
        return Equation(partial(chain, self.layers), layouts)


def _projection(layer: Any) -> Any:
    return plain(layer, "qkv_module", "lgatr.layers.QKVModule", "lgatr.layers.MultiQueryQKVModule")


def _attention_layouts(block: Any) -> dict[str, Any]:
    return attention.projection_layouts(_projection(plain(block, "attention", "lgatr.layers.SelfAttention")).config)


def _cross_layouts(config: Any, *suffixes: str) -> dict[str, Any]:
    queries = pair_layouts(config.q_mv_channels, config.q_s_channels)
    return cross_layouts(queries, pair_layouts(config.kv_mv_channels, config.kv_s_channels), *suffixes)


def _ends(network: Any) -> tuple[dict[str, Any], list[tuple[int, int]]]:
    """The layouts of a network's own inputs, and its hidden and its output channels."""
    first, last = (plain(network, name, _LINEAR) for name in ("linear_in", "linear_out"))
    sizes = [(end._out_mv_channels, end._out_s_channels) for end in (first, last)]
    return pair_layouts(first._in_mv_channels, first._in_s_channels), sizes


class _AmongParticles(Attending):
    ranks = (2, 1, 2, 1, 0)

    def forward(
        self,
        multivectors: Tensor,
        scalars: Tensor | None = None,
        additional_qk_features_mv: Tensor | None = None,
        additional_qk_features_s: Tensor | None = None,
        _scope: Any = None,
        **attn_kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        inputs = multivectors, scalars, additional_qk_features_mv, additional_qk_features_s
        return self.attending(super().forward, inputs, _scope, attn_kwargs)


@adapts("lgatr.layers.SelfAttention")
class SelfAttention(_AmongParticles):
    keys = 0

    def equation(self) -> Equation:
        qkv = _projection(self)

        def equation(x: Multivectors, s: Scalars | None, more_x: Any, more_s: Any, scope: Any) -> Pair:
            q, k, values = attention.project(qkv, x, s, more_x, more_s, not is_a(qkv, "lgatr.layers.QKVModule"))
            return attention.merge(self, attend(q, k, values, scope), qkv.config, x.subgroup)

        return Equation(equation, attention.projection_layouts(qkv.config) | SCOPE)


@adapts("lgatr.layers.CrossAttention")
class CrossAttention(Attending):
    ranks, keys = (2, 2, 1, 1, 0), 1

    def equation(self) -> Equation:
        return Equation(partial(attention.cross_attention, self), _cross_layouts(self.config, "_q", "_kv") | SCOPE)

    def forward(
        self,
        multivectors_q: Tensor,
        multivectors_kv: Tensor,
        scalars_q: Tensor | None = None,
        scalars_kv: Tensor | None = None,
        _scope: Any = None,
        **attn_kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        return self.attending(
            super().forward, (multivectors_q, multivectors_kv, scalars_q, scalars_kv), _scope, attn_kwargs
        )


@adapts("lgatr.layers.LGATrBlock")
class LGATrBlock(_AmongParticles):
    def equation(self) -> Equation:
        return Equation(partial(transformer.block, self), _attention_layouts(self) | SCOPE)


@adapts("lgatr.nets.LGATr")
class LGATr(Attending):
    ranks = (2, 1, 0)

    def equation(self) -> Equation:
        layouts, sizes = _ends(self)
        reinserted = self._reinsert_mv_channels, self._reinsert_s_channels
        return Equation(partial(networks.network, self, sizes, reinserted), layouts | SCOPE)

    def forward(
        self, multivectors: Tensor, scalars: Tensor | None = None, _scope: Any = None, **attn_kwargs: Any
    ) -> Any:
        return self.attending(super().forward, (multivectors, scalars), _scope, attn_kwargs)


class _Conditional(Conditional):
    def forward(
        self,
        multivectors: Tensor,
        multivectors_cond: Tensor,
        scalars: Tensor | None = None,
        scalars_cond: Tensor | None = None,
        attn_kwargs: dict[str, Any] | None = None,
        crossattn_kwargs: dict[str, Any] | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        inputs = multivectors, multivectors_cond, scalars, scalars_cond
        return self.conditioned(super().forward, inputs, attn_kwargs, crossattn_kwargs)


@adapts("lgatr.layers.ConditionalLGATrBlock")
class ConditionalLGATrBlock(_Conditional):
    def equation(self) -> Equation:
        config = plain(self, "crossattention", "lgatr.layers.CrossAttention").config
        return Equation(partial(networks.conditional_block, self), _cross_layouts(config) | SCOPES)


@adapts("lgatr.nets.ConditionalLGATr")
class ConditionalLGATr(_Conditional):
    def equation(self) -> Equation:
        layouts, sizes = _ends(self)
        if not self.blocks:
            raise ValueError("it has no blocks")
        config = plain(self, "blocks.0.crossattention", "lgatr.layers.CrossAttention").config
        layouts = cross_layouts(layouts, pair_layouts(config.kv_mv_channels, config.kv_s_channels))
        return Equation(partial(networks.conditional_network, self, sizes), layouts | SCOPES)
