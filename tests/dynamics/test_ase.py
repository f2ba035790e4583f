"""The calculator on users' own potentials, against the same potentials through autograd."""

import copy
import pickle
import sys
from types import ModuleType

import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.io import Trajectory
from ase.stress import full_3x3_to_voigt_6_stress
from torch import nn

import equifuse
from equifuse import dynamics, o3
from equifuse.ase import Calculator, UnsupportedModelError
from equifuse.dynamics.running import runner
from tests.dynamics.potentials import ELEMENTS, Charged, Gated, Pairwise, built, rattled


@pytest.fixture(scope="module")
def exact():
    return Calculator(built(Pairwise), "float64")


def predicted(potential, atoms):
    with equifuse.backend("torch"), torch.no_grad():
        energy, energies, forces, stress = (x.numpy() for x in potential(potential.graph(atoms)))
    named = {"energy": energy[0], "energies": energies, "forces": forces}
    return named | ({"stress": full_3x3_to_voigt_6_stress(stress[0])} if atoms.cell.volume else {})


def assert_agrees(calculator, potential, atoms, tolerance=1e-11):
    for name, expected in predicted(potential, atoms).items():
        np.testing.assert_allclose(calculator.get_property(name, atoms), expected, 1e-15, tolerance, err_msg=name)


def has_tables(calculator):
    return calculator.runners[0].frozen.tabulated is not None


def test_a_potential_with_glus_runs_from_tables_and_leaves_a_perfect_crystal_at_rest():
    potential = built(Gated)
    calculator = Calculator(potential)
    assert_agrees(calculator, potential, rattled(), 1e-5)
    assert has_tables(calculator)
    crystal = bulk("MgO", "rocksalt", a=4.2, cubic=True)
    crystal.rotate(37, (1, 2, 3), rotate_cell=True)
    crystal.positions += 100
    assert np.abs(calculator.get_forces(crystal)).max() < 1e-6 < 1e-3 < np.abs(calculator.get_forces(rattled())).max()


def test_a_change_of_the_info_that_the_model_reads_is_a_change_of_the_structure():
    potential, atoms = built(Charged), rattled()
    calculator = Calculator(potential, "float64")
    for change in ({}, {"charge": np.int64(2)}, {"temperature": 0.2}, {"charge": 0}):
        atoms.info |= change
        assert_agrees(calculator, potential, atoms)
    atoms.info["comment"] = "anything"
    assert not calculator.check_state(atoms)


