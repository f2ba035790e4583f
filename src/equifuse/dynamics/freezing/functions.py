"""A potential's radial values as functions that can be called, in float64, to fit tables to them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from equifuse.block import Block
from equifuse.dynamics.freezing.radial import Radial
from equifuse.dynamics.freezing.recording import Gather, Store
from equifuse.dynamics.freezing.replay import Replay, Weights
from equifuse.dynamics.splines.fitting import Functions
from equifuse.program import value as v
from equifuse.program.builtin import Builtin
from equifuse.program.value import Value
from equifuse.runtime.choice import backend
from equifuse.tracing.indices import RowSpecies, Species
from equifuse.tracing.scalars import ScalarLayout, Scalars
from equifuse.tracing.symbols import Returned
from equifuse.tracing.tape import Apply

_GRID = 1024  # The points among which a switch is first seen to change its sign.
_FINER_GRID = np.linspace(0, 1, 128)
_APART = 1e-6  # Of the range. Zeros that lie closer together, or closer to an end, count as one.
_STENCIL = 2e-3 * np.arange(-6, 7)  # Of the range.


class RadialFunctions(Block):
    """Some radial values side by side, from a length and the species of the edge's source and target."""

    def __init__(self, radial: Radial, values: Sequence[Value], weights: Weights) -> None:
        count = len(radial.recording.potential.numbers)
        super().__init__(length=ScalarLayout(1), source=Species(count), target=Species(count))
        self.radial, self.values, self.weights = radial, tuple(values), weights

    def trace(self, length: Scalars, source: RowSpecies, target: RowSpecies) -> Scalars:
        recording = self.radial.recording
        ends = {recording.source: source.position, recording.target: target.position}
        blocks = _OnOneEdge(self.radial, self.weights, length.value, ends).values(self.values)
        return Scalars(v.concat([v.components(x, [k]) for x in blocks for k in range(x.dim)]))

    def of_pair(self, source: int, target: int) -> Functions:
        def functions(lengths: Tensor) -> Tensor:
            with backend("torch"):  # A few calls do not pay for a kernel.
                return self.forward(lengths, torch.full((len(lengths),), source), torch.full((len(lengths),), target))

        return functions


class _OnOneEdge(Replay):
    """Each row is an edge that knows both species. What was computed on an atom is computed for that ``end``."""

    def __init__(
        self, radial: Radial, weights: Weights, length: Value, ends: dict[int, int], end: int | None = None
    ) -> None:
        super().__init__(radial.recording, weights, self._given)
        self.radial, self.length, self.ends, self.end = radial, length, ends, end
        self.at = {index: _OnOneEdge(radial, weights, length, ends, index) for index in ends} if end is None else {}

    def _given(self, x: Value) -> Value | None:
        if (factor := self.radial.squared_length(x)) is not None:
            return self.length * self.length * factor
        return self.at[x.op.index].values(x.args)[0] if isinstance(x.op, Gather) else None

    def rebuilt(self, x: Value, operands: list[Value]) -> Value:
        return operands[0] if isinstance(x.op, Store) else super().rebuilt(x, operands)

    def added(self, recorded: int) -> int:
        if recorded == self.recording.species and self.end is not None:
            return self.ends[self.end]
        match self.recording.symbols[recorded].origin:
            case Returned(Apply(Builtin.LOOKUP, (int(table), int(index)))):
                return self.at[index].position(table)
            case Returned(Apply(Builtin.PAIR, (int(first), int(second)), counts)):
                return self.symbols.integers(
                    Builtin.PAIR, (self.position(first), self.position(second)), "nodes", *counts
                )
        return super().added(recorded)


def zeros(switches: Functions, start: float, end: float) -> np.ndarray:
    """The lengths between ``start`` and ``end`` at which any of these functions changes its sign, in rising order."""
    grid = np.linspace(start, end, _GRID)
    is_positive = _sampled(switches, grid) > 0
    cells, columns = np.nonzero(is_positive[:-1] != is_positive[1:])
    low, high, each = grid[cells], grid[cells + 1], np.arange(len(cells))
    for _ in range(4 if len(cells) else 0):
        grids = low[:, None] + (high - low)[:, None] * _FINER_GRID
        is_positive = _sampled(switches, grids)[each, :, columns] > 0
        after = (is_positive != is_positive[:, :1]).argmax(axis=1).clip(min=1)
        low, high = grids[each, after - 1], grids[each, after]
    found, least = np.sort(low), _APART * (end - start)
    return found[(np.diff(found, prepend=start) > least) & (found < end - least)]


def kinks(functions: Functions, groups: Sequence[int], candidates: np.ndarray, extent: float) -> list[float]:
    """The candidates at which a group of functions is not smooth. A switch to a series, for one, leaves no kink.

    Across a kink, a sixth difference is far larger than on its smoother side.
    """
    if not len(candidates):
        return []
    values = _sampled(functions, candidates[:, None] + extent * _STENCIL)

    def sizes(x: np.ndarray) -> np.ndarray:
        return np.add.reduceat(np.abs(x), groups, axis=-1)

    differences = sizes(np.diff(values, n=6, axis=1))
    smooth = np.minimum(differences[:, 0], differences[:, -1])
    rounding = 1e-13 * sizes(values).max(axis=1)
    return candidates[(differences[:, 2:5].max(axis=1) > 10 * smooth + rounding).any(axis=1)].tolist()


def _sampled(functions: Functions, x: np.ndarray) -> np.ndarray:
    with torch.no_grad():
        return functions(torch.from_numpy(x.reshape(-1, 1))).numpy().reshape(*x.shape, -1)
