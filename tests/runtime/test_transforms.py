"""Forward mode and batches run on kernels, also through indices, and agree with plain PyTorch."""

import pytest
import torch
from torch import func
from torch.autograd import functional
from torch.testing import assert_close

import equifuse
from equifuse import EdgeIndex, ScalarLayout, Scalars, Species, parameter
from equifuse.backends import torch as operators
from equifuse.runtime import execute
from tests.tracing.test_graphs import Attention, graph


class Energy(equifuse.Block):
    def __init__(self):
        super().__init__(x=ScalarLayout(2), species=Species(3), edges=EdgeIndex())
        self.gains, self.dense = torch.nn.Parameter(torch.randn(3, 2)), torch.nn.Linear(2, 2)

    def trace(self, x, species, edges):
        message = equifuse.trace(self.dense, edges.source.gather(x) * edges.target.gather(x)).apply("tanh")
        return edges.target.sum(message) * Scalars.of(species.choose(parameter(self, "gains"))) * x


class InPytorch(Energy):
    def forward(self, x, species, edges):
        sources, targets, kinds = (rows(i, n) for i, n in [(edges[0], len(x)), (edges[1], len(x)), (species, 3)])
        message = self.dense((sources @ x) * (targets @ x)).tanh()
        return (targets.T @ message) * (kinds @ self.gains) * x


def rows(index, count):
    """The matrix that picks them. Not every transform of PyTorch can follow indexing."""
    return (index[:, None] == torch.arange(count)).double()


@pytest.fixture
def models(monkeypatch):
    monkeypatch.setattr(operators, "run", None)  # So that a fall back to operators fails.
    ours, plain = Energy().double(), InPytorch().double()
    plain.load_state_dict(ours.state_dict())
    return ours, plain


def sample():
    return torch.randn(4, 2, dtype=torch.float64), torch.tensor([0, 2, 2, 1]), torch.randint(4, (2, 7))


SECOND_DERIVATIVES = {
    "forward over reverse": func.hessian,
    "forward over forward": lambda f: func.jacfwd(func.jacfwd(f)),
    "reverse over forward": lambda f: func.jacrev(func.jacfwd(f)),
    "reverse over reverse": lambda f: func.jacrev(func.jacrev(f)),
    "batched cotangents": lambda f: lambda x: functional.hessian(f, x, vectorize=True, create_graph=True),
    "batched tangents": lambda f: (
        lambda x: functional.hessian(f, x, vectorize=True, outer_jacobian_strategy="forward-mode")
    ),
}


@pytest.mark.parametrize("twice", SECOND_DERIVATIVES.values(), ids=SECOND_DERIVATIVES)
def test_hessians_and_training_on_them(twice, models):
    x, species, edges = sample()

    def results(model):
        hessian = twice(lambda x: model(x, species, edges).sin().sum())(x)
        return hessian, hessian.requires_grad and torch.autograd.grad(hessian.square().sum(), list(model.parameters()))

    assert_close(*map(results, models))


def test_a_gradient_for_each_graph_and_tangents_of_weights(models):
    batch = [torch.stack(inputs) for inputs in zip(sample(), sample(), sample(), strict=True)]

    def results(model):
        def loss(weights, *inputs):
            return func.functional_call(model, weights, inputs).square().sum()

        weights = dict(model.named_parameters())
        each = func.vmap(func.grad(loss), (None, 0, 0, 0))(weights, *batch)
        return each, func.jvp(lambda w: loss(w, *(x[0] for x in batch)), (weights,), (weights,))

    assert_close(*map(results, models))


def test_many_small_members_with_their_own_weights_are_one_call(monkeypatch):
    block, calls, run = Attention().double(), [], execute.run
    monkeypatch.setattr(execute, "run", lambda *call: calls.append(call) or run(*call))
    weights = {name: w + torch.randn(9, *w.shape, dtype=w.dtype) / 4 for name, w in block.named_parameters()}
    inputs = graph()

    def loss(weights):
        return func.functional_call(block, weights, inputs).sin().sum()

    got = func.vmap(func.grad(loss))(weights)
    assert len(calls) == 2 * len(equifuse.explain(block, *inputs).programs)
    for member in (0, 8):
        own = {name: w[member].detach().requires_grad_() for name, w in weights.items()}
        assert_close([g[member] for g in got.values()], list(torch.autograd.grad(loss(own), list(own.values()))))


def test_a_pullback_outlives_its_transform(models):
    x, species, edges = sample()
    assert_close(*(func.vjp(lambda x, m=model: m(x, species, edges), x)[1](x) for model in models))


@pytest.mark.parametrize("entry", [-1, 4])
def test_an_index_cannot_reach_into_the_next_graph_of_a_batch(entry, models):
    x, species, edges = (torch.stack([y, y, y]) for y in sample())
    edges[1, 0, 3] = entry
    with pytest.raises(IndexError):
        func.vmap(models[0])(x, species, edges)


def test_an_ensemble_of_none(models):
    weights = {name: weight.new_empty(0, *weight.shape) for name, weight in models[0].named_parameters()}
    inputs = sample()
    assert func.vmap(lambda w: func.functional_call(models[0], w, inputs))(weights).shape == (0, 4, 2)
