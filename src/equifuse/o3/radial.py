"""Functions of a length: bases for a radial network to read, and cutoffs that take it smoothly to zero."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import nn

from equifuse.block import Block
from equifuse.program import functions as f
from equifuse.program import value as v
from equifuse.program.view import View
from equifuse.tracing.options import check_count, check_flag, check_positive
from equifuse.tracing.scalars import ScalarLayout, Scalars
from equifuse.tracing.tracer import parameter, trace

Numbers = Scalars | View | float

# Below this, sin(t) / t is its Taylor series, since the derivatives of the quotient would cancel.
_SERIES_LIMIT = 0.5
_SINC_SERIES = [(-1) ** k / math.factorial(2 * k + 1) for k in range(8)]


def constants(numbers: Iterable[float]) -> Scalars:
    """Numbers that are part of the program, and so exact in every dtype."""
    return Scalars.concat([Scalars(v.fill(number)) for number in numbers])


def power(x: Scalars, exponent: Numbers) -> Scalars:
    """``x ** exponent``. Unless the exponent is a whole number from 1, the result is 0 where ``x ≤ 0``."""
    if isinstance(exponent, int | float) and exponent >= 1 and exponent == int(exponent):
        return x ** int(exponent)
    logarithm = Scalars(f.log(f.where(x.value, x.value, 1)))
    return Scalars(f.where(x.value, f.exp((logarithm * exponent).value), 0))


def bessel(r: Scalars, frequencies: Numbers) -> Scalars:
    """``sin(f r) / r`` for each frequency ``f``. It is smooth at ``r = 0``, where it is ``f``."""
    t = (r * frequencies).value
    excess = f.absolute(t) - _SERIES_LIMIT
    small, large = f.where(excess, 0, t), f.where(excess, t, 1)
    series = v.fill(0.0)
    for coefficient in reversed(_SINC_SERIES):
        series = series * (small * small) + coefficient
    return Scalars(f.where(excess, f.sin(large) * f.reciprocal(large), series)) * frequencies


def gaussian(r: Scalars, centres: Numbers, coefficient: Numbers) -> Scalars:
    """``exp(coefficient (r − c)²)`` for each centre ``c``."""
    return ((r - centres) ** 2 * coefficient).apply("exp")


def polynomial_cutoff(x: Scalars, p: float) -> Scalars:
    """The equation of :class:`PolynomialCutoff`, where ``x`` is the length over the cutoff."""
    return polynomial(_at_most(x, 1), p)


def polynomial(x: Scalars, p: float) -> Scalars:
    """:func:`polynomial_cutoff`, but continued past the cutoff."""
    return 1 - power(x, p) * ((p + 1) * (p + 2) / 2 - x * (p * (p + 2) - x * (p * (p + 1) / 2)))


def cosine_cutoff(x: Scalars) -> Scalars:
    """The equation of :class:`CosineCutoff`, where ``x`` is the length over the cutoff."""
    return Scalars(f.sin(((1 - _at_most(x, 1)) * (math.pi / 2)).value)) ** 2


def xplor_cutoff(r: Scalars, start: float, cutoff: float) -> Scalars:
    """The equation of :class:`XPLORCutoff`."""
    return xplor(_at_most(r, cutoff), start, cutoff)


def xplor(r: Scalars, start: float, cutoff: float) -> Scalars:
    """:func:`xplor_cutoff`, but continued past the cutoff."""
    s = (cutoff - r) * (cutoff + r) / (cutoff**2 - start**2)
    return Scalars(f.where((r - start).value, (s * s * (3 - 2 * s)).value, 1))


def radial_network(layers: Iterable[nn.Module], x: Scalars) -> Scalars:
    """The layers of a network of invariants, one after another."""
    for layer in layers:
        x = trace(layer, x)
    return x


def _at_most(x: Scalars, limit: float) -> Scalars:
    return Scalars(f.where(limit - x.value, x.value, limit))


class _Radial(Block):
    """A function of lengths ``(..., 1)``."""

    def __init__(self, cutoff: float) -> None:
        super().__init__(lengths=ScalarLayout(1))
        self.cutoff = check_positive("cutoff", cutoff)

    def extra_repr(self) -> str:
        return f"cutoff={self.cutoff}"


class _Basis(_Radial):
    """``out_features`` functions, which differ in one number each. If those are trained, they are ``weight``."""

    def __init__(self, count: int, cutoff: float, trainable: bool) -> None:
        super().__init__(cutoff)
        self.out_features, self.trainable = count, check_flag("trainable", trainable)
        if trainable:
            self.weight = nn.Parameter(torch.tensor(self._initial()))

    def _initial(self) -> list[float]:
        raise NotImplementedError

    def _numbers(self) -> Scalars | View:
        return parameter(self, "weight", (self.out_features,)) if self.trainable else constants(self._initial())

    def reset_parameters(self) -> None:
        for weight in self.parameters():
            weight.detach().copy_(weight.new_tensor(self._initial()))

    def extra_repr(self) -> str:
        return f"{self.out_features}, cutoff={self.cutoff}"


class BesselBasis(_Basis):
    """``√(2 / cutoff) sin(f_n r) / r``, with the frequencies ``f_n = n π / cutoff`` for ``n`` from 1 to ``count``."""

    def __init__(self, count: int, cutoff: float, *, trainable: bool = False) -> None:
        super().__init__(check_count("count", count), cutoff, trainable)

    def _initial(self) -> list[float]:
        return [(n + 1) * math.pi / self.cutoff for n in range(self.out_features)]

    def trace(self, lengths: Scalars) -> Scalars:
        return bessel(lengths, self._numbers()) * math.sqrt(2 / self.cutoff)


class GaussianBasis(_Basis):
    """``exp(−(r − c_n)² / 2σ²)``, with ``count`` centres ``c_n`` from 0 to ``cutoff``, which lie ``σ`` apart."""

    def __init__(self, count: int, cutoff: float, *, trainable: bool = False) -> None:
        super().__init__(check_count("count", count, least=2), cutoff, trainable)

    @property
    def spacing(self) -> float:
        """The distance between neighbouring centres at the start, which is also each Gaussian's ``σ``."""
        return self.cutoff / (self.out_features - 1)

    def _initial(self) -> list[float]:
        return [n * self.spacing for n in range(self.out_features)]

    def trace(self, lengths: Scalars) -> Scalars:
        return gaussian(lengths, self._numbers(), -0.5 / self.spacing**2)


