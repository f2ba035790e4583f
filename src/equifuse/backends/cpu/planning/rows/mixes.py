"""Writes the commands of *mixes*: the products of a strip with a matrix of weights."""

from __future__ import annotations

from equifuse.backends.cpu.codegen.frames import PACKED, SCRATCH
from equifuse.backends.cpu.codegen.matmul import Factors, blocks
from equifuse.backends.cpu.codegen.records import Matrix
from equifuse.backends.cpu.planning.packing import pack, packing_gain
from equifuse.backends.cpu.planning.plan import Plan
from equifuse.backends.cpu.planning.rows.products import multiply
from equifuse.backends.strips import Mixes, Strip
from equifuse.program.ops import Shared
from equifuse.program.view import View


class MixPlanner:
    """Adds mixes to a plan. If it ``packs``, the weights are first copied into the order in which they are read."""

    def __init__(self, plan: Plan, packs: bool) -> None:
        self.plan, self.tile, self.packs = plan, plan.tile, packs
        self.packed: dict[tuple[View, int], int] = {}  # The offset of the packed rows of a view, from a start on.

    def add(self, strip: Strip) -> None:
        """Write the commands of a sum of mixes, and of its addend if it has one."""
        assert isinstance(strip.op, Mixes)
        plan, tile = self.plan, self.tile
        if self.packs:
            plan.packing_gain += sum(packing_gain(matrix, tile) for _, matrix in strip.op.terms)
        for start, height, count in blocks(strip.copies, tile.vectors, tile):
            terms = []
            for (c, matrix), x in zip(strip.op.terms, strip.args, strict=False):
                weights, advance = self._weights(matrix.T, start, height, count)
                terms.append(Factors(weights, advance, matrix.shape[0], plan.line(x), c))
            has_addend = len(strip.args) > len(terms)
            addend = self._addend(strip.args[-1], start) if has_addend else None
            multiply(plan, plan.line(strip, start), height, count, tile.vectors, terms, addend, over_rows=False)

    def _addend(self, x: Strip, start: int) -> Matrix:
        """Where a bias, or another strip, lies from its copy ``start`` on."""
        if isinstance(x.op, Shared):
            return self.plan.matrix(x.op.vector[start:, None])
        return Matrix(SCRATCH, self.plan.line(x, start), self.tile.line, 0)

    def _weights(self, view: View, start: int, height: int, count: int) -> tuple[Matrix, int]:
        """Where ``count`` blocks of ``height`` rows lie, from row ``start`` on, and the bytes from one to the next."""
        plan, depth, size = self.plan, view.shape[1], self.tile.itemsize
        if not self.packs:
            source = plan.matrix(view[start:])
            return source, height * source.down
        advance = height * depth * size
        if (view, start) not in self.packed:
            self.packed[view, start] = plan.packed.reserve(count * advance)
            target = Matrix(PACKED, self.packed[view, start], height * size, size)
            plan.prepare_in_turns(pack(target, plan.matrix(view[start:].T), depth, height, count, self.tile))
        return Matrix(PACKED, self.packed[view, start], size, height * size), advance
