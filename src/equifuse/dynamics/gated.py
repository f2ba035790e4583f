"""The layer that NequIP and SevenNet share."""

from __future__ import annotations

from typing import Any

from torch import nn

from equifuse.dynamics.affine import Affine
from equifuse.dynamics.potential import Graph
from equifuse.o3.features import Features
from equifuse.tracing.indices import stored
from equifuse.tracing.tracer import trace


class GatedLayer(nn.Module):
    """``gate(down(Σ_senders up(x) ⊗ harmonics) + skip(x))``, plus ``x`` if it is ``residual``."""

    def __init__(
        self, up: Affine, product: Any, down: Affine, skip: Affine | None, gate: Any, residual: bool = False
    ) -> None:
        super().__init__()
        self.up, self.product, self.down, self.skip, self.gate, self.residual = up, product, down, skip, gate, residual
        self.irreps_out = gate.irreps_out

    def of(self, x: Features, graph: Graph, group: int) -> Features:
        y = self.down.of(graph.convolve(self.product, self.up.of(x, graph.species), group))
        if self.skip is not None:
            y = y + self.skip.of(x, graph.species)
        # Stored, so that the gate's derivative does not repeat the largest linear map.
        y = trace(self.gate, stored(y))
        return y + x if self.residual else y
