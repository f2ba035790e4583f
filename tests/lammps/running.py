"""Runs LAMMPS on a structure, and compares its last step with the calculator."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ase.io import read, write
from numpy.testing import assert_allclose

from references.lammps import launch
from tests.dynamics.potentials import ELEMENTS

# In eV, LAMMPS's unit of energy, and of pressure times Å³.
UNITS = {"metal": (1.0, 1 / 1.6021765e6), "real": (1 / 23.060549, 1 / 23.060549 / 68568.415)}

RECORD = """
compute each all pe/atom
compute stress all stress/atom NULL virial
compute virial all pressure NULL virial
thermo_style custom step atoms pe c_virial[*]
dump last all custom 1 atoms.dump id type x y z fx fy fz c_each c_stress[*]
dump_modify last sort id format float %.17g
"""
_VIRIAL = " ".join(f"$(c_virial[{k}]:%.17g)" for k in range(1, 7))
PRINT = f'print "RESULT $(pe:%.17g) {_VIRIAL}"\n'
_VOIGT = [0, 1, 2, 5, 4, 3]  # From LAMMPS's order to ASE's.


class Model(NamedTuple):
    path: Path
    calculator: Any

    def style(self, keywords=""):
        return f"pair_style equifuse {keywords}\npair_coeff * * {self.path} {' '.join(ELEMENTS)}\n"


class State(NamedTuple):
    """In eV and Å. ``virials`` are each atom's share of the stress times the volume."""

    atoms: Any
    energy: float
    energies: np.ndarray
    forces: np.ndarray
    stress: np.ndarray
    virials: np.ndarray
    log: str

    def check(self, calculator, tolerance=1e-9, info=None):
        atoms = self.atoms.copy()
        atoms.calc, atoms.info = calculator, info or {}
        forces = atoms.get_forces()
        assert np.abs(forces).max() > 1000 * tolerance
        assert_allclose(self.forces, forces, rtol=tolerance, atol=tolerance)
        assert_allclose(self.energies, atoms.get_potential_energies(), rtol=1e-13, atol=tolerance)
        assert_allclose(self.energy, atoms.get_potential_energy(), rtol=1e-13, atol=tolerance * len(atoms))
        if atoms.pbc.all():
            assert_allclose(self.stress, atoms.get_stress(), rtol=tolerance, atol=tolerance / 10)
        assert_allclose(self.virials.sum(0) / atoms.get_volume(), self.stress, rtol=tolerance, atol=tolerance / 10)


class Lammps(NamedTuple):
    lmp: Path
    plugin: Path
    folder: Path

    def start(self, atoms, units="metal", atom_style="atomic", before="", extra=""):
        """The lines that read a structure."""
        write(self.folder / "atoms.data", atoms, "lammps-data", specorder=ELEMENTS, masses=True, atom_style=atom_style)
        boundary = " ".join("p" if is_periodic else "f" for is_periodic in atoms.pbc)
        settings = f"units {units}\natom_style {atom_style}\nboundary {boundary}\nneighbor 0.5 bin\n{before}"
        return f"{settings}\nread_data atoms.data {extra}\nneigh_modify every 1 delay 0\n"

    def output(self, script, ranks=1, succeeds=True, **options):
        done = launch(self.lmp, self.folder, f"plugin load {self.plugin}\n{script}", ranks, **options)
        assert (done.returncode == 0) == succeeds, done.stdout
        return done.stdout

    def error(self, script, ranks=1):
        return "\n".join(line for line in self.output(script, ranks, False).splitlines() if line.startswith("ERROR"))

    def __call__(self, setup, command="run 0", ranks=1, units="metal", **options):
        """The state at the end of the command."""
        return self.state(self.output(f"{setup}\n{RECORD}\n{command}\n{PRINT}", ranks, **options), units=units)

    def state(self, log, dump="atoms.dump", units="metal"):
        energy_unit, pressure_unit = UNITS[units]
        energy, *pressure = numbers("RESULT", log)
        atoms = read(self.folder / dump, -1, "lammps-dump-text", specorder=ELEMENTS)
        columns = np.loadtxt((self.folder / dump).read_text().splitlines()[-len(atoms) :], ndmin=2)
        forces, energies, virials = columns[:, 5:8], columns[:, 8], columns[:, 9:]
        stress, virials = -np.array(pressure)[_VOIGT] * pressure_unit, virials[:, _VOIGT] * pressure_unit
        return State(atoms, energy * energy_unit, energies * energy_unit, forces * energy_unit, stress, virials, log)


def numbers(label, log):
    """What the script printed last after this label."""
    return [float(word) for word in re.findall(rf"^{label} (.*)", log, re.MULTILINE)[-1].split()]
