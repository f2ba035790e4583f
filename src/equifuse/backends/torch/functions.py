"""The elementwise primitives, as PyTorch operations with the same derivatives."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from equifuse import modes
from equifuse.program.functions import root_floor
from equifuse.program.ops import Map


def _root(x: Tensor) -> Tensor:
    """Squares below the floor become a quarter of it, where the derivatives are finite, and then their roots zero."""
    info = torch.finfo(x.dtype)
    floor = root_floor(info.tiny, info.eps)
    just_below = floor * (1 - info.eps / 2)
    return torch.threshold(torch.threshold(x, just_below, floor / 4).sqrt(), 0.75 * floor**0.5, 0)


def _inverse(x: Tensor) -> Tensor:
    vanishes = x == 0
    return x.masked_fill(vanishes, 1).reciprocal().masked_fill(vanishes, 0)


@dataclass(frozen=True)
class Normalize(Map):
    """A layer norm over the copies, with no gain."""

    eps: float


def normalize(x: Tensor, eps: float) -> Tensor:
    centred = x - x.mean(2, keepdim=True)
    return centred * torch.rsqrt((centred * centred).mean(2, keepdim=True) + eps)


class LayerNorm(torch.autograd.Function):
    """:func:`normalize` in one call each way. PyTorch's own has wrong third derivatives."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        y, mean, scale = torch.native_layer_norm(x, x.shape[2:], None, None, eps)
        ctx.eps = eps
        ctx.save_for_backward(x, mean, scale)
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None]:
        x, mean, scale = ctx.saved_tensors
        if not torch.is_grad_enabled() and modes.is_plain([g]) and not modes.has_hidden_axis(g):
            backward = torch.ops.aten.native_layer_norm_backward
            return backward(g, x, x.shape[2:], mean, scale, None, None, (True, False, False))[0], None
        centred = x - x.mean(2, keepdim=True)
        scale = torch.rsqrt((centred * centred).mean(2, keepdim=True) + ctx.eps)
        y = centred * scale
        return scale * (g - g.mean(2, keepdim=True) - y * (g * y).mean(2, keepdim=True)), None


FUSED: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "exp": torch.exp,
    "log": torch.log,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "softplus": lambda x: functional.softplus(x, threshold=40),
    "asinh": torch.asinh,
    "atan": torch.atan,
    "erf": torch.erf,
    "sin": torch.sin,
    "cos": torch.cos,
    "absolute": torch.abs,
    "reciprocal": torch.reciprocal,
    "sqrt": torch.sqrt,
    "rsqrt": torch.rsqrt,
    "inverse": _inverse,
    "root": _root,
    "identity": lambda x: x,
    "constant": lambda x: x.detach(),
    "where": lambda condition, positive, otherwise: torch.where(condition <= 0, otherwise, positive),
    **FUSED,
}
