"""What UMA, MACE-OMOL and Nequix have beyond the other models. Each also runs in test_calculator.py."""

import copy
import json
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, molecule
from ruamel.yaml import YAML

import equifuse
from equifuse.ase import Calculator, UnsupportedModelError
from equifuse.dynamics import load
from equifuse.dynamics.compiling.interface import Status
from equifuse.dynamics.neighbours import Neighbours
from references.hosts import uma
from references.precision import host_dtype
from references.structures import alloy
from tests.dynamics import hosts, model_files
from tests.dynamics.hosts import cases, needs, results
from tests.dynamics.linking import Call, linked


@cache
def ours(name):
    return Calculator(hosts.model(name), "float64", head=hosts.head_of(name))


def with_info(atoms, **info):
    atoms.info.update(info)
    return atoms


def assert_agree(calculator, stock, atoms, tolerance=1e-11):
    expected, found = results(stock, atoms), results(calculator, atoms)
    for key in expected.keys() - {"energies"}:
        np.testing.assert_allclose(found[key], expected[key], 1e-14, tolerance, err_msg=key)
    assert found["energies"].sum() == pytest.approx(found["energy"], abs=1e-9)


def assert_potential_agrees(potential, stock, atoms, tolerance=1e-11):
    """Without kernels, for a model that runs only once."""
    with equifuse.backend("torch"), torch.no_grad():
        found = potential(potential.graph(atoms))
    expected = results(stock, atoms)
    np.testing.assert_allclose(found.energy, expected["energy"], 1e-14, tolerance)
    np.testing.assert_allclose(found.forces, expected["forces"], 0, tolerance)


@pytest.mark.parametrize("name", cases("fairchem-experts", "fairchem-balanced", "mace-omol"))
def test_charge_spin_and_composition_change_under_one_calculator(name):
    water = molecule("H2O")
    history = [water, with_info(water.copy(), charge=1, spin=2), with_info(water.copy(), charge=-2), molecule("H2O2")]
    history += [bulk("MgO", "rocksalt", a=4.2), water]
    for atoms in history:
        assert_agree(ours(name), hosts.stock(name), atoms)
    assert len({round(float(results(ours(name), atoms)["energy"]), 3) for atoms in history[:3]}) == 3

    water.calc = ours(name)
    neutral = water.get_potential_energy()
    water.info["charge"] = 1
    assert abs(water.get_potential_energy() - neutral) > 1e-3
    for charge in (101, 0.5):
        with pytest.raises(ValueError, match="charge must be one of"):
            with_info(water, charge=charge).get_potential_energy()


@pytest.mark.parametrize(
    "name", cases("fairchem-experts", "fairchem-balanced", "mace-omol", "mace-attention", "nequix")
)
def test_the_hessian_is_the_slope_of_the_hosts_forces(name):
    atoms = with_info(alloy(1), charge=1, spin=2)
    move = np.random.default_rng(0).normal(size=atoms.positions.shape)
    forces = []
    for step in (-1e-5, 1e-5):
        moved = atoms.copy()
        moved.positions += step * move
        forces.append(results(hosts.stock(name), moved)["forces"].ravel())
    hessian = ours(name).get_hessian(atoms)
    np.testing.assert_allclose(hessian @ move.ravel(), (forces[0] - forces[1]) / 2e-5, atol=1e-6 * abs(hessian).max())


@pytest.mark.parametrize("name", cases("fairchem-experts", "fairchem-balanced", "mace-omol", "nequix"))
def test_from_c_with_the_charge_exported_and_with_another(name, tmp_path):
    atoms = with_info(alloy(1), charge=1, spin=2)
    field = linked(ours(name).export(tmp_path / "model", atoms, target="native"))
    candidates = Neighbours(4.0, 0.5)(atoms.positions, atoms.cell.array, atoms.pbc)
    inputs = ours(name).runners[0].potential.info

    def assert_as_the_host(call):
        assert call.on(field) == Status.OK
        expected = results(hosts.stock(name), atoms)
        np.testing.assert_allclose(call.energies.sum(), expected["energy"], 1e-14, 1e-10)
        np.testing.assert_allclose(call.forces, expected["forces"], 0, 1e-10)

    assert_as_the_host(Call.of(atoms, candidates))
    atoms.info["charge"] = -2
    charged = Call.of(atoms, candidates, info=np.array([x.encode(atoms.info[x.key]) for x in inputs.values()], float))
    if name != "fairchem-experts":
        assert_as_the_host(charged)
        return
    assert charged.on(field) == Status.WRONG_COMPOSITION
    atoms.numbers[0] = 8
    assert Call.of(atoms, candidates).on(field) == Status.WRONG_COMPOSITION


@needs("fairchem")
def test_every_tensor_of_the_test_models_matters():
    for shape, wrapper in ({}, "DatasetSpecificMoEWrapper"), (hosts.BALANCED, "DatasetSpecificSingleHeadWrapper"):
        with host_dtype(torch.float64):
            model = uma.model(uma.configuration(uma.TINY | shape, wrapper)).eval()
            model.backbone.regress_config.forces = model.backbone.regress_config.stress = False
            outputs = model(uma.batch([with_info(alloy(1), charge=1, spin=2)] * 2, uma.TASKS, torch.float64))
        sum(outputs[f"{task}_energy"]["energy"].sum() for task in uma.TASKS).backward()
        assert [name for name, x in model.named_parameters() if not (x.grad * x).abs().max() > 1e-6] == []


@needs("fairchem")
def test_each_task_has_its_own_head_scale_references_and_default_spin():
    path = hosts.model("fairchem-experts")
    assert_potential_agrees(load(path, "omat"), model_files.fairchem_calculator(path, "omat", "float64"), alloy(1))
    with pytest.raises(ValueError, match=r"several tasks.*\['omat', 'omol'\]"):
        load(path)


