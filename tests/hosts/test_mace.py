"""MACE's blocks against its own code. They run in the environment of requirements/e3nn-0.4.txt."""

import copy
import functools
import itertools

import pytest
import torch

import equifuse
from references.hosts import mace
from references.structures import crystal
from tests.hosts.agreement import assert_close
from tests.suite.support import project

pytest.importorskip("mace.modules")

SMALL = {
    "numbers": [1, 8, 12, 20],
    "r_max": 3.2,
    "avg_num_neighbors": 12.0,
    "num_bessel": 4,
    "max_ell": 2,
    "hidden_irreps": "3x0e+3x1o",
    "MLP_irreps": "4x0e",
    "radial_MLP": [6, 5],
}
TINY = SMALL | {"max_ell": 1, "correlation": 2}
VARIANTS = {
    "medium": SMALL | {"max_ell": 3},
    "density": TINY | {"first": "Density", "later": "DensityResidual", "distance_transform": "Agnesi"},
    "nonlinear": TINY
    | {"first": "ResidualNonLinear", "later": "ResidualNonLinear", "edge_irreps": "2x0e+4x1o", "heads": ["a", "b"]}
    | {"use_agnostic_product": True, "apply_cutoff": False, "pair_repulsion": True},
    "attention": TINY
    | {"first": "Residual", "later": "AttResidual", "distance_transform": "Soft", "radial_type": "gaussian"}
    | {"correlation": [4, 1]},
}


@pytest.fixture(autouse=True)
def unoptimised():
    """TorchScript would spend seconds on optimising each model's few calls."""
    with torch.jit.optimized_execution(False):
        yield


@functools.cache
def built(variant):
    """With no weight at zero, as some start."""
    model = mace.model(**VARIANTS[variant])
    for weight in model.parameters():
        weight.data += 0.01 * torch.randn_like(weight) * weight.requires_grad
    return model


def twins(variant):
    stock, ours = copy.deepcopy(built(variant)), copy.deepcopy(built(variant))
    return stock, ours, equifuse.accelerate(ours)


def batch(model):
    """Two crystals, of which one holds calcium and is squeezed until its atoms repel. No atom is hydrogen."""
    squeezed = crystal(1)
    squeezed.numbers[0] = 20
    squeezed.set_cell(0.96 * squeezed.cell, scale_atoms=True)
    return mace.graph(model, crystal(1), squeezed) | {"head": torch.tensor([len(model.heads) - 1, 0])}


def training_step(model, graph, *others):
    """The predictions, then the gradients of a loss on them, which are second derivatives."""
    results = model(dict(graph), training=True, compute_stress=True)
    results = [results[key] for key in ("energy", "forces", "stress", "node_feats")]
    leaves = [graph["positions"], *others, *(x for x in model.parameters() if x.requires_grad)]
    return results + list(torch.autograd.grad(project(dict(enumerate(results))), leaves, materialize_grads=True))


def assert_same(stock, ours, graph, *others):
    """Each tensor relative to its own size, so that no small gradient hides."""
    for got, expected in zip(training_step(ours, graph, *others), training_step(stock, graph, *others), strict=True):
        size = float(expected.detach().abs().max())
        torch.testing.assert_close(got, expected, rtol=0, atol=1e-11 * size + 1e-15)


def fused(model, graph):
    return {call.module for call in equifuse.explain(model, dict(graph), compute_force=False).programs}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_block_is_fused_and_agrees_to_second_order(variant):
    stock, ours, report = twins(variant)
    assert not report.skipped
    graph = batch(stock)
    assert_same(stock, ours, graph)
    blocks = [*stock.interactions, *stock.products, stock.radial_embedding, getattr(stock, "pair_repulsion_fn", None)]
    assert {type(block).__name__ for block in blocks if block is not None} <= fused(ours, graph)
    assert not {"TensorProduct", "FullyConnectedNet", "SymmetricContraction"} & fused(ours, graph)


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_weight_shows_in_the_forces(variant):
    model = built(variant)
    forces = model(batch(model), training=True)["forces"]
    weights = {name: x for name, x in model.named_parameters() if x.requires_grad and x.numel()}
    slopes = torch.autograd.grad(forces.norm().log(), list(weights.values()), materialize_grads=True)
    assert [name for (name, x), g in zip(weights.items(), slopes, strict=True) if (x * g).abs().sum() < 1e-6] == []


