"""The elementwise primitives in Triton, from operations that its interpreter has too, so that both run one code."""

# Triton reads annotations as its own types, and infers those that are left out.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def _log1p(x):
    # Dividing by the rounded argument cancels its rounding error.
    rounded = 1 + x
    return tl.where(rounded == 1, x, tl.log(rounded) * (x / (rounded - 1)))


@triton.jit
def exp(x):
    return tl.exp(x)


@triton.jit
def log(x):
    return tl.log(x)


@triton.jit
def sigmoid(x):
    return 1 / (1 + tl.exp(-x))


@triton.jit
def tanh(x):
    z = -2 * tl.where(tl.abs(x) > 20, 20, tl.abs(x))
    e = tl.exp(z)
    expm1 = tl.where(e == 1, z, tl.where(z < -1, e - 1, (e - 1) * (z / tl.log(e))))
    return tl.where(x < 0, expm1, -expm1) / (2 + expm1)


@triton.jit
def softplus(x):
    return tl.where(x > 0, x, 0) + _log1p(tl.exp(-tl.abs(x)))


@triton.jit
def asinh(x):
    a = tl.abs(x)
    y = tl.where(a > 1e9, tl.log(a) + 0.6931471805599453, _log1p(a + a * a / (1 + sqrt(1 + a * a))))
    return tl.where(x < 0, -y, y)


@triton.jit
def atan(x):
    # Halving the angle twice leaves a tangent below 0.2, where twelve terms of the series reach double precision.
    a = tl.abs(x)
    t = tl.where(a > 1, 1 / a, a)
    t = t / (1 + sqrt(1 + t * t))
    t = t / (1 + sqrt(1 + t * t))
    one, series = tl.full((), 1, x.dtype), tl.full((), 0, x.dtype)
    for k in tl.static_range(12):
        series = one / (23 - 2 * k) - t * t * series
    y = tl.where(a > 1, tl.full((), 1.5707963267948966, x.dtype) - 4 * t * series, 4 * t * series)
    return tl.where(x < 0, -y, y)


@triton.jit
def erf(x):
    return tl.erf(x)


@triton.jit
def sin(x):
    return tl.sin(x)


@triton.jit
def cos(x):
    return tl.cos(x)


@triton.jit
def absolute(x):
    return tl.abs(x)


@triton.jit
def reciprocal(x):
    return 1 / x


@triton.jit
def sqrt(x):
    return tl.sqrt(x)


@triton.jit
def inverse(x):
    return tl.where(x == 0, 0, 1 / x)


@triton.jit
def root(x, floor: tl.constexpr):
    return tl.where(x < tl.full((), floor, x.dtype), 0, sqrt(x))


@triton.jit
def where(condition, positive, otherwise):
    return tl.where(condition <= 0, otherwise, positive)
