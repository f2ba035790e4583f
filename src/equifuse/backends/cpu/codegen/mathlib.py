"""The elementwise primitives on whole vectors, to a few units in the last place. NaN stays NaN."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from equifuse.backends.cpu.codegen.emit import Real, Variable
from equifuse.program.functions import root_floor

_LN2 = math.log(2)
# ln 2 in two parts. The first has nine bits, so its product with any exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058277e-4
_ERF_SLOPE = 2 / math.sqrt(math.pi)
_PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459")


def _info(x: Real) -> np.finfo:
    return np.finfo(f"f{x.f.tile.itemsize}")


def _horner(x: Real, coefficients: Sequence[float]) -> Real:
    total = x.f.constant(coefficients[-1])
    for c in reversed(coefficients[:-1]):
        total = total * x + c
    return total


def _rounder(x: Real) -> float:
    """The number whose addition rounds to an integer, and leaves that integer in the low bits."""
    return 1.5 * 2.0 ** _info(x).nmant


@cache
def _exp_series(bits: int) -> list[float]:
    """``(exp(r) - 1) / r`` to within a unit for ``|r| ≤ ln 2 / 2``. Lower powers stand in for its Taylor tail."""
    terms = 6 if bits == 32 else 11
    taylor = [1 / math.factorial(k + 1) for k in range(terms + 4)]
    tail = Polynomial([0.0] * terms + taylor[terms:]).convert([-_LN2 / 2, _LN2 / 2], Chebyshev)
    series = Polynomial(taylor[:terms]) + tail.truncate(terms).convert(kind=Polynomial)
    return series.coef.astype(float).tolist()


def _reduce_exp(x: Real) -> tuple[Real, Real]:
    """``(s, r)`` with ``exp(x) = 2 s exp(r)``. Halved, the power of two is finite whenever the result is."""
    info = _info(x)
    x = x.clamp((2 - info.maxexp) * _LN2, (info.maxexp + 1) * _LN2)
    offset = _rounder(x) + info.maxexp - 2
    shifted = x * (1 / _LN2) + offset
    n = shifted - offset
    return shifted.as_int().binary("shl", info.nmant).as_real(), x - n * _LN2_HIGH - n * _LN2_LOW


def exp(x: Real) -> Real:
    s, r = _reduce_exp(x)
    return s * _horner(r, [2 * c for c in (1.0, *_exp_series(_info(x).bits))])


def _expm1(x: Real) -> Real:
    """``exp(x) - 1``, for arguments that do not overflow."""
    s, r = _reduce_exp(x)
    s = s * 2.0
    return s * (r * _horner(r, _exp_series(_info(x).bits))) + (s - 1.0)


def tanh(x: Real) -> Real:
    e = _expm1(x.clamp(-20.0, 20.0) * 2.0)
    return e / (e + 2.0)


def log(x: Real) -> Real:
    info, f = _info(x), x.f
    tiny = float(info.tiny)
    normal = x.where("<", tiny, x * 2.0**info.nmant, x)
    # x = 2ⁿ m with m between 1/√2 and √2; then log m = 2 atanh(s).
    exponent = (normal.as_int() - f.constant(math.sqrt(0.5)).as_int()).binary("ashr", info.nmant)
    m = (normal.as_int() - exponent.binary("shl", info.nmant)).as_real()
    n = (exponent + f.constant(_rounder(x)).as_int()).as_real() - _rounder(x)
    n = x.where("<", tiny, n - float(info.nmant), n)
    s = (m - 1.0) / (m + 1.0)
    series = _horner(s * s, [2 / (2 * k + 1) for k in range(5 if info.bits == 32 else 11)])
    y = x.where("<", math.inf, s * series + n * _LN2_LOW + n * _LN2_HIGH, x)
    return x.where(">", 0.0, y, x.where("==", 0.0, -math.inf, math.nan))


def _log1p(x: Real) -> Real:
    """``log(1 + x)`` for ``x ≥ 0``. The second term restores what rounding ``1 + x`` lost."""
    u = x + 1.0
    return log(u) + x.where("<", 1.0, (x - (u - 1.0)) / u, 0.0)


def softplus(x: Real) -> Real:
    return x.where("<", 0.0, 0.0, x) + _log1p(exp(-abs(x)))


def asinh(x: Real) -> Real:
    a, huge = abs(x), 1e18  # Its square is still finite in float32, and 1 is lost beside it in float64.
    square = a * a
    argument = a.where(">", huge, a, a + square / ((square + 1.0).intrinsic("sqrt") + 1.0))
    return (_log1p(argument) + a.where(">", huge, _LN2, 0.0)).intrinsic("copysign", x)


def atan(x: Real) -> Real:
    """Starts from the nearest of 0, π/4 and π/2, and sums a series for the rest, which is at most π/8."""
    a, low, high = abs(x), math.tan(math.pi / 8), math.tan(3 * math.pi / 8)
    t = a.where(">", high, -1.0 / a, a.where(">", low, (a - 1.0) / (a + 1.0), a))
    start = a.where(">", high, math.pi / 2, a.where(">", low, math.pi / 4, 0.0))
    series = _horner(t * t, [(-1) ** k / (2 * k + 1) for k in range(9 if _info(x).bits == 32 else 20)])
    return (t * series + start).intrinsic("copysign", x)


@cache
def _erf_series(limit: float, degree: int) -> list[float]:
    """The smooth ``h`` of ``-log(erfc(a)) = a (2 / √π + a h)``, as a polynomial in ``2 a / limit - 1``."""

    def smooth(t: float) -> float:
        a = (t + 1) * limit / 2
        return (-(math.log1p(-math.erf(a)) if a < 0.5 else math.log(math.erfc(a))) / a - _ERF_SLOPE) / a

    nodes = np.polynomial.chebyshev.chebpts1(4 * degree)
    fit = np.polynomial.chebyshev.chebfit(nodes, [smooth(t) for t in nodes], degree, w=nodes + 1)
    return np.polynomial.chebyshev.cheb2poly(fit).tolist()


def erf(x: Real) -> Real:
    limit, degree = (4.0, 12) if _info(x).bits == 32 else (6.0, 32)  # Past the limit, erf rounds to 1.
    a = abs(x).clamp(0.0, limit)
    h = _horner(a * (2 / limit) - 1.0, _erf_series(limit, degree))
    return _expm1(-a * (a * h + _ERF_SLOPE)).intrinsic("copysign", x)


@cache
def _pi_parts(bits: int) -> list[float]:
    """π as a sum. All parts but the last have only this many bits, so that their small multiples are exact."""
    parts, rest = [], _PI
    for _ in range(4):
        unit = Fraction(2) ** (math.frexp(rest)[1] - bits)
        parts.append(round(rest / unit) * unit)
        rest -= parts[-1]
    return [float(part) for part in (*parts, rest)]


def _wave(x: Real, name: str, phase: float) -> Real:
    """``sin(x + phase π)``, which is ``(-1)ⁿ sin(r)`` for the ``r = x - (n - phase) π`` that is nearest to zero."""
    info = _info(x)
    bits = info.nmant // 2
    shifted = x * (1 / math.pi) + phase + _rounder(x)
    turns, r = shifted - _rounder(x) - phase, x
    for part in _pi_parts(bits):
        r = r - turns * part
    taylor = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7 if info.bits == 32 else 11)]
    sign = shifted.as_int().binary("shl", info.bits - 1)
    near = (r * _horner(r * r, taylor)).as_int().binary("xor", sign).as_real()

    # Further out the multiples are not exact, and the C library reduces the argument, one lane at a time.
    limit, y = 2.0 ** (bits + 1), Variable(near)
    with x.f.when(abs(x).any_above(limit)):
        y.set(abs(x).where(">", limit, x.intrinsic(name), near))
    return y.get()


def root(x: Real) -> Real:
    info = _info(x)
    return x.where("<", root_floor(float(info.tiny), float(info.eps)), 0.0, x).intrinsic("sqrt")


FUNCTIONS: dict[str, Callable[..., Real]] = {
    "exp": exp,
    "log": log,
    "sigmoid": lambda x: 1.0 / (exp(-x) + 1.0),
    "tanh": tanh,
    "softplus": softplus,
    "asinh": asinh,
    "atan": atan,
    "erf": erf,
    "sin": lambda x: _wave(x, "sin", 0.0),
    "cos": lambda x: _wave(x, "cos", 0.5),
    "absolute": abs,
    "reciprocal": lambda x: 1.0 / x,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "inverse": lambda x: x.where("==", 0.0, 0.0, 1.0 / x),
    "root": root,
    "where": lambda condition, positive, otherwise: condition.where("<=", 0.0, otherwise, positive),
}
