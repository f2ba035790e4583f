"""The most general equivariant linear map of multivectors and scalars."""

from __future__ import annotations

import math
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from equifuse.block import Block, freeze_empty
from equifuse.lorentz.config import ConfigLike, PrimitivesConfig
from equifuse.lorentz.features import Multivectors, interleave
from equifuse.lorentz.pair import Pair, pair_layouts
from equifuse.tracing.options import check_choice, check_count, check_flag
from equifuse.tracing.scalars import ScalarLayout, Scalars
from equifuse.tracing.tracer import parameter, trace


class _Scheme(NamedTuple):
    """The standard deviations of the two outputs relative to the default, and the mean of slot 0."""

    multivectors: float
    scalars: float
    mean: float


SCHEMES = {
    "default": _Scheme(1.0, 1.0, 0.0),
    "small": _Scheme(math.sqrt(0.1), math.sqrt(0.1), 0.0),
    "unit_scalar": _Scheme(0.1, 1.0, 1.0),
    "almost_unit_scalar": _Scheme(0.5, 1.0, 1.0),
}


def linear(layer: Any, x: Multivectors, s: Scalars | None, out_mv_channels: int, out_s_channels: int) -> Pair:
    """The equation of :class:`EquiLinear`, for any module with its parameters, children and ``primitives``."""
    subgroup = layer.primitives.subgroup
    y = x.mix(parameter(layer, "weight", (out_mv_channels, len(x), 10 if subgroup else 5)))
    if layer.bias is not None:
        y = y.add_bias(parameter(layer, "bias", (out_mv_channels, 1))[:, 0])
    if layer.s2mvs is not None:
        u = _dense(layer, "s2mvs", s, 2 * len(y) if subgroup else len(y))
        y = y.add_bias(u[0::2]).add_pseudoscalar(u[1::2]) if subgroup else y.add_bias(u)
    if layer.mvs2s is None:
        return y, None
    invariants = interleave([x.scalar, x.pseudoscalar]) if subgroup else x.scalar
    t = _dense(layer, "mvs2s", invariants, out_s_channels)
    return y, t if layer.s2s is None else t + _dense(layer, "s2s", s, out_s_channels)


def _dense(layer: nn.Module, name: str, s: Scalars | None, channels: int) -> Scalars:
    result = trace(getattr(layer, name), s, like=ScalarLayout(channels))
    if len(result) != channels:
        raise ValueError(f"{type(layer).__name__} expects {channels} outputs of {name}, but got {len(result)}.")
    return result


class EquiLinear(Block):
    """``y_j = Σ_i Σ_k (W[j,i,k] ⟨x_i⟩_k + W[j,i,5+k] ⟨x_i⟩_k I) + u[2j] + u[2j+1] I``, with ``u = s2mvs(s)``.

    ``s' = mvs2s(x_0[0], x_0[15], x_1[0], ...) + s2s(s)``, or ``None`` without output scalars. ``⟨x⟩_k`` is the
    grade-k part and ``I`` the unit pseudoscalar. For the full group, the terms with ``I`` and slot 15 drop out.
    """

    bias: nn.Parameter | None

    def __init__(
        self,
        in_mv_channels: int,
        out_mv_channels: int,
        primitives: PrimitivesConfig | ConfigLike,
        in_s_channels: int = 0,
        out_s_channels: int = 0,
        bias: bool = True,
        initialization: str = "default",
    ) -> None:
        mv_in = check_count("in_mv_channels", in_mv_channels, least=0)
        mv_out = check_count("out_mv_channels", out_mv_channels, least=0)
        s_in = check_count("in_s_channels", in_s_channels, least=0)
        s_out = check_count("out_s_channels", out_s_channels, least=0)
        super().__init__(**pair_layouts(mv_in, s_in))
        self.in_mv_channels, self.out_mv_channels, self.in_s_channels, self.out_s_channels = mv_in, mv_out, s_in, s_out
        self.primitives = PrimitivesConfig.cast(primitives)
        self.initialization = initialization
        slots = 2 if self.primitives.subgroup else 1  # Those that are invariant: the scalar, and the pseudoscalar.
        bias = check_flag("bias", bias)
        self.weight = nn.Parameter(torch.empty(mv_out, mv_in, 5 * slots))
        self.register_parameter("bias", nn.Parameter(torch.empty(mv_out, 1)) if bias and not s_in else None)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Initializing zero-element tensors")
            self.s2mvs = nn.Linear(s_in, slots * mv_out, bias) if s_in else None
            self.mvs2s = nn.Linear(slots * mv_in, s_out, bias) if s_out else None
        self.s2s = nn.Linear(s_in, s_out, bias=False) if s_in and s_out else None
        self.reset_parameters()
        freeze_empty(self)

    def trace(self, multivectors: Multivectors, scalars: Scalars | None) -> Pair:
        return linear(self, multivectors, scalars, self.out_mv_channels, self.out_s_channels)

    @torch.no_grad()
    def reset_parameters(
        self, initialization: str | None = None, gain: float = 1.0, additional_factor: float | None = None
    ) -> None:
        """Draw every parameter anew, by the scheme given or else the constructor's.

        On unit normal input each of the one or two basis maps into a slot adds ``(gain · additional_factor)²`` to its
        variance, times the scheme's factor. Where multivectors and scalars both feed an output, each gives half.
        """
        name = self.initialization if initialization is None else initialization
        scheme = SCHEMES[check_choice("initialization", name, SCHEMES)]
        bias = self.bias if self.s2mvs is None else self.s2mvs.bias
        if scheme.mean and bias is None:
            raise ValueError(f"The initialization {name!r} puts its mean in the bias, so it needs bias=True.")
        scale = abs(gain * (1 / math.sqrt(3) if additional_factor is None else additional_factor))
        slots = 2 if self.primitives.subgroup else 1
        mv_in, s_in = self.in_mv_channels, self.in_s_channels
        sources = 2 if mv_in and s_in else 1

        _draw(self.weight, scale * scheme.multivectors, mv_in)
        if self.s2mvs is not None:
            for into_invariant in (0, 4, 5, 9) if self.primitives.subgroup else (0,):
                self.weight[..., into_invariant] /= math.sqrt(sources)
            _draw(self.s2mvs.weight, scale * scheme.multivectors * math.sqrt(slots), sources * s_in)
        if bias is not None:
            _draw(bias, scale * scheme.multivectors if s_in else 0.0, slots * mv_in + s_in)
            bias[:: slots if s_in else 1] += scheme.mean
        if self.mvs2s is not None:
            _draw(self.mvs2s.weight, scale * scheme.scalars, sources * slots * mv_in)
            if self.mvs2s.bias is not None:
                _draw(self.mvs2s.bias, scale * scheme.scalars, slots * mv_in + s_in)
        if self.s2s is not None:
            _draw(self.s2s.weight, scale * scheme.scalars, sources * s_in)

    def extra_repr(self) -> str:
        return (
            f"multivectors {self.in_mv_channels} -> {self.out_mv_channels}, "
            f"scalars {self.in_s_channels} -> {self.out_s_channels}, subgroup={self.primitives.subgroup}"
        )


def _draw(weight: Tensor, deviation: float, fan_in: int) -> None:
    """Draw uniform weights, so that a weighted sum of ``fan_in`` unit normal inputs has this standard deviation."""
    bound = deviation * math.sqrt(3 / max(fan_in, 1))
    weight.uniform_(-bound, bound)
