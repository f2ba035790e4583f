"""MACE, SevenNet, NequIP and Allegro as a calculator of ASE's. Needs ``pip install equifuse[ase]``."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.calculators import calculator
from ase.stress import full_3x3_to_voigt_6_stress
from torch import Tensor

from equifuse.deployment import Exported, ExportError, export
from equifuse.dynamics.field import ForceField
from equifuse.dynamics.loading import Model, calling_host
from equifuse.dynamics.neighbours import Neighbours, Pairs
from equifuse.dynamics.reading import UnsupportedModelError
from equifuse.dynamics.standalone import Standalone

__all__ = ["Calculator", "UnsupportedModelError"]

_FARTHEST = 1e8  # Å. The neighbour search counts cells in 32 bits.


class Calculator(calculator.Calculator):
    """Energy, per-atom energies, forces and stress from a whole model that runs on fused kernels, on the CPU.

    Args:
        model: a file or a loaded model, which is copied. A file is unpickled, so it must come from a trusted source.
        dtype: ``"float32"`` or ``"float64"``, for the network. Positions and sums of results are in float64.
        head: the head of a MACE, or the modality of a SevenNet, that has several.
        tolerance: the relative error of the radial tables, in values and slopes; 0 for no tables. By default it is
            below rounding in float32, and 0 in float64.
        skin: in Å, how far past the cutoff the neighbour list reaches, so that it lasts for many steps.
    """

    implemented_properties = ["energy", "free_energy", "energies", "forces", "stress"]  # noqa: RUF012

    def __init__(
        self,
        model: Model,
        dtype: torch.dtype | str = "float32",
        *,
        head: str | None = None,
        tolerance: float | None = None,
        skin: float = 0.5,
    ) -> None:
        super().__init__()
        if not 0 <= skin < math.inf:
            raise ValueError(f"skin must be a length of at least 0, but got {skin}.")
        self.field = ForceField(model, dtype, head, tolerance)
        self.neighbours = Neighbours(self.field.cutoff, skin)
        self._numbers: np.ndarray | None = None

    def calculate(
        self, atoms: Atoms | None = None, properties: Sequence[str] = (), system_changes: Sequence[str] = ()
    ) -> None:
        super().calculate(atoms, properties, system_changes)
        self.results = {}
        species, pairs = self._graph(self.atoms)
        energies, gradient = self.field.evaluate(species, pairs)
        energy, forces = float(energies.sum()), -pairs.on_atoms(gradient, len(species))
        self.results = {"energy": energy, "free_energy": energy, "energies": energies.numpy(), "forces": forces}
        if volume := self.atoms.cell.volume:
            self.results["stress"] = full_3x3_to_voigt_6_stress((pairs.vectors.T @ gradient.double()).numpy() / volume)

    def check_state(self, atoms: Atoms, tol: float = 0.0) -> list[str]:
        """Only what the model reads. ASE's own comparison takes as long as a step of a few atoms."""
        if self.atoms is None:
            return list(calculator.all_changes)
        names = ("positions", "numbers", "cell", "pbc")
        return [name for name in names if not np.array_equal(getattr(atoms, name), getattr(self.atoms, name))]

    def get_hessian(self, atoms: Atoms | None = None) -> np.ndarray:
        """The exact ``∂²E / ∂x ∂x`` in eV/Å², of shape ``(3 n, 3 n)``. Row ``3 i + a`` is atom ``i``, axis ``a``."""
        return self.field.hessian(*self._graph(self.atoms if atoms is None else atoms))

    def export(self, path: str | os.PathLike[str], atoms: Atoms, *, target: str | None = None) -> Exported:
        """As :func:`equifuse.export`, for the elements of these atoms. See the page on deployment."""
        field = self.field
        field.prepare(field.species_of(atoms.numbers))
        if not len(atoms) or field.tables is None or field.tables.pieces is None:
            raise ExportError(
                "Only radial tables can be exported, and there are none. Give some atoms, of fewer elements, or build "
                "the calculator with a larger tolerance: in float64 the default is 0, for no tables."
            )
        with calling_host():
            return export(Standalone(field.potential, field.tables), path, target=target, gradients=["vectors"])

    @torch.inference_mode(False)
    def _graph(self, atoms: Any) -> tuple[Tensor, Pairs]:
        if atoms is None:
            raise ValueError("This calculator has seen no atoms yet: pass them.")
        positions, cell, periodic = np.ascontiguousarray(atoms.positions), atoms.cell.array, atoms.pbc
        if not (near := np.abs(positions) < _FARTHEST).all():
            atom = near.all(axis=1).argmin()
            raise ValueError(f"The position of atom {atom} is not finite, or past {_FARTHEST:g} Å: {positions[atom]}.")
        if not np.isfinite(cell).all():
            raise ValueError(f"The cell is not finite: {cell.tolist()}.")
        if self._numbers is None or not np.array_equal(atoms.numbers, self._numbers):
            species = self.field.species_of(atoms.numbers)
            self.field.prepare(species)
            self._species, self._numbers = species, atoms.numbers.copy()
        pairs = self.neighbours(positions, cell, periodic)
        if not pairs.lengths.all():
            pair = pairs.lengths.argmin()
            raise ValueError(f"Atoms {pairs.receivers[pair]} and {pairs.senders[pair]} are at the same place.")
        return self._species, pairs
