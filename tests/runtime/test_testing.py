"""``equifuse.testing`` passes what is equivariant, and catches each way of breaking a layer."""

import math
import subprocess
import sys

import pytest
import torch
from e3nn import o3 as e3nn_o3
from torch import nn

import equifuse
from equifuse import lorentz, o3
from equifuse.testing import assert_equivariant, equivariance_error

FULL = lorentz.PrimitivesConfig(subgroup=False)


class ComponentScale(nn.Module):
    """Equivariant only at its initial value."""

    irreps_in = irreps_out = "2x0e+2x1o"

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(8))

    def forward(self, x):
        return x * self.scale


def cross(a, b):
    return torch.linalg.cross(a, b)


def minkowski_square(x):
    return x[..., 1] ** 2 - x[..., 2:5].square().sum(-1)


def test_a_scale_per_component_is_caught_once_the_weights_move():
    module = ComponentScale()
    assert equivariance_error(module) < 1e-13
    with pytest.raises(AssertionError, match="output 0 under a rotation"):
        assert_equivariant(module)
    assert module.scale.dtype == torch.float32
    assert (module.scale == 1).all()


def test_reflections_are_included():
    assert_equivariant(cross, ["1o", "1o"], "1e")
    with pytest.raises(AssertionError, match="with reflection"):
        assert_equivariant(cross, ["1o", "1o"], "1o")


def test_rotations_follow_e3nn_to_high_degree():
    irreps = e3nn_o3.Irreps.spherical_harmonics(8)
    assert_equivariant(lambda r: e3nn_o3.spherical_harmonics(irreps, r, True), "1o", irreps, tolerance=1e-13)


def test_boosts_are_included():
    assert_equivariant(minkowski_square, (3, 16), subgroup=False)
    assert equivariance_error(lambda x: x[..., 2:5].square().sum(-1), (3, 16)) > 0.1


def test_the_full_lorentz_group_includes_parity_and_time_reversal():
    def time_oriented(x):
        """Odd under time reversal alone: the sign of the energy of a time-like vector."""
        return x[..., 1].sign() * minkowski_square(x).relu()

    for function in (time_oriented, lambda x: x[..., 15]):
        assert_equivariant(function, (8, 16))
        assert equivariance_error(function, (8, 16), subgroup=False) > 0.1
    with pytest.raises(AssertionError, match="time reversal"):
        assert_equivariant(time_oriented, (8, 16), subgroup=False)


def test_the_group_comes_from_the_primitives():
    layer = lorentz.EquiLinear(2, 3, lorentz.PrimitivesConfig(), 2, 2)
    assert_equivariant(layer)
    assert equivariance_error(layer, subgroup=False) > 0.01
    claims_full = lorentz.EquiLinear(2, 3, FULL, 2, 2)
    assert_equivariant(claims_full)
    claims_full.forward = layer.double().forward
    assert equivariance_error(claims_full) > 0.01


def test_layouts_are_inferred():
    assert_equivariant(equifuse.Sequential(o3.Linear("2x0e+2x1o", "3x1o"), nn.Identity(), o3.Linear("3x1o", "1o")))
    assert_equivariant(e3nn_o3.Linear("2x0e+2x1o", "3x1o+0e"))
    assert_equivariant(lorentz.EquiLayerNorm())


def test_named_inputs_and_outputs_of_both_groups():
    def both(v, p, s):
        return {"v": v * minkowski_square(p) * s, "p": p * v.square().sum(-1)[:, None, None]}

    inputs = {"v": "1o", "p": (1, 16), "s": 1}
    assert_equivariant(both, inputs, {"v": "1o", "p": (1, 16)})
    with pytest.raises(AssertionError, match="output 'v'"):
        assert_equivariant(both, inputs, {"v": 3, "p": (1, 16)})


def test_a_result_that_is_not_finite_fails():
    assert equivariance_error(lambda x: x * math.nan, "1o", "1o") == math.inf


def test_draws_are_seeded_and_leave_the_global_generator():
    whole, broken = lorentz.GradeDropout(0.5), nn.Dropout(0.5)
    before = torch.get_rng_state()
    assert_equivariant(whole)
    errors = [equivariance_error(broken, "4x1o", "4x1o", seed=seed) for seed in (1, 1, 2)]
    assert 0.1 < errors[0] == errors[1] != errors[2]
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((), TypeError, "Pass inputs="),
        (("1o",), TypeError, "Pass outputs="),
        (("1o", "2e"), ValueError, r"shape \(5,\), but got \(8, 3\)"),
        (("1o", ["1o", "1o"]), ValueError, "outputs"),
        ((3, 3), ValueError, "No group acts"),
        (((3, 5), 3), TypeError, "described by"),
    ],
)
def test_bad_descriptions_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        equivariance_error(torch.neg, *arguments)


def test_multivectors_need_no_e3nn():
    code = (
        "import sys, equifuse; equifuse.testing.assert_equivariant(lambda x: x, (2, 16)); print('e3nn' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
