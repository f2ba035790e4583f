"""Against the hosts' own calculators. Each model runs in the environment that has its host."""

import copy
import json
import pickle
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.filters import FrechetCellFilter
from ase.md import VelocityVerlet
from ase.optimize import BFGS
from ase.stress import full_3x3_to_voigt_6_stress

import equifuse
from equifuse.ase import Calculator, UnsupportedModelError
from equifuse.dynamics import load
from references.hosts import sevennet
from references.precision import host_dtype
from references.structures import alloy, crystal
from tests.dynamics import hosts
from tests.dynamics.hosts import cases, needs, results
from tests.hosts.test_trainers import NEQUIP, write_data

EVERY = cases(*hosts.BUILDERS)
ONE_EACH = cases("mace-density", "nequip-species")


@cache
def ours(name, dtype="float32", **options):
    return Calculator(hosts.model(name), dtype, head=hosts.head_of(name), **options)


def fine(name):
    return ours(name, "float64", tolerance=1e-9)


@cache
def potential(name):
    return load(hosts.model(name), hosts.head_of(name))


def has_tables(calculator):
    return calculator.runners[0].frozen.tabulated is not None


def assert_agree(name, calculator, atoms, tolerance):
    expected, found = results(hosts.stock(name), atoms), results(calculator, atoms)
    size = 1 + np.abs(expected["forces"]).max()
    for key in expected:
        np.testing.assert_allclose(found[key], expected[key], 1e-14, tolerance * size, err_msg=key)


def assert_as_exact(tabulated, stock, exact, atoms):
    """Over four structures, since the rounding errors in one small cell depend much on luck."""
    structures = [atoms.copy() for _ in range(4)]
    for seed, each in enumerate(structures[1:], start=1):
        each.rattle(0.05, seed=seed)

    def forces(calculator):
        return np.concatenate([calculator.get_forces(each) for each in structures])

    with equifuse.backend("torch"), torch.no_grad():  # That saves building more kernels.
        expected = np.concatenate([exact(exact.graph(each)).forces for each in structures])
    with torch.jit.optimized_execution(False):
        errors = [np.linalg.norm(forces(calculator) - expected) for calculator in (tabulated, stock)]
    assert has_tables(tabulated)
    assert errors[0] < 2 * errors[1] < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", EVERY)
def test_tables_in_float32_err_at_most_twice_as_much_as_the_host(name):
    assert_as_exact(ours(name, tolerance=5e-7), hosts.stock(name, "float32"), potential(name), alloy(1))


@pytest.mark.parametrize("name", EVERY)
def test_the_imported_potential_is_exact(name):
    expected = results(hosts.stock(name), alloy(1))
    with equifuse.backend("torch"), torch.no_grad():
        found = potential(name)(potential(name).graph(alloy(1)))
    found = found._replace(energy=found.energy[0], stress=full_3x3_to_voigt_6_stress(found.stress[0].numpy()))
    # SevenNet's calculator rounds the edge vectors to float32.
    size = (1e-5 if name.startswith("sevenn") else 1e-12) * (1 + np.abs(expected["forces"]).max())
    for key in expected:
        np.testing.assert_allclose(getattr(found, key), expected[key], 1e-14, size, err_msg=key)


@pytest.mark.parametrize("name", ONE_EACH)
def test_float64_is_exact(name):
    assert_agree(name, ours(name, "float64"), alloy(1), 1e-12)


def history():
    atoms = alloy(1)
    yield atoms
    atoms.positions[0] += [0.9, 0.3, -0.2]  # Past the skin.
    yield atoms
    atoms.positions[1] += 2 * atoms.cell[0]
    yield atoms
    atoms.numbers[[2, 3]] = 1, 20
    yield atoms
    atoms.set_cell(atoms.cell @ [[0.97, 0.02, 0], [0, 1, 0], [0, 0.01, 1.02]], scale_atoms=True)
    yield atoms
    for atoms.pbc in ([True, True, False], False):
        yield atoms
    yield molecule("H2O")
    yield Atoms("MgO", [[0, 0, 0], [1.4, 1.3, 1.6]], cell=[2.9, 2.8, 3.1], pbc=True)
    for distance in (0.3, 0.34, 3.999):
        yield Atoms("OH", [[0, 0, 0], [0, distance, 0]])


@pytest.mark.parametrize("name", ONE_EACH)
def test_one_calculator_follows_every_change(name):
    for atoms in history():
        assert_agree(name, fine(name), atoms, 1e-7)
        assert has_tables(fine(name))


@pytest.mark.parametrize("name", ONE_EACH)
def test_atoms_with_no_neighbours(name):
    lone = [results(ours(name), Atoms(symbol))["energy"] for symbol in ("O", "Mg")]
    apart = results(ours(name), Atoms("OMg", [[0, 0, 0], [0, 0, 4.0]]))
    nearly = results(hosts.stock(name), Atoms("OMg", [[0, 0, 0], [0, 0, 3.9999]]))
    np.testing.assert_allclose(apart["energies"], lone)
    np.testing.assert_allclose(apart["energies"], nearly["energies"], atol=1e-5)
    assert not apart["forces"].any()
    assert results(ours(name), Atoms())["energy"] == 0