def test_a_small_cell_gets_its_tables_once_they_pay(monkeypatch):
    potential, atoms = built(Pairwise), rattled("MgOMgOMgOMgO")
    calculator = Calculator(potential)
    edges = len(calculator.neighbours(atoms.positions, atoms.cell.array, atoms.pbc).pairs)
    monkeypatch.setattr(runner, "_EDGES_PER_TABLE", 30 * edges // 4)
    tabulated = []
    for step in range(31):
        atoms.rattle(1e-4, seed=step)
        calculator.get_forces(atoms)
        tabulated.append(has_tables(calculator))
    assert tabulated.index(True) == 29
    assert_agrees(calculator, potential, atoms, 1e-4)
    calculator.get_forces(rattled("H8", repeat=2))
    assert has_tables(calculator)


def test_copies_exports_and_later_training_do_not_reach_a_calculator(tmp_path):
    potential, atoms = built(Pairwise), rattled("MgOMgOMgOMgO")
    calculator = Calculator(potential, tolerance=1e-6)
    expected = calculator.get_forces(atoms)
    potential.depths.data *= 2
    twin = copy.copy(calculator)
    twin.get_forces(molecule("H2O"))
    twin.set(skin=1.0)
    calculator.export(tmp_path / "water", molecule("H2O"), target="native")
    calculator.reset()
    np.testing.assert_array_equal(calculator.get_forces(atoms), expected)
    assert calculator.todict() == {"tolerance": 1e-6}


def test_a_pickle_holds_the_results_and_the_model_but_no_table():
    potential, atoms = built(Pairwise), rattled()
    atoms.calc = Calculator(potential, tolerance=1e-6)
    forces, pickled = atoms.get_forces(), pickle.dumps(atoms)
    assert len(pickled) < len(pickle.dumps(potential)) + 4000
    returned = pickle.loads(pickled)
    np.testing.assert_array_equal(returned.get_forces(), forces)
    assert not returned.calc._runners
    for each in (atoms, returned):
        each.rattle(0.05, seed=1)
    np.testing.assert_array_equal(returned.get_forces(), atoms.get_forces())


def test_set_takes_effect_or_leaves_the_calculator_as_it_was(tmp_path):
    potential, atoms = built(Pairwise), rattled()
    torch.save(potential, tmp_path / "pairs.pt")
    atoms.calc = calculator = Calculator(tmp_path / "pairs.pt")
    (tmp_path / "pairs.pt").unlink()
    atoms.get_forces()
    assert calculator.set(dtype=torch.float64) == {"dtype": "float64"}
    assert_agrees(calculator, potential, atoms)
    for change, error in ({"head": "other"}, ValueError), ({"colour": 1}, TypeError), ({"dtype": "int"}, ValueError):
        with pytest.raises(error, match=next(iter(change))):
            calculator.set(**change)
    assert calculator.todict() == {"dtype": "float64"}
    with Trajectory(tmp_path / "run.traj", "w") as trajectory:
        trajectory.write(atoms)


def test_the_stresses_of_atoms_sum_to_the_stress(exact):
    atoms = rattled()
    exact.get_forces(atoms)
    np.testing.assert_allclose(exact.get_stresses(atoms).sum(axis=0), exact.get_stress(atoms), atol=1e-14)


def test_chosen_rows_of_the_hessian_are_the_slopes_of_the_forces(exact):
    atoms = rattled()
    with equifuse.backend("torch"):
        rows, whole = exact.get_hessian(atoms, [5, -1]), exact.get_hessian(atoms)
    np.testing.assert_allclose(rows, whole[[15, 16, 17, 21, 22, 23]], atol=1e-12)
    forces = []
    for step in (-1e-5, 1e-5):
        moved = atoms.copy()
        moved.positions[5, 1] += step
        forces.append(exact.get_forces(moved).ravel())
    np.testing.assert_allclose(rows[1], (forces[0] - forces[1]) / 2e-5, atol=1e-7)
    with pytest.raises(IndexError, match="8 atoms, but one is 8"):
        exact.get_hessian(atoms, [8])


def test_a_committee_gives_the_mean_and_the_spread():
    members, atoms = [built(Pairwise), built(Pairwise)], rattled()
    members[1].depths.data *= 3
    calculator = Calculator(members, "float64")
    first, second = (predicted(member, atoms) for member in members)
    for name in ("energy", "forces", "stress"):
        expected = {"": (first[name] + second[name]) / 2, "_comm": [first[name], second[name]]}
        expected["_var"] = (first[name] - second[name]) ** 2 / 4
        for ending, value in expected.items():
            np.testing.assert_allclose(calculator.get_property(name + ending, atoms), value, 1e-9, 1e-12)


def test_a_model_in_other_units(exact):
    in_bohr, atoms = rattled(), rattled()
    atoms.set_cell(atoms.cell * units.Bohr, scale_atoms=True)
    options = {"energy_units_to_eV": units.Hartree, "length_units_to_A": units.Bohr}
    calculator = Calculator(built(Pairwise), "float64", tolerance=1e-9, **options)
    for name, power in ("energy", 0), ("forces", 1), ("stress", 3):
        expected = exact.get_property(name, in_bohr) * units.Hartree / units.Bohr**power
        np.testing.assert_allclose(calculator.get_property(name, atoms), expected, atol=1e-7 * np.abs(expected).max())
    assert has_tables(calculator)


class Morse(nn.Module):
    """A model of a library that equifuse does not know."""

    def __init__(self, depth):
        super().__init__()
        self.depth = depth

    def forward(self, positions, edges):
        r = (positions[edges[0]] - positions[edges[1]]).norm(dim=1)
        return (self.depth * (1 - torch.exp(2 - r)) ** 2 * (1 + torch.cos(torch.pi * r / 4)) / 2).sum()


@dynamics.imports(f"{__name__}.Morse")
class ImportedMorse(dynamics.Imported):
    def __init__(self, model, head, width=1.0):
        super().__init__(ELEMENTS, 4.0)
        vars(self)["model"] = model
        self.depth, self.width, self.envelope = model.depth, width, o3.CosineCutoff(4.0)

    def trace(self, species, vectors, edges):
        r = vectors.norms()
        well = (1 - ((2 - r) / self.width).apply("exp")) ** 2
        return edges.target.sum(well * self.depth * equifuse.trace(self.envelope, r))

    def reference(self, graph):
        return self.model(graph.positions, graph.edges)


@dynamics.opens(".morse")
def open_morse(path):
    return Morse(float(path.read_text()))


def test_a_user_registers_a_kind_of_file_and_an_importer_that_is_checked(tmp_path):
    (tmp_path / "deep.morse").write_text("2.5")
    atoms = molecule("H2O")
    expected = Morse(2.5)(torch.tensor(atoms.positions), (1 - torch.eye(3)).nonzero().T)
    assert predicted(dynamics.load(tmp_path / "deep.morse"), atoms)["energy"] == pytest.approx(expected.item())
    with pytest.raises(UnsupportedModelError, match="other energies"):
        Calculator(tmp_path / "deep.morse", width=1.01)


@pytest.mark.parametrize(
    ("atoms", "message"),
    [
        (Atoms("OFe", [[0, 0, 0], [0, 0, 2]]), "lacks the element Fe. It has H, O, Mg, Ca"),
        (Atoms("O2", [[0, 0, 0], [0, np.nan, 2]]), "atom 1 is not finite"),
        (Atoms("O2", [[0, 0, 0], [0, 1e12, 2]], cell=[3, 3, 3], pbc=True), r"atom 1 .* past 1e\+08"),
        (Atoms("O", cell=[3, 3, np.inf], pbc=True), "cell is not finite"),
        (Atoms("O2", [[0, 0, 1], [0, 0, 1]]), "at the same place: see atom 0"),
    ],
)
def test_bad_atoms_are_named_and_leave_no_result(exact, atoms, message):
    expected = exact.get_forces(rattled())
    for _ in range(2):
        with pytest.raises(ValueError, match=message):
            exact.get_forces(atoms)
    np.testing.assert_array_equal(exact.get_forces(rattled()), expected)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": "missing.model"}, FileNotFoundError, "missing.model"),
        ({"model": __file__}, ValueError, "not a model"),
        ({"model": []}, ValueError, "at least one model"),
        ({"model": 3}, TypeError, "got int"),
        ({"dtype": torch.float16}, ValueError, "dtype"),
        ({"tolerance": -1}, ValueError, "tolerance"),
        ({"skin": float("nan")}, ValueError, "skin"),
        ({}, UnsupportedModelError, "it is a Identity.*equifuse.accelerate"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        Calculator(**{"model": torch.nn.Identity()} | arguments)


@pytest.mark.parametrize("missing", ["module", "class"])
def test_a_file_whose_class_cannot_be_imported_is_told_the_remedy(missing, tmp_path, monkeypatch):
    script = ModuleType("training_script")
    script.Mine = type("Mine", (Pairwise,), {"__module__": script.__name__})
    monkeypatch.setitem(sys.modules, script.__name__, script)
    torch.save(built(script.Mine), tmp_path / "mine.pt")
    assert isinstance(dynamics.load(tmp_path / "mine.pt"), script.Mine)
    if missing == "module":
        monkeypatch.delitem(sys.modules, script.__name__)
    else:
        del script.Mine
    with pytest.raises(ImportError, match=r"mine\.pt needs code .*training_script.* on PYTHONPATH"):
        Calculator(tmp_path / "mine.pt")
