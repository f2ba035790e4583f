"""Writes the commands of mixes."""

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
    """If it ``packs``, the weights are first copied into the order in which they are read."""

    def __init__(self, plan: Plan, packs: bool) -> None:
        self.plan, self.tile, self.packs = plan, plan.tile, packs
        self.packed: dict[tuple[View, int], int] = {}

    def add(self, strip: Strip) -> None:
        assert isinstance(strip.op, Mixes)
        plan, tile = self.plan, self.tile
        if self.packs:
            plan.packing_gain += sum(packing_gain(matrix, tile) for _, matrix in strip.op.terms)
        for start, height, count in blocks(strip.copies, tile.vectors, tile):
            terms = [
                Factors(*self._weights(matrix.T, start, height, count), matrix.shape[0], plan.line(x), c)
                for (c, matrix), x in zip(strip.op.terms, strip.args, strict=False)
            ]
            addend = None
            for x in strip.args[len(terms) :]:
                if isinstance(x.op, Shared):
                    addend = plan.matrix(x.op.vector[start:, None])
                else:
                    addend = Matrix(SCRATCH, plan.line(x, start), tile.line, 0)
            multiply(plan, plan.line(strip, start), height, count, tile.vectors, terms, addend, over_rows=False)

    def _weights(self, view: View, start: int, height: int, count: int) -> tuple[Matrix, int]:
        """Some blocks of rows of a matrix, and the distance between them."""
        plan, depth, size = self.plan, view.shape[1], self.tile.itemsize
        if not self.packs:
            source = plan.matrix(view[start:])
            return source, height * source.down
        advance = height * depth * size
        if (view, start) not in self.packed:
            self.packed[view, start] = offset = plan.packed.reserve(count * advance)
            target = Matrix(PACKED, offset, height * size, size)
            plan.prepare_in_turns(pack(target, plan.matrix(view[start:].T), depth, height, count, self.tile))
        return Matrix(PACKED, self.packed[view, start], size, height * size), advance
