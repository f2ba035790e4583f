"""Whether rounding noise decides a model's results on perfect crystals, where symmetry makes whole terms vanish."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from equifuse.o3.clebsch_gordan import wigner_3j
from equifuse.o3.features import Layout as IrrepsLayout
from equifuse.o3.harmonics import SphericalHarmonics
from equifuse.o3.irreps import Irrep, Irreps
from equifuse.runtime.choice import backend
from equifuse.testing.groups import normal
from equifuse.testing.kinds import Descriptions, declared_inputs
from equifuse.tracing.features import Layout
from equifuse.tracing.indices import EdgeIndex, Index, Species
from equifuse.tracing.scalars import ScalarLayout

#: Rounding gives a sound model errors of some 1e-4. One that follows the noise has 1e-2 or more.
TOLERANCE = 2e-3

_FCC = [[0, 0, 0], [0, 0.5, 0.5], [0.5, 0, 0.5], [0.5, 0.5, 0]]
# The edge of the cubic cell in Å, the shift of the second lattice along its diagonal, and that lattice's species.
_CRYSTALS = {"diamond": (5.431, 0.25, 0), "rock salt": (5.64, 0.5, 1)}
_CUTOFF = 4.2  # Å. Two shells of neighbours in both.
_DISTANCE = 100.0  # Å, along each axis.
_RATTLE = 0.1  # Å.
_ROUNDINGS: tuple[Callable[[Tensor], Tensor], ...] = (lambda r: r.float().double(), lambda r: r.round(decimals=8))


class Noise(NamedTuple):
    """How far rounding the positions moves one output's ``"values"`` or ``"forces"``, relative to their usual size."""

    error: float
    output: int | str
    quantity: str
    crystal: str


def crystal_error(function: Callable[..., Any], inputs: Descriptions = None, *, seed: int = 0) -> float:
    """How far rounding the positions of a perfect crystal moves a model's results, or the forces that they give.

    The crystals are diamond and rock salt, turned and put 100 Å from the origin. Their positions are rounded to
    float32, and to eight decimals. The error is relative to the results and forces of a crystal rattled by 0.1 Å.
    A sound model stays below 2e-3. A module runs in its own dtype, on a copy in evaluation mode.

    Args:
        inputs: the layout or irreps of each argument, if the module does not say: one, a list, or a dict for keyword
            arguments. A single ``1o`` on edges gets the edges' vectors, and an index gets the crystal's graph. Other
            features get sums of harmonics, as a network's first layer would.
        seed: decides the turn and those sums.
    """
    return max((noise.error for noise in noises(function, inputs, seed)), default=0.0)


def noises(function: Callable[..., Any], inputs: Descriptions = None, seed: int = 0) -> Iterator[Noise]:
    """The parts of :func:`crystal_error`, output by output. Each output's forces are taken only when asked for."""
    stated = declared_inputs(function) if inputs is None else inputs
    if not isinstance(stated, Mapping):
        stated = dict(enumerate(stated if isinstance(stated, list) else [stated]))
    layouts = {key: _layout(x) for key, x in stated.items()}
    like = torch.empty(0, dtype=torch.float64)
    if isinstance(function, nn.Module):
        function = copy.deepcopy(function).eval().requires_grad_(False)
        like = next((x for x in function.parameters() if x.is_floating_point()), like)
    for name in _CRYSTALS:
        crystal = _Crystal(name, seed)
        exact, generator = crystal.positions, torch.Generator().manual_seed(seed)
        placings = [exact + _RATTLE * normal(generator, *exact.shape), exact]
        placings += [rounding(exact) for rounding in _ROUNDINGS]
        rattled, perfect, *rounded = (_Run(function, layouts, crystal, r, like) for r in placings)
        for key, usual in rattled.results.items():
            moves = [run.results[key] - perfect.results[key] for run in rounded]
            yield Noise(_relative(moves, _largest(usual)), key, "values", name)
            # The floor, per Å, is for an output whose squares sum to a constant, so that all its forces are rounding.
            size = _largest(rattled.forces(key)) + 1e-3 * float(usual.detach().square().sum()) / len(exact)
            yield Noise(_relative([run.forces(key) for run in rounded], size), key, "forces", name)


def is_supported(layout: Layout) -> bool:
    """Whether a crystal has something to give an input with this layout."""
    if isinstance(layout, Index):
        return (layout.rows, layout.into) in (("nodes", "graphs"), ("edges", "edges"))
    return isinstance(layout, IrrepsLayout | ScalarLayout | Species | EdgeIndex)


def _layout(stated: Any) -> Layout | None:
    if stated is None:
        return None
    if isinstance(stated, int):
        return ScalarLayout(stated)
    if isinstance(stated, str) or hasattr(stated, "num_irreps"):
        return IrrepsLayout(stated)
    if not isinstance(stated, Layout) or not is_supported(stated):
        raise TypeError(f"A crystal gives O(3) features, scalars, species and the indices of its graph, not {stated}.")
    return stated.closed((1,))


def _largest(x: Tensor) -> float:
    return float(x.detach().abs().nan_to_num(math.inf, math.inf).max()) if x.numel() else 0.0


def _relative(errors: Sequence[Tensor], size: float) -> float:
    error = max(map(_largest, errors))
    if error == 0:
        return 0.0
    return error / size if 0 < size < math.inf else math.inf


