"""fairchem's eSEN and UMA, against their own code."""

import copy

import pytest
import torch

import equifuse
from references.hosts import uma
from tests.hosts.agreement import assert_close

pytest.importorskip("fairchem.core")

SHAPES = {
    "experts": uma.TINY | {"charge_balanced_channels": [0, 1], "spin_balanced_channels": [2]},
    "grid": uma.TINY | {"num_experts": 0, "ff_type": "grid", "mmax": 1, "norm_type": "layer_norm_sh", "num_layers": 1},
    "euler": uma.TINY | {"lmax": 1, "mmax": 1, "norm_type": "layer_norm", "use_quaternion_wigner": False},
}


def batch(rattle=0.1, order=(0, 1, 2)):
    from ase import Atoms
    from ase.build import bulk, molecule

    structures = [bulk("MgO", "rocksalt", a=4.2), Atoms("He"), molecule("CH3OH")]
    for atoms, charge in zip(structures, (0, 0, 1), strict=True):
        atoms.rattle(rattle, seed=1)
        atoms.info = {"charge": charge, "spin": 1 + charge}
        if not atoms.pbc.any():
            atoms.center(vacuum=5)
    tasks = "omat", "omol", "omol"
    return uma.batch([structures[i] for i in order], [tasks[i] for i in order], torch.float64)


def results(model, data):
    """The outputs, and the gradients of a loss on all of them."""
    outputs = [y for name, entry in model(data.clone()).items() if "embed" not in name for y in entry.values()]
    weights = [x for x in model.parameters() if x.requires_grad]
    return [*outputs, *torch.autograd.grad(sum(y.square().sum() for y in outputs), weights, materialize_grads=True)]


def twins(shape):
    stock = uma.model(uma.configuration(shape))
    stock.backbone.log_MOLE_stats = lambda: None  # It opens a figure.
    ours = copy.deepcopy(stock)
    return stock, ours, equifuse.accelerate(ours)


@pytest.mark.parametrize("name", SHAPES)
def test_training_on_forces_and_stress_is_the_same(name):
    """Both sides draw their own turn about each edge, which changes nothing but rounding."""
    stock, ours, report = twins(SHAPES[name])
    assert not report.skipped
    assert sum(entry.kind == "Edgewise" for entry in report.fused) == SHAPES[name]["num_layers"]
    # A norm of each degree apart magnifies the rounding noise in a perfect crystal, on both sides.
    for data in batch(), batch(rattle=0.1 * (SHAPES[name].get("norm_type") == "layer_norm"), order=(2, 0)):
        assert_close(results(ours, data), results(stock, data), 1e-9)


def test_each_structure_runs_on_kernels_and_a_new_batch_is_not_traced_again(monkeypatch):
    stock, ours, _ = twins(SHAPES["experts"])
    for model in stock, ours:  # Chunks that end inside a structure.
        model.backbone.blocks[0].edge_wise.activation_checkpoint_chunk_size = 37
    results(ours, batch())
    expected = results(stock, batch(order=(2, 1, 0)))

    def refuse(*_):
        raise AssertionError

    monkeypatch.setattr(type(stock.backbone.backend), "node_to_edge_wigner_permute", refuse)
    monkeypatch.setattr(type(stock.backbone.backend), "edge_degree_scatter", refuse)
    monkeypatch.setattr("equifuse.hosts.tapes.record", refuse)
    assert_close(results(ours, batch(order=(2, 1, 0))), expected, 1e-9)


def test_an_activation_that_depends_on_the_turn_about_the_edge_is_left_to_the_host():
    _, _, report = twins(uma.TINY | {"act_type": "s2", "num_layers": 1})
    (entry,) = report.skipped
    assert entry.kind == "Edgewise"
    assert "random turn" in entry.reason
