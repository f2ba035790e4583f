"""The layout of the buffer into which each call scales and copies the weights."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from equifuse.backends.strips import elements
from equifuse.backends.triton import tuning
from equifuse.backends.triton.plan import Pack
from equifuse.backends.triton.tables import ArrayBuilder, padded
from equifuse.backends.triton.tasks import Lines
from equifuse.program.view import View

_NO_ARGUMENT = -1


class Packing:
    """Lays out the packed buffer. Its methods add matrices, and return their offsets.

    Each packed number is a scale times an element of an argument, or the scale alone.
    """

    def __init__(self, constants: dict[float | View, Lines]) -> None:
        self.arguments, self.elements, self.scales = (
            ArrayBuilder(np.int64),
            ArrayBuilder(np.int64),
            ArrayBuilder(np.float64),
        )
        self.offsets: dict[object, int] = {}
        for source in constants:
            if isinstance(source, View):
                self._add(source.argument, elements(source), 1.0)
            else:
                self._add(_NO_ARGUMENT, [0], source)
        self.constants = self.scales.size

    def tiles(self, terms: tuple[tuple[float, View], ...], side: int) -> int:
        """The stacked and scaled matrices, cut into padded columns of this width, each stored row after row."""
        if (terms, side) not in self.offsets:
            parts = [np.broadcast_arrays(matrix.argument - _NO_ARGUMENT, elements(matrix), c) for c, matrix in terms]
            stacked = (padded(np.concatenate(arrays), tuning.DEPTH, side) for arrays in zip(*parts, strict=True))
            argument, element, scale = (x.reshape(len(x), -1, side).swapaxes(0, 1) for x in stacked)
            self.offsets[terms, side] = self._add_aligned(argument + _NO_ARGUMENT, element, scale)
        return self.offsets[terms, side]

    def matrix(self, scale: float, matrix: View) -> int:
        """A scaled matrix, row after row."""
        if (scale, matrix) not in self.offsets:
            self.offsets[scale, matrix] = self._add_aligned(matrix.argument, elements(matrix), scale)
        return self.offsets[scale, matrix]

    def finish(self, integers: ArrayBuilder, numbers: ArrayBuilder) -> Pack:
        positions, numbered = np.unique(self.arguments.array(), return_inverse=True)  # The zero line has no argument.
        starts = integers.add(numbered - 1, self.elements.array()), numbers.add(self.scales.array())
        return Pack(*starts, self.scales.size, positions[1:].tolist(), self.constants)

    def _add_aligned(self, argument: ArrayLike, element: ArrayLike, scale: ArrayLike) -> int:
        self._add(_NO_ARGUMENT, np.zeros(-self.scales.size % tuning.DEPTH), 0.0)
        return self._add(argument, element, scale)

    def _add(self, argument: ArrayLike, element: ArrayLike, scale: ArrayLike) -> int:
        argument, element, scale = np.broadcast_arrays(argument, element, scale)
        self.arguments.add(argument)
        self.elements.add(element)
        return self.scales.add(scale)
