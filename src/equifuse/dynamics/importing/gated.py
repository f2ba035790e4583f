"""The layer that NequIP and SevenNet share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn

from equifuse.dynamics.importing.affine import Affine
from equifuse.dynamics.importing.reading import Neighbourhood
from equifuse.o3.features import Features
from equifuse.o3.radial import radial_network
from equifuse.tracing.tracer import trace


class GatedLayer(nn.Module):
    """``gate(down(Σ_sources up(x) ⊗ harmonics · radial(basis)) + skip(x))``, plus ``x`` if it is ``residual``."""

    def __init__(
        self,
        up: Affine,
        radial: Iterable[nn.Module],
        product: nn.Module,
        down: Affine,
        skip: Affine | None,
        gate: Any,
        residual: bool = False,
    ) -> None:
        super().__init__()
        self.up, self.radial, self.product, self.down = up, nn.ModuleList(radial), product, down
        self.skip, self.gate, self.residual = skip, gate, residual
        self.irreps_out = gate.irreps_out

    def of(self, x: Features, around: Neighbourhood) -> Features:
        weights = radial_network(self.radial, around.basis)
        y = self.down.of(around.convolve(self.product, self.up.of(x, around.species), weights))
        if self.skip is not None:
            y = y + self.skip.of(x, around.species)
        y = trace(self.gate, y)
        return y + x if self.residual else y
