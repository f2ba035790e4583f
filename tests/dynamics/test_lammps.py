"""In the environment of `make test-lammps`."""

import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from ase import units
from ase.io import read

from benchmarks.dynamics.models import alloy
from benchmarks.dynamics.ranks import manual_script
from benchmarks.dynamics.ranks import run as run_lammps
from equifuse.ase import Calculator
from tests.dynamics import hosts

pytestmark = hosts.needs("lammps")

ELEMENTS = ["Mg", "O", "Ca"]
# Fresh weights hold no crystal together, so the atoms are carried along: across the cell and from rank to rank.
REPORT = """
unfix integrate
fix carry all move linear 70 20 -30
compute each all pe/atom
compute virial all pressure NULL virial
thermo_style custom step pe c_virial[*]
thermo_modify format float %.14g
dump last all custom 30 atoms.dump id type x y z fx fy fz c_each
dump_modify last sort id format float %.14g
run 30
print "RESULT $(pe:%.14g) $(c_virial[1]) $(c_virial[2]) $(c_virial[3]) $(c_virial[6]) $(c_virial[5]) $(c_virial[4])"
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lammps")
    torch.save(hosts.model("mace-density"), folder / "medium.model")
    command = [sys.executable, "-m", "equifuse", "lammps", "medium.model", "medium.pkl", "--dtype", "float64"]
    subprocess.run(command, cwd=folder, check=True)
    return folder


def run(folder, atoms, ranks, edit=lambda script: script):
    return run_lammps(folder, edit(manual_script()) + REPORT, atoms, ELEMENTS, ranks)


def in_one_half():
    atoms = alloy(1)
    atoms.set_cell([40.0, *atoms.cell.lengths()[1:]])
    atoms.positions[:, 0] += 8
    return atoms


@pytest.mark.parametrize(
    ("ranks", "atoms"),
    [(1, alloy(1)), (2, alloy(1).repeat((3, 2, 1))), (2, in_one_half())],
    ids=["one rank", "two ranks", "an empty rank"],
)
def test_energy_forces_and_pressure_are_the_calculators_after_atoms_have_moved(folder, ranks, atoms):
    done = run(folder, atoms, ranks)
    assert done.returncode == 0, done.stdout + done.stderr
    energy, *pressure = map(float, re.search(r"^RESULT (.*)", done.stdout, flags=re.MULTILINE)[1].split())
    moved = read(folder / "atoms.dump", index=-1, format="lammps-dump-text", specorder=ELEMENTS)
    expected = hosts.results(Calculator(folder / "medium.model", "float64"), moved)
    assert energy == pytest.approx(expected["energy"], abs=1e-7)
    np.testing.assert_allclose(moved.get_forces(), expected["forces"], atol=1e-8)
    np.testing.assert_allclose(moved.arrays["c_each"].ravel(), expected["energies"], atol=1e-8)
    np.testing.assert_allclose(np.array(pressure) * units.bar, -expected["stress"], rtol=1e-6, atol=1e-9)


def test_other_units_are_refused_on_all_ranks(folder):
    done = run(folder, alloy(2), 2, lambda script: script.replace("units metal", "units real"))
    assert done.returncode != 0
    assert "units must be metal" in done.stderr


def test_a_script_that_does_not_connect_is_told_how(folder):
    with pytest.raises(RuntimeError, match="python connect invoke"):
        pickle.loads((folder / "medium.pkl").read_bytes()).compute_forces(None)
