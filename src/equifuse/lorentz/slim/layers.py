"""The point-wise layers on four-vectors ``(..., 4, channels)`` and scalars.

Each equation holds for any module with the parameters and children of the class that it names.
"""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from equifuse.block import Block, freeze_empty
from equifuse.lorentz.algebra import METRIC
from equifuse.lorentz.nonlinearity import named_activation
from equifuse.lorentz.pair import layouts_of, trace_like
from equifuse.lorentz.slim.features import Channels, Metric, Pair, Vectors, pair_layouts, pair_like
from equifuse.program import value as v
from equifuse.program.activations import Activation
from equifuse.program.functions import rsqrt
from equifuse.tracing.options import check_choice, check_count, check_flag, check_probability
from equifuse.tracing.scalars import ScalarLayout, Scalars
from equifuse.tracing.tracer import dropout_mask, parameter, trace, watch

_FACTORS = {"default": 1.0, "small": 0.1}


def checked_channels(prefix: str, vectors: int, scalars: int) -> Channels:
    return check_count(f"{prefix}v_channels", vectors, least=0), check_count(f"{prefix}s_channels", scalars, least=0)


def trace_exactly(child: nn.Module, x: Vectors, s: Scalars, channels: Channels) -> Pair:
    """Apply a child, and check that it gives exactly these channels. The caller splits them up by position."""
    y, t = trace_like(child, pair_like(channels), x, s)
    if (len(y), len(t)) != channels:
        raise ValueError(
            f"Expected {channels} vectors and scalars of a {type(child).__name__}, but got {len(y), len(t)}."
        )
    return y, t


def linear(layer: Any, channels: Channels, x: Vectors, s: Scalars) -> Pair:
    """The equation of :class:`SlimLinear`."""
    y = Vectors(v.mix(parameter(layer, "weight_v", (channels[0], len(x))).T, x.value), channels_last=True)
    if layer.linear_s is None:
        return y, Scalars(v.zeros(channels[1], 1))
    return y, trace(layer.linear_s, s, like=ScalarLayout(channels[1]))


class SlimLinear(Block):
    """``y = weight_v x`` and ``s' = linear_s(s)``. Weights start within ``1 / √in``, or a tenth if ``"small"``."""

    def __init__(
        self,
        in_v_channels: int,
        out_v_channels: int,
        in_s_channels: int,
        out_s_channels: int,
        bias: bool = True,
        initialization: str = "default",
    ) -> None:
        v_in, s_in = checked_channels("in_", in_v_channels, in_s_channels)
        v_out, s_out = checked_channels("out_", out_v_channels, out_s_channels)
        super().__init__(**pair_layouts(v_in, s_in))
        self.in_channels, self.out_channels, self.initialization = (v_in, s_in), (v_out, s_out), initialization
        self.weight_v = nn.Parameter(torch.empty(v_out, v_in))
        self.linear_s = nn.Linear(s_in, s_out, check_flag("bias", bias)) if s_in and s_out else None
        self.reset_parameters()
        freeze_empty(self)

    def trace(self, vectors: Vectors, scalars: Scalars) -> Pair:
        return linear(self, self.out_channels, vectors, scalars)

    def reset_parameters(self, initialization: str | None = None, additional_factor: float = 1.0) -> None:
        factor = _FACTORS[check_choice("initialization", initialization or self.initialization, _FACTORS)]
        for weight in self.parameters():
            is_bias = weight.ndim != 2
            bound = 0.0 if is_bias else factor * abs(additional_factor) / math.sqrt(max(weight.shape[1], 1))
            nn.init.uniform_(weight, -bound, bound)

    def extra_repr(self) -> str:
        (v_in, s_in), (v_out, s_out) = self.in_channels, self.out_channels
        return f"vectors {v_in} -> {v_out}, scalars {s_in} -> {s_out}"


def rms_norm(layer: Any, x: Vectors, s: Scalars, metric: Metric = METRIC) -> Pair:
    """The equation of :class:`SlimRMSNorm`."""
    mean = (x.dot(x, metric).apply("abs").sum() + (s * s).sum()) * (1 / max(len(x) + len(s), 1))
    factor = Scalars(rsqrt(mean.value + layer.epsilon))
    if not layer.elementwise_affine:
        return x * factor, s * factor
    weight_v, weight_s = parameter(layer, "weight_v", (len(x),)), parameter(layer, "weight_s", (len(s),))
    return x * (factor * weight_v), s * factor * weight_s


