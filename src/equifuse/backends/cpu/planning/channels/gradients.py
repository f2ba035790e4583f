"""Writes the commands of weight gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence

from equifuse.backends.cpu.codegen.frames import CACHE_LINE, SCRATCH
from equifuse.backends.cpu.codegen.moves import Bytes, Clear, Copy, Copying
from equifuse.backends.cpu.codegen.packing import PackRows, RowPacking, Scaled
from equifuse.backends.cpu.codegen.panels import (
    HEIGHT,
    Accumulating,
    OuterPacked,
    OuterPanels,
    PackedProduct,
    Panels,
    RowProduct,
    panel_width,
)
from equifuse.backends.cpu.codegen.records import Matrix, Place
from equifuse.backends.cpu.planning.channels.mixes import is_dense, runs
from equifuse.backends.cpu.planning.channels.places import Places
from equifuse.backends.cpu.planning.plan import Command, running_factors
from equifuse.backends.strips import Accumulation, Strip
from equifuse.program.view import View

Terms = Sequence[tuple[float, Strip, Strip]]

_PACKED_BLOCKS = 4  # Packing pays only if each operand meets at least this many blocks of the other.
_PACKED_BYTES = 64 << 10  # Nor does it pay for a gradient smaller than this.
_DEPTH = 256  # Packed rows that are summed at once, so that one block of the left operand fits the first-level cache.
_PANELS_BYTES = 96 << 10  # How much of the right operand is packed at once, to stay in the second-level cache.


def _is_better_transposed(view: View) -> bool:
    """Whether to swap a gradient's axes. The second lies in the lanes, so it should be dense, or else the longer."""
    if is_dense(view, 0) != is_dense(view, 1):
        return is_dense(view, 0)
    return view.shape[0] > view.shape[1]


class GradientPlanner:
    """Adds weight gradients to a plan: ``g[u, v] += Σ_terms c Σ_rows a[row, u] b[row, v]``."""

    def __init__(self, places: Places) -> None:
        self.places, self.plan, self.tile = places, places.plan, places.plan.tile

    def add(self, accumulation: Accumulation) -> None:
        """Write the commands of one gradient. If neither of its axes is dense, it is summed in scratch memory first."""
        plan, itemsize = self.plan, self.tile.itemsize
        view, terms = accumulation.matrix, accumulation.terms
        if _is_better_transposed(view):
            view, terms = view.T, tuple((c, b, a) for c, a, b in terms)
        height, copies = view.shape
        output = sums = self.places.of(view)
        if not is_dense(view, 1):
            pitch = self.places.pitch(copies)
            table = self.places.locator.scratch(0)
            sums = Place(table, plan.scratch.acquire(view, height * pitch), pitch)
            plan.each_tile.append(Command(Clear(), Bytes(SCRATCH, sums.offset, height * pitch)))
        is_reused = height >= _PACKED_BLOCKS * HEIGHT and copies >= _PACKED_BLOCKS * panel_width(self.tile)
        if is_reused and view.size * itemsize >= _PACKED_BYTES:
            together = max(_DEPTH // plan.tile_rows, 1)
            for first in range(0, len(terms), together):
                self._packed(sums, height, copies, terms[first : first + together])
        else:
            self._in_place(sums, height, copies, terms)
        if sums is not output:
            target, source = Matrix(*output, view.strides[1] * itemsize), Matrix(*sums, itemsize)
            plan.each_tile.append(Command(Copy(True, "numbers", located=True), Copying(height, copies, target, source)))
            plan.scratch.release(view)

    def _corner(self, sums: Place, row: int, column: int) -> Place:
        """The part of a gradient that starts at this row and column."""
        return sums._replace(offset=sums.at(row).offset + column * self.tile.itemsize)

    def _in_place(self, sums: Place, height: int, copies: int, terms: Terms) -> None:
        """Add the terms to ``sums``, reading their operands where they lie."""
        factors = running_factors([c for c, _, _ in terms])
        for column, width, panels in runs(copies, panel_width(self.tile)):
            for row, rows, blocks in runs(height, HEIGHT):
                products = [
                    RowProduct(self.places.of(a).at(row), self.places.of(b).at(column), factor)
                    for (_, a, b), factor in zip(terms, factors, strict=True)
                ]
                record = Accumulating(self._corner(sums, row, column), blocks, panels, products)
                self.plan.each_tile.append(Command(OuterPanels(rows, width), record))

    def _packed(self, sums: Place, height: int, copies: int, terms: Terms) -> None:
        """Add the terms to ``sums`` from packed operands: all the left ones, and the right ones a few at a time."""
        plan, full = self.plan, panel_width(self.tile)
        left = [(1.0, a) for _, a, _ in terms]
        right = [(c, b) for c, _, b in terms]
        lefts = {run: self._pack(("left", run), left, *run) for run in runs(height, HEIGHT)}
        panel_bytes = len(terms) * plan.tile_rows * full * self.tile.itemsize
        columns = full * max(_PANELS_BYTES // panel_bytes, 1)
        for start in range(0, copies, columns):
            for first, width, panels in runs(min(columns, copies - start), full):
                b = self._pack("right", right, start + first, width, panels)
                for (row, rows, _), a in lefts.items():
                    record = PackedProduct(self._corner(sums, row, start + first), a, b, len(terms))
                    plan.each_tile.append(Command(OuterPacked(rows, width), record))
                plan.scratch.release("right")
        for run in lefts:
            plan.scratch.release(("left", run))

    def _pack(self, key: object, strips: Sequence[tuple[float, Strip]], first: int, width: int, count: int) -> Panels:
        """Copy ``count`` panels of these strips, from their copy ``first`` on, to the scratch buffer of this key."""
        plan, pitch = self.plan, width * self.tile.itemsize
        lines = math.ceil(len(strips) * plan.tile_rows * pitch / CACHE_LINE)
        advance = (lines | 1) * CACHE_LINE  # An odd number of lines spreads the panels over the cache's sets.
        start = plan.scratch.acquire(key, count * advance)
        terms = [Scaled(self.places.of(x).at(first), c) for c, x in strips]
        plan.each_tile.append(Command(PackRows(width), RowPacking(start, pitch, advance, count, terms)))
        return Panels(start, advance, count)
