"""Converted e3nn layers compute what the installed e3nn's do."""

import copy
import time
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from e3nn import nn, o3
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import silu

import equifuse
from tests.hosts.agreement import assert_close, assert_same, derivatives, twins

UNMERGED = "3x0e+2x0e+2x1o+1x1o+0x1e+2x2e+1x0e"
HARMONICS = "0e+1o+2e"


def convolution(**options):
    paths = [(0, 0, 0), (0, 1, 1), (1, 0, 2), (1, 1, 3), (1, 2, 4), (2, 2, 5), (2, 1, 6)]
    out = "5x0e+5x1o+3x1o+3x0e+3x2o+2x2e+2x1o+4x3e"
    return o3.TensorProduct(
        "5x0e+3x1o+2x2e", HARMONICS, out, [(*path, "uvu", True) for path in paths], shared_weights=False, **options
    )


def every_mode(**options):
    paths = [
        (0, 0, 0, "uuu", True),
        (0, 0, 1, "uuw", True, 0.3),
        (0, 1, 2, "uvv", True),
        (0, 1, 3, "uvuv", False),
        (0, 0, 4, "uvu<v", True),
        (0, 0, 1, "u<vw", True),
        (0, 2, 5, "uvu", False),
    ]
    return o3.TensorProduct("3x1o", "3x1o+2x2e+2x0e", "3x1e+2x2e+2x2o+6x1o+3x0e+3x1o", paths, **options)


# Each layer, and the shapes of its inputs.
LAYERS = {
    "linear": (lambda: o3.Linear(UNMERGED, "2x1o+3x0e+2x3o+1x2e", biases=True), [(2, 3, 25)]),
    "linear, given weights": (lambda: o3.Linear("2x0e+2x1o", "3x0e+1x1o", internal_weights=False), [(5, 8), (8,)]),
    "linear, per row": (lambda: o3.Linear("2x0e+2x1o", "3x0e+1x1o", shared_weights=False), [(5, 8), (5, 8)]),
    "convolution": (convolution, [(7, 24), (7, 9), (7, 23)]),
    "convolution, broadcast": (convolution, [(2, 1, 24), (3, 9), (1, 3, 23)]),
    "convolution, from tables": (lambda: convolution(_specialized_code=False), [(7, 24), (7, 9), (7, 23)]),
    "every mode": (every_mode, [(4, 9), (4, 21)]),
    "skip": (lambda: o3.FullyConnectedTensorProduct("4x0e+2x1o", "89x0e", "3x0e+2x1o+1x2e"), [(5, 10), (5, 89)]),
    "elementwise": (lambda: o3.ElementwiseTensorProduct("2x1o+1x2e", "3x1o"), [(5, 11), (5, 9)]),
    "full": (lambda: o3.FullTensorProduct("2x1o", "0e+2e"), [(5, 6), (5, 6)]),
    "square": (lambda: o3.TensorSquare("2x0e+2x1o", "2x0e+1x2e"), [(5, 8)]),
    "gate": (
        lambda: nn.Gate("2x0e+2x0o+1x0o", [silu, torch.tanh, abs], "2x0e+1x0o", [silu, torch.tanh], "2x1o+1x2e"),
        [(5, 19)],
    ),
    "gate of scalars": (lambda: nn.Gate("3x0e", [torch.nn.SiLU()], "", [], ""), [(5, 3)]),
    "norm activation": (lambda: nn.NormActivation(o3.Irreps("2x0e+2x1o+1x2e"), torch.sigmoid, bias=True), [(5, 13)]),
    "norm activation, wide epsilon": (lambda: nn.NormActivation("2x1o+1x1o", torch.tanh, epsilon=1.5), [(9, 9)]),
    "dense": (lambda: nn.FullyConnectedNet([3, 8, 4], silu, variance_in=2, variance_out=3, out_act=True), [(5, 3)]),
}


