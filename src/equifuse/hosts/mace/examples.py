"""The small graph on which MACE's converted blocks are compared with its own code."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor


def example_graph(random: Callable[..., Tensor], species: int) -> tuple[Tensor, Tensor]:
    """The one-hot species of four nodes, and seven edges."""
    node_attrs = torch.eye(species)[[0, species - 1, species // 2, 0]].to(random(1))
    return node_attrs, torch.tensor([[1, 2, 3, 0, 2, 0, 3], [0, 0, 0, 1, 1, 2, 2]], device=node_attrs.device)