class SlimRMSNorm(Block):
    """``(y, s') = (weight_v x, weight_s s) / √(q + ε)``, with ``q`` the channel mean of ``|x·x|`` and ``s²``."""

    def __init__(
        self, v_channels: int, s_channels: int, epsilon: float = 0.01, elementwise_affine: bool = True
    ) -> None:
        channels = checked_channels("", v_channels, s_channels)
        if not 0 < epsilon < math.inf:
            raise ValueError(f"SlimRMSNorm needs a finite epsilon > 0, but got {epsilon}.")
        super().__init__(**pair_layouts(*channels))
        self.epsilon, self.elementwise_affine = float(epsilon), check_flag("elementwise_affine", elementwise_affine)
        for name, count in zip(("weight_v", "weight_s"), channels, strict=True):
            self.register_parameter(name, nn.Parameter(torch.ones(count)) if elementwise_affine else None)
        freeze_empty(self)

    def trace(self, vectors: Vectors, scalars: Scalars) -> Pair:
        return rms_norm(self, vectors, scalars)

    def reset_parameters(self) -> None:
        for weight in self.parameters():
            nn.init.ones_(weight)


def glu(
    layer: Any,
    channels: Channels,
    gates: tuple[Activation, Activation],
    x: Vectors,
    s: Scalars,
    metric: Metric = METRIC,
) -> Pair:
    """The equation of :class:`SlimGLU`, with its output channels and its functions ``φ`` and ``ψ``."""
    n, m = channels
    x, s = trace_exactly(layer.linear, x, s, (3 * n, 2 * m))
    a, b, c = x[:n], x[n : 2 * n], x[2 * n :]
    return a * (b.dot(c, metric) * 0.5).apply(gates[0]), s[:m] * s[m:].apply(gates[1])


class SlimGLU(Block):
    """``y = φ(b·c / 2) a`` and ``s' = ψ(u) t``, where ``(a, b, c)`` and ``(t, u)`` split ``linear(x, s)``.

    ``ψ`` is ``nonlinearity``, and so is ``φ`` if ``nonlinearity_v`` is ``None``.
    """

    def __init__(
        self,
        in_v_channels: int,
        out_v_channels: int,
        in_s_channels: int,
        out_s_channels: int,
        nonlinearity: str = "gelu",
        nonlinearity_v: str | None = "sigmoid",
    ) -> None:
        vectors, scalars = checked_channels("out_", out_v_channels, out_s_channels)
        linear = SlimLinear(in_v_channels, 3 * vectors, in_s_channels, 2 * scalars)
        super().__init__(**linear.layouts)
        self.linear, self.out_channels = linear, (vectors, scalars)
        self.nonlinearity, self.nonlinearity_v = nonlinearity, nonlinearity_v
        self._gates()

    def trace(self, vectors: Vectors, scalars: Scalars) -> Pair:
        return glu(self, self.out_channels, self._gates(), vectors, scalars)

    def _gates(self) -> tuple[Activation, Activation]:
        return named_activation(self.nonlinearity_v or self.nonlinearity), named_activation(self.nonlinearity)


def dropout(x: Vectors, s: Scalars, p: float, training: bool) -> Pair:
    """The equation of :class:`SlimDropout`."""
    if not (training and p):
        return x, s
    return x * dropout_mask(p, len(x)), s * dropout_mask(p, len(s))


class SlimDropout(Block):
    """In training, drops whole vectors and single scalars, and divides the others by ``1 − dropout_prob``."""

    def __init__(self, dropout_prob: float) -> None:
        super().__init__(**pair_layouts())
        self.p = check_probability("dropout_prob", dropout_prob)

    def trace(self, vectors: Vectors, scalars: Scalars) -> Pair:
        return dropout(vectors, scalars, self.p, self.training)


def chain(layers: nn.ModuleList, x: Vectors, s: Scalars) -> Pair:
    """The equation of :class:`SlimMLP`. A last layer without an equation is expected to give the input's channels."""
    watch(layers)
    outer = layouts_of(x, s)
    for layer in layers:
        x, s = trace_like(layer, outer, x, s) if layer is layers[-1] else trace(layer, x, s)
    return x, s


class SlimMLP(Block):
    """``num_layers − 1`` of :class:`SlimGLU` with ``mlp_ratio`` times the channels, then a :class:`SlimLinear`.

    Unless ``dropout_prob`` is ``None``, a dropout follows each GLU.
    """

    def __init__(
        self,
        v_channels: int,
        s_channels: int,
        nonlinearity: str = "gelu",
        nonlinearity_v: str | None = "sigmoid",
        mlp_ratio: int = 2,
        num_layers: int = 2,
        dropout_prob: float | None = None,
    ) -> None:
        outer, ratio = checked_channels("", v_channels, s_channels), check_count("mlp_ratio", mlp_ratio)
        inner = ratio * outer[0], ratio * outer[1]
        super().__init__(**pair_layouts(*outer))
        self.layers = nn.ModuleList()
        glus = check_count("num_layers", num_layers, least=2) - 1
        for before, after in pairwise([outer] + [inner] * glus):
            self.layers.append(SlimGLU(before[0], after[0], before[1], after[1], nonlinearity, nonlinearity_v))
            if dropout_prob is not None:
                self.layers.append(SlimDropout(dropout_prob))
        self.layers.append(SlimLinear(inner[0], outer[0], inner[1], outer[1]))

    def trace(self, vectors: Vectors, scalars: Scalars) -> Pair:
        return chain(self.layers, vectors, scalars)
