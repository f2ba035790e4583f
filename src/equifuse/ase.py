"""Any force field as a calculator of ASE's. Needs ``pip install equifuse[ase]``."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.calculators import calculator

from equifuse.backends.cpu.objects import Exported
from equifuse.dynamics.compiling.step import CompiledStep, Results
from equifuse.dynamics.errors import UnsupportedModelError
from equifuse.dynamics.freezing import Frozen
from equifuse.dynamics.freezing.frozen import checked_precision
from equifuse.dynamics.importing import Source
from equifuse.dynamics.neighbours import Neighbours
from equifuse.dynamics.running.runner import Runner
from equifuse.potential import InfoValue
from equifuse.structures.elements import Element

__all__ = ["Calculator", "UnsupportedModelError"]

_FARTHEST = 1e8  # Å. The neighbour search counts cells in 32 bits.
_VOIGT = (0, 1, 2, 1, 0, 0), (0, 1, 2, 2, 2, 1)
_PROPERTIES = ["energy", "free_energy", "energies", "forces", "stress", "stresses"]
_SPREADS = [f"{name}_{kind}" for name in ("energy", "forces", "stress") for kind in ("comm", "var")]


class Calculator(calculator.Calculator):
    """Energies, forces and stresses from a whole model, in one compiled step on the CPU.

    Args:
        model: a :class:`equifuse.Potential`, another library's model, or the file of either. It is copied. A file is
            unpickled, so it must come from a trusted source. A list of models is a committee, whose mean is used.
        dtype: ``"float32"`` or ``"float64"``, for the network. Positions and sums of results are in float64.
        head: the head, modality or task of a model that has several.
        tolerance: the relative error of the radial tables, in values and slopes; 0 for no tables. By default it is
            below rounding in float32, and 0 in float64.
        skin: in Å, how far past the cutoff the neighbour list reaches, so that it lasts for many steps.
        options: those of :func:`equifuse.dynamics.load`, such as ``energy_units_to_eV`` and ``length_units_to_A``.
    """

    implemented_properties = _PROPERTIES
    default_parameters = {"dtype": "float32", "head": None, "tolerance": None, "skin": 0.5}  # noqa: RUF012

    def __init__(
        self,
        model: object,
        dtype: torch.dtype | str = "float32",
        *,
        head: str | None = None,
        tolerance: float | None = None,
        skin: float = 0.5,
        **options: object,
    ) -> None:
        self._sources: list[Source] = []
        self._runners: list[Runner] = []
        super().__init__()
        self.set(model=model, dtype=dtype, head=head, tolerance=tolerance, skin=skin, **options)

    def set(self, **changes: Any) -> dict[str, Any]:
        """Change any of the constructor's arguments. If one is refused, the calculator stays as it was."""
        sources = _sources_of(changes.pop("model")) if "model" in changes else self._sources
        if isinstance(changes.get("dtype"), torch.dtype):
            changes["dtype"] = str(changes["dtype"]).removeprefix("torch.")
        parameters = calculator.Parameters(self.parameters | changes)
        before = self.parameters
        changed = {name: x for name, x in changes.items() if name not in before or before[name] != x}
        if changed or sources is not self._sources:
            self._build(sources, parameters)
            self.reset()
        return changed

    def _build(self, sources: list[Source], parameters: calculator.Parameters) -> None:
        options = dict(parameters)
        dtype, tolerance, skin = options.pop("dtype"), options.pop("tolerance"), options.pop("skin")
        checked_precision(dtype, tolerance)
        if not 0 <= skin < math.inf:
            raise ValueError(f"skin must be a length of at least 0, but got {skin}.")
        runners = [Runner(source.load(**options), dtype, tolerance) for source in sources]
        self._sources, self.parameters, self._runners = sources, parameters, runners
        self.neighbours = Neighbours(max(runner.potential.cutoff for runner in runners), skin)
        self._info_keys = {entry.key for runner in runners for entry in runner.potential.info.values()}
        self.implemented_properties = _PROPERTIES + (_SPREADS if len(runners) > 1 else [])

    @property
    def runners(self) -> list[Runner]:
        """One for each model. A copy or a pickle holds none, and builds them when it is first used."""
        if not self._runners:
            self._build(self._sources, self.parameters)
        return self._runners

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_runners": [], "neighbours": None, "results": dict(self.results)}

    def calculate(
        self, atoms: Atoms | None = None, properties: Sequence[str] = (), system_changes: Sequence[str] = ()
    ) -> None:
        super().calculate(atoms, properties, system_changes)
        self.results = {}
        atoms, runners = _checked(self.atoms), self.runners
        candidates, volume = self.neighbours(atoms.positions, atoms.cell.array, atoms.pbc), atoms.cell.volume
        members = [_named(runner(atoms, candidates, "stresses" in properties), volume) for runner in runners]
        self.results = members[0] if len(members) == 1 else _of_committee(members)

    def check_state(self, atoms: Atoms, tol: float = 0.0) -> list[str]:
        """List the changes since the last call that the model would notice.

        It replaces ASE's own comparison, which takes as long as a step of a few atoms.
        """
        if self.atoms is None:
            return list(calculator.all_changes)
        names = ("positions", "numbers", "cell", "pbc")
        changes = [name for name in names if not np.array_equal(getattr(atoms, name), getattr(self.atoms, name))]
        is_same_info = all(np.array_equal(atoms.info.get(key), self.atoms.info.get(key)) for key in self._info_keys)
        return changes if is_same_info else [*changes, "info"]

    def get_hessian(self, atoms: Atoms | None = None, indices: Iterable[int] | None = None) -> np.ndarray:
        """The exact ``∂²E / ∂x ∂x`` in eV/Å², of shape ``(3 n, 3 n)``. Row ``3 i + a`` is atom ``i``, axis ``a``.

        With the ``indices`` of ``k`` atoms, only their rows are computed, in that order: the shape is ``(3 k, 3 n)``.
        """
        atoms = _checked(self.atoms if atoms is None else atoms)
        chosen = None if indices is None else [_atom_number(index, len(atoms)) for index in indices]
        return np.mean([runner.hessian(atoms, chosen) for runner in self.runners], axis=0)

    def export(
        self,
        path: str | os.PathLike[str],
        atoms: Atoms | Iterable[Element] | None = None,
        *,
        info: Mapping[str, InfoValue] | None = None,
        target: str | None = None,
    ) -> Exported:
        """Write the compiled step as ``<path>.o`` and its header ``<path>.h``. See the page on deployment.

        Args:
            atoms: a structure, or a list of elements. The object works for those; by default, for all the model's.
            info: default values for the model's inputs, such as ``{"charge": 1}``, beside those of ``atoms.info``.
            target: the processors to compile for, as in :func:`equifuse.export`.
        """
        if len(self.runners) > 1:
            raise ValueError("A committee cannot be exported. Export each model from a calculator of its own.")
        potential = self.runners[0].potential
        if isinstance(atoms, Atoms):
            given = {name: atoms.info[entry.key] for name, entry in potential.info.items() if entry.key in atoms.info}
            atoms, info = atoms.numbers.tolist(), given | dict(info or {})
        # It has weights and tables of its own, so that the running calculator notices nothing.
        frozen = Frozen(potential, self.parameters["dtype"], self.parameters["tolerance"])
        return CompiledStep(frozen).export(path, atoms, info=info, target=target)


