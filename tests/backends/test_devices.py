"""What the torch back end asks of a GPU: memory, waits and operators, counted on the meta device or the CPU."""

import pytest
import torch
from torch.testing import assert_close

import equifuse
from benchmarks import devices
from equifuse import o3
from equifuse.backends.torch import chunks
from references import on_e3nn
from tests.tracing.test_graphs import Network, molecules, to_second_order


def test_the_counter_sees_memory_operators_and_waits():
    def step():
        y = torch.ones(1000).exp().view(10, 100).sum(0)
        return y.tolist(), y[0].item(), y[y > 0]

    counts = devices.count(step)
    assert (counts.peak, counts.waits) == (8000, 3)
    assert list(counts.operators) == ["ones", "exp", "sum", "gt", "index"]


@pytest.mark.parametrize("edges", [60_000, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in (20_000, 250_000))])
def test_a_convolution_on_forces_fits_in_four_gigabytes(edges):
    with devices.counting() as counts:
        devices.convolution(o3, edges, on_forces=True, device="meta")()
    assert counts.peak < 4e9


def test_species_cost_neither_memory_nor_operators():
    plain, few, many = (devices.count(devices.linear(species)) for species in (None, 4, 89))
    assert max(few.peak, many.peak) < 1.5 * plain.peak
    assert few.operators == many.operators


def test_a_network_waits_once_for_its_indices_and_once_to_count_its_graphs():
    block, inputs = Network().double(), molecules()
    assert devices.count(lambda: devices.training(block, inputs, inputs[1:2])).waits == 2


def test_chunks_give_the_same_derivatives(monkeypatch):
    block, inputs = Network().double(), molecules()
    monkeypatch.setattr(chunks, "LARGE_BYTES", 0)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 4000)
    with devices.counting() as counts:
        got = to_second_order(block, block, inputs)
    assert counts.operators["index_add_"] > 50
    assert_close(got, to_second_order(block.plain, block, inputs))


def test_a_graph_is_never_cut_into_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "LARGE_BYTES", 0)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 100)
    layer, graphs = o3.Convolution("2x1o", "0e+1o", "0e+1o", [3, 4]), []
    compiled = torch.compile(layer, backend=lambda g, _: graphs.append(g) or g, fullgraph=True, dynamic=True)
    with equifuse.backend("torch"):
        for nodes, edges in ((5, 11), (7, 90)):
            floats = torch.randn(nodes, 6), torch.randn(edges, 4), torch.randn(edges, 3)
            index = torch.randint(nodes, (2, edges))
            assert_close(compiled(*floats, index), layer(*floats, index))
    assert len(graphs) == 1


def test_a_convolution_takes_few_more_operators_than_on_e3nn():
    steps = (devices.convolution(library, 50, on_forces=False) for library in (o3, on_e3nn))
    ours, theirs = (devices.count(step).operators.total() for step in steps)
    assert ours <= 1.2 * theirs


@pytest.mark.exhaustive
def test_a_transformer_takes_few_more_operators_than_lgatr():
    pytest.importorskip("lgatr")
    ours, theirs = (devices.count(step).operators.total() for step in devices.transformers())
    assert ours <= 1.2 * theirs
