"""A module is fused only while it is seen to compute what its host's own code does."""

import copy

import pytest
import torch
from e3nn import nn, o3

import equifuse
from equifuse import hosts
from equifuse.backends import cpu
from tests.hosts.agreement import assert_same, twins

pytestmark = pytest.mark.filterwarnings("ignore:accelerate fused nothing")
IRREPS = "2x0e+2x0e+2x1o"


def reweigh(layer):
    """e3nn goes on with the code that it generated from the old path."""
    layer.instructions[-1] = layer.instructions[-1]._replace(path_weight=1.0)


def merge(layer):
    layer.irreps_out = layer.irreps_out.simplify()


def reweigh_zeros(layer):
    layer.weight.data.zero_()
    reweigh(layer)


@pytest.mark.parametrize("edit", [reweigh, merge, reweigh_zeros])
def test_attributes_that_the_host_does_not_read_are_not_trusted(edit):
    edit(layer := o3.Linear(IRREPS, IRREPS))
    assert equifuse.accelerate(layer).skipped
    assert type(layer) is o3.Linear


@pytest.mark.parametrize("edit", [reweigh, merge])
def test_a_later_edit_is_checked_alone_and_inside_a_block(edit):
    stock, ours, _ = twins(o3.Linear(IRREPS, IRREPS))
    parent, x = equifuse.Sequential(ours, equifuse.o3.Linear(IRREPS, IRREPS)), torch.randn(3, 10)
    expected = parent(x)
    edit(ours)
    assert_same(stock, ours, [x], programs=0)
    torch.testing.assert_close(parent(x), expected)


def test_options_that_leave_no_attribute():
    channels = o3.Linear(IRREPS, IRREPS, f_in=2, f_out=1, shared_weights=False)
    right = o3.FullyConnectedTensorProduct("1o", "1o", "2e", compile_left_right=False, compile_right=True)
    for layer in (channels, right):
        kind = type(layer)
        assert equifuse.accelerate(layer).skipped
        assert type(layer) is kind


@pytest.mark.parametrize("patch", [lambda x: x + 1e-3, lambda x: 2 * x - x.detach()])
@pytest.mark.parametrize("owner", ["", "act_scalars"])
def test_a_patched_class_is_followed(monkeypatch, owner, patch):
    stock, ours, _ = twins(nn.Gate("2x0e", [torch.tanh], "", [], ""))
    x, kind = torch.randn(3, 2), type(stock.get_submodule(owner))
    assert_same(stock, ours, [x])
    with monkeypatch.context() as patches:
        patches.setattr(kind, "forward", lambda self, x, forward=kind.forward: forward(self, patch(x)))
        assert_same(stock, ours, [x], programs=0)
        assert "something other" in equifuse.accelerate(copy.deepcopy(stock)).skipped[0].reason
    assert_same(stock, ours, [x])


def test_a_model_on_meta_cannot_be_compared_and_is_still_converted():
    stock = nn.FullyConnectedNet([3, 4])
    ours = copy.deepcopy(stock).to("meta")
    assert equifuse.accelerate(ours).fused
    ours.to_empty(device="cpu").load_state_dict(stock.state_dict())
    assert_same(stock, ours, [torch.randn(2, 3)])


def test_the_check_is_not_noticed(monkeypatch):
    monkeypatch.setattr(cpu, "Kernel", None)  # Building one would raise.
    layer, calls = nn.Gate("2x0e", [torch.tanh], "1x0e", [torch.sigmoid], "1x1o"), []
    layer.register_forward_hook(lambda *_: calls.append(1))
    model = torch.nn.Sequential(o3.Linear(IRREPS, layer.irreps_in), layer)
    weights, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert len(equifuse.accelerate(model).fused) == 2
    assert not calls
    assert torch.equal(torch.get_rng_state(), generator)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert all(weight.grad is None for weight in model.parameters())


def test_any_version_of_a_host_is_tried(monkeypatch):
    monkeypatch.setattr("e3nn.__version__", "9.0")
    assert equifuse.accelerate(o3.Linear(IRREPS, IRREPS)).fused


def test_species_are_read_only_from_a_one_hot_matrix():
    one_hot = torch.eye(3)[[2, 0, 0, 1]]
    assert hosts.species_of(one_hot).tolist() == [2, 0, 0, 1]
    for row in ([0.5, 0.5, 0], [1, 1, 0], [0, 0, 0], [1, -1, 0], [2, 0, 0], [1, 0, float("nan")]):
        assert hosts.species_of(torch.cat([one_hot, torch.tensor([row])])) is None
    assert hosts.species_of(one_hot.requires_grad_()) is None
