"""What is not supported runs the host's code, with a reason in the report. A fault of ours is raised."""

import pytest
import torch
from e3nn import nn, o3

import equifuse
from equifuse.hosts import e3nn as adapters
from tests.hosts.test_conversion import Picker

pytestmark = pytest.mark.filterwarnings("ignore:accelerate fused nothing")

# Slips that a programmer makes, with what Python raises for each.
FAULTS = {
    ZeroDivisionError: lambda *_: 1 / 0,
    KeyError: lambda *_: {}["weight"],
    TypeError: lambda: None,
    ValueError: lambda *_: list(zip("ab", "a", strict=True)),
    AttributeError: lambda *_: equifuse.ScalarLayout(1).chanels,
    NameError: lambda *_: undefined,  # noqa: F821
}
PLACES = ["hosts.e3nn.linear_layouts", "hosts.e3nn.linear", "hosts.check.compare", "hosts.tapes.record"]


def linear():
    return o3.Linear("2x1o", "2x1o")


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("error", FAULTS)
def test_a_fault_in_converting_is_raised_and_changes_nothing(monkeypatch, place, error):
    layer = linear()
    monkeypatch.setattr(f"equifuse.{place}", FAULTS[error])
    with pytest.raises(error):
        equifuse.accelerate(layer)
    assert type(layer) is o3.Linear


def test_a_fault_in_running_the_hosts_code_is_not_blamed_on_the_host(monkeypatch):
    monkeypatch.setattr("equifuse.hosts.trial.keystr", None)
    with pytest.raises(TypeError, match="not callable"):
        equifuse.accelerate(linear())


@pytest.mark.parametrize(
    "way",
    [lambda x: x, equifuse.Sequential, lambda x: torch.compile(x, backend="eager")],
    ids=["alone", "child", "compiled"],
)
def test_a_fault_at_a_later_call_is_raised(monkeypatch, way):
    equifuse.accelerate(layer := linear())
    model = way(layer)
    layer.edited = True  # So that it is traced again.
    monkeypatch.setattr(adapters, "linear", FAULTS[KeyError])
    with pytest.raises(KeyError):
        model(torch.randn(3, 6))


@pytest.mark.parametrize("error", [IndexError, TypeError, ValueError])
def test_a_fault_in_playing_is_not_blamed_on_good_inputs(monkeypatch, error):
    def fail(*_):
        raise error

    equifuse.accelerate(model := Picker())
    inputs = torch.randn(4, 3), torch.tensor([3, 0])
    model(*inputs)
    monkeypatch.setattr("equifuse.runtime.play.execute", fail)
    with pytest.raises(error):
        model(*inputs)


def without_epsilon():
    layer = nn.NormActivation("2x1o", torch.tanh)
    del layer._eps_squared
    return layer


def with_a_refused_child():
    layer = nn.Gate("2x0e", [torch.tanh], "0e", [torch.sigmoid], "1o")
    layer.mul._specialized_code = False  # Then it should have tables, which it never saved.
    return layer


def with_broken_code():
    layer = linear()
    layer._compiled_main = torch.nn.Identity()
    return layer


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: nn.FullyConnectedNet([2, 2, 2], torch.sin), "its child layer0"),
        (lambda: o3.Linear("1o", "2e"), "it has no weights"),
        (without_epsilon, "lacks a part that its adapter reads"),
        (with_a_refused_child, "its child mul"),
        (with_broken_code, "its own code fails"),
    ],
)
def test_what_is_not_supported_has_its_reason_in_the_report(build, reason):
    assert reason in equifuse.accelerate(build()).skipped[0].reason


def test_a_later_edit_that_the_adapter_cannot_read_runs_the_hosts_code():
    layer, x = o3.FullyConnectedTensorProduct("1o", "1o", "0e+0e+2e"), torch.randn(2, 3)
    expected = layer(x, x)
    assert equifuse.accelerate(layer).fused
    layer.irreps_out = layer.irreps_out.simplify()
    assert torch.equal(layer(x, x), expected)
