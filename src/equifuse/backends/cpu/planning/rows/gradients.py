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
from equifuse.backends.cpu.target import rounded_up
from equifuse.backends.strips import Accumulation, Strip
from equifuse.program.view import View


class GradientPlanner:
    """Adds weight gradients to a plan: :meth:`reserve` for each, then :meth:`finish`, then :meth:`add` for each."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.tile = plan, plan.tile
        self.totals: dict[View, list[int]] = {}  # For a wide gradient, where the sums of each panel lie.
        self.vector_totals: dict[View, int] = {}  # For a narrow one, where its vectors of sums lie.
        self.additions: dict[View, list[Command]] = defaultdict(list)  # From the sums to the output.

    def reserve(self, accumulation: Accumulation) -> None:
        """Reserve scratch memory for the sums of a weight gradient, unless its matrix already has some."""
        accumulation = self._oriented(accumulation)
        view, dots = accumulation.matrix, self._dots(accumulation)
        if dots and view not in self.vector_totals:
            self._reserve_vectors(view, dots)
        elif not dots and view not in self.totals:
            self._reserve_panels(view)

    def _reserve_vectors(self, view: View, dots: Dots) -> None:
        height, width = _padded(view, dots)
        size = self.tile.target.vector_bytes
        self.vector_totals[view] = self.plan.scratch.reserve(height * width * size)
        sums = Matrix(SCRATCH, self.vector_totals[view], width * size, size)
        record = Copying(view.shape[0], view.shape[1], self.plan.matrix(view), sums)
        self.additions[view].append(Command(Copy(add=True, elements="sums"), record))

    def _reserve_panels(self, view: View) -> None:
        plan, tile = self.plan, self.tile
        height, width = view.shape
        self.totals[view] = []
        for first, vectors in self._panels(width):
            pitch = vectors * tile.target.vector_bytes
            columns = min(tile.rows, width - first)
            sums = Matrix(SCRATCH, plan.scratch.reserve(height * pitch), pitch, tile.itemsize)
            self.totals[view].append(sums.offset)
            self.additions[view] += self._add(plan.matrix(view[:, first:]), sums, height, columns)

    def buffers(self, accumulation: Accumulation) -> list[Hashable]:
        """The keys of the scratch buffers that :meth:`add` will acquire. The caller releases them."""
        accumulation = self._oriented(accumulation)
        if self._dots(accumulation):
            return []
        return [(b, "transposed") for _, _, b in accumulation.terms]

    def finish(self, sizes: Sequence[int]) -> None:
        """Add the sums to the outputs, which have these sizes. One thread adds all of an output whose views overlap."""
        after = self.plan.after
        for output in dict.fromkeys(view.argument for view in self.additions):
            views = [view for view in self.additions if view.argument == output]
            commands = [command for view in views for command in self.additions[view]]
            first_turn = len(after)
            may_share = are_disjoint(views, sizes[output])
            for command in commands:
                command.turn = len(after) if may_share else first_turn
                after.append(command)

    def add(self, accumulation: Accumulation) -> None:
        """Write the commands that add one tile's rows to the sums."""
        plan, tile = self.plan, self.tile
        accumulation = self._oriented(accumulation)
        view = accumulation.matrix
        if dots := self._dots(accumulation):
            products = [LineProduct(plan.line(a), plan.line(b), c) for c, a, b in accumulation.terms]
            plan.each_tile.append(Command(dots, LaneSums(self.vector_totals[view], *_padded(view, dots), products)))
            return
        transposed = {b: self._transpose(b) for _, _, b in accumulation.terms}
        for (first, vectors), sums in zip(self._panels(view.shape[1]), self.totals[view], strict=True):
            pitch = vectors * tile.target.vector_bytes
            for start, height, count in blocks(view.shape[0], vectors, tile):
                terms = []
                for c, a, b in accumulation.terms:
                    lines = Matrix(SCRATCH, plan.line(a, start), tile.line, tile.itemsize)
                    terms.append(Factors(lines, height * tile.line, tile.rows, transposed[b] + first * tile.line, c))
                y = sums + start * pitch
                multiply(plan, y, height, count, vectors, terms, Matrix(SCRATCH, y, pitch, 0), over_rows=True)

    def _dots(self, accumulation: Accumulation) -> Dots | None:
        """The routine that keeps a vector for each sum, or ``None`` if transposing should take fewer cycles."""
        tile, view, terms = self.tile, accumulation.matrix, len(accumulation.terms)
        routine = Dots(1, 8) if view.shape[0] == 1 else Dots(tile.target.registers // 8, 4)
        in_lanes = math.prod(_padded(view, routine)) * (0.65 * terms * tile.vectors + 2.5)  # Loading a sum costs too.
        vectors = math.ceil(view.shape[1] / tile.lanes)
        # Fewer than eight sums in flight wait for each other, and transposing a vector costs as much as eight more.
        transposed = terms * (max(view.shape[0] * vectors, 8) + 8 * vectors) * tile.rows / 2
        return routine if in_lanes < transposed else None

    def _oriented(self, accumulation: Accumulation) -> Accumulation:
        """A weight gradient, transposed if that wastes fewer lanes. Its second axis will lie in the lanes."""
        view, lanes = accumulation.matrix, self.tile.lanes

        def price(view: View) -> tuple[float, int]:
            """The cost with the view's second axis in the lanes, and then that axis's stride, to break a tie."""
            height = view.shape[0] + 4  # Transposing costs about four rows.
            vectors = math.ceil(view.shape[1] / lanes)
            penalty = 1 if view.strides[1] == 1 else 1.05  # A dense axis is added to the output faster.
            return height * vectors * penalty, view.strides[1]

        if view.shape[0] == 1 or (view.shape[1] > 1 and price(view) <= price(view.T)):
            return accumulation
        return Accumulation(view.T, tuple((c, b, a) for c, a, b in accumulation.terms))

    def _panels(self, copies: int) -> list[tuple[int, int]]:
        """The first copy, and the width in vectors, of each panel of a transposed strip."""
        tile, panels = self.tile, []
        for first in range(0, copies, tile.rows):
            vectors_left = math.ceil((copies - first) / tile.lanes)
            panels.append((first, min(tile.vectors, vectors_left)))
        return panels

    def _transpose(self, strip: Strip) -> int:
        """Where the strip lies transposed. The first request adds the commands that transpose it."""
        plan, tile, key = self.plan, self.tile, (strip, "transposed")
        if key in plan.scratch.live:
            return plan.scratch.live[key]
        panels = self._panels(strip.copies)
        padded_copies = sum(vectors for _, vectors in panels) * tile.lanes
        start = plan.scratch.acquire(key, padded_copies * tile.line)
        for first, vectors in panels:
            record = Transposition(plan.line(strip, first), start + first * tile.line)
            plan.each_tile.append(Command(Transpose(vectors), record))
        return start

    def _add(self, target: Matrix, source: Matrix, height: int, width: int) -> list[Command]:
        """The commands that add one matrix to another: by whole vectors where both are dense, else number by number."""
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
    """The shape of the view in whole blocks of the routine."""
    height, width = view.shape
    return rounded_up(height, routine.height), rounded_up(width, routine.width)
