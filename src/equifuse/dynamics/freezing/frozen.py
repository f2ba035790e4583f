"""A potential with its equation and weights fixed, as an exact network and as one that reads tables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from equifuse import o3
from equifuse.block import Block
from equifuse.dynamics.freezing.cutoff import check_cutoff
from equifuse.dynamics.freezing.radial import Radial
from equifuse.dynamics.freezing.recording import Recording
from equifuse.dynamics.freezing.replay import Replay, Weights
from equifuse.dynamics.freezing.tables import Tables
from equifuse.dynamics.splines.fitting import FINEST
from equifuse.dynamics.splines.lookup import Lookup
from equifuse.potential import InfoValue, Potential
from equifuse.program.value import Value
from equifuse.tracing.indices import Edges, RowSpecies
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.state import current

_DTYPES = {"float32": torch.float32, "float64": torch.float64}
_FLOAT32_TOLERANCE = 5e-7  # At which a table's error in the forces is below that of rounding.


def checked_precision(dtype: torch.dtype | str, tolerance: float | None) -> tuple[torch.dtype, float]:
    """The dtype that a name stands for, and the tolerance or else that dtype's default."""
    if dtype not in (*_DTYPES, *_DTYPES.values()):
        raise ValueError(f"dtype must be float32 or float64, but got {dtype!r}.")
    dtype = _DTYPES[dtype] if isinstance(dtype, str) else dtype
    if tolerance is None:
        return dtype, _FLOAT32_TOLERANCE if dtype is torch.float32 else 0.0
    if tolerance != 0 and not FINEST <= tolerance < 1:
        raise ValueError(f"tolerance must be 0, for no tables, or from {FINEST} to 1, but got {tolerance}.")
    return dtype, tolerance


class Network(Block):
    """A recorded equation on copies of its weights. With ``tables``, its radial values are looked up."""

    def __init__(self, recording: Recording, weights: Weights, tables: Tables | None = None) -> None:
        super().__init__(**recording.potential.layouts)
        self.recording, self.weights, self.tables = recording, weights, tables
        self.splines = tables and tables.splines

    def trace(self, species: RowSpecies, vectors: o3.Features, edges: Edges, *others: Any) -> Scalars:
        replay = Replay(self.recording, self.weights)
        if (tables := self.tables) is not None:
            pair = edges.source.gather(species).pair(edges.target.gather(species)) if tables.is_by_pair else None
            lookup = Lookup(self.get_submodule("splines"), vectors.dot(vectors).apply("sqrt"), pair)

            def looked_up(x: Value) -> Value | None:
                start = tables.first_column.get(x)
                return None if start is None else lookup.columns(start, start + x.copies)

            replay.substitute = looked_up
        energies = Scalars(*replay.values([self.recording.energies]))
        current().place(energies, "nodes")  # Even if they are constant.
        return energies


class Frozen:
    """What a compiled step runs. Call :meth:`prepare` before each new composition.

    Args:
        potential: in float64, as :func:`equifuse.dynamics.load` gives it. Only its own ``prepare`` may change it.
        dtype: that of the networks.
        tolerance: the relative error of the tables; 0 for none. By default it is below rounding in float32, and 0 in
            float64.
        reserve: whether to set memory aside for the tables of other elements, which then need no new kernels.

    Attributes:
        exact: the potential's own equation.
        tabulated: the same with tables, or ``None`` if the prepared elements lack some. It takes no pair closer than
            ``shortest``.
        version: rises whenever a network is replaced, or its numbers change.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        potential: Potential,
        dtype: torch.dtype | str = "float32",
        tolerance: float | None = None,
        *,
        reserve: bool = False,
    ) -> None:
        self.potential = potential
        self.dtype, self.tolerance = checked_precision(dtype, tolerance)
        self._recording = Recording(potential)
        if potential.must_be_smooth:
            check_cutoff(potential)
        weights = self._recording.weights()
        self._weights = Weights(weights, self.dtype)
        self.exact = Network(self._recording, self._weights)
        self.tabulated: Network | None = None
        self.tables: Tables | None = None
        if self.tolerance and (radial := Radial(self._recording)).tabulated:
            self.tables = Tables(radial, weights, self.tolerance, self.dtype, reserve)
        self.shortest = self.tables.shortest if self.tables else 0.0
        self.version = 0
        self._with_tables: Network | None = None
        self._prepared_for: object = None
        self._prepared_species: set[int] = set()

    @torch.inference_mode(False)
    def prepare(self, counts: Tensor, info: Mapping[str, InfoValue], tables: bool = True) -> None:
        """Get ready for a structure with so many atoms of each species. Without ``tables``, none are fitted now."""
        counts = torch.as_tensor(counts)
        species = _present(counts)
        self._prepare_weights(counts, info)
        tabulated = None
        if self.tables is not None:
            if tables and self.tables.missing(species):
                self.tables.serve(species)
                self.version += 1
            if species and not self.tables.missing(species):
                if self._with_tables is None or self._with_tables.splines is not self.tables.splines:
                    self._with_tables = Network(self._recording, self._weights, self.tables)
                tabulated = self._with_tables
        if tabulated is not self.tabulated:
            self.tabulated = tabulated
            self.version += 1

    def missing_tables(self, counts: Tensor) -> int:
        """The pairs of species for which :meth:`prepare` would fit a table."""
        return len(self.tables.missing(_present(counts))) if self.tables else 0

    def _prepare_weights(self, counts: Tensor, info: Mapping[str, InfoValue]) -> None:
        potential, species = self.potential, _present(counts)
        if type(potential).prepare is Potential.prepare or not species:
            return
        wanted = dict(info), counts.tolist() if potential.needs_composition else None
        if wanted == self._prepared_for and species <= self._prepared_species:
            return
        if wanted != self._prepared_for:
            self._prepared_species = set()
        self._prepared_for = None  # In case it raises half way.
        with torch.no_grad():
            potential.prepare(counts, info)
        weights = self._recording.weights()
        self._weights.update(weights)
        if self.tables is not None:
            self.tables.update(weights)
        self._prepared_for = wanted
        self._prepared_species |= species
        self.version += 1


def _present(counts: Tensor) -> set[int]:
    return set(counts.nonzero()[:, 0].tolist())