@pytest.mark.parametrize("name", cases("mace-density", "nequip-species", "allegro"))
def test_the_hessian_is_the_slope_of_the_hosts_forces(name):
    atoms = alloy(1)[:4]
    with equifuse.backend("torch"):
        hessian = ours(name, "float64").get_hessian(atoms)
    move = np.random.default_rng(0).normal(size=(4, 3))
    forces = []
    for step in (-1e-5, 1e-5):
        moved = atoms.copy()
        moved.positions += step * move
        forces.append(results(hosts.stock(name), moved)["forces"].ravel())
    size = np.abs(hessian).max()
    np.testing.assert_allclose(hessian @ move.ravel(), (forces[0] - forces[1]) / 2e-5, atol=1e-6 * size)
    np.testing.assert_allclose(hessian, hessian.T, atol=1e-12 * size)
    np.testing.assert_allclose(ours(name).get_hessian(atoms), hessian, atol=1e-4 * size)
    assert not ours(name).get_hessian(Atoms("OMg", [[0, 0, 0], [0, 0, 9]])).any()


@pytest.mark.parametrize("name", cases("mace-heads", "sevenn-heads"))
@pytest.mark.parametrize("head", [None, "third"])
def test_a_model_with_heads_needs_one_of_them(name, head):
    with pytest.raises(ValueError, match=r"one of \['first', 'second'\]"):
        Calculator(hosts.model(name), head=head)


@needs("mace")
def test_a_part_that_cannot_run_is_named():
    model = copy.deepcopy(hosts.model("mace"))
    model.interactions[1] = torch.nn.Sequential(model.interactions[1])
    with pytest.raises(UnsupportedModelError, match=r"interactions.1 is a Sequential.*accelerate"):
        Calculator(model)


@needs("mace")
def test_a_hook_that_changes_the_energy_is_noticed():
    model = copy.deepcopy(hosts.model("mace"))
    model.products[0].register_forward_hook(lambda module, inputs, y: 2 * y)
    with pytest.raises(UnsupportedModelError, match="other energies"):
        Calculator(model)


@needs("mace")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.products[0].register_forward_hook(of_calcium), "other energies"),
        (lambda model: model.radial_embedding.register_forward_pre_hook(detached), "other forces"),
    ],
)
def test_the_check_tries_several_elements_and_forces(change, message):
    model = copy.deepcopy(hosts.model("mace"))
    change(model)
    with pytest.raises(UnsupportedModelError, match=message):
        Calculator(model)


def of_calcium(module, inputs, y):
    return y * (1 + (torch.arange(len(y)) == 2)[:, None])  # The third atom of the check's molecule.


def detached(module, inputs):
    return inputs[0].detach(), *inputs[1:]


@needs("mace")
def test_the_head_is_maces_default_until_another_is_set():
    model, atoms = copy.deepcopy(hosts.model("mace-heads")), alloy(1)
    model.heads = ["first", "Default"]
    calculator, expected = Calculator(model), results(hosts.stock("mace-heads"), atoms)["energy"]
    assert calculator.get_potential_energy(atoms) == pytest.approx(expected, abs=1e-3)
    calculator.set(head="first")
    assert calculator.get_potential_energy(atoms) == Calculator(model, head="first").get_potential_energy(atoms)
    assert calculator.get_potential_energy(atoms) != pytest.approx(expected, abs=1)


@needs("mace")
def test_a_committee_and_its_stresses_are_maces():
    from mace.calculators import MACECalculator

    members, atoms = [copy.deepcopy(hosts.model("mace")), copy.deepcopy(hosts.model("mace"))], alloy(1)
    members[1].scale_shift.scale *= 1.5
    calculator = Calculator(members, "float64", energy_units_to_eV=0.5)
    with host_dtype(torch.float64), torch.jit.optimized_execution(False):
        stock = MACECalculator(models=members, energy_units_to_eV=0.5, compute_atomic_stresses=True)
        stock.calculate(atoms)
    for name in calculator.implemented_properties:
        np.testing.assert_allclose(calculator.get_property(name, atoms), stock.results[name], 1e-9, 1e-11, err_msg=name)


@pytest.mark.parametrize("name", ONE_EACH)
def test_calculators_in_threads_change_nothing_of_the_process(name):
    def forces(_):
        return Calculator(hosts.model(name), tolerance=5e-7).get_forces(molecule("H2O"))

    expected = forces(0)
    before = torch.get_default_dtype(), torch.get_rng_state().tolist()
    with ThreadPoolExecutor(2) as pool:
        for found in pool.map(forces, range(2)):
            np.testing.assert_array_equal(found, expected)
    assert (torch.get_default_dtype(), torch.get_rng_state().tolist()) == before


