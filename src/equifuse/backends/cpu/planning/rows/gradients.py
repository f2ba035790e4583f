"""Writes the commands of weight gradients.

These sum over rows, which lie in the lanes. For a wide matrix, one operand is first transposed into panels whose lanes
are copies. A narrow one keeps a vector for each sum instead. The sums go to the output when all rows are done.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

from equifuse.backends.cpu.codegen.dots import Dots, LaneSums
from equifuse.backends.cpu.codegen.frames import SCRATCH
from equifuse.backends.cpu.codegen.matmul import Factors, blocks
from equifuse.backends.cpu.codegen.moves import Copy, Copying, Transpose, Transposition
from equifuse.backends.cpu.codegen.records import Matrix
from equifuse.backends.cpu.codegen.terms import LineProduct
from equifuse.backends.cpu.planning.plan import Command, Plan
from equifuse.backends.cpu.planning.rows.products import multiply
from equifuse.backends.cpu.planning.sums import are_disjoint
from equifuse.backends.strips import Accumulation, Strip
from equifuse.program.view import View


class GradientPlanner:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.tile = plan, plan.tile
        self.totals: dict[View, list[int]] = {}
        self.vector_totals: dict[View, int] = {}
        self.additions: dict[View, list[Command]] = defaultdict(list)  # From the sums to the output.

    def prepare(self, accumulation: Accumulation) -> list[Hashable]:
        """Reserve the sums of a weight gradient. Returns the keys of the scratch buffers that it will use."""
        plan, tile, accumulation = self.plan, self.tile, self._oriented(accumulation)
        view = accumulation.matrix
        if dots := self._dots(accumulation):
            if view not in self.vector_totals:
                (height, width), size = _padded(view, dots), tile.target.vector_bytes
                self.vector_totals[view] = start = plan.scratch.reserve(height * width * size)
                record = Copying(
                    view.shape[0], view.shape[1], plan.matrix(view), Matrix(SCRATCH, start, width * size, size)
                )
                self.additions[view].append(Command(Copy(add=True, elements="sums"), record))
            return []
        if view not in self.totals:
            self.totals[view] = []
            for first, vectors in self._panels(view.shape[1]):
                pitch, columns = vectors * tile.target.vector_bytes, min(tile.rows, view.shape[1] - first)
                sums = Matrix(SCRATCH, plan.scratch.reserve(view.shape[0] * pitch), pitch, tile.itemsize)
                self.totals[view].append(sums.offset)
                self.additions[view] += self._add(plan.matrix(view[:, first:]), sums, view.shape[0], columns)
        return [(b, "transposed") for _, _, b in accumulation.terms]

    def finish(self, sizes: Sequence[int]) -> None:
        """Add the sums to the outputs, which have these sizes. One thread adds all of an output whose views overlap."""
        after = self.plan.after
        for output in dict.fromkeys(view.argument for view in self.additions):
            views = [view for view in self.additions if view.argument == output]
            first, may_share = len(after), are_disjoint(views, sizes[output])
            for command in (command for view in views for command in self.additions[view]):
                command.turn = len(after) if may_share else first
                after.append(command)

    def add(self, accumulation: Accumulation) -> None:
        plan, tile, accumulation = self.plan, self.tile, self._oriented(accumulation)
        view, square = accumulation.matrix, tile.rows * tile.line
        if dots := self._dots(accumulation):
            products = [LineProduct(plan.line(a), plan.line(b), c) for c, a, b in accumulation.terms]
            plan.each_tile.append(Command(dots, LaneSums(self.vector_totals[view], *_padded(view, dots), products)))
            return
        transposed = {b: self._transpose(b) for _, _, b in accumulation.terms}
        for panel, ((_, vectors), sums) in enumerate(zip(self._panels(view.shape[1]), self.totals[view], strict=True)):
            pitch = vectors * tile.target.vector_bytes
            for start, height, count in blocks(view.shape[0], vectors, tile):
                terms = []
                for c, a, b in accumulation.terms:
                    lines = Matrix(SCRATCH, plan.line(a, start), tile.line, tile.itemsize)
                    terms.append(Factors(lines, height * tile.line, tile.rows, transposed[b] + panel * square, c))
                y = sums + start * pitch
                multiply(plan, y, height, count, vectors, terms, Matrix(SCRATCH, y, pitch, 0), over_rows=True)

    def _dots(self, accumulation: Accumulation) -> Dots | None:
        """The routine that keeps a vector for each sum, where that should take fewer cycles."""
        tile, view, terms = self.tile, accumulation.matrix, len(accumulation.terms)
        routine = Dots(1, 8) if view.shape[0] == 1 else Dots(tile.target.registers // 8, 4)
        in_lanes = math.prod(_padded(view, routine)) * (0.65 * terms * tile.vectors + 2.5)  # Loading a sum costs too.
        vectors = -(-view.shape[1] // tile.lanes)
        # Fewer than eight sums in flight wait for each other, and transposing a vector costs as much as eight more.
        transposed = terms * (max(view.shape[0] * vectors, 8) + 8 * vectors) * tile.rows / 2
        return routine if in_lanes < transposed else None

    def _oriented(self, accumulation: Accumulation) -> Accumulation:
        """A weight gradient, transposed if that wastes fewer lanes. Its second axis will lie in the lanes."""
        view, lanes = accumulation.matrix, self.tile.lanes

        def price(view: View) -> tuple[float, int]:
            """Transposing costs about four rows. A close race goes to the dense axis, which is added up faster."""
            height, vectors = view.shape[0], -(-view.shape[1] // lanes)
            penalty = 1 if view.strides[1] == 1 else 1.05
            return (height + 4) * vectors * penalty, view.strides[1]

        if view.shape[0] == 1 or (view.shape[1] > 1 and price(view) <= price(view.T)):
            return accumulation
        return Accumulation(view.T, tuple((c, b, a) for c, a, b in accumulation.terms))

    def _panels(self, copies: int) -> list[tuple[int, int]]:
        """The first copy, and the width in vectors, of each panel of a transposed strip."""
        tile = self.tile
        return [(first, min(tile.vectors, -(-(copies - first) // tile.lanes))) for first in range(0, copies, tile.rows)]

    def _transpose(self, strip: Strip) -> int:
        plan, tile, panels = self.plan, self.tile, self._panels(strip.copies)
        fresh = (strip, "transposed") not in plan.scratch.live
        start = plan.scratch.acquire(
            (strip, "transposed"), sum(vectors for _, vectors in panels) * tile.lanes * tile.line
        )
        for first, vectors in panels if fresh else ():
            plan.each_tile.append(
                Command(Transpose(vectors), Transposition(plan.line(strip, first), start + first * tile.line))
            )
        return start

    def _add(self, target: Matrix, source: Matrix, height: int, width: int) -> list[Command]:
        """Whole vectors where both sides are dense, and single numbers for the rest."""
        size, vector = self.tile.itemsize, self.tile.target.vector_bytes
        whole = width // self.tile.lanes if target.across == source.across == size else 0
        done = whole * self.tile.lanes
        commands = []
        if whole:
            record = Copying(height, whole, target._replace(across=vector), source._replace(across=vector))
            commands.append(Command(Copy(add=True, elements="vectors"), record))
        if done < width:
            target, source = (side._replace(offset=side.offset + done * size) for side in (target, source))
            commands.append(Command(Copy(add=True, elements="numbers"), Copying(height, width - done, target, source)))
        return commands


def _padded(view: View, routine: Dots) -> tuple[int, int]:
    height, width = view.shape
    return height + -height % routine.height, width + -width % routine.width
