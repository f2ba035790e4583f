"""The elementwise primitives, as PyTorch operations with the same derivatives."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from equifuse.program.functions import root_floor


def _root(x: Tensor) -> Tensor:
    info = torch.finfo(x.dtype)
    vanishes = x < root_floor(info.tiny, info.eps)
    return x.masked_fill(vanishes, 1).sqrt().masked_fill(vanishes, 0)


def _inverse(x: Tensor) -> Tensor:
    vanishes = x == 0
    return x.masked_fill(vanishes, 1).reciprocal().masked_fill(vanishes, 0)


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "exp": torch.exp,
    "log": torch.log,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "softplus": lambda x: torch.nn.functional.softplus(x, threshold=40),
    "asinh": torch.asinh,
    "erf": torch.erf,
    "absolute": torch.abs,
    "reciprocal": torch.reciprocal,
    "sqrt": torch.sqrt,
    "inverse": _inverse,
    "root": _root,
    "where": lambda condition, positive, otherwise: torch.where(condition <= 0, otherwise, positive),
}
