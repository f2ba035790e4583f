"""The layers of lgatr's slim network, which works on four-vectors and scalars alone."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from equifuse.hosts.adapter import Adapter, adapts, known, plain
from equifuse.hosts.calls import run
from equifuse.hosts.lgatr.attending import Attending, Conditional
from equifuse.lorentz import transformer
from equifuse.lorentz.heads import cross_layouts
from equifuse.lorentz.slim import attention, layers, networks
from equifuse.lorentz.slim.features import Channels, Pair, pair_layouts
from equifuse.program import value as v
from equifuse.tracing.jets import SCOPE, SCOPES
from equifuse.tracing.rules import Equation
from equifuse.tracing.tracer import parameter


def _linear(module: Any, name: str) -> Any:
    return plain(module, name, "lgatr.layers.SlimLinear")


def _inputs(linear: Any, channels_last: bool = True) -> dict[str, Any]:
    return pair_layouts(linear._in_v_channels, linear._in_s_channels, channels_last)


def _outputs(linear: Any) -> Channels:
    return linear._out_v_channels, linear._out_s_channels


def _with_metric(equation: Callable[..., Pair], module: Any, *settings: Any) -> Callable[..., Pair]:
    """The host's metric is a buffer, which may be written at any time."""

    def trace(*inputs: Any) -> Pair:
        metric = parameter(module, "metric", (4,))
        return equation(module, *settings, *inputs, metric=[v.shared(metric[k : k + 1]) for k in range(4)])

    return trace


class _Pair(Adapter):
    ranks = (2, 1)

    def forward(self, vectors: Tensor, scalars: Tensor) -> tuple[Tensor, Tensor]:
        return run(self, super().forward, vectors, scalars)


@adapts("lgatr.layers.SlimLinear")
class SlimLinear(_Pair):
    def equation(self) -> Equation:
        return Equation(partial(layers.linear, self, _outputs(self)), _inputs(self))


@adapts("lgatr.layers.SlimRMSNorm")
class SlimRMSNorm(_Pair):
    def equation(self) -> Equation:
        return Equation(_with_metric(layers.rms_norm, self), pair_layouts())


@adapts("lgatr.layers.SlimGLU")
class SlimGLU(_Pair):
    def equation(self) -> Equation:
        linear, gates = _linear(self, "linear"), (known(self.nonlinearity_v), known(self.nonlinearity))
        vectors, scalars = _outputs(linear)
        return Equation(_with_metric(layers.glu, self, (vectors // 3, scalars // 2), gates), _inputs(linear))


@adapts("lgatr.layers.SlimDropout")
class SlimDropout(_Pair):
    draws = True

    def equation(self) -> Equation:
        return Equation(partial(layers.dropout, p=self._dropout_prob, training=self.training), pair_layouts())


@adapts("lgatr.layers.SlimMLP")
class SlimMLP(_Pair):
    def equation(self) -> Equation:
        return Equation(partial(layers.chain, self.layers), _inputs(_linear(self, "layers.0.linear")))


class _AmongParticles(Attending):
    ranks = (2, 1, 0)

    def forward(
        self, vectors: Tensor, scalars: Tensor, _scope: Any = None, **attn_kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return self.attending(super().forward, (vectors, scalars), _scope, attn_kwargs)


@adapts("lgatr.layers.SlimSelfAttention")
class SlimSelfAttention(_AmongParticles):
    keys = 0

    def equation(self) -> Equation:
        return Equation(_with_metric(attention.self_attention, self), _inputs(_linear(self, "linear_in")) | SCOPE)


@adapts("lgatr.layers.SlimCrossAttention")
class SlimCrossAttention(Attending):
    ranks, keys = (2, 2, 1, 1, 0), 1

    def equation(self) -> Equation:
        queries, keys = (_inputs(_linear(self, name)) for name in ("linear_in_q", "linear_in_kv"))
        layouts = cross_layouts(queries, keys, "_q", "_kv")
        return Equation(_with_metric(attention.cross_attention, self), layouts | SCOPE)

    def forward(
        self,
        vectors_q: Tensor,
        vectors_kv: Tensor,
        scalars_q: Tensor,
        scalars_kv: Tensor,
        _scope: Any = None,
        **attn_kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        return self.attending(super().forward, (vectors_q, vectors_kv, scalars_q, scalars_kv), _scope, attn_kwargs)


@adapts("lgatr.layers.SlimBlock")
class SlimBlock(_AmongParticles):
    def equation(self) -> Equation:
        return Equation(partial(transformer.block, self), _inputs(_linear(self, "attention.linear_in")) | SCOPE)


def _network_inputs(network: Any, name: str) -> dict[str, Any]:
    if not (linear := _linear(network, name))._in_s_channels:
        raise ValueError("it has no scalars")
    return _inputs(linear, channels_last=False)


def _sizes(network: Any) -> list[Channels]:
    return [_outputs(_linear(network, name)) for name in ("linear_in", "linear_out")]


@adapts("lgatr.nets.LGATrSlim")
class LGATrSlim(_AmongParticles):
    def equation(self) -> Equation:
        return Equation(partial(networks.network, self, _sizes(self)), _network_inputs(self, "linear_in") | SCOPE)


class _Conditional(Conditional):
    def forward(
        self,
        vectors: Tensor,
        vectors_cond: Tensor,
        scalars: Tensor,
        scalars_cond: Tensor,
        attn_kwargs: dict[str, Any] | None = None,
        crossattn_kwargs: dict[str, Any] | None = None,
    ) -> tuple[Tensor, Tensor]:
        inputs = vectors, vectors_cond, scalars, scalars_cond
        return self.conditioned(super().forward, inputs, attn_kwargs, crossattn_kwargs)


@adapts("lgatr.layers.ConditionalSlimBlock")
class ConditionalSlimBlock(_Conditional):
    def equation(self) -> Equation:
        own, other = (_inputs(_linear(self, f"crossattention.linear_in_{end}")) for end in ("q", "kv"))
        return Equation(partial(networks.conditional_block, self), cross_layouts(own, other) | SCOPES)


@adapts("lgatr.nets.ConditionalLGATrSlim")
class ConditionalLGATrSlim(_Conditional):
    def equation(self) -> Equation:
        own, other = (_network_inputs(self, name) for name in ("linear_in", "blocks.0.crossattention.linear_in_kv"))
        return Equation(partial(networks.conditional_network, self, _sizes(self)), cross_layouts(own, other) | SCOPES)
