"""What hosts rely on when their modules are converted and restored, and the check on an example."""

import copy
import dataclasses
import inspect
import io
import pickle
from types import SimpleNamespace

import e3nn.util.jit
import pytest
import torch
from e3nn import nn, o3
from torch.nn.functional import silu
from torch.nn.utils import parametrize, prune

import equifuse
from equifuse import hosts
from equifuse.hosts import e3nn as conversions
from equifuse.hosts.trial import MismatchError
from tests.hosts.agreement import assert_same, assert_same_training, twins


@e3nn.util.jit.compile_mode("script")
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Gate("2x0e", [silu], "2x0e", [torch.sigmoid], "2x1o")
        self.first = o3.Linear("2x0e+2x1o", self.gate.irreps_in)
        self.product = o3.FullyConnectedTensorProduct("2x0e+2x1o", "2x0e+2x1o", "2x0e+2x1o")
        self.again = self.first
        self.head = torch.nn.Linear(10, 1)

    def forward(self, x):
        return self.head(self.again(self.product(self.gate(self.first(x)), x)))


@pytest.fixture(scope="module")
def prototype():
    return Net().double()


@pytest.fixture
def net(prototype):
    return copy.deepcopy(prototype)


def state(model):
    modules = [module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)]
    return [(type(module), sorted(vars(module))) for module in modules]


def test_parameters_attributes_and_classes_stay(net):
    kinds = [type(module) for module in net.modules()]
    parameters, keys, text = dict(net.named_parameters()), list(net.state_dict()), repr(net)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    report = equifuse.accelerate(net)

    assert [entry.name for entry in report.fused] == ["gate", "first", "product"]
    assert all(map(isinstance, net.modules(), kinds))
    assert all(x is parameters[name] for name, x in net.named_parameters())
    assert (list(net.state_dict()), repr(net)) == (keys, text)
    assert net.first is net.again
    assert net.first.__dict__["irreps_out"] == net.gate.irreps_in
    assert list(inspect.signature(net.first.forward).parameters) == ["features", "weight", "bias"]

    x = torch.randn(4, 8)
    (before := net(x)).sum().backward()
    optimizer.step()
    assert not torch.allclose(net(x), before)


def test_a_second_call_changes_nothing_and_restore_leaves_no_trace(net):
    x = torch.randn(4, 8)
    expected, original = net(x), state(net)
    report = equifuse.accelerate(net)
    converted = state(net)
    assert equifuse.accelerate(net) == report
    assert state(net) == converted

    net(x)
    equifuse.restore(net)
    assert state(net) == original
    assert torch.equal(net(x), expected)
    assert b"equifuse" not in pickle.dumps(net)


def test_other_instances_are_untouched(net):
    other, forward = copy.deepcopy(net), o3.Linear.forward
    equifuse.accelerate(net)
    assert not equifuse.explain(other, torch.randn(4, 8)).programs
    assert o3.Linear.forward is forward


def test_a_copy_is_accelerated_and_a_pickle_is_the_hosts(net):
    stock, ours, _ = twins(net)
    x = torch.randn(4, 8)
    ours(x)
    torch.save(ours, file := io.BytesIO())
    twin, loaded = copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    ours.first.weight.data.zero_()
    assert_same(stock, twin, [x], programs=4, tolerance=1e-6)
    assert_same(stock, loaded, [x], programs=0)
    assert type(loaded.first) is o3.Linear
    assert b"equifuse.hosts" not in file.getvalue()
    assert b"_equifuse" not in file.getvalue()


def test_torchscript_needs_no_restore(net):
    x = torch.randn(4, 8)
    equifuse.accelerate(net)
    expected = net(x)
    with pytest.warns(UserWarning, match="script a deepcopy"):
        scripted = e3nn.util.jit.script(copy.deepcopy(net))
    torch.testing.assert_close(scripted(x), expected, rtol=1e-5, atol=1e-6)
    assert "equifuse" not in str(scripted.inlined_graph).replace(equifuse.__path__[0], "")
    assert len(equifuse.explain(net, x).programs) == 4
    with pytest.warns(UserWarning, match="fused nothing.*it is TorchScript"):
        equifuse.accelerate(scripted)


