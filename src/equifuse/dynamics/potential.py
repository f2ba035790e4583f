"""What a host's force field is rewritten as: an equation on a graph, with frozen weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from equifuse.dynamics.neighbours import Pairs
from equifuse.dynamics.tables import Radial
from equifuse.o3.features import Features
from equifuse.o3.weights import RowWeights
from equifuse.program.value import Value
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.tracer import trace

Harmonics = Callable[[Features], Features]


@dataclass(frozen=True)
class Graph:
    """A traced structure. ``radial`` holds the blocks of each group of the model's radial functions, on edges."""

    species: Any
    receivers: Any
    at_senders: Callable[[Features], Features]
    harmonics: Features
    radial: Sequence[tuple[Value, ...]]

    def convolve(self, product: nn.Module, x: Features, group: int) -> Features:
        """``Σ_senders product(x, harmonics, weights)``, for a channel-wise product of e3nn's."""
        return self.receivers.sum(trace(product, self.at_senders(x), self.harmonics, RowWeights(self.radial[group])))

    def total(self, group: int) -> Scalars:
        """A single radial function, summed over each atom's neighbours."""
        return self.receivers.sum(Scalars(*self.radial[group]))


class Potential(nn.Module):
    """Its submodules are what the equation traces. The host's model, in float64, stays outside them.

    Attributes:
        numbers: each species' atomic number.
        offsets: each species' constant energy, which is added in float64.
        harmonics: of the vectors that lead from receivers to senders.
    """

    model: Any
    cutoff: float
    numbers: list[int]
    offsets: Tensor
    radial: Radial
    harmonics: Harmonics

    def energies(self, graph: Graph) -> Scalars:
        """Each atom's energy, less its offset."""
        raise NotImplementedError

    def reference(self, positions: Tensor, species: Tensor, pairs: Pairs) -> Tensor:
        """Each atom's energy in a molecule, from the host's own code."""
        raise NotImplementedError
