"""Features as functions on the sphere, which a nonlinearity changes point by point."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise

import numpy as np
import torch
from torch import nn

from equifuse.block import Block
from equifuse.o3.clebsch_gordan import wigner_3j
from equifuse.o3.features import Features, Layout
from equifuse.o3.irreps import Irreps, IrrepsLike, as_irreps
from equifuse.o3.weights import spans, split_weights
from equifuse.program import value as v
from equifuse.program.activations import ACTIVATIONS, Activation
from equifuse.program.value import Value
from equifuse.program.view import View
from equifuse.tracing.features import SymmetryError
from equifuse.tracing.options import check_choice, check_count

Resolution = tuple[int, int]  # Latitudes, longitudes.

MOST_POINTS = 1024  # Each point is code of its own, so a finer grid would take many minutes to build.


def on_grid(x: Features, resolution: Resolution, function: Callable[[Value], Value]) -> Features:
    """Sample each channel on the sphere, apply a function to those values, and expand the result in harmonics again.

    The function gets one copy for each channel and one component for each point.
    """
    harmonics, areas = _grid(len(x.blocks) - 1, *resolution)
    sampling = []
    for degree, table in enumerate(harmonics):
        sampling += [(point, degree, m, c) for point, m, c in _nonzero_entries(table)]
    values = function(v.project(sampling, x.blocks, len(areas)))
    terms = []
    for (ir, _), table in zip(x.terms, harmonics, strict=True):
        integral = [(m, 0, point, c * areas[point]) for point, m, c in _nonzero_entries(table)]
        terms.append((ir, v.project(integral, [values], ir.dim)))
    return Features.from_terms(terms)


def grid_network(x: Features, resolution: Resolution, matrices: Sequence[View], activation: Activation) -> Features:
    """The equation of :class:`GridMLP`, with two or more matrices ``(in, out)``."""
    first, *inner, last = matrices

    def network(values: Value) -> Value:
        for matrix in inner:
            values = v.mix(matrix, activation(values))
        return activation(values)

    # The outer matrices commute with sampling, and there are fewer coefficients than points.
    y = on_grid(_mixed(x, first), resolution, network)
    return _mixed(y, last)


class _OnGrid(Block):
    def __init__(self, irreps: IrrepsLike, activation: str, resolution: Resolution | None) -> None:
        irreps = as_irreps(irreps)
        super().__init__(x=Layout(irreps))
        self.irreps_in = self.irreps_out = irreps
        self.resolution = checked_resolution(irreps, resolution)
        self.activation = check_choice("activation", activation, ACTIVATIONS)

    def extra_repr(self) -> str:
        return f"{self.irreps_in}, {self.activation}, resolution={self.resolution}"


class GridActivation(_OnGrid):
    """``y_lm = ∫ Y_lm φ(Σ x_l'm' Y_l'm')`` for each channel, with orthonormal harmonics ``Y``.

    The integral is a sum over a grid, so the layer is equivariant only as far as that sum is accurate.

    Args:
        irreps: one term for each degree from 0, such as ``"8x0e+8x1o+8x2e"``.
        resolution: the numbers of latitudes and of longitudes. The default integrates ``φ(t) = t²`` exactly.
    """

    def __init__(self, irreps: IrrepsLike, activation: str = "silu", *, resolution: Resolution | None = None) -> None:
        super().__init__(irreps, activation, resolution)

    def trace(self, x: Features) -> Features:
        return on_grid(x, self.resolution, ACTIVATIONS[self.activation])


class GridMLP(_OnGrid):
    """:class:`GridActivation`, with a dense network of all channels at each point: eSEN's grid feed-forward.

    ``hidden`` lists the widths of the hidden layers. The network has no biases.
    """

    def __init__(
        self,
        irreps: IrrepsLike,
        hidden: Sequence[int],
        activation: str = "silu",
        *,
        resolution: Resolution | None = None,
    ) -> None:
        super().__init__(irreps, activation, resolution)
        if not len(hidden):
            raise ValueError("GridMLP needs at least one hidden layer. Without any, it would be an o3.Linear.")
        channels = check_count("The number of channels", self.irreps_in[0].mul)
        widths = [channels, *(check_count("A hidden width", width) for width in hidden), channels]
        self.shapes = list(pairwise(widths))
        self.weight = nn.Parameter(torch.empty(sum(u * w for u, w in self.shapes)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for (inputs, _), span in zip(self.shapes, spans(self.shapes), strict=True):
            nn.init.normal_(self.weight.detach()[span], std=inputs**-0.5)

    def trace(self, x: Features) -> Features:
        matrices = [weights.view for weights in split_weights(self, "weight", None, self.shapes)]
        return grid_network(x, self.resolution, matrices, ACTIVATIONS[self.activation])


def checked_resolution(irreps: Irreps, resolution: Sequence[int] | None) -> Resolution:
    """The resolution or its default, if the irreps are functions on the sphere and the grid can hold them."""
    lmax = len(irreps) - 1
    if lmax < 0 or irreps != Irreps([(irreps[0].mul, ir) for _, ir in Irreps.spherical_harmonics(lmax)]):
        raise SymmetryError(
            "A function on the sphere has one term for each degree from 0, with the parity of the harmonics and one "
            f"multiplicity, such as 8x0e+8x1o+8x2e, but got {irreps}. Map to that with o3.Linear."
        )
    if resolution is None:
        resolution = 3 * lmax + 1, 3 * lmax + 1
    if not isinstance(resolution, Sequence) or len(resolution) != 2:
        raise TypeError(f"resolution is a pair of numbers, of latitudes and of longitudes, but got {resolution!r}.")
    latitudes, longitudes = (check_count(f"At degree {lmax}, each resolution", n, 2 * lmax + 1) for n in resolution)
    if latitudes * longitudes > MOST_POINTS:
        raise ValueError(f"A grid has at most {MOST_POINTS} points, but got {latitudes} × {longitudes}.")
    return latitudes, longitudes


def _mixed(x: Features, matrix: View) -> Features:
    return Features.from_terms([(ir, v.mix(matrix, block)) for ir, block in x.terms])


def _nonzero_entries(table: np.ndarray) -> list[tuple[int, int, float]]:
    return [(point, m, float(c)) for (point, m), c in np.ndenumerate(table) if abs(c) > 1e-14]


@cache
def _grid(lmax: int, latitudes: int, longitudes: int) -> tuple[list[np.ndarray], list[float]]:
    """The orthonormal harmonics of each degree, as ``(points, 2l + 1)``, and the area that each point stands for.

    The points are those of e3nn's ``ToS2Grid``: equally spaced in both angles, about the polar axis y.
    """
    polar = (np.arange(latitudes) + 0.5) * np.pi / latitudes
    azimuth = np.arange(longitudes) * 2 * np.pi / longitudes
    beta, alpha = (angles.ravel() for angles in np.meshgrid(polar, azimuth, indexing="ij"))
    direction = np.stack([np.sin(beta) * np.sin(alpha), np.cos(beta), np.sin(beta) * np.cos(alpha)], axis=1)

    unit = [np.ones((len(direction), 1))]
    for n in range(lmax):
        coupled = np.einsum("pi,pj,ijk->pk", unit[n], direction, wigner_3j(n, 1, n + 1))
        unit.append(coupled / wigner_3j(n, 1, n + 1)[n, 1, n + 1])
    harmonics = [table * math.sqrt(table.shape[1] / (4 * np.pi)) for table in unit]

    # Fejér's first rule, which integrates polynomials in cos β below the degree `latitudes` exactly.
    k = np.arange(1, latitudes // 2 + 1)
    weights = (1 - 2 * (np.cos(2 * np.outer(beta, k)) / (4 * k**2 - 1)).sum(axis=1)) * 2 / latitudes
    return harmonics, (weights * 2 * np.pi / longitudes).tolist()