@needs("mace")
def test_a_model_is_copied_and_may_come_accelerated_or_from_a_file(tmp_path):
    model, expected = copy.deepcopy(hosts.model("mace")), results(ours("mace"), alloy(1))["forces"]
    torch.save(model, tmp_path / "small.model")
    equifuse.accelerate(model)
    with torch.inference_mode():
        calculators = [Calculator(model), Calculator(tmp_path / "small.model")]
    calculators.append(copy.deepcopy(calculators[0]))
    assert all(weight.requires_grad for weight in model.readouts.parameters())
    for weight in model.parameters():
        weight.data.zero_()
    for calculator in calculators:
        with torch.inference_mode():
            np.testing.assert_array_equal(results(calculator, alloy(1))["forces"], expected)


@needs("mace")
def test_a_model_that_was_trained_in_float32_runs_in_either_dtype():
    model, expected = copy.deepcopy(hosts.model("mace")).float(), ours("mace").get_forces(alloy(1))
    for dtype in (torch.float32, torch.float64):
        found = Calculator(model, dtype).get_forces(alloy(1))
        np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


@pytest.fixture(scope="module")
def published():
    pytest.importorskip("sevenn")
    return Calculator(sevennet.checkpoint()), sevennet.calculator()


def test_tables_of_published_weights_err_at_most_twice_as_much_as_the_host(published):
    exact = load(sevennet.checkpoint())
    for atoms in (alloy(1), molecule("CH3CH2OH")):
        assert_as_exact(*published, exact, atoms)


def test_a_calculator_of_a_file_pickles_without_the_file(published):
    atoms = alloy(1)
    twin = pickle.loads(pickle.dumps(published[0]))
    twin.reset()
    np.testing.assert_array_equal(twin.get_forces(atoms), published[0].get_forces(atoms))


def test_a_cell_relaxes_to_the_hosts_structure(published):
    ends = []
    for calculator in published:
        atoms = bulk("Si", a=5.55)
        atoms.rattle(0.03, seed=0)
        atoms.calc = calculator
        assert BFGS(FrechetCellFilter(atoms), logfile=None).run(fmax=2e-3, steps=30)
        ends.append(np.vstack([atoms.cell, atoms.positions]))
    np.testing.assert_allclose(*ends, atol=1e-3)


def test_energy_is_conserved_to_second_order_in_the_time_step(published):
    """An error in the forces, or a jump at a knot or at the cutoff, would not shrink with the step."""
    spreads = []
    for step in (1.0, 0.5):
        atoms = bulk("MgO", "rocksalt", a=4.25)
        atoms.set_velocities([[0.1, 0.03, 0], [-0.15, -0.045, 0]])
        atoms.calc = published[0]
        dynamics = VelocityVerlet(atoms, step * units.fs)
        spreads.append(np.ptp([atoms.get_total_energy() for _ in dynamics.irun(round(80 / step))]))
    assert spreads[0] / spreads[1] == pytest.approx(4, rel=0.1)


UNTOUCHED = """
import os, pickle, random, sys, e3nn, nequip.model, numpy, torch
from nequip.utils.global_state import global_state_initialized
from equifuse.ase import Calculator

def state():
    generators = random.getstate(), pickle.dumps(numpy.random.get_state()), torch.get_rng_state().tolist()
    settings = torch.get_default_dtype(), e3nn.get_optimization_defaults(), torch.multiprocessing.get_sharing_strategy()
    return generators, settings, global_state_initialized(), os.environ.get("PL_GLOBAL_SEED")

before = state()
for path in sys.argv[1:]:
    Calculator(path)
    assert state() == before, path
"""


@needs("nequip")
def test_nequips_checkpoints_and_packages_open(tmp_path):
    from nequip.integrations.ase import NequIPCalculator
    from nequip.utils.global_state import set_global_state

    write_data(tmp_path / "data.xyz")
    (folder := tmp_path / "run").mkdir()
    (folder / "config.yaml").write_text(json.dumps(NEQUIP))
    programs = Path(sysconfig.get_path("scripts"))
    subprocess.run([programs / "nequip-train", "-cp", folder, "hydra.run.dir=log"], cwd=folder, check=True)
    (checkpoint,), package = folder.glob("checkpoints/*.ckpt"), folder / "model.nequip.zip"
    subprocess.run([programs / "nequip-package", "build", checkpoint, package], cwd=folder, check=True)
    subprocess.run([sys.executable, "-c", UNTOUCHED, checkpoint, package], check=True)
    with host_dtype(torch.float64), equifuse.backend("torch"):
        set_global_state()
        expected = NequIPCalculator._from_saved_model(package, chemical_species_to_atom_type_map=True)
        for path in (checkpoint, package):
            opened = load(path)
            found = opened(opened.graph(crystal(1))).forces.detach()
            np.testing.assert_allclose(found, expected.get_forces(crystal(1)), atol=1e-13)
