"""Second derivatives of a frozen potential's energy."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from equifuse.dynamics.freezing import Frozen
from equifuse.structures import Graph


@torch.enable_grad()
def hessian_rows(frozen: Frozen, graph: Graph, indices: Sequence[int] | None) -> np.ndarray:
    """``∂²E / ∂x ∂x`` of shape ``(3 k, 3 n)``, for ``k`` chosen atoms of ``n``, or for all."""
    count, (sources, targets) = len(graph.species), graph.edges
    chosen = list(range(count) if indices is None else indices)
    species, vectors, *others = frozen.potential.inputs(graph.to(frozen.dtype))
    vectors = vectors.detach().requires_grad_()
    energy = frozen.exact.forward(species, vectors, *others).sum()
    (gradient,) = torch.autograd.grad(energy, vectors, create_graph=True, materialize_grads=True)

    rows = torch.zeros(len(chosen), 3, count, 3, dtype=torch.float64)
    computed = chosen[:-1] if indices is None else chosen
    for row, atom in enumerate(computed if gradient.requires_grad else ()):
        for axis in range(3):
            move = torch.zeros_like(vectors)
            move[:, axis] = (targets == atom).int() - (sources == atom).int()
            (change,) = torch.autograd.grad(gradient, vectors, move, retain_graph=True, materialize_grads=True)
            rows[row, axis].index_add_(0, targets, change.double()).index_add_(0, sources, -change.double())
    if indices is None:
        rows[-1:] = -rows.sum(dim=0)  # Moving all atoms together changes no force.
    return rows.reshape(3 * len(chosen), 3 * count).numpy()
