"""A random graph, for the slots that hold integers."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from equifuse.pipeline.specs import Spec, is_index


def random_indices(specs: Mapping[str, Spec], nodes: int, edges: int) -> dict[str, Tensor]:
    """The index slots of one graph, whose edges come in both directions and are sorted by target."""
    generator = torch.Generator().manual_seed(0)
    pairs = torch.randint(nodes, (2, (edges + 1) // 2), generator=generator)
    ends = torch.stack([pairs, pairs.flip(0)], -1).flatten(1)[:, :edges]
    reverse = (torch.arange(edges) ^ 1).clamp(max=edges - 1)
    order = ends[1].argsort(stable=True)
    graph = {"edge_index": ends[:, order], "reverse": order.argsort()[reverse[order]], "batch": ends.new_zeros(nodes)}

    def drawn(spec: Spec) -> Tensor:
        return torch.arange(nodes) % spec.width if spec.representation == "species" else graph[spec.representation]

    return {slot: drawn(spec) for slot, spec in specs.items() if is_index(spec)}
