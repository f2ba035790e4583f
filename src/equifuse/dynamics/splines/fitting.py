"""B-splines of any smooth function of one number, with as few knots as a measured error allows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from scipy.interpolate import BSpline, make_interp_spline
from torch import Tensor

#: The coefficients that meet in one piece. At float32's accuracy, quintics need a fifth of the knots of cubics, so
#: that a wide table stays in the cache and the slope, a difference of neighbouring rows, keeps more digits.
ORDER = 6
FINEST = 1e-10  # The least tolerance. Beyond it, rounding in float64 hides a table's error.

_FIRST_KNOTS = 33
_MOST_KNOTS = 2000
_ROUNDS = 12
_BATCH_NUMBERS = 1 << 20  # Wide tables are checked in batches. Larger arrays would be fresh memory at every step.
_NARROWEST = 2e-5  # Of the whole range. Narrower pieces close in on a kink, and their slopes would be rounding.
# Where in a piece a quintic is furthest off: its value in the middle, its slope at the quarters or at a free end.
_WORST = np.array([0.001, 0.24, 0.5, 0.76, 0.999])

#: From ``(n, 1)`` float64 numbers to ``(n, columns)`` functions of them, in differentiable PyTorch.
Functions = Callable[[Tensor], Tensor]


class Pieces(NamedTuple):
    """A fitted table. From ``start`` on, ``f(x) = c[0] + Σ_jk (x − start)^j powers[j, k] (c[k + 1] − c[0])``.

    Piece ``p`` has its start and then its powers in ``polynomials[p]``, and ``c`` is ``coefficients[p:]``. B-splines
    sum to 1, so the first needs no polynomial. A slope is then a sum of small differences, which keeps its digits.
    The last ``ORDER - 1`` rows of each smooth stretch hold only coefficients. They count as empty pieces at its end.
    """

    polynomials: Tensor
    coefficients: Tensor

    @property
    def starts(self) -> Tensor:
        return self.polynomials[:, 0]


def fit(functions: Functions, bounds: Sequence[float], tolerance: float, groups: Sequence[int] = (0,)) -> Pieces | None:
    """Splines for functions that are smooth between the rising ``bounds``, or ``None`` if they are too rough.

    ``groups`` holds the first column of each group of functions. A group's error, in values and slopes, is at most
    ``tolerance`` times its size there plus its mean size.
    """
    stretches = fit_stretches(functions, bounds, tolerance, groups)
    return None if stretches is None else as_pieces(stretches)


def fit_stretches(
    functions: Functions,
    bounds: Sequence[float],
    tolerance: float,
    groups: Sequence[int] = (0,),
    first_knots: Sequence[np.ndarray] | None = None,
) -> list[BSpline] | None:
    """One spline between each two bounds. If ``first_knots`` are given and good enough, they are kept."""
    grid = np.linspace(bounds[0], bounds[-1], 4 * _FIRST_KNOTS)
    # As with neighbours in space, the weight of a distance is its square.
    means = np.average(_sizes(*_sample(functions, grid), groups), axis=0, weights=grid**2)
    stretches = []
    for knots in first_knots or _even_knots(bounds):
        if (spline := _refined(functions, knots, tolerance, groups, means)) is None:
            return None
        stretches.append(spline)
    return stretches


def _even_knots(bounds: Sequence[float]) -> list[np.ndarray]:
    """The knots to try first. A short stretch gets few, since narrow pieces magnify float32's rounding in the slope."""
    spacing = (bounds[-1] - bounds[0]) / (_FIRST_KNOTS - 1)
    knots = []
    for start, end in pairwise(bounds):
        pieces = max(round((end - start) / spacing), ORDER)
        knots.append(np.linspace(start, end, pieces + 1))
    return knots


def interpolated(knots: np.ndarray, values: np.ndarray) -> BSpline:
    return make_interp_spline(knots, values, k=ORDER - 1, check_finite=False)


