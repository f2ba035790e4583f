"""A block computes its equation as it stands now, or refuses."""

import logging
import multiprocessing
import operator
import random
import weakref
from collections import OrderedDict, UserDict, defaultdict, deque
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from e3nn import o3 as e3
from torch import nn
from torch.testing import assert_close

import equifuse
from equifuse import ScalarLayout, Scalars, o3, parameter, trace
from equifuse.program import registry
from tests.runtime.test_mistakes import block

GAIN = 1.0


@dataclass(frozen=True)
class Outer:
    inner: object


@dataclass
class Inner:
    gain: float = 1.0


class Plain:
    gain = 1.0

    def __call__(self):
        return self.doubled / 2

    @property
    def doubled(self):
        return 2 * self.gain


class Slotted:
    __slots__ = ("gain",)

    def __init__(self):
        self.gain = 1.0


class Unfinished(UserDict):
    def __getitem__(self, key):
        return float(super().__getitem__(key))


def module_with_gain():
    module = ModuleType("configuration")
    module.gain = 1.0
    return module


def global_gain():
    return GAIN


def item(key):
    return (lambda c: float(c[key])), (lambda c, gain: c.__setitem__(key, gain))


KEPT = Plain()
ATTRIBUTE = (lambda c: c.gain), (lambda c, gain: setattr(c, "gain", gain))
NESTED = (lambda c: c.inner.gain), (lambda c, gain: setattr(c.inner, "gain", gain))