def _sources_of(model: object) -> list[Source]:
    models = list(model) if isinstance(model, list | tuple) else [model]
    if not models:
        raise ValueError("A committee needs at least one model, but the list is empty.")
    return [Source(member) for member in models]


def _checked(atoms: Atoms | None) -> Atoms:
    if atoms is None:
        raise ValueError("This calculator has seen no atoms yet: pass them.")
    near = np.abs(atoms.positions) < _FARTHEST
    if not near.all():
        atom = near.all(axis=1).argmin()
        position = atoms.positions[atom]
        raise ValueError(f"The position of atom {atom} is not finite, or past {_FARTHEST:g} Å: {position}.")
    if not np.isfinite(atoms.cell.array).all():
        raise ValueError(f"The cell is not finite: {atoms.cell.array.tolist()}.")
    return atoms


def _atom_number(index: int, count: int) -> int:
    if isinstance(index, bool | np.bool_) or not -count <= operator.index(index) < count:
        raise IndexError(f"indices must be numbers of the {count} atoms, but one is {index!r}.")
    return operator.index(index) % count


def _named(results: Results, volume: float) -> dict[str, Any]:
    """A step's results under ASE's names. A cell without a volume has no stress."""
    named = {
        "energy": results.energy,
        "free_energy": results.energy,
        "energies": results.energies,
        "forces": results.forces,
    }
    for name, virial in ("stress", results.virial), ("stresses", results.virials):
        if volume and virial is not None:
            rows, columns = _VOIGT
            named[name] = (virial[..., rows, columns] + virial[..., columns, rows]) / (-2 * volume)
    return named


def _of_committee(members: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The mean of each result. As in MACE, ``<name>_comm`` holds every member's, and ``<name>_var`` their variance."""
    results = {}
    for name in members[0]:
        stacked = np.array([member[name] for member in members])
        results[name] = stacked.mean(axis=0)
        if f"{name}_comm" in _SPREADS:
            results[f"{name}_comm"], results[f"{name}_var"] = stacked, stacked.var(axis=0)
    return results