def _refined(
    functions: Functions, knots: np.ndarray, tolerance: float, groups: Sequence[int], means: np.ndarray
) -> BSpline | None:
    """Move and add knots until the spline through them meets the tolerance. Its ``knots`` are those that it meets."""
    for attempt in range(_ROUNDS):
        with torch.no_grad():
            at_knots = functions(torch.from_numpy(knots)[:, None])
        widths = np.diff(knots)
        if widths.min() < _NARROWEST * (knots[-1] - knots[0]) or not at_knots.isfinite().all():
            return None
        spline = interpolated(knots, at_knots.numpy())
        x = (knots[:-1, None] + widths[:, None] * _WORST).ravel()
        batches = np.array_split(x, math.ceil(len(x) * at_knots.shape[1] / _BATCH_NUMBERS))
        errors, sizes = np.concatenate([_measured(spline, functions, batch, groups) for batch in batches], axis=1)
        allowed = tolerance * (sizes + means) + np.finfo(float).tiny
        excess = (errors / allowed).reshape(len(widths), -1).max(axis=1)
        if excess.max() <= 1:
            spline.knots = knots
            return spline
        # An error that happens to vanish is not to be trusted, so a piece counts as at least its neighbours' mean.
        excess = np.convolve(np.pad(excess, 1, mode="edge"), [0.25, 0.5, 0.25], mode="valid").clip(excess)
        aim = 0.7 ** (attempt + 1)
        splits = (excess / aim).clip(0.1) ** (1 / (ORDER - 1))  # The slope's error goes as width⁵.
        needed = np.concatenate([[0], np.cumsum(splits)])
        if not needed[-1] < _MOST_KNOTS:
            return None
        knots = np.interp(np.linspace(0, needed[-1], max(math.ceil(needed[-1]), ORDER) + 1), needed, knots)
        knots[1:-1] = knots[1:-1].astype(np.float32)  # So that the pieces also meet in float32.
    return None


def _measured(spline: BSpline, functions: Functions, x: np.ndarray, groups: Sequence[int]) -> list[np.ndarray]:
    """At each point and for each group, the size of the spline's error, and then that of the functions."""
    values, slopes = _sample(functions, x)
    return [_sizes(spline(x) - values, spline(x, nu=1) - slopes, groups), _sizes(values, slopes, groups)]


def as_pieces(stretches: Sequence[BSpline]) -> Pieces:
    polynomials = np.concatenate([_polynomials(spline) for spline in stretches])
    coefficients = np.concatenate([spline.c for spline in stretches])
    return Pieces(torch.from_numpy(polynomials), torch.from_numpy(np.ascontiguousarray(coefficients)))


def _polynomials(spline: BSpline) -> np.ndarray:
    count = len(spline.c)
    starts = spline.t[ORDER - 1 : count]
    rows = np.arange(len(starts))
    basis = BSpline(spline.t, np.eye(count), ORDER - 1)
    band = rows[:, None], rows[:, None] + np.arange(1, ORDER)
    powers = [basis(starts, nu=j)[band] / math.factorial(j) for j in range(ORDER)]
    polynomials = np.zeros((count, 1 + ORDER * (ORDER - 1)))
    polynomials[: len(starts)] = np.concatenate([starts[:, None], *powers], axis=1)
    polynomials[len(starts) :, 0] = spline.t[-1]
    return polynomials


def _sample(functions: Functions, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The functions' values and slopes."""
    column = torch.from_numpy(x)[:, None]
    values, slopes = torch.autograd.functional.jvp(functions, column, torch.ones_like(column))
    return values.numpy(), slopes.numpy()


def _sizes(values: np.ndarray, slopes: np.ndarray, groups: Sequence[int]) -> np.ndarray:
    """``(points, groups)``: the norm of a group's values and slopes together."""
    return np.sqrt(np.add.reduceat(values * values + slopes * slopes, groups, axis=1))
