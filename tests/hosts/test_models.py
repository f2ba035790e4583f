"""Other people's models. Each runs in the environment of requirements/hosts.txt or requirements/e3nn-0.4.txt."""

import copy
from importlib.util import find_spec

import numpy as np
import pytest
import torch

import equifuse
from benchmarks.hosts import models
from tests.hosts.agreement import assert_close, assert_same_training


def needs(package):
    return pytest.mark.skipif(find_spec(package) is None, reason=f"{package} is not installed")


def accelerated(model):
    model = copy.deepcopy(model)
    assert not equifuse.accelerate(model).skipped
    return model


@pytest.fixture
def calculators():
    torch.set_default_dtype(torch.float32)
    stock, ours = models.sevennet(), models.sevennet()
    report = equifuse.accelerate(ours.model)
    assert not report.skipped
    assert sum(entry.kind == "TensorProduct" for entry in report.fused) == 5
    return stock, ours


@needs("sevenn")
def test_sevennet_predicts_the_same(calculators):
    from sevenn.atom_graph_data import AtomGraphData
    from sevenn.train.dataload import unlabeled_atoms_to_graph

    atoms = models.crystal()
    for calculator in calculators:
        calculator.calculate(atoms)
    expected, got = (calculator.results for calculator in calculators)
    assert np.abs(expected["forces"]).max() > 0.5
    assert got["energy"] == pytest.approx(expected["energy"], rel=1e-6)
    np.testing.assert_allclose(got["forces"], expected["forces"], rtol=0, atol=2e-5)
    np.testing.assert_allclose(got["stress"], expected["stress"], rtol=0, atol=1e-6)

    graph = AtomGraphData.from_numpy_dict(unlabeled_atoms_to_graph(models.crystal(1), calculators[1].cutoff))
    assert len(equifuse.explain(calculators[1].model, graph.clone()).programs) == 33
    assert equifuse.accelerate(calculators[1].model, graph).agreement.difference < 1e-4


@needs("sevenn")
def test_molecular_dynamics_conserves_energy_as_well(calculators):
    from ase import units
    from ase.md.verlet import VelocityVerlet

    def energies(calculator):
        atoms = models.crystal(1)
        thermal = np.sqrt(atoms.get_masses() * 600 * units.kB)[:, None]
        atoms.set_momenta(thermal * np.random.default_rng(0).normal(size=(len(atoms), 3)))
        atoms.calc = calculator
        steps = VelocityVerlet(atoms, timestep=units.fs).irun(100)
        return np.array([(atoms.get_total_energy(), atoms.get_potential_energy()) for _ in steps]).T

    (expected, potential), (total, got) = map(energies, calculators)
    assert np.ptp(expected) < 0.02 * np.ptp(potential)
    assert np.ptp(total) < np.ptp(expected) + 2e-5  # In eV: a few float32 steps of the total energy.
    np.testing.assert_allclose(got, potential, rtol=0, atol=1e-4)


def force_field(name, dtype):
    """A small model, its input, and its keywords in training."""
    atoms = models.crystal(1)
    if name == "mace":
        return models.mace(dtype, features=8), models.mace_graph(atoms, dtype), {"training": True}
    return models.nequip(dtype, features=8, layers=3), models.nequip_graph(atoms), {}


FORCE_FIELDS = [pytest.param(name, marks=needs(name)) for name in ("mace", "nequip")]


@pytest.mark.parametrize("name", FORCE_FIELDS)
def test_force_fields_match_in_float32(name):
    model, graph, options = force_field(name, torch.float32)
    report = equifuse.accelerate(model, graph, example_kwargs=options, tolerance=1e-4)
    assert {"Linear", "TensorProduct", "FullyConnectedTensorProduct"} <= {entry.kind for entry in report.fused}
    assert report.agreement.gradients > 10
    assert len(equifuse.explain(model, dict(graph), **options).programs) == len(report.fused)


@pytest.mark.parametrize("name", FORCE_FIELDS)
def test_force_fields_follow_the_same_loss_curve_in_float64(name):
    stock, graph, options = force_field(name, torch.float64)
    target = 0.1 * stock(dict(graph), **options)["forces"].detach()

    def loss(model):
        return 1e4 * (model(dict(graph), **options)["forces"] - target).square().mean()

    assert_same_training(stock, accelerated(stock), loss, 1e-8)


@needs("mace")
def test_maces_lora_wraps_as_many_layers():
    stock, graph, _ = force_field("mace", torch.float64)
    from mace.modules.lora import inject_lora

    ours = accelerated(stock)
    for model in (stock, ours):
        torch.manual_seed(0)
        inject_lora(model, rank=2)
        for name, weight in model.named_parameters():
            weight.data += 0.1 * ("lora" in name)
    assert sum("lora" in key for key in stock.state_dict()) >= 10
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert_close([ours(dict(graph))["forces"]], [stock(dict(graph))["forces"]], 1e-10)


@needs("mace")
def test_a_restored_mace_compiles_to_torchscript():
    model, graph, _ = force_field("mace", torch.float64)
    from e3nn.util import jit

    equifuse.accelerate(model)
    expected = model(dict(graph))["forces"]
    equifuse.restore(model)
    assert_close([jit.compile(model)(dict(graph))["forces"]], [expected], 1e-10)


@needs("nequip")
def test_nequips_optimiser_finds_its_slices():
    stock, _, _ = force_field("nequip", torch.float32)
    slices = [
        [getattr(m, "weight_index_slices", None) for m in model.modules()] for model in (stock, accelerated(stock))
    ]
    assert any(slices[0])
    assert slices[0] == slices[1]