# How to make a holder of the number 1, how to read it, and how to change it.
HOLDERS = {
    "namespaces": (lambda: SimpleNamespace(inner=SimpleNamespace(gain=1.0)), *NESTED),
    "dataclasses": (lambda: Outer(Inner()), *NESTED),
    "asdict": (lambda: Outer(Inner()), lambda c: asdict(c)["inner"]["gain"], NESTED[1]),
    "getattr": (lambda: Outer(Inner()), lambda c: getattr(c.inner, "ga" + "in"), NESTED[1]),
    "OrderedDict": (lambda: OrderedDict(a=1.0), *item("a")),
    "defaultdict": (lambda: defaultdict(lambda: 1.0), *item("a")),
    "UserDict": (lambda: UserDict(a=1.0), *item("a")),
    "unreadable entry": (lambda: Unfinished(a=1.0, b="???"), *item("a")),
    "weak reference": (lambda: weakref.ref(KEPT), lambda c: c().gain, lambda c, gain: setattr(c(), "gain", gain)),
    "context variable": (lambda: ContextVar("gain"), lambda c: c.get(1.0), ContextVar.set),
    "shared value": (
        lambda: multiprocessing.Value("d", 1.0),
        lambda c: c.value,
        lambda c, gain: setattr(c, "value", gain),
    ),
    "deque": (lambda: deque([1.0]), *item(0)),
    "array": (lambda: np.ones(3), *item(1)),
    "tensor in a tuple": (lambda: (torch.ones(()),), lambda c: c[0].item(), lambda c, gain: c[0].fill_(gain)),
    "plain object": (Plain, *ATTRIBUTE),
    "slots": (Slotted, *ATTRIBUTE),
    "python module": (module_with_gain, *ATTRIBUTE),
    "method and property": (Plain, lambda c: c(), ATTRIBUTE[1]),
    "class": (lambda: type("Own", (Plain,), {})(), ATTRIBUTE[0], lambda c, gain: setattr(type(c), "gain", gain)),
    "partial": (lambda: partial(max, [1.0]), lambda c: c(), lambda c, gain: c.args[0].append(gain)),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_change_inside_a_setting_is_seen(name):
    make, read, write = HOLDERS[name]
    traces, x = [], torch.randn(4, 3)
    module = block(lambda m, x: traces.append(1) or x * read(m.config), config=make())
    for gain in (1.0, 2.0, 3.0):
        if gain > 1:
            write(module.config, gain)
        assert_close(module(x), gain * x)
        assert_close(module(x), gain * x)
    assert len(traces) == 3


def test_globals_closures_and_class_attributes_are_watched(monkeypatch):
    shift, x = 0.0, torch.randn(4, 3)
    inner = block(lambda m, x: x * global_gain() * m.factor + shift)
    type(inner).factor = 1.0
    model = equifuse.Sequential(inner)
    assert_close(model(x), x)
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    assert_close(model(x), 2 * x)
    type(inner).factor = 3.0
    assert_close(model(x), 6 * x)
    shift = 1.0
    assert_close(model(x), 6 * x + 1)


def test_what_the_code_does_not_name_is_not_watched():
    traces, log = [], logging.getLogger(__name__)
    config = Plain()
    config.data = [[i] for i in range(30_000)]
    module = block(lambda m, x: traces.append(1) or log.debug("traced") or x * m.config.gain, config=config)
    for config.step in range(3):
        module(torch.randn(4, 3))
    assert len(traces) == 1
    with pytest.raises(TypeError, match="too many to watch"):
        block(lambda m, x: x * m.config.data[1][0], config=config)(torch.randn(4, 3))


def test_watching_keeps_no_weight_alive():
    module = block(lambda m, x: trace(m.dense, x) * m.gain, dense=nn.Linear(3, 3), gain=2.0)
    module(torch.randn(4, 3))
    weight = weakref.ref(module.dense.weight)
    del module
    assert weight() is None


@pytest.mark.parametrize(
    "draw",
    [
        lambda m: torch.rand(()).item(),
        lambda m: float(torch.empty(()).uniform_()),
        lambda m: random.random(),
        lambda m: np.random.rand(),
        lambda m: m.generator.normal(),
    ],
)
def test_a_random_draw_is_refused(draw):
    module = block(lambda m, x: x * 2 if m.training and draw(m) < 0.5 else x, generator=np.random.default_rng(0))
    x = torch.randn(4, 3)
    assert_close(module.eval()(x), x)
    with pytest.raises(TypeError, match="draws a random number"):
        module.train()(x)


def test_a_property_draws_at_every_call():
    module, x = block(lambda m, x: x * parameter(m, "survives")), torch.ones(1, 3)
    type(module).survives = property(lambda m: torch.rand(()).round())
    assert {module(x)[0, 0].item() for _ in range(30)} == {0, 1}


def test_a_childs_buffer_is_never_baked_in():
    module = block(lambda m, x: x * m.norm.running_var[0].item(), norm=nn.BatchNorm1d(3))
    with pytest.raises(TypeError, match=r"reads the value of norm\.running_var"):
        module(torch.randn(4, 3))


def test_the_buffer_of_a_module_elsewhere_is_never_baked_in():
    other = nn.BatchNorm1d(3)
    with pytest.raises(TypeError, match=r"reads the value of BatchNorm1d\.running_var"):
        block(lambda m, x: x * other.running_var[0].item())(torch.randn(4, 3))


@pytest.mark.parametrize(
    "write",
    [
        lambda m: setattr(m, "steps", m.steps + 1),
        lambda m: operator.iadd(m.count, 1),
        lambda m: m.gain.data.clamp_(min=0),
        lambda m: setattr(m.gain, "data", m.gain.abs()),
    ],
)
def test_a_write_that_would_happen_only_once_is_refused(write):
    module = block(lambda m, x: [write(m), x][1], steps=0, count=torch.zeros(()), gain=nn.Parameter(torch.ones(3)))
    with pytest.raises(RuntimeError, match=r"changes (steps|count|gain), but does not run at every call"):
        module(torch.randn(4, 3))


def test_a_subclass_steers_a_layer_of_the_library():
    schedule, x = SimpleNamespace(rate=0.0), torch.ones(4, 3)

    class Scheduled(o3.Dropout):
        p = property(lambda _: schedule.rate, lambda *_: None)

    layer = Scheduled("3x0e", 0.5)
    assert_close(layer(x), x)
    schedule.rate = 1.0
    assert_close(layer(x), 0 * x)


def test_a_setting_may_be_e3nns_irreps():
    module, x = block(lambda m, x: x * m.irreps.dim, irreps=e3.Irreps("2x1o")), torch.randn(4, 3)
    assert_close(module(x), 6 * x)


def test_what_is_asked_of_a_tensor_is_watched():
    module = block(lambda m, x: x * torch.finfo(m.dense.weight.dtype).eps * len(m.table), dense=nn.Linear(1, 1))
    for dtype, length in [(torch.float64, 1), (torch.float32, 1), (torch.float32, 2)]:
        module.table = torch.zeros(length)
        assert module.to(dtype)(torch.ones(1, 3, dtype=dtype))[0, 0] == torch.finfo(dtype).eps * length


def test_a_tensor_may_give_way_to_another_setting():
    module = block(lambda m, x: x * (parameter(m, "gain") if isinstance(m.gain, torch.Tensor) else m.gain))
    for module.gain in (torch.tensor(2.0), 3.0, torch.tensor(4.0)):
        assert module(torch.ones(1, 3))[0, 0] == module.gain


def test_a_scheduled_dropout_rate_builds_no_program():
    model, x = equifuse.Sequential(o3.Dropout("3x0e", 0.1)), torch.randn(40, 3)
    model(x)
    before = set(registry._KEYS)
    for model[0].p in (0.2, 0.3, 0.4):
        with torch.random.fork_rng():
            expected = nn.functional.dropout(x, model[0].p)
        assert_close(model(x), expected)
    assert set(registry._KEYS) <= before


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float16, 1e-2)])
def test_any_scheduled_number_builds_no_program(dtype, tolerance, backend):
    def equation(m, x):
        constant = Scalars.of(parameter(m, "one")) * 0 + m.t
        s = trace(m.dense, x.norms() * 0.3) / m.t + np.cos(m.t)
        return x * constant * (s * (1e-9 * m.t)).clamp(min=1e-10).apply("log")

    def plain(m, x):
        s = m.dense(x.norm(dim=-1, keepdim=True) * 0.3) / m.t + np.cos(m.t)
        return x * m.t * (s * (1e-9 * m.t)).clamp(min=1e-10).log()

    module = block(equation, o3.Layout("1o"), dense=nn.Linear(1, 1), one=nn.Parameter(torch.ones(())))
    nn.init.ones_(module.dense.weight), nn.init.ones_(module.dense.bias)
    x, names = torch.randn(4, 3).to(dtype).requires_grad_(), []
    for module.t in (0.6, 0.65, 0.7, 0.75, 0.8, 0.85):
        y, exact = module.to(dtype)(x), x.detach().double().requires_grad_()
        got = y, *torch.autograd.grad(y.sum(), x)
        expected = plain(module.double(), exact)
        expected = expected, *torch.autograd.grad(expected.sum(), exact)
        assert_close(got, expected, rtol=tolerance, atol=tolerance, check_dtype=False)
        names.append(set(registry._KEYS))
    assert names[-1] <= names[2]


