"""What is stored, kept and computed again follows from the costs, and changes no result."""

import itertools
import math
import random
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import equifuse
from equifuse import EdgeIndex, Index, ScalarLayout, Scalars, o3, stored, trace
from equifuse.program.mincut import NO, YES, Choices
from equifuse.runtime import execute
from tests.tracing.test_graphs import block_of, programs, to_second_order


@pytest.mark.parametrize("seed", range(30))
def test_the_cheapest_choices_are_those_of_a_search_through_all(seed):
    rng, names = random.Random(seed), range(7)
    costs = [(rng.randint(1, 9), rng.choice([YES, *names]), rng.choice([NO, *names])) for _ in range(18)]
    costs += [(math.inf, *rng.sample(names, 2)) for _ in range(3)]
    choices = Choices()
    for cost, yes, no in costs:
        choices.charge(cost, yes=yes, no=no)

    def total(taken):
        return sum(cost for cost, yes, no in costs if yes in taken and no not in taken)

    every = ({YES, *taken} for count in range(8) for taken in itertools.combinations(names, count))
    assert choices.cheapest() == min(every, key=total)


class EdgeUpdates(equifuse.Block):
    def __init__(self, depth, width=32, rows="edges"):
        ends = {name: Index(rows=rows, into="nodes") for name in ("source", "target")}
        super().__init__(x=ScalarLayout(width), e=ScalarLayout(width, rows=rows), **ends)
        self.layers = nn.ModuleList(nn.Linear(3 * width, width) for _ in range(depth))

    def trace(self, x, e, source, target):
        for layer in self.layers:
            e = e + trace(layer, Scalars.concat([e, source.gather(x), target.gather(x)])).apply("tanh")
            x = x + target.sum(e) / 8
        return x

    def plain(self, x, e, source, target):
        for layer in self.layers:
            e = e + layer(torch.cat([e, x[source], x[target]], 1)).tanh()
            x = x.index_add(0, target, e / 8)
        return x

    def inputs(self):
        width = self.layers[0].out_features
        features = (torch.randn(rows, width, dtype=torch.float64, requires_grad=True) for rows in (5, 19))
        return *features, *torch.randint(5, (2, 19))


@pytest.mark.parametrize("width", [2, 8, 32])
def test_work_is_linear_in_depth(width):
    ten, forty = (sum(p.multiply_adds for p in programs(EdgeUpdates(depth, width))) for depth in (10, 40))
    assert forty <= 4.5 * ten
    assert width < 32 or forty == 40 * 3 * width * width


def test_the_name_of_the_rows_changes_no_program():
    edges, bonds = ([p.digest for p in programs(EdgeUpdates(3, rows=rows))] for rows in ("edges", "bonds"))
    assert edges == bonds


@pytest.mark.parametrize(("hidden", "hint", "times"), [(8, False, 2), (8, True, 1), (256, False, 1)])
def test_shared_weights_are_stored_if_costly_or_asked_for(hidden, hint, times):
    def equation(self, x, e, edges):
        w = trace(self.radial, e)
        w = stored(w) if hint else w
        return edges.target.sum(w * edges.source.gather(edges.target.sum(w * edges.source.gather(x))))

    block = block_of(equation, x=ScalarLayout(512), e=ScalarLayout(hidden, rows="edges"), edges=EdgeIndex())
    block.radial = nn.Linear(hidden, 512, bias=False)
    assert sum(p.multiply_adds for p in programs(block)) == times * hidden * 512 + 2 * 512


def test_an_embedding_runs_apart_from_the_pairs_of_copies_that_it_feeds():
    def equation(self, x, species):
        return trace(self.product, Scalars.of(species.choose(equifuse.parameter(self, "table"))), x)

    block = block_of(equation, x=ScalarLayout(64), species=equifuse.Species(3))
    block.table = nn.Parameter(torch.randn(3, 8))
    block.product = o3.FullyConnectedTensorProduct("8x0e", "64x0e", "64x0e")
    embedding, product = programs(block)
    assert (bool(embedding.options), embedding.multiply_adds, embedding.results[0].size) == (True, 0, 8)
    assert not product.options


