import numpy as np
import pytest
import torch

from equifuse.dynamics.splines import fitting


def evaluate(pieces, x):
    """Values and slopes, by the formula in the docstring of Pieces."""
    piece = torch.bucketize(x, pieces.starts[1:].contiguous(), right=True)
    offsets, j = (x - pieces.starts[piece])[:, None], torch.arange(fitting.ORDER)
    c = pieces.coefficients[piece[:, None] + j]
    coefficients = pieces.polynomials[piece, 1:].view(len(x), fitting.ORDER, -1) @ (c[:, 1:] - c[:, :1])
    coefficients[:, 0] += c[:, 0]
    powers = offsets**j, j * offsets ** (j - 1).clamp(min=0)
    return [torch.einsum("nj,njc->nc", p, coefficients) for p in powers]


@pytest.mark.parametrize("tolerance", [1e-4, 1e-7, 1e-10])
def test_values_and_slopes_meet_the_tolerance_between_the_measured_points(tolerance):
    def functions(x):
        return torch.cat([torch.sin(7 * x), 1 / x, (3.3 - x).clamp(min=0) ** 2], dim=1)

    x = 0.5 + 5.5 * torch.rand(5000, dtype=torch.float64)
    values, slopes = evaluate(fitting.fit(functions, [0.5, 3.3, 6.0], tolerance), x)
    expected = torch.stack([7 * torch.cos(7 * x), -(x**-2), -2 * (3.3 - x).clamp(min=0)], dim=1)
    assert (values - functions(x[:, None])).abs().max() < 20 * tolerance
    assert tolerance < (slopes - expected).abs().max() < 20 * tolerance


def test_a_small_group_is_not_hidden_by_a_large_one():
    def functions(x):
        return torch.cat([1e6 * x, torch.sin(7 * x)], dim=1)

    x = 0.5 + 5.5 * torch.rand(500, dtype=torch.float64)
    values, _ = evaluate(fitting.fit(functions, [0.5, 6.0], 1e-7, groups=[0, 1]), x)
    assert (values[:, 1] - torch.sin(7 * x)).abs().max() < 1e-6


@pytest.mark.parametrize("function", [lambda x: (x - 2.1).abs(), lambda x: (x - 2.1).log(), lambda x: (1e4 * x).sin()])
def test_a_rough_function_gets_no_table(function):
    assert fitting.fit(function, [0.5, 6.0], 1e-6) is None


def test_a_short_stretch_between_kinks_gets_few_knots():
    bounds = [0.0, 0.1, 0.2, 3.0]
    stretches = fitting.fit_stretches(torch.sin, bounds, 1e-6)
    assert min(np.diff(spline.knots).min() for spline in stretches) > 0.01
