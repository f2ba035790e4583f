"""One model's results for whatever structure comes next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from equifuse.dynamics.compiling.step import CompiledStep, Results
from equifuse.dynamics.freezing import Frozen
from equifuse.dynamics.importing.imported import calling_host
from equifuse.dynamics.neighbours import Candidates
from equifuse.dynamics.running.hessian import hessian_rows
from equifuse.potential import InfoValue, Potential
from equifuse.structures.elements import symbols_of

if TYPE_CHECKING:
    from ase import Atoms

# Fitting one pair's table takes about as long as the table saves on this many edges.
_EDGES_PER_TABLE = 20_000
_LEAST_STEPS = 20  # A structure is taken to stay for at least a short relaxation.


class Runner:
    """Keeps a frozen potential prepared for the structure at hand, and decides when tables are worth fitting.

    With the default tolerance, tables change only the rounding. So a small cell of new elements runs exactly until
    it has cost as much as its tables would. With any other tolerance they are fitted at once.
    """

    def __init__(self, potential: Potential, dtype: torch.dtype | str, tolerance: float | None) -> None:
        self.potential = potential
        with calling_host():  # The potential may hold another library's layers.
            self.frozen = Frozen(potential, dtype, tolerance, reserve=True)
        self.step = CompiledStep(self.frozen)
        self.may_wait = tolerance is None and self.frozen.tables is not None and self.frozen.tables.is_by_pair
        self._species = np.full(max(potential.numbers) + 1, -1)
        self._species[list(potential.numbers)] = range(len(potential.numbers))
        self._prepared_for: tuple[bytes, Mapping[str, InfoValue]] | None = None
        self._counts = torch.zeros(len(potential.numbers), dtype=torch.int64)
        self._missing_tables = 0
        self._exact_edges = 0  # Those computed without tables since the elements last changed.

    def __call__(self, atoms: Atoms, candidates: Candidates, per_atom_virials: bool = False) -> Results:
        info = self.potential.info_of(atoms.info)
        self._prepare(atoms.numbers, info)
        if self._missing_tables:
            self._fit_tables_if_they_pay(len(candidates.pairs), info)
        if len(atoms) == 1 and not atoms.pbc.any():
            energy = self.potential.lone_energy(int(atoms.numbers[0]), info)
            if energy is not None:
                return Results(energy, np.array([energy]), np.zeros((1, 3)), np.zeros((3, 3)), np.zeros((1, 3, 3)))
        return self.step(atoms.numbers, atoms.positions, candidates, info, per_atom_virials)

    def hessian(self, atoms: Atoms, indices: Sequence[int] | None) -> np.ndarray:
        """The rows of these atoms, or of all, with no table."""
        self._prepare(atoms.numbers, self.potential.info_of(atoms.info))
        with torch.inference_mode(False):
            return hessian_rows(self.frozen, self.potential.graph(atoms), indices)

    def _prepare(self, numbers: np.ndarray, info: Mapping[str, InfoValue]) -> None:
        wanted = numbers.tobytes(), info
        if wanted == self._prepared_for:
            return
        if missing := sorted(set(np.unique(numbers).tolist()) - set(self.potential.numbers)):
            lacks, has = ", ".join(symbols_of(missing)), ", ".join(self.potential.elements)
            raise ValueError(f"The model lacks the element {lacks}. It has {has}.")
        counts = torch.from_numpy(np.bincount(self._species[numbers], minlength=len(self.potential.numbers)))
        if not torch.equal(counts > 0, self._counts > 0):
            self._exact_edges = 0
        self._prepared_for = None  # In case preparing raises half way.
        self.frozen.prepare(counts, info, tables=False)
        self._prepared_for, self._counts = wanted, counts
        self._missing_tables = self.frozen.missing_tables(counts)

    def _fit_tables_if_they_pay(self, edges: int, info: Mapping[str, InfoValue]) -> None:
        self._exact_edges += edges
        expected = max(self._exact_edges, _LEAST_STEPS * edges)
        if not self.may_wait or expected >= _EDGES_PER_TABLE * self._missing_tables:
            self.frozen.prepare(self._counts, info)
            self._missing_tables = 0
