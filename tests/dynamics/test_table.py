import copy
import lzma
import pickle
from pathlib import Path

import pytest
import torch

import equifuse
from equifuse import o3
from equifuse.dynamics import Table


def waves(x):
    return torch.sin(x * torch.arange(1, 20)) * (x - 0.7).abs()


def numbers(*leading):
    return 3 * torch.rand(*leading, 1, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) - 1


@pytest.fixture(scope="module")
def table():
    return Table(waves, [-1, 0.7, 2], 1e-8).double()


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("leading", [(500,), (3, 7), (), (0,)])
def test_values_and_slopes(table, leading, backend):
    x = numbers(*leading).requires_grad_()
    with equifuse.backend(backend):
        y = table(x)
    torch.testing.assert_close(y, waves(x), rtol=0, atol=1e-6)
    slopes = [torch.autograd.grad(each.sum(), x)[0] for each in (y, waves(x))]
    torch.testing.assert_close(*slopes, rtol=0, atol=1e-5)


def test_the_bounds_are_inside_in_float32():
    x = torch.tensor([[0.1], [0.3]])
    torch.testing.assert_close(Table(torch.exp, [0.1, 0.3])(x), x.exp())


def test_casts_and_copies_lose_nothing(table):
    x = numbers(50)
    for other in (copy.deepcopy(table).float().double(), pickle.loads(pickle.dumps(table))):
        assert torch.equal(other(x), table(x))
    assert not table.state_dict()


class Filter(equifuse.Block):
    def __init__(self, table):
        super().__init__(x=o3.Layout("19x1o"), r=equifuse.ScalarLayout(1, rows="edges"), edges=equifuse.EdgeIndex())
        self.table = table

    def trace(self, x, r, edges):
        return edges.target.sum(edges.source.gather(x) * equifuse.trace(self.table, r))


def test_a_parent_stores_none_of_its_results(table):
    x, r, edges = torch.randn(9, 57, dtype=torch.float64), numbers(80), torch.randint(9, (2, 80))
    messages = x[edges[0]] * waves(r).repeat_interleave(3, dim=1)
    expected = torch.zeros_like(x).index_add(0, edges[1], messages)
    torch.testing.assert_close(Filter(table)(x, r, edges), expected, rtol=0, atol=1e-5)
    calls = equifuse.explain(Filter(table), x, r, edges).programs
    assert all(y.size != 19 for call in calls for y in call.program.results)


@pytest.mark.parametrize("number", [-1.001, 2.001, float("nan"), float("inf")])
def test_a_number_outside_is_refused(table, number):
    with pytest.raises(ValueError, match=f"x from -1 to 2, but got {number}"):
        table(torch.tensor([[0.0], [number]], dtype=torch.float64))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((waves, [-1, 2]), "list its kinks"),
        ((torch.log, [-1, 2]), "must be finite"),
        ((torch.exp, [2, 1]), "rising order"),
        ((torch.exp, [0, 1], 0), "tolerance must be"),
        ((torch.flatten, [0, 1]), "channels"),
        ((torch.Tensor.float, [0, 1]), "float32"),
    ],
)
def test_what_cannot_be_tabulated_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        Table(*arguments)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.radial = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.SiLU(), torch.nn.Linear(8, 19)).double()
        self.filter = Filter(Table(self.radial, [-1, 2], 1e-9)).double()

    def forward(self, x, r, edges):
        return self.filter(x, r, edges)

    def exactly(self, x, r, edges):
        return torch.zeros_like(x).index_add(0, edges[1], x[edges[0]] * self.radial(r).repeat_interleave(3, dim=1))


def graph():
    return torch.randn(9, 57, dtype=torch.float64), numbers(80), torch.randint(9, (2, 80))


@pytest.mark.parametrize("with_gradients", [False, True])
@pytest.mark.parametrize("made", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_table_follows_the_weights_of_its_function(made, with_gradients):
    model, inputs = made(Model()), graph()
    changes = [
        lambda: model.load_state_dict(Model().state_dict(), strict=True),
        lambda: model.load_state_dict(Model().state_dict(), assign=True),
        lambda: model.radial[0].weight.data.mul_(10),  # This needs more knots.
    ]
    with torch.set_grad_enabled(with_gradients), equifuse.backend("torch"):
        model(*inputs)
        for change in changes:
            change()
            torch.testing.assert_close(model(*inputs), model.exactly(*inputs), rtol=0, atol=1e-7)


def test_the_weights_of_its_function_get_their_gradients():
    model, inputs = Model(), graph()
    found, expected = (
        torch.autograd.grad(y.square().sum(), list(model.parameters()))
        for y in (model(*inputs), model.exactly(*inputs))
    )
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-6)


def test_a_model_may_be_cast_and_compiled_with_its_table():
    model, (x, r, edges) = Model().float(), graph()
    inputs = x.float(), r.float(), edges
    with equifuse.backend("torch"):
        compiled = torch.compile(model, backend="aot_eager")
        for _ in range(2):
            torch.testing.assert_close(compiled(*inputs), model.exactly(*inputs), rtol=0, atol=1e-5)
            model.radial[2].bias.data += 1


def test_a_table_that_release_0_2_pickled_opens():
    """It is ``Table(lambda x: (x - 0.5).abs() ** 3, [0, 0.5, 1]).double()``."""
    table = pickle.loads(lzma.decompress(Path(__file__).with_name("table-0.2.0.pickle.xz").read_bytes()))
    x = torch.linspace(0, 1, 301, dtype=torch.float64)[:, None]
    for opened in (table, pickle.loads(pickle.dumps(table))):
        torch.testing.assert_close(opened(x), (x - 0.5).abs() ** 3, rtol=0, atol=1e-12)
