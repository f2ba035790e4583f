"""The generated elementwise functions against NumPy and SciPy in extended precision, over the whole range."""

import math

import numpy as np
import pytest
import scipy.special
import torch

from equifuse.backends import cpu
from equifuse.program import functions as f
from equifuse.program.program import Argument, Program, Rows

ORACLES = {
    "exp": np.exp,
    "log": np.log,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "softplus": lambda x: np.logaddexp(x, 0),
    "asinh": np.arcsinh,
    "atan": np.arctan,
    "erf": lambda x: scipy.special.erf(x.astype(float)),
    "sin": np.sin,
    "cos": np.cos,
    "absolute": np.abs,
    "reciprocal": lambda x: 1 / x,
    "sqrt": np.sqrt,
    "inverse": lambda x: np.where(x == 0, 0, 1 / x),
}


def run(name, x):
    argument = Argument((1,), ((1, 1),))
    program = Program((argument,), (Rows((1,), (getattr(f, name)(*argument.read(0)),)),))
    column = torch.from_numpy(x)[:, None]
    return cpu.kernel_for(program, column.dtype)([column])[0].numpy()[:, 0]


def test_every_primitive_has_an_oracle():
    assert {*ORACLES, "root"} == set(f.DERIVATIVES)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ORACLES)
def test_accuracy_and_special_values(name, dtype):
    info = np.finfo(dtype)
    sizes = [np.geomspace(float(info.tiny) / 64, float(info.max) / 2, 4000), np.linspace(0, 8, 4000)]
    sizes += [np.linspace(8, 1.01 * math.log(info.max), 4000), [np.inf, np.nan, 1.0, info.max]]
    x = np.concatenate([sign * np.asarray(size) for size in sizes for sign in (1, -1)]).astype(dtype)
    with np.errstate(all="ignore"):
        expected = ORACLES[name](x.astype(np.longdouble)).astype(dtype)
    np.testing.assert_allclose(run(name, x), expected, rtol=8 * info.eps, atol=4 * info.tiny)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_waves_keep_their_digits_beside_their_zeros(name, dtype):
    quarters = np.concatenate([np.arange(6000), np.geomspace(6000, 2**30, 4000).round()])
    x = (quarters * (np.pi / 2)).astype(dtype)
    expected = ORACLES[name](x.astype(np.longdouble)).astype(dtype)
    np.testing.assert_allclose(run(name, x), expected, rtol=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("dtype", "lost", "kept"), [(np.float32, 1e-32, 1e-30), (np.float64, 1e-293, 1e-291)])
def test_root_is_zero_where_squares_lose_digits(dtype, lost, kept):
    x = np.array([0, lost, kept, 4, np.inf, np.nan], dtype=dtype)
    np.testing.assert_array_equal(run("root", x), [0, 0, *np.sqrt(x[2:])])
