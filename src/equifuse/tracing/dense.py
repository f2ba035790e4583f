"""The small networks that read invariants."""

from __future__ import annotations

import warnings

from torch import nn


def dense(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    """An ``nn.Linear`` with PyTorch's default initialisation, which does not warn if it is empty."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Initializing zero-element tensors")  # Empty layouts are valid.
        return nn.Linear(inputs, outputs, bias)


def mlp(inputs: int, hidden: int, outputs: int, activation: nn.Module) -> nn.Sequential:
    return nn.Sequential(dense(inputs, hidden), activation, dense(hidden, outputs))