def test_shared_harmonics_need_no_gradient_when_only_weights_do(monkeypatch):
    def equation(self, x, vectors, radial, edges):
        harmonics = trace(self.harmonics, vectors)
        for _ in range(3):
            x = x * trace(self.convolution, x, harmonics, radial, edges).norms().sum()
        return x

    on_edges = {"vectors": o3.Layout("1o", rows="edges"), "radial": ScalarLayout(2, rows="edges")}
    block = block_of(equation, x=o3.Layout("2x0e"), **on_edges, edges=EdgeIndex())
    block.harmonics = o3.SphericalHarmonics([0, 4], normalize=True)
    block.convolution = o3.Convolution("2x0e", "0e+4e", keep="0e+4e", radial=[2])
    wanted = []

    def watched(binding, tensors):
        wanted.extend(x.requires_grad for x in tensors if x.ndim == 2 and len(x) == 37)
        return execute.execute(binding, tensors)

    monkeypatch.setattr("equifuse.runtime.play.execute", watched)
    with equifuse.backend("torch"):
        block(torch.randn(5, 2), torch.randn(37, 3), torch.randn(37, 2), torch.randint(5, (2, 37)))
    assert [x.shape for x in programs(block)[0].arguments] == [(3,)]
    assert len(wanted) > 3
    assert not any(wanted)


def test_without_gradients_only_the_latest_intermediates_are_alive(monkeypatch):
    block, seen, alive = EdgeUpdates(12).double(), [], []

    def watched(binding, tensors):
        alive.append(sum(x() is not None for x in seen))
        outputs = execute.execute(binding, tensors)
        seen.extend(map(weakref.ref, outputs))
        return outputs

    monkeypatch.setattr("equifuse.runtime.play.execute", watched)
    with torch.no_grad(), equifuse.backend("torch"):
        block(*block.inputs())
    assert len(seen) > 24
    assert max(alive) <= 3


def bytes_saved(block, inputs):
    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.setdefault(x.data_ptr(), x), lambda x: x):
        block(*inputs)
    for weight in block.parameters():
        saved.pop(weight.data_ptr(), None)
    return sum(x.nbytes for x in saved.values())


def test_a_costly_value_is_kept_for_the_backward_pass_while_it_is_small(monkeypatch):
    fused = block_of(lambda self, x: trace(self.dense, x), x=ScalarLayout(160))
    fused.dense = plain = nn.Sequential(nn.Linear(160, 24), nn.Tanh(), nn.Linear(24, 3)).double()
    few, many = (torch.randn(rows, 160, dtype=torch.float64, requires_grad=True) for rows in (5, 6))
    monkeypatch.setattr(execute, "KEPT_BYTES", 5 * 24 * 8)
    with equifuse.backend("cpu"):
        assert bytes_saved(fused, [few]) == few.nbytes + 5 * 24 * 8
        assert bytes_saved(fused, [many]) == many.nbytes
        assert_close(to_second_order(fused, fused, [few]), to_second_order(plain, plain, [few]))
        y = fused(few)
        slopes = torch.autograd.grad(y, few, torch.eye(15).double().view(15, 5, 3), is_grads_batched=True)
    assert_close(slopes[0], torch.autograd.functional.jacobian(plain, few).flatten(0, 1))


def test_stored_and_kept_values_give_the_same_derivatives():
    block = EdgeUpdates(2, width=48).double()
    inputs = block.inputs()
    assert_close(to_second_order(block, block, inputs), to_second_order(block.plain, block, inputs))


@pytest.mark.parametrize(("hidden", "is_kept"), [(64, False), (128, True)])
def test_radial_weights_are_kept_only_if_their_network_is_wide(hidden, is_kept):
    layer = o3.Convolution("64x0e+64x1o", "0e+1o", keep="0e+1o", radial=[hidden])
    x = torch.randn(2, 256, requires_grad=True)
    inputs = x, torch.randn(100, 4), torch.randn(100, hidden), torch.randint(2, (2, 100))
    with equifuse.backend("cpu"):
        for_each_edge = (bytes_saved(layer, inputs) - sum(x.nbytes for x in inputs)) // 400
    assert for_each_edge // layer.irreps_out.num_irreps == is_kept
