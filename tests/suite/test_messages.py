"""The layers that take indices serve any graph, refuse a wrong index, and compose into a smooth force field."""

import itertools
import math

import pytest
import torch
from torch import nn

import equifuse
from equifuse import o3, trace
from references import on_e3nn
from references.precision import default_dtype
from tests.catalog.case import Integers
from tests.suite.support import (
    CASES,
    assert_close,
    assert_finite,
    build,
    derivatives,
    integers,
    is_real,
    leaves,
    normal,
    oracle,
    present,
)

# A layer that needs each edge both ways meets its own hard graphs in tests/o3/test_orbitals.py.
ON_ANY_GRAPH = [x for x in CASES if x.is_graph and not any(getattr(shape, "is_paired", False) for shape in x.shapes)]
every_graph_case = pytest.mark.parametrize("case", ON_ANY_GRAPH, ids=lambda case: case.name)


def on_graph(case, module, backend, nodes, edge_index):
    """Inputs for these edges. No node is of the last species."""
    inputs = []
    for i, (shape, layout) in enumerate(zip(case.shapes, module.layouts.values(), strict=True)):
        rows = nodes if layout.rows == "nodes" else edge_index.shape[1]
        if isinstance(shape, Integers):
            inputs.append(edge_index if shape.ends else integers(i, (shape.count or rows + 1) - 1, (rows,)))
        else:
            inputs.append(normal(i, (rows, *shape)))
    return leaves([x.to(backend.device) for x in inputs])


def indices(case, module):
    return [(i, name) for i, name in enumerate(module.layouts) if isinstance(case.shapes[i], Integers)]


GRAPHS = {
    "no edges": (3, torch.zeros(2, 0, dtype=torch.long)),
    "a lone atom, repeated edges and self-edges": (4, torch.tensor([[2, 0, 2, 1, 1, 0], [0, 0, 0, 1, 1, 2]])),
    "one atom with 5000 neighbours": (50, torch.stack([integers(0, 50, (5000,)), torch.full((5000,), 7)])),
    "one atom that sends to all": (300, torch.stack([torch.full((300,), 7), torch.arange(300)])),
    "more nodes than edges": (70, integers(0, 70, (2, 9))),
}


@every_graph_case
@pytest.mark.parametrize("graph", GRAPHS)
def test_any_graph(case, graph, backend):
    module = build(case, backend)
    inputs = on_graph(case, module, backend, *GRAPHS[graph])
    expected = derivatives(oracle(case, module), leaves([x.cpu() for x in inputs]), 2)
    assert_close(derivatives(module, inputs, 2), expected)


@every_graph_case
def test_no_nodes_give_zero_gradients(case, backend):
    module = build(case, backend)
    found = derivatives(module, on_graph(case, module, backend, 0, GRAPHS["no edges"][1]))
    assert len(found["output 0"]) == 0
    assert not any(y.any() for y in found.values())


@every_graph_case
def test_the_order_of_edges_changes_only_rounding(case, backend):
    module, edge_index = build(case, backend), integers(0, 20, (2, 200))
    if module.layouts["x"].rows == "edges":
        pytest.skip("Its results are in the order of the edges.")
    inputs = on_graph(case, module, backend, 20, edge_index)
    for order in (edge_index[0].argsort(), edge_index[1].argsort(), edge_index[1].argsort(descending=True)):
        pairs = zip(inputs, module.layouts.values(), strict=True)
        moved = [x if layout.rows == "nodes" else x[order] if is_real(x) else x[:, order] for x, layout in pairs]
        assert_close(derivatives(module, inputs, call=lambda *_, x=moved: module(*x)), derivatives(module, inputs))


@every_graph_case
def test_int32_strided_and_expanded_indices(case, backend):
    module = build(case, backend)
    inputs = on_graph(case, module, backend, 9, integers(0, 9, (2, 31)))
    for i, _ in indices(case, module):
        index = inputs[i]
        for other in (index.int(), torch.stack([index, -index], -1)[..., 0], index[..., :1].expand_as(index)):
            got, expected = ([*inputs[:i], x, *inputs[i + 1 :]] for x in (other, other.long().contiguous()))
            assert_close(derivatives(module, got), derivatives(module, expected), 0)


