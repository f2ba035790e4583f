"""A random graph, for the slots that hold integers."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from equifuse.pipeline.specs import Spec, is_index
from equifuse.testing.kinds import paired_edges


def random_indices(specs: Mapping[str, Spec], nodes: int, edges: int) -> dict[str, Tensor]:
    """The index slots of one graph, whose edges come in both directions and are sorted by target."""
    ends, reverse = paired_edges(torch.Generator().manual_seed(0), nodes, edges)
    order = ends[1].argsort(stable=True)
    graph = {"edge_index": ends[:, order], "reverse": order.argsort()[reverse[order]], "batch": ends.new_zeros(nodes)}

    def drawn(spec: Spec) -> Tensor:
        return torch.arange(nodes) % spec.width if spec.representation == "species" else graph[spec.representation]

    return {slot: drawn(spec) for slot, spec in specs.items() if is_index(spec)}
