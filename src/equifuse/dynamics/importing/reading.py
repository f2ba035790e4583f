"""Small tools that the importers read models with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from equifuse.dynamics.errors import HeadError, UnsupportedModelError
from equifuse.hosts import is_a
from equifuse.o3.features import Features
from equifuse.o3.harmonics import spherical_harmonics
from equifuse.o3.irreps import as_irreps
from equifuse.tracing.indices import Edges, RowSpecies
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.tracer import trace


class Neighbourhood(NamedTuple):
    """What every layer of a traced network reads. ``basis`` holds the functions of each edge's length."""

    species: RowSpecies
    edges: Edges
    harmonics: Features
    basis: Scalars

    def convolve(self, product: nn.Module, x: Features, weights: Scalars) -> Features:
        """``Σ_sources product(x, harmonics, weights)``, for a channel-wise product of e3nn's."""
        return self.edges.target.sum(trace(product, self.edges.source.gather(x), self.harmonics, weights))

    def at_ends(self, table: nn.Module) -> tuple[Scalars, Scalars]:
        """The rows of an embedding for each edge's source and for its target."""
        source, target = (trace(table, end.gather(self.species)) for end in (self.edges.source, self.edges.target))
        return source, target


def expect(parent: nn.Module, name: str, *kinds: str) -> Any:
    """The submodule of this name. Unless it is of one of these classes, the model is refused."""
    child = parent.get_submodule(name)
    if not is_a(child, *kinds):
        raise UnsupportedModelError(f"its part {name} is a {type(child).__name__}")
    return child


def choose_head(kind: str, name: str | None, names: Sequence[str]) -> int:
    """The position of a head among a model's ``names``. ``kind`` is what the model calls them, such as "heads"."""
    if name is None and len(names) <= 1:
        return 0
    if name not in names:
        advice = f"Pass head= one of {list(names)}." if names else "It has none: leave head out."
        problem = f"several {kind}" if name is None else f"no {name!r} among its {kind}"
        raise HeadError(f"This model has {problem}. {advice}")
    return names.index(name)


def by_species(table: Tensor) -> nn.Embedding:
    """A module that gives each species its row of a table, or its number of a vector."""
    return nn.Embedding.from_pretrained(table.detach().double().reshape(len(table), -1).clone())


def one_hot(species: int, count: int, rows: int) -> Tensor:
    return torch.eye(count, dtype=torch.float64)[species].expand(rows, count)


def read_harmonics(parent: nn.Module, name: str) -> Callable[[Features], Features]:
    """The equation of e3nn's harmonics. A model without parity has even ones, of the same numbers."""
    module = expect(parent, name, "e3nn.o3.SphericalHarmonics")
    irreps = as_irreps(str(module.irreps_out))
    proper = as_irreps([(mul, (ir.l, (-1) ** ir.l)) for mul, ir in irreps])

    def harmonics(vectors: Features) -> Features:
        return Features(irreps, spherical_harmonics(vectors, proper, module.normalize, module.normalization).blocks)

    return harmonics