@every_graph_case
def test_a_wrong_index_is_named(case, backend):
    module = build(case, backend)
    inputs = on_graph(case, module, backend, 9, integers(0, 9, (2, 31)))
    module(*inputs)
    for i, name in indices(case, module):
        index, count = inputs[i], case.shapes[i].count or (9 if case.shapes[i].ends else 31)
        too_large = () if name == "batch" else (count, 2**32)  # A batch itself says how many graphs there are.
        attempts = [(index.double(), TypeError), (index.bool(), TypeError)]
        if [layout.rows for layout in module.layouts.values()].count(module.layouts[name].rows) > 1:
            attempts.append((index[..., 1:], ValueError))
        for place, wrong in itertools.product((0, -1), (-1, *too_large, -(2**63))):
            attempts.append((index.clone(), IndexError))
            attempts[-1][0].view(-1)[place] = wrong
        for other, error in attempts:
            with pytest.raises(error, match=name):
                module(*inputs[:i], other, *inputs[i + 1 :])


@every_graph_case
def test_an_index_that_is_written_to(case, backend):
    """Between calls the new entries count. Before a backward pass, even behind autograd's back, none may stray."""
    module = build(case, backend)
    inputs = on_graph(case, module, backend, 9, integers(0, 9, (2, 31)))
    for i, _ in indices(case, module):
        module(*inputs)
        inputs[i].data.copy_(inputs[i].flip(-1))
        assert_close(module(*inputs), oracle(case, module)(*(x.cpu() for x in inputs)))
        expected = torch.autograd.grad(module(*inputs).sum(), inputs[0])
        loss, entries = module(*inputs).sum(), inputs[i].clone()
        inputs[i].data.fill_(10**9)
        try:
            assert_close(torch.autograd.grad(loss, inputs[0]), expected)
        except (IndexError, RuntimeError) as error:
            refusal = str(error)
            assert "index" in refusal.lower() or "range" in refusal
        inputs[i].data.copy_(entries)


@every_graph_case
def test_a_poisoned_node_reaches_only_the_nodes_that_read_it(case, backend):
    module, edge_index = build(case, backend), integers(0, 20, (2, 30))
    x, *others = on_graph(case, module, backend, 20, edge_index)
    node = edge_index[0, :1]
    poisoned = oracle(case, module)(x.cpu().index_fill(0, node, math.nan), *(y.cpu() for y in others))
    readers = poisoned.isnan().flatten(1).any(1).nonzero()[:, 0]
    assert 0 < len(readers) < len(poisoned)
    clean, dirty = (module(y, *others).cpu() for y in (x, x.index_fill(0, node.to(x.device), math.nan)))
    assert torch.equal(dirty.index_fill(0, readers, 0), clean.index_fill(0, readers, 0))
    assert dirty[readers].isnan().flatten(1).any(1).all()


