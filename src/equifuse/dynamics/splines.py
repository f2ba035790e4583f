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
_NARROWEST = 2e-5  # Of the whole range. Narrower pieces close in on a kink, and their slopes would be rounding.
# Where in a piece a quintic is furthest off: its value in the middle, its slope at the quarters or at a free end.
_WORST = np.array([0.001, 0.24, 0.5, 0.76, 0.999])

#: From ``(n, 1)`` float64 numbers to groups of functions of them, each ``(n, width)``.
Functions = Callable[[Tensor], tuple[Tensor, ...]]


class Pieces(NamedTuple):
    """From ``starts[p]`` on, ``f(x) = c[0] + Σ_jk (x − starts[p])^j powers[p, j, k] (c[k + 1] − c[0])``.

    ``c`` is a group's ``coefficients`` from ``rows[p]`` on. B-splines sum to 1, so the first needs no polynomial, and
    a slope is then a sum of small differences, not a small difference of sums.
    """

    starts: Tensor
    powers: Tensor
    rows: Tensor
    coefficients: tuple[Tensor, ...]

    @property
    def polynomials(self) -> Tensor:
        """Each piece's start, and then its powers."""
        return torch.cat([self.starts[:, None].to(self.powers.dtype), self.powers.flatten(1)], dim=1)

    def to(self, dtype: torch.dtype) -> Pieces:
        return self._replace(powers=self.powers.to(dtype), coefficients=tuple(c.to(dtype) for c in self.coefficients))


def joined(parts: Sequence[Pieces]) -> Pieces:
    rows, total = [], 0
    for part in parts:
        rows.append(part.rows + total)
        total += len(part.coefficients[0])
    coefficients = tuple(map(torch.cat, zip(*(part.coefficients for part in parts), strict=True)))
    starts, powers = torch.cat([part.starts for part in parts]), torch.cat([part.powers for part in parts])
    return Pieces(starts, powers, torch.cat(rows), coefficients)


def tangents(functions: Functions, x: Tensor) -> Pieces:
    """One piece for each number, with the exact value and slope there."""
    values, slopes = _with_slopes(functions, x)
    powers = torch.zeros(len(x), ORDER, ORDER - 1, dtype=x.dtype)
    powers[:, 1, 0] = 1
    interleaved = [torch.stack([y, y + slope], dim=1).flatten(0, 1) for y, slope in zip(values, slopes, strict=True)]
    # The last piece reads ORDER rows too.
    coefficients = tuple(torch.nn.functional.pad(c, (0, 0, 0, ORDER - 2)) for c in interleaved)
    return Pieces(x, powers, 2 * torch.arange(len(x)), coefficients)


def fit(functions: Functions, bounds: Sequence[float], tolerance: float) -> Pieces | None:
    """Splines for functions that are smooth between the ascending ``bounds``, or ``None`` if they are too rough.

    The error of each group, in values and slopes, is at most ``tolerance`` times its size there plus its mean size.
    """
    grid = np.linspace(bounds[0], bounds[-1], 4 * _FIRST_KNOTS)
    # As with neighbours in space, the weight of a distance is its square.
    means = np.average(_sizes(*_sample(functions, grid)), axis=1, weights=grid**2)
    parts = []
    for start, end in pairwise(bounds):
        if (part := _fit_smooth(functions, start, end, tolerance, means)) is None:
            return None
        parts.append(part)
    return joined(parts)


def _fit_smooth(functions: Functions, start: float, end: float, tolerance: float, means: np.ndarray) -> Pieces | None:
    knots = np.linspace(start, end, _FIRST_KNOTS)
    for attempt in range(_ROUNDS):
        with torch.no_grad():
            groups = functions(torch.from_numpy(knots)[:, None])
        widths = np.diff(knots)
        if widths.min() < _NARROWEST * (end - start) or not all(y.isfinite().all() for y in groups):
            return None
        splines = [make_interp_spline(knots, y.numpy(), k=ORDER - 1) for y in groups]
        x = (knots[:-1, None] + widths[:, None] * _WORST).ravel()
        values, slopes = _sample(functions, x)
        errors = _sizes(
            [spline(x) - y for spline, y in zip(splines, values, strict=True)],
            [spline(x, nu=1) - y for spline, y in zip(splines, slopes, strict=True)],
        )
        allowed = tolerance * (_sizes(values, slopes) + means[:, None]) + np.finfo(float).tiny
        excess = (errors / allowed).max(axis=0).reshape(-1, len(_WORST)).max(axis=1)
        if excess.max() <= 1:
            return _pieces(splines)
        # The slope's error goes as width⁵. Aim lower at each attempt, and never trust an error that happens to vanish.
        excess = np.convolve(np.pad(excess, 1, mode="edge"), [0.25, 0.5, 0.25], mode="valid").clip(excess)
        needed = np.concatenate([[0], np.cumsum((excess / 0.7 ** (attempt + 1)).clip(0.1) ** (1 / (ORDER - 1)))])
        if not needed[-1] < _MOST_KNOTS:
            return None
        knots = np.interp(np.linspace(0, needed[-1], max(math.ceil(needed[-1]), ORDER) + 1), needed, knots)
        knots[1:-1] = knots[1:-1].astype(np.float32)  # So that the pieces also meet in float32.
    return None


def _pieces(splines: Sequence[BSpline]) -> Pieces:
    knots, count = splines[0].t, len(splines[0].c)
    starts = knots[ORDER - 1 : count]
    rows = np.arange(len(starts))
    basis = BSpline(knots, np.eye(count), ORDER - 1)
    band = rows[:, None], rows[:, None] + np.arange(1, ORDER)
    powers = np.stack([basis(starts, nu=j)[band] / math.factorial(j) for j in range(ORDER)], axis=1)
    coefficients = tuple(torch.tensor(np.ascontiguousarray(spline.c)) for spline in splines)
    return Pieces(torch.tensor(starts), torch.tensor(powers), torch.tensor(rows), coefficients)


def _with_slopes(functions: Functions, x: Tensor) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    return torch.autograd.functional.jvp(functions, x[:, None], torch.ones_like(x)[:, None])


def _sample(functions: Functions, x: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
    values, slopes = _with_slopes(functions, torch.from_numpy(x))
    return [y.numpy() for y in values], [y.numpy() for y in slopes]


def _sizes(values: Sequence[np.ndarray], slopes: Sequence[np.ndarray]) -> np.ndarray:
    """``(groups, points)``: the norm of a group's values and slopes together."""
    norms = [[np.linalg.norm(y, axis=1) for y in groups] for groups in (values, slopes)]
    return np.hypot(*np.array(norms))
