"""Compiles a force field into the shared library that ``pair_coeff`` names."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from equifuse import dynamics
from equifuse.dynamics.compiling.step import CompiledStep
from equifuse.dynamics.freezing import Frozen
from equifuse.lammps.compilers import compiler, install, shared_library
from equifuse.lammps.pickles import unpacked
from equifuse.lammps.plugin import PAIR_LIBRARY, PLUGIN
from equifuse.potential import InfoValue, Potential
from equifuse.runtime.choice import backend
from equifuse.structures.elements import Element, atomic_number

if TYPE_CHECKING:
    from ase import Atoms


def compile_model(
    model: object,
    path: str | os.PathLike[str],
    elements: Iterable[Element] | None = None,
    structure: Atoms | None = None,
    *,
    info: Mapping[str, InfoValue] | None = None,
    dtype: torch.dtype | str | None = None,
    head: str | None = None,
    tolerance: float | None = None,
    target: str | None = None,
    lone_atoms_at_zero: bool = False,
    **options: Any,
) -> None:
    """Write a model as a shared library for ``pair_style equifuse``. It works with any build of LAMMPS.

    Args:
        model: whatever the calculator takes, or a ``.pkl`` file that equifuse 0.2 wrote for LAMMPS.
        path: the file to write, which ends in ``.so``.
        elements: those that the run may hold. By default, the structure's.
        structure: gives the elements and the info, and the composition to a model whose weights depend on it.
        info: values of the model's inputs for a whole structure, by name. They override the structure's.
        dtype, head, tolerance, options: as for the calculator.
        target: the processors to compile for, as in :func:`equifuse.export`.
        lone_atoms_at_zero: subtract from each atom's energy that of a lone atom of its element.
    """
    path, linker = checked_path(path), compiler("CC", "cc")
    if isinstance(elements, str):
        raise TypeError(f"The elements are a list such as ['Mg', 'O'], but got the string {elements!r}.")
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(model, str | os.PathLike) and Path(model).suffix == ".pkl":
            stored = unpacked(Path(model), Path(folder))
            model, dtype, head = stored.model, dtype or stored.dtype, head or stored.head
            tolerance = stored.tolerance if tolerance is None else tolerance
        potential = dynamics.load(model, head=head, **options)
        numbers = _atomic_numbers(potential, elements, structure)
        values = _info_values(potential, structure.info if structure is not None else {}, info or {})
        if lone_atoms_at_zero:
            _subtract_lone_atoms(potential, set(numbers), values)
        step = CompiledStep(Frozen(potential, dtype or "float32", tolerance))
        exported = step.export(Path(folder, "model"), numbers, info=values, target=target)
        install(shared_library([*linker, exported.object, "-lm"]), path)


def checked_path(path: str | os.PathLike[str]) -> Path:
    """Check the name of a compiled model. Requiring ``.so`` keeps a slip from overwriting the model's own file."""
    if Path(path).suffix != ".so":
        raise ValueError(f"A compiled model is a shared library, so its name must end in .so, but got {path}.")
    if Path(path).name in (PLUGIN, PAIR_LIBRARY):
        raise ValueError(f"{path} is the name of one of the plugin's files. Choose another for the model.")
    return Path(path)


def _atomic_numbers(potential: Potential, elements: Iterable[Element] | None, structure: Atoms | None) -> list[int]:
    """The elements to compile for. If the weights depend on the composition, there is one entry for each atom."""
    present = [] if structure is None else structure.numbers.tolist()
    if potential.needs_composition:
        if not present:
            raise ValueError("This model's weights depend on the composition, so it needs the run's structure.")
        return present
    numbers = sorted({*present, *map(atomic_number, elements or ())})
    if not numbers:
        raise ValueError("Name the elements of the run, or give its structure.")
    return numbers


def _info_values(
    potential: Potential, of_structure: Mapping[str, Any], given: Mapping[str, InfoValue]
) -> dict[str, InfoValue]:
    if unknown := given.keys() - potential.info.keys():
        takes = ", ".join(potential.info) or "no such inputs"
        raise ValueError(f"The info names {min(unknown)!r}, but the model takes {takes}.")
    values = {}
    for name, entry in potential.info.items():
        value = given.get(name, of_structure.get(str(entry.key), entry.default))
        if value is not None:
            values[name] = entry.decode(entry.encode(value))
    return values


def _subtract_lone_atoms(potential: Potential, numbers: set[int], values: Mapping[str, InfoValue]) -> None:
    from ase import Atoms

    if potential.needs_composition:
        raise ValueError("This model holds for one composition only, so it has no lone atoms to count from.")
    info = {potential.info[name].key: value for name, value in values.items()}
    with torch.no_grad(), backend("torch"):  # Kernels would take longer to build than these atoms to compute.
        for number in numbers:
            lone = potential(potential.graph(Atoms([number], info=info))).energy
            potential.constants[potential.numbers.index(number)] -= lone.item()
