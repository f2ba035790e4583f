"""A small call without gradients is one native launch, and gives what the steps give one by one."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import equifuse
from equifuse import lorentz
from equifuse.backends.cpu.launch import NativeLaunch
from tests.lorentz.compare import moved


@pytest.fixture
def launches(monkeypatch):
    """One entry for each launch that wrote its results."""
    calls, call = [], NativeLaunch.__call__

    def counted(*arguments):
        if is_written := call(*arguments):
            calls.append(arguments)
        return is_written

    monkeypatch.setattr(NativeLaunch, "__call__", counted)
    return calls


def network():
    torch.manual_seed(0)
    return moved(lorentz.LGATrSlim(2, 2, 1, 2, 3, 2, 4, num_heads=1)), torch.randn(2, 5, 2, 4), torch.randn(2, 5, 3)


def assert_as_operators(model, *inputs, **options):
    with torch.no_grad():
        got = model(*inputs, **options)
        with equifuse.backend("torch"):
            assert_close(got, model(*inputs, **options))


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 1),
        ({"offsets": torch.tensor([0, 2, 5])}, 1),
        ({"attn_mask": torch.arange(5) < torch.tensor([3, 0]).view(2, 1, 1, 1)}, 1),
        ({"scale": 2.0}, 0),
        ({"is_causal": True}, 0),
    ],
)
def test_scopes(launches, options, count):
    assert_as_operators(*network(), **options)
    assert len(launches) == count


def test_any_layout_of_the_inputs_and_the_same_bits_as_with_gradients(launches):
    model, x, s = network()
    assert_as_operators(model, x.mT.contiguous().mT, s[0])
    assert_as_operators(model, x[0, :1], s[0, :1])
    with torch.no_grad():
        launched = model(x, s)
    assert_close(launched, model(x, s), rtol=0, atol=0)
    assert len(launches) == 3


CHANGES = {
    "written": lambda linear: linear.weight.data.mul_(2),
    "replaced": lambda linear: setattr(linear, "weight", nn.Parameter(torch.randn(4, 3))),
    "strided": lambda linear: setattr(linear.weight, "data", torch.randn(3, 4).T),
    "parametrized": lambda linear: parametrize.register_parametrization(linear, "weight", nn.Tanh()),
    "hooked": lambda linear: linear.register_forward_hook(lambda module, x, y: -y),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_weights_are_seen(change):
    model, *inputs = network()
    assert_as_operators(model, *inputs)
    for each in (copy.deepcopy(model), model):
        CHANGES[change](each.linear_in.linear_s)
        assert_as_operators(each, *inputs)


@torch.no_grad()
def test_a_weight_that_no_longer_fits_is_named():
    model, *inputs = network()
    model(*inputs)
    weight = model.blocks[1].norm1.weight_s
    weight.data = torch.ones(2)
    with pytest.raises(ValueError, match=r"blocks\.1\.norm1\.weight_s of shape \(4,\)"):
        model(*inputs)
    weight.data = torch.ones(4)
    weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        model(*inputs)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (torch.Tensor.double, TypeError, "one dtype"),
        (lambda x: x.to("meta"), ValueError, "one device"),
        (torch.Tensor.to_sparse, (ValueError, RuntimeError), "sparse|storage"),
    ],
)
@torch.no_grad()
def test_a_weight_of_another_kind_is_never_launched(launches, change, error, message):
    model, *inputs = network()
    model(*inputs)
    linear = model.linear_in.linear_s
    linear.weight = nn.Parameter(change(linear.weight.data))
    with pytest.raises(error, match=message):
        model(*inputs)
    assert len(launches) == 1