@every_graph_case
def test_changing_graphs_run_the_same_programs(case, backend):
    module, seen = build(case, backend), set()
    for nodes in (1, 5, 40, 17):
        inputs = on_graph(case, module, backend, nodes, integers(0, nodes, (2, nodes * nodes // 2)))
        seen.add(equifuse.explain(module, *inputs).programs)
    assert len(seen) == 1


CUTOFF, SPECIES = 3.0, 89


class Field(equifuse.Block):
    """Each graph's energy, from every layer of message passing. ``home`` gives the layers or their oracles."""

    def __init__(self, home=o3, linear=o3.Linear):
        super().__init__(
            x=o3.Layout("2x0e"),
            species=equifuse.Species(SPECIES),
            vectors=o3.Layout("1o", rows="edges"),
            edges=equifuse.EdgeIndex(),
            batch=equifuse.Batch(),
        )
        wide = "2x0e+2x1o+2x2e"
        self.harmonics = home.SphericalHarmonics([0, 1, 2], True, "component")
        self.basis, self.envelope = home.BesselBasis(3, CUTOFF), home.PolynomialCutoff(CUTOFF, 5)
        self.convolution = home.Convolution("2x0e", "0e+1o+2e", "0e+1o+2e", [3, 4])
        self.mix = home.SpeciesLinear(wide, wide, SPECIES)
        self.contraction = home.SymmetricContraction(wide, "2x0e", 3, SPECIES)
        self.readout = linear("2x0e", "0e")

    def trace(self, x, species, vectors, edges, batch):
        r = vectors.norms()
        radial = trace(self.basis, r) * trace(self.envelope, r)
        messages = trace(self.convolution, x, trace(self.harmonics, vectors), radial, edges)
        y = trace(self.contraction, trace(self.mix, messages * 10, species), species)
        return batch.sum(trace(self.readout, y))

    def stepwise(self, x, species, vectors, edges, batch):
        r = vectors.norm(dim=1, keepdim=True)
        messages = self.convolution(x, self.harmonics(vectors), self.basis(r) * self.envelope(r), edges)
        y = self.readout(self.contraction(self.mix(messages * 10, species), species))
        return y.new_zeros(int(batch.max()) + 1, 1).index_add(0, batch, y)


@pytest.fixture
def field(backend):
    return Field().to(backend.device, torch.float64)


def system(backend, species, vectors, edge_index, batch=None):
    batch = torch.zeros_like(species) if batch is None else batch
    inputs = [torch.ones(len(species), 2).double(), species, vectors.double(), edge_index, batch]
    return leaves([x.to(backend.device) for x in inputs])


def test_several_graphs_with_an_empty_one_and_all_species_but_one(field, backend):
    species, batch = torch.arange(SPECIES + 10) % (SPECIES - 1), torch.tensor([0, 2, 3]).repeat_interleave(33)
    inputs = system(
        backend, species, normal("r", (600, 3)), integers(0, 33, (2, 600)) + torch.arange(600) % 3 * 33, batch
    )
    with default_dtype(torch.float64), torch.jit.optimized_execution(False):
        reference = Field(on_e3nn, on_e3nn.Linear)
        reference.load_state_dict(field.state_dict())
        expected = derivatives(reference, leaves([x.cpu() for x in inputs]), 2, reference.stepwise)
    found = derivatives(field, inputs, 2)
    assert_close(found, expected)
    assert found["output 0"].ne(0).flatten().tolist() == [True, False, True, True]
    assert found["gradient 2 of contraction.weight"].flatten(1).any(1)[-2:].tolist() == [True, False]


def test_edges_of_zero_length_along_the_axes_and_at_the_cutoff(field, backend):
    vectors = torch.cat([torch.zeros(1, 3), torch.eye(3), -CUTOFF * torch.eye(3)])
    inputs = system(backend, torch.tensor([0, 1]), vectors, torch.tensor([[1], [0]]).repeat(1, 7))
    assert_finite(derivatives(field, inputs, 2))


def test_energy_and_forces_are_continuous_at_the_cutoff(field, backend):
    found = []
    for length in (CUTOFF - 1e-6, CUTOFF, CUTOFF + 1e-6, CUTOFF - 0.5):
        vectors = torch.tensor([[1, 0.5, 0], [0, 0.6 * length, 0.8 * length]], dtype=torch.float64)
        found.append(derivatives(field, system(backend, torch.tensor([0, 1]), vectors, torch.tensor([[1, 1], [0, 0]]))))
    assert_close(found[0], found[1])
    assert_close(found[2], found[1])
    assert not found[3]["output 0"].allclose(found[1]["output 0"])


def test_a_perfect_crystal_has_no_forces_and_finite_second_derivatives(field, backend):
    """The two atoms of caesium chloride, each with 8 neighbours of the other kind and 6 images of itself."""
    corners, faces = torch.tensor(list(itertools.product((-1.0, 1.0), repeat=3))), 2 * torch.eye(3)
    vectors = torch.cat([corners, faces, -faces]).repeat(2, 1)
    edge_index = torch.tensor([[1] * 8 + [0] * 6 + [0] * 8 + [1] * 6, [0] * 14 + [1] * 14])
    x, species, vectors, edge_index, batch = system(backend, torch.tensor([16, 54]), vectors, edge_index)

    def energy(shifts):
        return field(x, species, vectors + shifts[edge_index[1]] - shifts[edge_index[0]], edge_index, batch)

    found = derivatives(field, leaves([vectors.new_zeros(2, 3)]), 2, energy)
    assert_finite(found)
    assert found["gradient 1 of input 0"].abs().max() < 1e-12 * found["gradient 2 of input 0"].abs().max()


def test_whole_fractions_are_species(backend):
    options = "2x0e+2x1o", "2x0e+2x1o", 2, 4
    indexed, fractional = o3.SymmetricContraction(*options), o3.SymmetricContraction(*options, fractional=True)
    fractional.load_state_dict(indexed.state_dict())
    x, species = normal("x", (6, 8)).to(backend.device), integers(0, 4, (6,)).to(backend.device)
    one_hot = nn.functional.one_hot(species, 4).to(x)
    assert_close(present(fractional.to(x)(x, one_hot)), present(indexed.to(x)(x, species)))
