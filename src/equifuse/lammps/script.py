"""Writes a data file, and lines of a LAMMPS input script. A user's file names stay single words in them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ase import Atoms

_VACUUM = 5.0  # In Å. LAMMPS needs a box even along an axis that is not periodic.


def quoted(path: Path) -> str:
    """A path as one argument, which LAMMPS does not search for comments or variables."""
    text = str(path)
    if re.fullmatch(r"[\w./+-]+", text, re.ASCII):
        return text
    if '"' in text or not text.isprintable():  # LAMMPS has no escapes.
        raise ValueError(f"LAMMPS cannot read the path {text!r}. Choose one without quotes or control characters.")
    return f'"{text}"'


def plugin_line(plugin: Path) -> str:
    """The command that loads the plugin. It names a folder, or LAMMPS would search the system's libraries."""
    return f"plugin load ./{plugin}" if plugin.parent == Path() else f"plugin load {quoted(plugin)}"


def model_lines(model: Path, types: Sequence[str]) -> list[str]:
    """The commands that load a compiled model, for atom types of these elements."""
    return ["pair_style equifuse", f"pair_coeff * * {quoted(model)} {' '.join(types)}"]


def write_data(path: Path, atoms: Atoms, types: Sequence[str]) -> list[str]:
    """Write a structure as a data file with atom types of these elements, and return the commands that read it."""
    atoms = atoms.copy()
    atoms.arrays.pop("type", None)  # ASE would write the types of the file that it read, whatever their elements.
    if not atoms.pbc.all():
        atoms.center(_VACUUM, axis=[axis for axis in range(3) if not atoms.pbc[axis]])
    if atoms.cell.handedness < 0:  # LAMMPS's box is right-handed, and ASE would mirror the atoms to fit it.
        atoms.cell[2] *= -1
        atoms.translate(atoms.cell[2])
    atoms.write(path, format="lammps-data", specorder=list(types), masses=True)
    boundary = " ".join("p" if is_periodic else "m" for is_periodic in atoms.pbc)
    return ["units metal", "atom_style atomic", f"boundary {boundary}", f"read_data {quoted(path)}"]
