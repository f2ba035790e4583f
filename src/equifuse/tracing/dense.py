"""The small networks that read invariants."""

from __future__ import annotations

import warnings

from torch import nn


def mlp(inputs: int, hidden: int, outputs: int, activation: nn.Module) -> nn.Sequential:
    """Dense, activation, dense, with PyTorch's default initialisation."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Initializing zero-element tensors")  # Empty layouts are valid.
        return nn.Sequential(nn.Linear(inputs, hidden), activation, nn.Linear(hidden, outputs))
