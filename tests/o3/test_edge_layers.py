"""Harmonics, bases and cutoffs where the shared suite does not look: options, zero length, the axes and the cutoff."""

import math

import e3nn.o3
import pytest
import torch

import equifuse
from equifuse import o3
from references import on_e3nn
from references.precision import default_dtype
from tests.suite.support import assert_close, assert_finite, derivatives, leaves, normal


@pytest.mark.parametrize(
    "options",
    [
        (list(range(12)), True, "component"),
        (2, True, "integral"),
        ([3, 1, 1, 0], False, "norm"),
        ("0e+2x1e+2e", True, "integral"),
        ([1, 2], False, "component", "1e"),
    ],
    ids=str,
)
def test_harmonics_are_e3nns(options):
    ours, theirs = o3.SphericalHarmonics(*options), e3nn.o3.SphericalHarmonics(*options)
    assert (ours.irreps_in, ours.irreps_out) == (theirs.irreps_in, theirs.irreps_out)
    x = leaves([torch.cat([normal("x", (5, 3)), 2 * torch.eye(3), -torch.eye(3)])])
    order = 1 if ours.irreps_out.lmax > 5 else 2
    with equifuse.backend("torch"), torch.jit.optimized_execution(False):
        assert_close(derivatives(ours, x, order), derivatives(theirs, x, order))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_vector_of_any_length_has_finite_harmonics_and_zero_has_no_direction(backend, dtype):
    lengths = torch.tensor([0] + [10.0**-n for n in range(31)], dtype=dtype)
    x = lengths[:, None] * normal("x", (32, 3), lengths)
    found = derivatives(o3.SphericalHarmonics([0, 1, 2, 3], True, "component"), leaves([x]), 2)
    assert_finite(found)
    assert found.pop("output 0")[0].tolist() == [1] + [0] * 15
    assert not any(y[0].any() for y in found.values())


def test_the_bessel_basis_keeps_its_digits_down_to_zero_length(backend):
    r = torch.tensor([0, 1e-20, 1e-6, 1e-3, 0.1, 0.158, 0.16, 0.477, 0.478], dtype=torch.float64)[:, None]

    def series(r):
        f = torch.arange(1, 4, dtype=r.dtype) * math.pi / 3
        return math.sqrt(2 / 3) * sum((-1) ** k * f * (f * r) ** (2 * k) / math.gamma(2 * k + 2) for k in range(15))

    layer = o3.BesselBasis(3, 3.0)
    expected = derivatives(layer, leaves([r]), 2, series)
    assert_close(derivatives(layer, leaves([r]), 2), expected, 1e-13)
    assert_close(derivatives(layer, leaves([r.float()]), 2), expected, 5e-6)


@pytest.mark.parametrize(
    ("name", "options"),
    [("PolynomialCutoff", [6]), ("PolynomialCutoff", [2.5]), ("CosineCutoff", []), ("XPLORCutoff", [3])],
)
def test_a_cutoff_falls_smoothly_from_one_to_zero(name, options, backend):
    layer, reference = (getattr(home, name)(4.0, *options) for home in (o3, on_e3nn))
    inside = leaves([torch.linspace(0.1, 3.9, 9, dtype=torch.float64)[:, None]])
    with default_dtype(torch.float64):
        assert_close(derivatives(layer, inside, 2), derivatives(reference, inside, 2))
    ends = torch.tensor([0, 4 - 1e-9, 4, 4 + 1e-9, 1e30], dtype=torch.float64)[:, None]
    values, slopes, curvatures = derivatives(layer, leaves([ends]), 2).values()
    assert_close([values[:2, 0], slopes[:2, 0]], [torch.tensor([1, 0]), torch.zeros(2)], 1e-7)
    assert curvatures.isfinite().all()
    assert not torch.cat([values[2:], slopes[2:], curvatures[2:]]).any()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: o3.SphericalHarmonics("1o+2o", True), "cannot give 2o"),
        (lambda: o3.SphericalHarmonics(2, True, irreps_in="2x1o"), "one vector"),
        (lambda: o3.SphericalHarmonics([-1], True), "at least 0"),
        (lambda: o3.SphericalHarmonics(2, True, "unit"), "Unknown normalization"),
        (lambda: o3.BesselBasis(8, 0), "cutoff must be positive"),
        (lambda: o3.GaussianBasis(1, 5), "count must be at least 2"),
        (lambda: o3.PolynomialCutoff(5, 1), "p must be at least 2"),
        (lambda: o3.XPLORCutoff(4, 4), "below the cutoff"),
    ],
)
def test_bad_options_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