def example(name):
    build, shapes = LAYERS[name]
    return *twins(build()), [torch.randn(shape) for shape in shapes]


@pytest.mark.parametrize("name", LAYERS)
def test_layers_match(name):
    stock, ours, report, inputs = example(name)
    assert [entry.name for entry in report.entries] == [entry.name for entry in report.fused] == [""]
    assert_same(stock, ours, inputs, order=2 if name in ("convolution", "gate", "dense") else 1)


def test_constants_come_from_the_live_module():
    stock, ours, _, inputs = example("gate")
    ours(*inputs)
    for gate in (stock, ours):
        gate.act_gates.acts[0].cst = 0.7
    assert_same(stock, ours, inputs)


def test_a_checkpoint_with_other_signs_is_followed():
    stock, ours, _, inputs = example("convolution")
    before = ours(*inputs)
    weights = {key: -x if key.endswith("_w3j_1_2_2") else x for key, x in stock.state_dict().items()}
    for layer in (stock, ours):
        layer.load_state_dict(weights)
    assert not torch.allclose(stock(*inputs), before)
    assert_same(stock, ours, inputs)

    for layer in (stock, ours):
        layer.state_dict()["_compiled_main_left_right._w3j_1_2_2"].mul_(2)
    assert_same(stock, ours, inputs, programs=0)


def test_calls_that_are_not_fused_are_the_hosts():
    stock, ours, _, (x, y, weight) = example("convolution")
    pieces = list(stock.weight_views(weight))
    assert torch.equal(ours(x, y, pieces), stock(x, y, pieces))
    torch.testing.assert_close(ours(x=x, weight=weight, y=y), stock(x, y, weight))
    for inputs in [(x, y), (x[:, 1:], y, weight), (x[:2], y, weight), (x.float(), y, weight)]:
        with pytest.raises((RuntimeError, AssertionError)) as expected:
            stock(*inputs)
        with pytest.raises(expected.type):
            ours(*inputs)


def test_transforms_and_graphs():
    stock, ours, _, (x, y, weight) = example("convolution")
    expected = stock(x, y, weight)
    torch.testing.assert_close(make_fx(ours)(x * 2, y, weight)(x, y, weight), expected)
    _, tangent = torch.func.jvp(lambda x: ours(x, y, weight), (x,), (x,))
    torch.testing.assert_close(tangent, expected)
    with torch.inference_mode():
        torch.testing.assert_close(copy.deepcopy(ours)(x, y, weight), expected)
    with equifuse.backend("torch"):
        assert [call.backend for call in equifuse.explain(ours, x, y, weight).programs] == ["torch"]
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(derivatives(compiled, [x, y, weight]), derivatives(stock, [x, y, weight]), 1e-10)


class Doubled(o3.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("build", "shape", "reason"),
    [
        (lambda: Doubled("2x1o", "2x1o"), (4, 6), "subclass of Linear"),
        (lambda: o3.Linear("2x1o", "2x1o", f_in=2, f_out=3), (4, 2, 6), "f_in"),
        (lambda: nn.Gate("2x0e", [torch.sin], "", [], ""), (4, 2), "activation sin is unknown"),
        (lambda: nn.NormActivation("2x1o", torch.nn.SiLU(inplace=True)), (4, 6), "in place"),
        (lambda: nn.NormActivation("2x1o", torch.sigmoid, epsilon=1e-18), (4, 6), "epsilon"),
    ],
)
def test_what_is_not_understood_is_left_alone(build, shape, reason):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "accelerate fused nothing")
        stock, ours, report = twins(build())
    assert type(ours) is type(stock)
    assert reason in report.skipped[0].reason
    assert reason in str(report)
    x = torch.randn(shape)
    torch.testing.assert_close(ours(x), stock(x))


