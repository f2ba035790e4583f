"""The elementwise primitives, as PyTorch operations with the same derivatives."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from equifuse.program.functions import root_floor


def _root(x: Tensor) -> Tensor:
    """Squares below the floor become a quarter of it, where the derivatives are finite, and then their roots zero."""
    info = torch.finfo(x.dtype)
    floor = root_floor(info.tiny, info.eps)
    just_below = floor * (1 - info.eps / 2)
    return torch.threshold(torch.threshold(x, just_below, floor / 4).sqrt(), 0.75 * floor**0.5, 0)


def _inverse(x: Tensor) -> Tensor:
    vanishes = x == 0
    return x.masked_fill(vanishes, 1).reciprocal().masked_fill(vanishes, 0)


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
    "inverse": _inverse,
    "root": _root,
    "identity": lambda x: x,
    "constant": lambda x: x.detach(),
    "where": lambda condition, positive, otherwise: torch.where(condition <= 0, otherwise, positive),
    **FUSED,
}