@needs("fairchem")
def test_a_predictor_and_a_checkpoint_in_float32_of_the_generation_that_averages_otherwise():
    with host_dtype(torch.float32):
        path = model_files.small_uma("single", {"lmax": 3, "num_layers": 1}, model_id="UMA-S-1.2")
    stock = model_files.fairchem_calculator(path, "omol", "float64")
    assert_potential_agrees(load(path, "omol"), stock, alloy(1), 1e-5)
    potential = load(stock.predictor, "omol")
    assert_potential_agrees(potential, stock, alloy(1))
    assert potential.lone_energy(8, {"charge": -1}) == -2042.5


@needs("fairchem")
def test_lone_atoms_are_looked_up_or_refused(tmp_path):
    name, ion = "fairchem-experts", Atoms("O", info={"charge": -1})
    with pytest.raises(ValueError, match=r"lone atoms.*atom_refs="):
        ours(name).get_potential_energy(ion)
    YAML(typ="safe").dump(model_files.LONE_ATOMS, table := tmp_path / "refs.yaml")
    calculator = Calculator(hosts.model(name), "float64", head="omol", atom_refs=str(table))
    assert_agree(calculator, hosts.stock(name), ion)
    with pytest.raises(ValueError, match="no omol energy for element 8 with charge 2"):
        calculator.get_potential_energy(with_info(ion, charge=2))
    assert load(hosts.model(name), "omat", atom_refs=table).lone_energy(12, {"charge": 0}) == -6.0
    assert_agree(calculator, hosts.stock(name), Atoms("OH", [[0, 0, 0], [0, 0, 5]]))


@needs("fairchem")
@pytest.mark.parametrize(
    ("shape", "words"),
    [
        ({"direct_forces": True, "regress_stress": False}, "predicts forces or stress directly"),
        ({"act_type": "s2"}, "random turn"),
        ({"max_neighbors": 30}, "nearest 30 neighbours"),
        ({"moe_type": "all"}, "experts outside"),
    ],
)
def test_a_uma_that_has_no_smooth_energy_or_other_experts_is_refused(shape, words):
    with pytest.raises(UnsupportedModelError, match=words):
        load(model_files.small_uma("refused", shape | {"num_layers": 1}), "omol")


@needs("fairchem")
def test_a_uma_without_its_normalisers_or_with_unequal_ones_is_refused():
    model = uma.model(uma.configuration(uma.TINY))
    with pytest.raises(UnsupportedModelError, match="no tasks"):
        load(model, "omol")
    model.setup_tasks([uma.task("omol", "energy", 2.0), uma.task("omol", "forces", 3.0)])
    with pytest.raises(UnsupportedModelError, match="normalised differently"):
        load(model)


@needs("mace")
def test_omols_energy_of_the_embedding_and_other_keys():
    with host_dtype(torch.float64):
        model = hosts.omol(use_embedding_readout=True)
        stock = hosts.stock_calculator("mace", copy.deepcopy(model), "float64")
    stock.info_keys = keys = {"total_charge": "q", "total_spin": "spin"}
    assert_potential_agrees(load(model, info_keys=keys), stock, with_info(alloy(1), q=3, charge=-1))
    model.joint_embedding.specs["total_spin"] = model.joint_embedding.specs["total_spin"] | {"per": "atom"}
    with pytest.raises(UnsupportedModelError, match="total_spin, which is not one number for the whole structure"):
        load(model)


@needs("nequix")
def test_nequix_with_weights_by_species_and_no_norm():
    options = {"index_weights": True, "layer_norm": False, "n_layers": 2, "hidden_irreps": "3x0e+2x1o", "lmax": 1}
    path = model_files.small_nequix("indexed", **options)
    assert_potential_agrees(load(path), model_files.nequix_calculator(path, "float64"), alloy(1))


@needs("nequix")
def test_nequix_opens_without_jax():
    code = "import sys, equifuse.dynamics as d; d.load(sys.argv[1]); assert not {'jax', 'nequix'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code, hosts.model("nequix")], check=True)


SMALLEST = model_files.SMALL_NEQUIX | {"hidden_irreps": "2x0e", "lmax": 0, "n_layers": 1, "radial_mlp_layers": 0}
SHAPES = [(4,), (8, 4), (4, 4), (4, 2), (4, 2), (2,), (2, 1)]


@pytest.mark.parametrize(
    ("settings", "shapes", "cut", "words"),
    [
        (SMALLEST, SHAPES, 6, "not a whole model of Nequix's"),
        (SMALLEST, SHAPES[:-1], 0, r"shape \(2, 1\) where the file ends"),
        (SMALLEST, [*SHAPES, (1,)], 0, "1 more arrays"),
        (SMALLEST | {"radial_basis_size": 7}, SHAPES, 0, r"shape \(7, 4\) where the file has one of shape \(8, 4\)"),
        (SMALLEST | {"hidden_irreps": "2x0e+1x1e"}, SHAPES, 0, "hidden_irreps are"),
        ({"atomic_numbers": [1, 8, 12, 20]}, SHAPES, 0, "lack 'shift'"),
    ],
)
def test_a_damaged_file_of_nequix_is_refused(tmp_path, settings, shapes, cut, words):
    with (path := tmp_path / "model.nqx").open("wb") as file:
        file.write(json.dumps(settings).encode() + b"\n")
        for shape in shapes:
            np.save(file, np.ones(shape, np.float32))
        file.write(b"\n")
        file.truncate(file.tell() - cut)
    with pytest.raises((ValueError, UnsupportedModelError), match=words):
        load(path)