def test_a_hook_inside_a_gate_is_called():
    stock, ours, _, inputs = example("gate")
    for name in ("act_scalars.acts.0", "mul"):
        handles = [gate.get_submodule(name).register_forward_hook(lambda m, x, y: 3 * y) for gate in (stock, ours)]
        torch.testing.assert_close(ours(*inputs), stock(*inputs))
        for handle in handles:
            handle.remove()
        assert_same(stock, ours, inputs)


@pytest.mark.parametrize("name", ["linear", "square", "gate"])
def test_a_hook_on_generated_code_is_called(name):
    _, ours, _, inputs = example(name)
    code, calls = next(child for path, child in ours.named_modules() if "_compiled" in path), []
    if isinstance(code, torch.jit.ScriptModule):
        pytest.skip("TorchScript takes no hooks.")
    for module in (ours, equifuse.Sequential(ours)):
        assert len(equifuse.explain(module, *inputs).programs) == 1
        with code.register_forward_hook(lambda *_: calls.append(1)):
            module(*inputs)
        assert len(equifuse.explain(module, *inputs).programs) == 1
    assert len(calls) == 2


def test_converted_layers_fuse_with_ours_and_others_stay_as_they_are():
    first, second = o3.Linear("2x1o", "3x1o"), o3.Linear("3x1o", "2x1o")
    stack, x = equifuse.Sequential(first, second, equifuse.o3.Linear("2x1o", "1x1o")), torch.randn(4, 6)
    expected = stack(x)
    equifuse.accelerate(o3.Linear("2x1o", "3x1o"))
    assert equifuse.explain(stack, x).multiply_adds == 6
    assert len(equifuse.accelerate(stack).fused) == 3
    assert len(equifuse.explain(stack, x).programs) == 1
    torch.testing.assert_close(stack(x), expected)


def test_under_autocast_layers_stay_fused_and_give_e3nns_dtypes():
    layers = [
        (o3.Linear("2x0e+2x1o", "2x0e+1x1o", biases=True), [8]),
        (o3.FullyConnectedTensorProduct("2x1o", "1x1o", "1x0e+1x1e"), [6, 3]),
        (nn.Gate("1x0e", [torch.tanh], "1x0e", [torch.sigmoid], "1x1o"), [5]),
    ]
    for layer, widths in layers:
        stock, ours, _ = twins(layer.float())
        inputs = [torch.randn(7, width).bfloat16().float() for width in widths]
        exact = ours(*inputs)
        for given in ([x.bfloat16() for x in inputs], inputs):
            with torch.autocast("cpu"):
                try:
                    dtype = stock(*given).dtype
                except RuntimeError:  # e3nn mixes dtypes in some of its products.
                    dtype = torch.float32
                assert len(equifuse.explain(ours, *given).programs) == 1
                assert_close(ours(*given), exact.to(dtype), 0)
                assert ours(*given).dtype == dtype
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    with torch.autocast("cpu"):
        assert torch.equal(compiled(*given), ours(*given))


class Slow(torch.autograd.Function):
    """A user's step, whose backward pass takes a thousand seconds on the clock that it is given."""

    @staticmethod
    def forward(ctx, x, clock):
        ctx.clock = clock
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.clock.perf_counter = partial(lambda before: before() + 1000, ctx.clock.perf_counter)
        return gradient, None


class Forces(torch.nn.Module):
    def __init__(self, clock):
        super().__init__()
        self.linear, self.advance = o3.Linear("2x1o", "1x1o"), lambda x: Slow.apply(x, clock)

    def forward(self, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(self.linear(features=self.advance(x)).square().sum(), x)[0]


def test_the_report_books_a_users_backward_steps_to_the_users_module(monkeypatch):
    monkeypatch.setattr("equifuse.hosts.profile.time", clock := SimpleNamespace(perf_counter=time.perf_counter))
    times = equifuse.accelerate(Forces(clock), torch.randn(3, 6)).times
    assert {share.kind: share.seconds >= 1000 for share in times} == {"Forces": True, "Linear": False}