class PolynomialCutoff(_Radial):
    """``1 − (p + 1)(p + 2)/2 xᵖ + p (p + 2) xᵖ⁺¹ − p (p + 1)/2 xᵖ⁺²`` for ``x = r / cutoff`` below 1, and then 0.

    Its first two derivatives are continuous. The exponent ``p`` is at least 2.
    """

    def __init__(self, cutoff: float, p: float = 6) -> None:
        super().__init__(cutoff)
        self.p = check_positive("p", p)
        if p < 2:
            raise ValueError(f"p must be at least 2, but got {p}.")

    def trace(self, lengths: Scalars) -> Scalars:
        return polynomial_cutoff(lengths / self.cutoff, self.p)


class CosineCutoff(_Radial):
    """``(1 + cos(π r / cutoff)) / 2`` below the cutoff, and then 0. Its first derivative is continuous."""

    def trace(self, lengths: Scalars) -> Scalars:
        return cosine_cutoff(lengths / self.cutoff)


class XPLORCutoff(_Radial):
    """1 up to ``start``, then ``s² (3 − 2s)`` with ``s = (cutoff² − r²) / (cutoff² − start²)``, and 0 past the cutoff.

    Its first derivative is continuous.
    """

    def __init__(self, cutoff: float, start: float) -> None:
        super().__init__(cutoff)
        if not 0 <= start < cutoff:
            raise ValueError(f"start must be at least 0 and below the cutoff {cutoff}, but got {start}.")
        self.start = float(start)

    def trace(self, lengths: Scalars) -> Scalars:
        return xplor_cutoff(lengths, self.start, self.cutoff)
