"""The vocabulary of users' own blocks."""

import pytest
import torch
from torch import nn

import equifuse
from equifuse import SymmetryError, o3, parameter, trace
from equifuse.testing import assert_equivariant
from references import on_e3nn
from tests.o3.support import rows

IRREPS = "2x0e+1x0o+2x1o"


class Custom(equifuse.Block):
    def __init__(self, equation, irreps=IRREPS):
        super().__init__(x=o3.Layout(irreps))
        self.function, self.dense = equation, nn.Linear(9, 9)
        self.numbers = nn.Parameter(torch.randn(9))

    def first(self, count):
        return parameter(self, "numbers")[:count]

    def trace(self, x):
        return self.function(self, x)


def per_component(x):
    return x.repeat_interleave(torch.tensor([1, 1, 1, 3, 3]), -1)


def norms(x):
    return torch.cat([x[:, :3].abs(), x[:, 3:].unflatten(-1, (2, 3)).norm(dim=-1)], -1)


STEPS = {
    "arithmetic": (lambda m, x: (x - 3 * x) / 4 + -x, lambda w, x: -1.5 * x),
    "gain": (lambda m, x: m.first(5) * x, lambda w, x: per_component(w[:5]) * x),
    "one-gain": (lambda m, x: x / m.first(1), lambda w, x: x / w[0]),
    "bias": (lambda m, x: x.add_bias(m.first(2)), lambda w, x: x + nn.functional.pad(w[:2], (0, 7))),
    "scalar-arithmetic": (lambda m, x: 1 - x.select("0e") - m.first(2), lambda w, x: 1 - x[:, :2] - w[:2]),
    "by-norms": (lambda m, x: x / (x.norms() + 1), lambda w, x: x / per_component(norms(x) + 1)),
    "by-0e": (lambda m, x: x.select("1o") * x.select("0e"), lambda w, x: x[:, 3:] * x[:, :2].repeat_interleave(3, -1)),
    "dot": (lambda m, x: x.dot(2 * x), lambda w, x: 2 * norms(x) ** 2),
    "odd-function": (lambda m, x: x.select(lambda ir: ir.l == 0).apply("tanh"), lambda w, x: x[:, :3].tanh()),
    "even-function": (
        lambda m, x: x.on("0o", lambda odd: odd.apply("abs")).scalars(),
        lambda w, x: torch.cat([x[:, :2], x[:, 2:3].abs()], -1),
    ),
    "split-concat": (
        lambda m, x: o3.Features.concat([*x.split("0e", "0e+0o+1o", "1o")[::-1], x.scalars()]),
        lambda w, x: torch.cat([x[:, 6:], x[:, 1:6], x[:, :1], x[:, :2]], -1),
    ),
    "regroup": (lambda m, x: x.regroup("0e+0x1e+0e+0o+1o+1o") + x, lambda w, x: 2 * x),
}

REFUSALS = {
    "bias-on-vector": (lambda m, x: x + 1, "added to 0e only"),
    "bias-per-component": (lambda m, x: x.add_bias(m.first(9)), "added to 0e only.* 2 or 1, but got 9"),
    "silu-on-pseudoscalar": (lambda m, x: x.select("0o").apply("silu"), "0o must be odd"),
    "tanh-on-vector": (lambda m, x: x.apply("tanh"), "scalars only, but got tanh on 1o"),
    "different-layouts": (lambda m, x: x.select("1o") + x.select("0e"), "same irrep can be added"),
    "different-parity": (lambda m, x: x.regroup("2x0e+1x0o+2x1e"), "keeps its irrep"),
    "scale-per-component": (lambda m, x: x * m.first(9), "never per component"),
    "scale-by-matrix": (lambda m, x: x.select("1o") * m.first(6).reshape(2, 3), "never per component"),
    "scale-by-pseudoscalar": (lambda m, x: x * x.select("0o"), "invariants only"),
    "dense-on-vectors": (lambda m, x: trace(m.dense, x), "nn.Linear may only read invariants"),
    "component": (lambda m, x: x[..., 3], "no index"),
    "forbidden-product": (lambda m, x: x.select("1o").couple(x.select("1o"), "2x1o"), "product of the parities"),
}


@pytest.mark.parametrize(("equation", "expected"), STEPS.values(), ids=STEPS)
def test_steps(equation, expected):
    block, x = Custom(equation), rows(IRREPS)
    torch.testing.assert_close(block(x), expected(block.numbers, x))
    assert_equivariant(block)


@pytest.mark.parametrize(("equation", "rule"), REFUSALS.values(), ids=REFUSALS)
def test_steps_that_break_the_symmetry_are_refused(equation, rule):
    with pytest.raises(SymmetryError, match=rule):
        Custom(equation)(rows(IRREPS))


def test_couple_is_e3nns_channel_wise_product():
    irreps, out = "2x1o+2x2e", "2x0e+2x1o+2x2e"
    paths = [(*terms, "uuu", False) for terms in [(0, 0, 0), (1, 1, 0), (0, 1, 1), (1, 0, 1), (0, 0, 2), (1, 1, 2)]]
    block, x = Custom(lambda m, x: x.couple(x * m.first(4), out), irreps), rows(irreps)
    scaled = x * block.numbers[:4].repeat_interleave(torch.tensor([3, 3, 5, 5]))
    torch.testing.assert_close(block(x), on_e3nn.TensorProduct(irreps, irreps, out, paths)(x, scaled))
    with pytest.raises(ValueError, match="one width"):
        Custom(lambda m, x: x.couple(x, "3x0e"), irreps)(x)


def test_blocks_fuse_across_layouts_that_list_the_same_copies():
    first, second = o3.Linear("1o", "2x1o+0x0e+1x1o"), o3.RMSNorm("1x1o+2x1o")
    fused, x = equifuse.Sequential(first, second), rows("1o")
    torch.testing.assert_close(fused(x), second(first(x)))
    with pytest.raises(ValueError, match="to hold 9x0e, but got 2x1o"):
        equifuse.Sequential(first, o3.RMSNorm("9x0e"))(x)