def test_float32_loses_no_more_than_the_host_and_its_tables_gain_no_polynomials():
    stock, ours, _ = twins("density")
    work = [call.multiply_adds for call in equifuse.explain(ours, batch(ours)).programs]
    exact = training_step(stock, batch(stock))

    def error(model):
        found = training_step(model.float(), batch(model))
        return max(float((x - y).norm() / y.norm()) for x, y in zip(found, exact, strict=True) if y.any())

    assert error(ours) < 2 * error(stock) < 1e-3
    equifuse.accelerate(stock.double())
    assert [call.multiply_adds for call in equifuse.explain(stock, batch(stock)).programs] == work


def test_fractions_of_species_and_their_gradients():
    stock, ours, _ = twins("density")
    graph = batch(stock)
    graph["node_attrs"] = 0.8 * graph["node_attrs"] + 0.05
    assert_same(stock, ours, graph)
    assert {"EquivariantProductBasisBlock", "RealAgnosticDensityInteractionBlock"} <= fused(ours, graph)
    graph = batch(stock)
    assert_same(stock, ours, graph, graph["node_attrs"].requires_grad_())


def test_atoms_with_no_neighbours():
    stock, ours, _ = twins("nonlinear")
    atoms = crystal(1)
    atoms.set_cell(3 * atoms.cell, scale_atoms=True)
    graph = mace.graph(stock, atoms)
    assert graph["edge_index"].shape == (2, 0)
    results = [model(dict(graph)) for model in (ours, stock)]
    assert_close(*([each["energy"], each["forces"]] for each in results), 1e-12)


def test_a_checkpoints_own_paths_count():
    """Reduced tables are symmetric, and their paths are other combinations of the full ones."""
    stock, ours, _ = twins("density")
    graph = batch(stock)
    before = ours(dict(graph))["energy"]
    for name, paths in stock.named_buffers():
        if name.endswith("U_matrix_2"):
            paths = (paths + paths.transpose(-2, -3)) @ torch.randn(paths.shape[-1], paths.shape[-1])
            for model in (stock, ours):
                model.get_buffer(name).data.copy_(paths)
    assert not ours(dict(graph))["energy"].allclose(before)
    assert_same(stock, ours, graph)
    assert "EquivariantProductBasisBlock" in fused(ours, graph)


def test_the_blocks_compile_into_one_graph():
    _, model, _ = twins("density")
    block = model.interactions[1]
    node_attrs, x, harmonics, _, edge_index, lengths = block.example(torch.randn)

    def layer(x, lengths):
        radial, _ = model.radial_embedding(lengths.abs(), node_attrs, edge_index, model.atomic_numbers)
        return model.products[1](*block(node_attrs, x, harmonics, radial, edge_index), node_attrs)

    assert_close([torch.compile(layer, backend="eager", fullgraph=True)(x, lengths)], [layer(x, lengths)], 1e-12)


def doubled(module, inputs, result):
    return 2 * result


def test_changed_settings_and_hooks_count():
    stock, ours, _ = twins("density")
    graph = batch(stock)
    changes = [
        lambda model: model.radial_embedding.cutoff_fn.p.data.fill_(3),
        lambda model: model.radial_embedding.cutoff_fn.r_max.data.fill_(3.0),
        lambda model: model.interactions[1].conv_tp_weights.register_forward_hook(doubled),
        lambda model: model.products[0].linear.register_forward_hook(doubled),
        lambda model: model.products[0].symmetric_contractions.contractions[1].register_forward_hook(doubled),
    ]
    energies = [ours(dict(graph))["energy"]]
    for change in changes:
        change(stock)
        change(ours)
        energies.append(ours(dict(graph))["energy"])
        assert_close(energies[-1:], [stock(dict(graph))["energy"]], 1e-12)
    assert not any(a.allclose(b) for a, b in itertools.pairwise(energies))
