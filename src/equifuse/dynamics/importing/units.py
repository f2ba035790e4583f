"""A potential that was trained in other units than eV and Å."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from equifuse import o3
from equifuse.potential import InfoValue, Potential
from equifuse.tracing.indices import RowSpecies
from equifuse.tracing.options import check_positive
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.tracer import trace


class Rescaled(Potential):
    """``energy · inner(vectors / length)``, where ``energy`` and ``length`` are the inner one's units in eV and Å."""

    def __init__(self, inner: Potential, energy: float, length: float) -> None:
        self.names = list(inner.layouts)
        self.energy = check_positive("energy_units_to_eV", energy)
        self.length = check_positive("length_units_to_A", length)
        super().__init__(inner.numbers, inner.cutoff * length, (inner.constants * energy).tolist(), **inner.info)
        self.inner = inner
        self.must_be_smooth, self.needs_composition = inner.must_be_smooth, inner.needs_composition

    def input_names(self) -> list[str]:
        return self.names

    def trace(self, species: RowSpecies, vectors: o3.Features, *others: Any) -> Scalars:
        return trace(self.inner, species, vectors / self.length, *others) * self.energy

    def prepare(self, counts: Tensor, info: Mapping[str, InfoValue]) -> None:
        self.inner.prepare(counts, info)

    def lone_energy(self, number: int, info: Mapping[str, InfoValue]) -> float | None:
        energy = self.inner.lone_energy(number, info)
        return None if energy is None else energy * self.energy
