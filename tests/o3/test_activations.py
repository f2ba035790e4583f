"""Gate and NormActivation, and the activations that they take."""

import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import equifuse
from equifuse import SymmetryError, o3
from equifuse.tracing.activations import identify
from references import on_e3nn
from tests.o3.support import assert_same, rows

GATES = {
    "odd-gates": ("2x0o", [torch.tanh], "3x0o", [torch.tanh], "1x1e+2x1o"),
    "unsorted": (
        "1x0e+2x0o+1x0e",
        [functional.silu, torch.abs, None],
        "1x0e+2x0e",
        [nn.SiLU(), torch.sigmoid],
        "2e+1o+0e",
    ),
    "only-scalars": ("3x0e", [partial(functional.gelu, approximate="tanh")], "", [], ""),
    "no-scalars": ("", [], "2x0e", [functional.softplus], "1x1o+0x2e+1x1o"),
}


@pytest.mark.parametrize("arguments", GATES.values(), ids=GATES)
def test_gate_equals_e3nns(arguments):
    ours, theirs = o3.Gate(*arguments), on_e3nn.Gate(*arguments)
    for name in ("irreps_in", "irreps_out", "irreps_scalars", "irreps_gates", "irreps_gated"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert_same(ours, theirs, x := rows(ours.irreps_in))
    assert len(equifuse.explain(ours, x).programs) == 1


def test_gate_has_e3nns_sampled_constants_even_on_meta():
    with torch.device("meta"):
        gate = o3.Gate("0e+0o", ["silu", "tanh"], "0e", ["sigmoid"], "1o")
    constants = [act.cst for act in (*gate.act_scalars.acts, *gate.act_gates.acts)]
    assert constants == pytest.approx([1.6791767923989418, 1.5937334472592695, 1.8467055342154763], rel=1e-14)


def test_unknown_activations_are_called():
    def build(home):
        return home.Gate("2x0e+2x0o", [nn.PReLU(), torch.cos], "1x0o", [lambda x: x**3], "1x1o")

    ours = build(o3)
    assert ours.irreps_out == o3.Irreps("2x0e+2x0e+1x1e")
    assert_same(ours, build(on_e3nn), rows(ours.irreps_in))


@pytest.mark.parametrize(
    ("activation", "options"),
    [(torch.sigmoid, {}), (torch.tanh, {"epsilon": 0.7}), (functional.silu, {"bias": True}), (nn.Mish(), {})],
)
def test_norm_activation_equals_e3nns(activation, options):
    irreps = o3.Irreps("2x1o+1x0o+1x1o+1x1o+0x1e+2x0e")
    assert_same(*(home.NormActivation(irreps, activation, **options) for home in (o3, on_e3nn)), rows(irreps))


def test_norm_activation_without_normalisation():
    x = torch.tensor([[3.0, 0, 4], [0, 0, 0]], requires_grad=True)
    y = o3.NormActivation("1o", "sigmoid", normalize=False)(x)
    torch.testing.assert_close(y, x * torch.sigmoid(torch.tensor([[5.0], [0.0]])))
    assert torch.autograd.grad(y.sum(), x)[0][1].tolist() == [0.5] * 3


def test_activations_survive_pickling():
    gate = o3.Gate("0e+0o", [functional.silu, torch.abs], "0e", ["sigmoid"], "1o")
    x = rows(gate.irreps_in)
    assert torch.equal(gate(x), pickle.loads(pickle.dumps(gate))(x))


def test_identify():
    assert [identify(x).name for x in ("silu", functional.silu, nn.SiLU(inplace=True))] == ["silu"] * 3
    assert [identify(x).parity for x in (torch.tanh, functional.tanh, torch.abs, torch.sigmoid)] == [-1, -1, 1, 0]

    class Lookalike(nn.SiLU):
        def forward(self, x):
            return x

    assert [identify(x) for x in (Lookalike(), lambda x: x, "swish", nn.SiLU, None)] == [None] * 5


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: o3.Gate("0o", ["silu"], "", [], ""), SymmetryError, "0o must be odd .* or even"),
        (lambda: o3.Gate("1o", ["tanh"], "", [], ""), SymmetryError, "irreps_scalars is 1x1o"),
        (lambda: o3.Gate("", [], "0e", ["sigmoid"], "2x1o"), ValueError, "needs one gate"),
        (lambda: o3.Gate("0e+0o", ["tanh"], "", [], ""), ValueError, "one activation for each term"),
        (lambda: o3.Gate("0e", ["swish"], "", [], ""), ValueError, "choices are silu"),
        (lambda: o3.Gate("0e", [torch.log], "", [], ""), ValueError, "finite, positive mean square"),
        (lambda: o3.NormActivation("1o", nn.SiLU), TypeError, "module instance"),
        (lambda: o3.NormActivation("1o", "silu", epsilon=0), ValueError, "positive"),
        (lambda: o3.NormActivation("1o", "silu", False, 1e-3), ValueError, "normalize=False"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()
