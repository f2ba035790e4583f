"""The layout of the partial sums of weight gradients, and which of them feed each element of an output."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from equifuse.backends.strips import elements
from equifuse.backends.triton import tuning
from equifuse.backends.triton.plan import Reduce
from equifuse.backends.triton.tables import NOTHING, ArrayBuilder, Integers, by_target, round_up
from equifuse.program.program import Program
from equifuse.program.view import View


class Reduction:
    """Lays out the partial sums. ``library_sums`` is the size of all that :meth:`library_matrix` will be given."""

    def __init__(self, library_sums: int) -> None:
        self.library_sums, self.library_used, self.block_sums = library_sums, 0, 0
        self.feeds: dict[int, list[tuple[Integers, Integers]]] = defaultdict(list)

    def library_matrix(self, matrix: View) -> int:
        """The offset of a gradient that cuBLAS sums over all rows."""
        self._feed(matrix, self.library_used, matrix.shape[1])
        self.library_used += matrix.size
        return self.library_used - matrix.size

    def tile(self, matrix: View, side: int) -> None:
        """The next square of each block's sums holds this part of a gradient."""
        self._feed(matrix, self.library_sums + self.block_sums, side)
        self.block_sums += side * side

    def finish(self, program: Program, integers: ArrayBuilder) -> Reduce:
        """Each block of an output lists, for each element, the partial sums that feed it."""
        sizes = {i: y.size for i, y in enumerate(program.results, len(program.arguments)) if y.size and not y.per_row}
        heads = []
        for number, (position, size) in enumerate(sizes.items()):
            targets, sources = map(np.concatenate, zip((NOTHING, NOTHING), *self.feeds[position], strict=True))
            table = by_target(targets, sources, round_up(size, tuning.BLOCK), -1)
            for start in range(0, size, tuning.BLOCK):
                block = table[:, start : start + tuning.BLOCK]
                block = block[(block >= 0).any(1)]
                heads.append((number, start, size, len(block), integers.add(block)))
        return Reduce(integers.add(heads), len(heads), list(sizes), self.library_sums, self.block_sums)

    def _feed(self, matrix: View, start: int, pitch: int) -> None:
        sums = View(0, matrix.shape, (pitch, 1), start)
        self.feeds[matrix.argument].append((elements(matrix).ravel(), elements(sums).ravel()))
