import copy
import pickle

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
