"""Against the hosts' own calculators. Each model runs in the environment that has its host."""

import copy
import json
import subprocess
import sysconfig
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

import equifuse
from benchmarks.dynamics.models import alloy, sevennet_0
from benchmarks.hosts import models
from equifuse.ase import Calculator, UnsupportedModelError
from equifuse.dynamics.neighbours import Neighbours
from tests.deployment.linking import BAD_INDEX, OK, Linked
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


def assert_agree(name, calculator, atoms, tolerance):
    expected, found = results(hosts.stock(name), atoms), results(calculator, atoms)
    size = 1 + np.abs(expected["forces"]).max()
    for key in expected:
        np.testing.assert_allclose(found[key], expected[key], 1e-14, tolerance * size, err_msg=key)


def assert_as_exact(tabulated, stock, exact, atoms):
    expected = exact.get_forces(atoms)
    with equifuse.backend("cpu"), torch.jit.optimized_execution(False):
        errors = [np.linalg.norm(calculator.get_forces(atoms) - expected) for calculator in (tabulated, stock)]
    assert tabulated.field.tables.pieces is not None
    assert errors[0] < 2 * errors[1] < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", EVERY)
def test_tables_in_float32_err_at_most_twice_as_much_as_the_host(name):
    with equifuse.backend("torch"):
        assert_as_exact(ours(name), hosts.stock(name, "float32"), ours(name, "float64"), alloy(1))


@pytest.mark.parametrize("name", EVERY)
def test_float64_is_exact(name):
    # SevenNet's calculator rounds the edge vectors to float32. The torch back end saves building more kernels.
    with equifuse.backend("torch"):
        assert_agree(name, ours(name, "float64"), alloy(1), 1e-5 if name.startswith("sevenn") else 1e-12)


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
        assert fine(name).field.tables.pieces is not None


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


@pytest.mark.parametrize("name", ONE_EACH)
@pytest.mark.parametrize(
    ("atoms", "message"),
    [
        (Atoms("OFe", [[0, 0, 0], [0, 0, 2]]), "lacks the element Fe. It has H, O, Mg, Ca"),
        (Atoms("O2", [[0, 0, 0], [0, np.nan, 2]]), "atom 1 is not finite"),
        (Atoms("O2", [[0, 0, 0], [0, 1e12, 2]], cell=[3, 3, 3], pbc=True), r"atom 1 .* past 1e\+08"),
        (Atoms("O", cell=[3, 3, np.inf], pbc=True), "cell is not finite"),
        (Atoms("O2", [[0, 0, 1], [0, 0, 1]]), "Atoms 0 and 1 are at the same place"),
    ],
)
def test_bad_atoms_are_named_and_leave_no_result(name, atoms, message):
    results(fine(name), alloy(1))
    for _ in range(2):
        with pytest.raises(ValueError, match=message):
            results(fine(name), atoms)
    assert_agree(name, fine(name), alloy(1), 1e-7)


@pytest.mark.parametrize("name", cases("mace-heads", "sevenn-heads"))
@pytest.mark.parametrize("head", [None, "third"])
def test_a_model_with_heads_needs_one_of_them(name, head):
    with pytest.raises(ValueError, match=r"one of \['first', 'second'\]"):
        Calculator(hosts.model(name), head=head)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": "missing.model"}, FileNotFoundError, "missing.model"),
        ({"model": __file__}, ValueError, "not a model"),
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


@needs("mace")
def test_a_part_that_cannot_run_is_named():
    with pytest.raises(UnsupportedModelError, match=r"interactions.1 is a RealAgnosticAttResidual.*accelerate"):
        Calculator(hosts.small_mace(later="AttResidual"))


@needs("mace")
def test_a_hook_that_changes_the_energy_is_noticed():
    model = copy.deepcopy(hosts.model("mace"))
    model.products[0].register_forward_hook(lambda module, inputs, y: 2 * y)
    with pytest.raises(UnsupportedModelError, match="other energies"):
        Calculator(model)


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
    with equifuse.backend("torch"):
        for dtype in (torch.float32, torch.float64):
            found = Calculator(model, dtype).get_forces(alloy(1))
            np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


@pytest.fixture(scope="module")
def published():
    pytest.importorskip("sevenn")
    return Calculator(sevennet_0()), models.sevennet()


def test_tables_of_published_weights_err_at_most_twice_as_much_as_the_host(published):
    with equifuse.backend("torch"):
        exact = Calculator(sevennet_0(), "float64")
        for atoms in (alloy(1), molecule("CH3CH2OH")):
            assert_as_exact(*published, exact, atoms)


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


@needs("nequip")
def test_nequips_checkpoints_and_packages_open(tmp_path):
    from nequip.integrations.ase import NequIPCalculator

    write_data(tmp_path / "data.xyz")
    (folder := tmp_path / "run").mkdir()
    (folder / "config.yaml").write_text(json.dumps(NEQUIP))
    programs = Path(sysconfig.get_path("scripts"))
    subprocess.run([programs / "nequip-train", "-cp", folder, "hydra.run.dir=log"], cwd=folder, check=True)
    (checkpoint,), package = folder.glob("checkpoints/*.ckpt"), folder / "model.nequip.zip"
    subprocess.run([programs / "nequip-package", "build", checkpoint, package], cwd=folder, check=True)
    with models.default_dtype(torch.float64), equifuse.backend("torch"):
        expected = NequIPCalculator._from_saved_model(package, chemical_species_to_atom_type_map=True)
        for path in (checkpoint, package):
            found = Calculator(path, "float64").get_forces(models.crystal(1))
            np.testing.assert_allclose(found, expected.get_forces(models.crystal(1)), atol=1e-13)


@pytest.mark.parametrize("name", ONE_EACH + cases("sevenn", "allegro"))
def test_exported_energies_and_forces(name, tmp_path):
    calculator, atoms = ours(name), models.crystal(1)
    expected = results(hosts.stock(name), atoms)
    run = Linked(calculator.export(tmp_path / "field", atoms, target="native"))
    pairs = Neighbours(calculator.field.cutoff + 0.5, 0.0)(atoms.positions, atoms.cell.array, atoms.pbc)
    vectors, numbers = pairs.vectors.float(), torch.tensor(atoms.numbers)
    energies, gradient = torch.empty(2, len(atoms)), torch.empty_like(vectors)
    named = {"n_edges": len(vectors), "n_nodes": len(atoms), "in_vectors": vectors, "in_atomic_numbers": numbers}
    named |= {"in_senders": pairs.senders.contiguous(), "in_receivers": pairs.receivers.contiguous()}
    named |= {"out_0": energies[0], "out_1": energies[1], "gradient_vectors": gradient}
    assert run(**named) == OK
    size = 1e-4 * (1 + np.abs(expected["forces"]).max())
    np.testing.assert_allclose(energies.double().sum(), expected["energy"], 1e-7, size)
    np.testing.assert_allclose(-pairs.on_atoms(gradient, len(atoms)), expected["forces"], 0, size)
    assert run(**named | {"in_atomic_numbers": torch.full_like(numbers, 79)}) == BAD_INDEX
    assert run(**named | {"in_vectors": vectors / 100}) == BAD_INDEX
    with pytest.raises(equifuse.ExportError, match="Only radial tables"):
        ours(name, "float64").export(tmp_path / "exact", atoms)
