"""The constant by which e3nn rescales an activation, and the activation's parity."""

from __future__ import annotations

import copy
from functools import cache

import torch
from torch import Tensor, nn

from equifuse.program.activations import Activation


def rescaled(activation: Activation, factor: float) -> Activation:
    return Activation(activation.name, lambda x: activation(x) * factor, activation.parity)


def measure(module: nn.Module) -> tuple[float, int]:
    """The factor that gives an activation unit mean square on normal inputs, and its parity.

    The factor is e3nn's: it is in no checkpoint, so it must come from the very same sample. An integral would differ
    in the third digit.
    """
    probe = copy.deepcopy(module).to("cpu", torch.float64)
    x = torch.linspace(0, 10, 256, dtype=torch.float64, device="cpu")
    with torch.no_grad():
        mean_square = probe(_sample().clone()).pow(2).mean()
        right, left = probe(x.clone()), probe(-x)
    if not 0 < mean_square < torch.inf:
        raise ValueError(f"An activation must have a finite, positive mean square, but {module} has {mean_square}.")
    factor = mean_square.pow(-0.5).item()
    parity = next((p for p in (1, -1) if factor * (right - p * left).abs().max() < 1e-5), 0)
    return 1.0 if abs(factor - 1) < 1e-4 else factor, parity


@cache
def _sample() -> Tensor:
    return torch.randn(1_000_000, generator=torch.Generator("cpu").manual_seed(0), dtype=torch.float64, device="cpu")
