import random

import pytest
import torch
from torch import nn

import equifuse
from equifuse import o3
from equifuse.testing import assert_equivariant
from references import on_e3nn
from tests.o3.support import REFERENCE, assert_same, random_irreps, rows
from tests.suite.support import assert_close, derivatives, leaves


@pytest.mark.parametrize("seed", range(6))
def test_random_layouts_equal_the_equation_on_e3nn(seed):
    rng = random.Random(seed)
    irreps_in, irreps_out = random_irreps(rng, lmax=1 + seed % 3), random_irreps(rng, lmax=1)
    arguments = irreps_in, None if seed % 2 else irreps_out + irreps_in[-1:], rng.randint(1, 6)
    options = {"invariants": "smooth" if seed > 3 else "norm", "bilinear": seed in (0, 3), "bilinear_width": 2}
    assert_same(*(home.EquivariantGLU(*arguments, **options) for home in (o3, on_e3nn)), rows(irreps_in))


def test_state_dict_and_skip():
    glu = o3.EquivariantGLU("2x0e+2x0e")
    gate = [f"gate.{i}.{name}" for i in (0, 2) for name in ("weight", "bias")]
    assert list(glu.state_dict()) == ["value.weight", "value.bias", "value.output_mask", *gate]
    assert glu.residual
    assert not o3.EquivariantGLU("2x0e+2x0e", "4x0e").residual


def without_slope_of_short_copies(module, inputs, invariants):
    is_scalar = torch.tensor([ir.l == 0 for mul, ir in module.irreps_in for _ in range(mul)])
    has_slope = is_scalar | (invariants > 2e-4 * inputs[0].norm(dim=-1, keepdim=True))
    return torch.where(has_slope, invariants, invariants.detach())


def test_stacked_glus_train_on_forces_though_copies_vanish():
    ours, theirs = (
        chain(home.EquivariantGLU("32x0e+16x1o+8x2e", REFERENCE), home.EquivariantGLU(REFERENCE))
        for home, chain in ((o3, equifuse.Sequential), (on_e3nn, nn.Sequential))
    )
    x = rows("32x0e+16x1o+8x2e")
    assert not ours[0](x)[:, 80:128].any()
    theirs[1].invariants.register_forward_hook(without_slope_of_short_copies)  # The first's gates shut some.
    assert_same(ours, theirs, x)
    # Unfused, the zeros are data and not structure.
    assert_close(derivatives(nn.Sequential(*ours), leaves([x]), 2), derivatives(theirs, leaves([x]), 2))


def test_110_unmerged_terms():
    terms = "24x0e+4x0o+16x1o+8x1e+16x2e+8x2o+12x3o+8x3e+12x4e+8x4o"
    irreps = o3.Irreps("+".join([terms] * 11))
    ours, x = o3.EquivariantGLU(irreps, terms), rows(irreps)
    assert len(irreps) == 110
    assert_same(ours, on_e3nn.EquivariantGLU(irreps, terms), x, order=1)


def test_bilinear_term_has_unit_variance_and_makes_new_irreps():
    glu = o3.EquivariantGLU("64x0e+64x1o", "32x0e+32x1o+32x1e+32x2e+2x3o", bilinear=True, bilinear_width=64)
    y = glu.bilinear(rows(glu.irreps_in, 500)).detach()
    *reached, unreachable = (y[:, part].square().mean() for part in glu.irreps_out.slices())
    assert all(0.6 < variance < 1.5 for variance in reached)
    assert unreachable == 0


def test_feed_forward_doubles_the_multiplicities():
    block = o3.GLUFeedForward("2x0e+1x1o", invariants="smooth")
    assert block.up.irreps_out == o3.Irreps("4x0e+2x1o")
    assert_equivariant(block)


def test_copy_invariants(backend):
    x = torch.tensor([-2.0, -3.0, 3.0, 0.0, 4.0, 0.0, 0.0, 0.0], requires_grad=True)
    irreps = "0e+0o+0x2e+2x1o"
    y = o3.copy_invariants(x, irreps)
    assert y.tolist() == [-2, 9, 5, 0]
    (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x)
    assert first[5:].tolist() == second[5:].tolist() == [0, 0, 0]
    assert o3.copy_invariants(x, o3.Irreps(irreps), "smooth").tolist() == pytest.approx([-2, 9, 26**0.5 - 1, 0])
    assert o3.copy_invariants(1e-12 * x, irreps, "smooth")[2].item() == pytest.approx(12.5e-24, rel=1e-12, abs=0)


def test_expand_per_copy(backend):
    values = torch.randn(2, 3, 4, requires_grad=True)
    y = o3.expand_per_copy(values, "2x1o+0x1e+0e+2e")
    assert torch.equal(y, values.repeat_interleave(torch.tensor([3, 3, 1, 5]), -1))
    assert torch.autograd.grad(y.sum(), values)[0][0, 0].tolist() == [3, 3, 1, 5]
    with pytest.raises(ValueError, match=r"values of shape \(\.\.\., 2\)"):
        o3.expand_per_copy(values, "2x1o")


def test_per_copy_functions_compile_for_each_layout():
    def sizes(x, irreps):
        return o3.expand_per_copy(o3.copy_invariants(x, irreps), irreps)

    compiled, x = torch.compile(sizes, fullgraph=True, backend="eager"), torch.randn(4, 6)
    for irreps in ("3x0e+1o", o3.Irreps("1o+3x0o"), o3.Irreps("0e+2e")):
        assert torch.equal(compiled(x, irreps), sizes(x, irreps))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"invariants": "squared"}, "choices are norm, smooth"),
        ({"hidden": 0}, "hidden must be at least 1"),
        ({"bilinear": True, "bilinear_width": 0}, "bilinear_width must be at least 1"),
        ({"irreps_out": "2x1"}, "2x1"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        o3.EquivariantGLU("2x0e", **options)


@pytest.mark.parametrize(
    "build",
    [
        lambda: o3.EquivariantGLU("2x0e", hidden=2.5),
        lambda: o3.EquivariantGLU("2x0e", bilinear="false"),
        lambda: o3.Linear("2x0e", "2x0e", biases=["false"]),
        lambda: o3.Linear("2x0e", "2x0e", shared_weights="false"),
        lambda: o3.NormActivation("2x0e", "tanh", bias="false"),
    ],
)
def test_sizes_and_flags_of_the_wrong_type(build):
    with pytest.raises(TypeError, match=r"must be (an integer|True or False)"):
        build()