def test_a_number_that_changed_once_stays_in_the_program():
    module, x = block(lambda m, x: x * m.gain, ScalarLayout(3), gain=2.0), torch.randn(4, 3)
    module(x)
    module.gain = 3.0
    assert equifuse.explain(module, x).multiply_adds == 0


class ByMode(equifuse.Block):
    def trace(self, x):
        factor = 2 if torch.is_grad_enabled() else 5
        return x * (factor + 10 * torch.is_inference_mode_enabled() + 100 * torch.is_autocast_enabled("cpu"))


def test_an_equation_follows_the_modes_that_it_asks_for():
    layer, one = equifuse.Sequential(ByMode(x=ScalarLayout(1))), torch.ones(1, 1)
    modes = {2: torch.enable_grad, 5: torch.no_grad, 15: torch.inference_mode, 102: partial(torch.autocast, "cpu")}
    for expected, mode in [*modes.items()] * 2:
        with mode():
            assert layer(one).item() == expected
    with torch.no_grad():  # It does not stop forward derivatives.
        assert torch.func.jvp(layer, (one,), (one,))[1].item() == 5

    def both(x):
        with torch.no_grad():
            y = layer(x)
        return y + layer(x)

    assert torch.compile(both, backend="eager", fullgraph=True)(one).item() == 7


def test_code_that_an_autoreload_swaps_is_seen():
    def helper(factor=2):
        return factor

    class Scale(equifuse.Block):
        def trace(self, x):
            return x * helper()

    layer, one = Scale(x=ScalarLayout(1)), torch.ones(1, 1)
    assert layer(one).item() == 2
    helper.__defaults__ = (3,)
    assert layer(one).item() == 3
    helper.__code__ = (lambda factor: factor + 1).__code__
    assert layer(one).item() == 4
    Scale.trace.__code__ = (lambda self, x: x * -helper()).__code__
    assert layer(one).item() == -4


def imported(folder, source, monkeypatch):
    """A module with this source, from a file in a folder on the path."""
    folder.mkdir(exist_ok=True)
    (folder / "gains.py").write_text(source)
    monkeypatch.syspath_prepend(folder)
    module = ModuleType("gains")
    exec(compile(source, folder / "gains.py", "exec"), vars(module))
    return module


def scaled_by(gain):
    class Scale(equifuse.Block):
        def trace(self, x):
            return x * gain()

    return Scale(x=ScalarLayout(1))


def test_a_users_helper_is_watched_whatever_its_folder_is_called(tmp_path, monkeypatch):
    gains = imported(tmp_path / "site-packages", "GAIN = 2\ndef gain(): return GAIN", monkeypatch)
    layer, one = scaled_by(gains.gain), torch.ones(1, 1)
    assert layer(one).item() == 2
    gains.GAIN = 3
    assert layer(one).item() == 3


def test_an_installed_librarys_globals_are_not_searched_whatever_its_folder_is_called(tmp_path, monkeypatch):
    gains = imported(tmp_path / "vendor", "TABLE = list(range(50_000))\ndef gain(): return TABLE[2]", monkeypatch)
    (tmp_path / "vendor/gains-1.0.dist-info").mkdir()
    (tmp_path / "vendor/gains-1.0.dist-info/RECORD").write_text("gains.py,,\n")
    assert scaled_by(gains.gain)(torch.ones(1, 1)).item() == 2