class _Crystal:
    """One cubic cell of eight atoms, with its periodic edges."""

    def __init__(self, name: str, seed: int) -> None:
        edge, shift, second = _CRYSTALS[name]
        spin = normal(torch.Generator().manual_seed(seed), 3, 3)
        cell, fcc = edge * torch.matrix_exp(spin - spin.T), spin.new_tensor(_FCC)
        self.positions = torch.cat([fcc, fcc + shift]) @ cell + _DISTANCE
        self.species = torch.tensor([0] * 4 + [second] * 4)
        self.seed = seed
        images = spin.new_tensor(list(product((-1, 0, 1), repeat=3))) @ cell
        lengths = (self.positions[None, :, None] - self.positions[:, None, None] + images).norm(dim=-1)
        is_edge = (lengths > 0) & (lengths < _CUTOFF)
        source, target, image = is_edge.nonzero().T
        self.edges, self.offsets = torch.stack([source, target]), images[image]
        numbers = is_edge.flatten().cumsum(0).view(is_edge.shape) - 1
        self.reverse = numbers[target, source, len(images) - 1 - image]

    def vectors(self, positions: Tensor) -> Tensor:
        return positions[self.edges[1]] - positions[self.edges[0]] + self.offsets

    def tensor(self, layout: Layout, vectors: Tensor) -> Tensor:
        """What an input with this layout gets."""
        if isinstance(layout, EdgeIndex):
            return self.edges
        if isinstance(layout, Index):
            return self.reverse if layout.rows == "edges" else torch.zeros_like(self.species)
        if isinstance(layout, Species):
            return (self.species[self.edges[0]] if layout.rows == "edges" else self.species) % layout.count
        irreps = layout.irreps if isinstance(layout, IrrepsLayout) else Irreps([(layout.argument.size, "0e")])
        if layout.rows == "edges" and irreps == Irreps("1o"):
            return vectors
        terms = self._terms(irreps, vectors, layout.rows == "edges")
        if getattr(layout, "ir_mul", False):
            terms = [term.mT for term in terms]
        rows = len(vectors) if layout.rows == "edges" else len(self.species)
        features = torch.cat([vectors.new_zeros(rows, 0), *(term.flatten(1) for term in terms)], 1)
        return features.mean(0, keepdim=True) if layout.rows == "graphs" else features

    def _terms(self, irreps: Irreps, vectors: Tensor, on_edges: bool) -> list[Tensor]:
        """For each term, ``(rows, copies, components)``: harmonics times radial functions, summed at each atom."""
        generator, lengths = torch.Generator().manual_seed(self.seed), vectors.norm(dim=1, keepdim=True)
        degrees = range(max([1, *(ir.l for _, ir in irreps)]) + 1)
        with backend("torch"):
            harmonics = SphericalHarmonics(list(degrees), True, "component")(vectors)
        by_degree = harmonics.split([2 * degree + 1 for degree in degrees], 1)

        def natural(copies: int, degree: int, on_edges: bool) -> Tensor:
            phases = 2 * normal(generator, 2, copies)[self.species[self.edges[0]]]
            messages = torch.cos(lengths + phases)[..., None] * by_degree[degree][:, None]
            if on_edges:
                return messages
            return messages.new_zeros(len(self.species), *messages.shape[1:]).index_add(0, self.edges[1], messages) / 4

        def term(copies: int, ir: Irrep) -> Tensor:
            if ir.p == (-1) ** ir.l:
                return natural(copies, ir.l, on_edges)
            # No harmonic has this parity, so it comes from a product with an atom's own vectors.
            other = natural(copies, ir.l, on_edges) if ir.l else term(copies, Irrep("1e"))
            arrows = natural(copies, 1, False)[self.edges[0] if on_edges else slice(None)]
            table = vectors.new_tensor(wigner_3j(1, max(ir.l, 1), ir.l).tolist())
            return torch.einsum("rui,ruj,ijk->ruk", arrows, other, table)

        return [term(copies, ir) for copies, ir in irreps]


class _Run:
    """A model's results for one placing of a crystal's atoms."""

    def __init__(
        self,
        function: Callable[..., Any],
        layouts: Mapping[Any, Layout | None],
        crystal: _Crystal,
        positions: Tensor,
        like: Tensor,
    ) -> None:
        def argument(layout: Layout) -> Tensor:
            x = crystal.tensor(layout, vectors)
            return x.to(like) if x.is_floating_point() else x.to(like.device)

        self.positions = positions.clone().requires_grad_()
        with torch.enable_grad():
            vectors = crystal.vectors(self.positions)
            given = {key: layout and argument(layout) for key, layout in layouts.items()}
            is_by_name = any(isinstance(key, str) for key in given)
            result = function(**given) if is_by_name else function(*given.values())
        if not isinstance(result, Mapping):
            result = dict(enumerate(result if isinstance(result, tuple | list) else [result]))
        self.results = {key: y for key, y in result.items() if isinstance(y, Tensor) and y.is_floating_point()}

    def forces(self, key: int | str) -> Tensor:
        """The forces from the sum of an output's squares. That is invariant, so a perfect crystal has none."""
        y = self.results[key]
        if not y.requires_grad:
            return torch.zeros_like(self.positions)
        (gradient,) = torch.autograd.grad(y, self.positions, 2 * y.detach(), retain_graph=True, materialize_grads=True)
        return -gradient
