"""Writes the steps that follow indices, for both planners, and sizes their extras for a call."""

from __future__ import annotations

import math
from collections.abc import Sequence

from equifuse.backends.cpu.codegen.driver import SCRATCH
from equifuse.backends.cpu.codegen.indices import (
    BUFFER_ALIGNMENT,
    NONE,
    Check,
    Cut,
    Cutting,
    Locate,
    Location,
    MergeSum,
    Own,
    Sort,
    Sorting,
    StartSum,
    WithExtra,
)
from equifuse.backends.cpu.planning.plan import Plan, Step
from equifuse.program.ops import Mix
from equifuse.program.program import Program, Total
from equifuse.program.view import Choice

_SORTED_WIDTH = 64  # Rows of fewer numbers cost less to visit in any order than to sort.
_OWNED_ROWS = 8  # With fewer target rows for each part, their shares would be too unequal.


class Extras:
    """The numbers of a frame's extras, as :mod:`equifuse.backends.cpu.codegen.indices` describes them."""

    def __init__(self, program: Program, summed: Sequence[int]) -> None:
        self.program, self.summed, self.tensors = program, summed, program.arguments + program.results
        self.of = {tensor: len(self.tensors) + n for n, tensor in enumerate((*program.indices, *summed))}
        self.order = len(self.tensors) + len(self.of) if program.indices else NONE
        self.starts = self.order + 1
        views = [x.op.matrix for x in program.values if isinstance(x.op, Mix)]
        views += [term.matrix for output in program.outputs if isinstance(output, Total) for term in output.terms]
        self.uniform = sorted({view.choice.argument for view in views if view.choice})  # Over each tile.

    def bounds(self, shapes: Sequence[tuple[int, ...]]) -> dict[int, int]:
        """What the entries of each index must stay below."""
        bounds = dict.fromkeys(self.program.indices, 2**62)
        for index, counter in self.program.counters.items():
            bounds[index] = shapes[counter][0]
        for index, options in self.program.options.items():
            bounds[index] = min(bounds[index], options)
        return bounds

    def key(self, shapes: Sequence[tuple[int, ...]]) -> int | None:
        """The index to sort the rows by: one that chooses matrices, else the one that reaches the most memory."""
        if self.uniform:
            return max(self.uniform, key=self.program.options.__getitem__)
        widths = dict.fromkeys(self.program.counters, 0)
        for number, tensor in enumerate(self.tensors):
            if tensor.index is not None and (number in self.program.used or number in self.summed):
                widths[tensor.index] += tensor.size * (2 if number in self.summed else 1)
        wide = [index for index, width in widths.items() if width >= _SORTED_WIDTH]
        return max(wide, key=lambda index: widths[index] * shapes[self.program.counters[index]][0], default=None)

    def buffers(self, shapes: Sequence[tuple[int, ...]], parts: int) -> list[int]:
        """The summed outputs that need a buffer for each part, since the parts do not own their rows."""
        key = self.key(shapes)
        if key is None or key in self.program.options or self.bounds(shapes)[key] < _OWNED_ROWS * parts or parts == 1:
            return list(self.summed)
        return [output for output in self.summed if self.tensors[output].index != key]

    def layout(
        self, shapes: Sequence[tuple[int, ...]], rows: int, parts: int, itemsize: int, start: int
    ) -> tuple[list[int], int]:
        """The extras' words of a frame, if they lie from ``start`` on in the workspace; and where they end."""
        words: list[int] = []

        def add(size: int, number: int) -> None:
            nonlocal start
            words.extend((start, number))
            start += _aligned(size)

        bounds, key, buffers = self.bounds(shapes), self.key(shapes), self.buffers(shapes, parts)
        for bound in bounds.values():
            add(8 * rows, bound)
        for output in self.summed:
            size = math.prod(shapes[output]) * itemsize
            if output in buffers:
                add((parts - 1) * _aligned(size), size)
            else:
                words.extend((NONE, size))
        if bounds:
            add(8 * rows, NONE if key is None else self.of[key])
            add(0 if key is None else 8 * (bounds[key] + 2), int(len(buffers) < len(self.summed)))
        return words, start


def _aligned(size: int) -> int:
    return size + -size % BUFFER_ALIGNMENT


class Locator:
    """Gives a plan its first steps, and tables of row addresses as they are asked for."""

    def __init__(self, plan: Plan, program: Program, summed: Sequence[int]) -> None:
        self.plan, self.extras = plan, Extras(program, summed)
        self.tables: dict[tuple[int, Choice | int | None], int] = {}
        plan.summed, extras = tuple(summed), self.extras
        if program.indices:
            plan.prepare += [Step(Check(), WithExtra(index, extras.of[index])) for index in program.indices]
            plan.prepare.append(Step(Sort(), Sorting(extras.order, extras.starts)))
            plan.before.append(Step(Own(), Sorting(extras.order, extras.starts)))
        plan.each_tile += [Step(Cut(), Cutting(extras.order, extras.of[index])) for index in extras.uniform]
        plan.before += [Step(StartSum(), WithExtra(output, extras.of[output])) for output in summed]
        plan.merge += [Step(MergeSum(), WithExtra(output, extras.of[output])) for output in summed]

    def tensor(self, number: int, choice: Choice | None = None, padding: int = NONE) -> int:
        """The table of an argument or output."""
        if (number, choice) not in self.tables:
            extras, tensor = self.extras, self.extras.tensors[number]
            record = Location(self._table((number, choice)), number, total=extras.of.get(number, NONE))
            if tensor.per_row:
                through = NONE if tensor.index is None else extras.of[tensor.index]
                record = record._replace(order=extras.order, through=through, padding=padding)
            elif choice:
                stride = choice.stride * self.plan.tile.itemsize
                record = record._replace(stride=stride, order=extras.order, through=extras.of[choice.argument])
            else:
                record = record._replace(stride=0)
            (self.plan.each_tile if tensor.per_row or choice else self.plan.before).append(Step(Locate(), record))
        return self.tables[number, choice]

    def scratch(self, pitch: int) -> int:
        """The table of everything in the scratch memory whose rows lie this many bytes apart."""
        if (SCRATCH, pitch) not in self.tables:
            self.plan.before.append(Step(Locate(), Location(self._table((SCRATCH, pitch)), SCRATCH, pitch)))
        return self.tables[SCRATCH, pitch]

    def _table(self, key: tuple[int, Choice | int | None]) -> int:
        self.tables[key] = self.plan.scratch.reserve(8 * self.plan.tile_rows)
        return self.tables[key]