def test_a_pickle_that_names_an_adapter_opens_accelerated():
    """Release 0.1 wrote the converted class, which had the name that its adapter has now."""
    stock, x = nn.FullyConnectedNet([3, 4]), torch.randn(5, 3)
    written = pickle.dumps(stock, protocol=2).replace(b"ce3nn.nn._fc\n", b"cequifuse.hosts.e3nn\n")
    loaded = pickle.loads(written)
    assert isinstance(loaded, nn.FullyConnectedNet)
    assert_same(stock, loaded, [x])


@pytest.mark.parametrize("before", [True, False])
def test_parametrized_and_pruned_weights(net, before):
    ours, x = copy.deepcopy(net), torch.randn(4, 8)
    if not before:
        equifuse.accelerate(ours)
    for model in (net, ours):
        parametrize.register_parametrization(model.first, "weight", torch.nn.Tanh())
        prune.l1_unstructured(model.product, "weight", 0.5)
    if before:
        equifuse.accelerate(ours)
    assert_same(net, ours, [x], programs=4, tolerance=1e-6)
    equifuse.restore(ours)
    assert torch.equal(ours(x), net(x))
    parametrize.remove_parametrizations(ours.first, "weight")
    assert type(ours.first) is o3.Linear


def test_training_on_forces_follows_the_same_loss_curve():
    stock, ours, _ = twins(Net())
    x, target = torch.randn(16, 8, requires_grad=True), torch.randn(16, 8)

    def loss(model):
        (forces,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (forces - 0.1 * target).square().mean()

    assert_same_training(stock, ours, loss, 1e-10)


def test_an_example_is_compared_and_leaves_the_model_as_it_was(net):
    model = torch.nn.Sequential(net, torch.nn.Dropout(0.5), torch.nn.BatchNorm1d(1))
    x = torch.randn(6, 8, requires_grad=True)
    weights, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = equifuse.accelerate(model, x)

    assert report.agreement[:2] == (1, 7)
    assert 0 < report.agreement.difference < 1e-6
    assert {(share.kind, share.fused) for share in report.times} >= {("Gate", True), ("BatchNorm1d", False)}
    assert "outside the fused programs" in str(report)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(y.grad is None for y in (x, *model.parameters()))
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert len(equifuse.explain(model, x).programs) == 4


class Large(torch.nn.Module):
    """It differs from its adapter only where random rows do not reach."""

    def __init__(self, wrong):
        super().__init__()
        self.wrong = wrong

    def forward(self, x):
        return torch.where(x < 100, 2 * x, self.wrong(x))


@hosts.adapts(f"{__name__}.Large")
class LargeAdapter(hosts.Adapter):
    def forward(self, x):
        return hosts.run(self, super().forward, x)

    def equation(self):
        return hosts.Equation(lambda x: 2 * x, {"x": equifuse.ScalarLayout(3)})


@pytest.mark.parametrize(
    ("wrong", "message"),
    [(lambda x: x, "output differs"), (lambda x: 2 * x.detach(), r"the gradient of input\[1\]\['x'\] differs")],
)
def test_a_difference_on_the_example_restores_and_raises(wrong, message):
    model, x = Large(wrong), torch.tensor([[1.0, 2.0, 500.0]], requires_grad=True)
    with pytest.raises(MismatchError, match=message):
        equifuse.accelerate(model, example_kwargs={"x": x})
    assert type(model) is Large
    assert equifuse.accelerate(model, x, tolerance=1e3).fused


class Configured(torch.nn.Module):
    gain = 1.0

    def __init__(self, scale):
        super().__init__()
        self.product, self.config = o3.FullyConnectedTensorProduct("2e", "2e", "2e"), SimpleNamespace(inner=scale)

    def forward(self, x):
        return self.product(x, x) * self.gain * self.config.inner(self)


@hosts.adapts(f"{__name__}.Configured")
class ConfiguredAdapter(hosts.Adapter):
    def forward(self, x):
        return hosts.run(self, super().forward, x)

    def equation(self):
        def equation(x):
            return equifuse.trace(self.product, x, x) * self.gain * self.config.inner(self)

        return hosts.Equation(equation, {"x": equifuse.o3.Layout("2e")})


def test_a_users_adapter_sees_changed_settings_and_bakes_no_weight(monkeypatch):
    settings, x = SimpleNamespace(scale=1.0), torch.randn(4, 5)
    model = Configured(lambda _: settings.scale)
    y = model(x)
    assert equifuse.accelerate(model).fused[0].kind == "Configured"
    torch.testing.assert_close(model(x), y)
    settings.scale = 2.0
    torch.testing.assert_close(model(x), 2 * y)
    monkeypatch.setattr(Configured, "gain", 3.0)
    torch.testing.assert_close(model(x), 6 * y)
    (skipped,) = equifuse.accelerate(Configured(lambda m: m.product.weight.item())).skipped
    assert "reads the value of product.weight" in skipped.reason


class Picker(torch.nn.Module):
    def forward(self, x, index):
        return x[index]


@hosts.adapts(f"{__name__}.Picker")
class PickerAdapter(hosts.Adapter):
    ranks = (1, 0)

    def forward(self, x, index):
        return hosts.run(self, super().forward, x, index)

    def equation(self):
        layouts = {"x": equifuse.ScalarLayout(3), "index": equifuse.Index(rows="edges", into="nodes")}
        return hosts.Equation(lambda x, index: index.gather(x), layouts)


def test_a_negative_index_is_left_to_the_host():
    model, x = Picker(), torch.randn(4, 3)
    assert equifuse.accelerate(model).fused
    for index in torch.tensor([[-1, 0], [3, 0], [-1, 0]]):
        assert torch.equal(model(x, index), x[[3, 0]])


def test_a_bad_example_changes_nothing(net):
    equifuse.accelerate(net)
    with pytest.raises(TypeError, match="positional"):
        equifuse.accelerate(net, (torch.randn(4, 8), 2))
    assert len(equifuse.explain(net, torch.randn(4, 8)).programs) == 4


def test_the_report_names_a_device_without_kernels():
    layer = nn.FullyConnectedNet([3, 4]).to("meta")
    assert "The model is on meta" in str(equifuse.accelerate(layer))
    assert not equifuse.explain(layer, torch.empty(2, 3, device="meta")).programs


def test_the_report_leads_with_the_time_and_tells_libraries_apart(net):
    report = equifuse.accelerate(net, torch.randn(4, 8))
    first, *rest = str(dataclasses.replace(report, seconds=(2.13, 0.2))).splitlines()
    assert first == "Net: fused 3 modules. A call took 2.13 s and now takes 200 ms: 10.6×."
    assert any("× e3nn Linear" in line for line in rest)
    assert any("× torch Linear" in line for line in rest)


def test_an_interrupted_conversion_swaps_no_class(net, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    original = state(net)
    monkeypatch.setattr(conversions.Linear, "equation", interrupt)
    with pytest.raises(KeyboardInterrupt):
        equifuse.accelerate(net)
    assert state(net) == original


def test_bad_arguments():
    class Calculator:
        def __init__(self):
            self.calculate, self.model = None, torch.nn.Identity()

    with pytest.raises(TypeError, match="or an ASE calculator with one, but got str"):
        equifuse.accelerate("model")
    with pytest.raises(TypeError, match=r"is an ase\.Atoms"):
        equifuse.accelerate(Calculator(), torch.ones(3))
    with pytest.raises(ValueError, match="at least 0"):
        equifuse.accelerate(torch.nn.Identity(), tolerance=-1)
    with pytest.raises(ValueError, match="returned no tensor"):
        equifuse.accelerate(torch.nn.Identity(), "text")
    with pytest.raises(TypeError, match="qualified names"):
        hosts.adapts(torch.nn.Identity)


def test_a_sum_of_calculators_is_looked_into_and_keeps_its_results():
    pytest.importorskip("ase")
    from ase.build import molecule
    from ase.calculators import calculator, lj, mixing

    class Learnt(calculator.Calculator):
        implemented_properties = ("energy", "forces")

        def __init__(self):
            super().__init__()
            self.model, self.calls = o3.Linear("1o", "1o"), []

        def calculate(self, atoms, *changes):
            super().calculate(atoms)
            self.calls.append(isinstance(self.model, equifuse.hosts.Adapter))
            self.results = {
                "energy": 0.0,
                "forces": self.model(torch.tensor(atoms.positions)).numpy(force=True),
            }

    inner = Learnt()
    both = mixing.SumCalculator([lj.LennardJones(), mixing.AverageCalculator([inner])])
    both.get_forces(molecule("H2O"))
    report = equifuse.accelerate(both, molecule("CH4"))
    assert [entry.name for entry in report.fused] == ["calculator1.calculator0.model"]
    assert inner.calls[-1]
    assert len(inner.results["forces"]) == len(both.results["forces"]) == 3
    equifuse.restore(both)
    assert not isinstance(inner.model, equifuse.hosts.Adapter)
