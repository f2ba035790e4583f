"""Writes the commands that follow indices and keep sums apart, for both planners."""

from __future__ import annotations

from collections.abc import Sequence

from equifuse.backends.cpu.codegen.frames import NONE, PACKED, SCRATCH, UNLIMITED, Index
from equifuse.backends.cpu.codegen.indices import Check, Cut, Locate, Location, OneIndex
from equifuse.backends.cpu.codegen.sums import LocateSum
from equifuse.backends.cpu.planning.plan import Command, Plan
from equifuse.backends.cpu.planning.sums import plan_sums
from equifuse.program.ops import Mix
from equifuse.program.program import Program
from equifuse.program.view import Choice

_SORTED_WIDTH = 64  # Rows of fewer numbers cost less to visit in any order than to sort.


class Locator:
    """Gives a plan its first commands, and tables of row addresses as they are asked for.

    ``summed`` are the outputs to which the tiles add.
    """

    def __init__(self, plan: Plan, program: Program, summed: Sequence[int]) -> None:
        self.plan, self.program, self.summed = plan, program, summed
        self.tensors = program.arguments + program.results
        # Where each table lies in the scratch memory, by its tensor and that tensor's choice or pitch.
        self.tables: dict[tuple[int, Choice | int | None], int] = {}
        choosers = _matrix_choosers(program)
        # If indices choose matrices, the rows must be sorted by the one with the most options.
        key = max(choosers, key=program.options.__getitem__, default=None)
        for number, index in enumerate(program.indices):
            target_bytes = sum(x.size for x in self.tensors if x.index == index) * plan.tile.itemsize
            width = self._width(index) if key is None else int(index == key)
            options = program.options.get(index, UNLIMITED)
            plan.indices.append(Index(index, options, target_bytes, width, cuts_tiles=int(index in choosers)))
            plan.prepare.append(Command(Check(), OneIndex(number)))
            if index in choosers:
                plan.each_tile.append(Command(Cut(), OneIndex(number)))
        plan_sums(plan, program, summed, key)

    def _width(self, index: int) -> int:
        """How many numbers a row reaches through an index, or 0 if they are too few to sort by. Sums count twice."""
        reached = [number for number, x in enumerate(self.tensors) if x.index == index]
        read = sum(self.tensors[number].size for number in reached if number in self.program.used)
        width = read + 2 * sum(self.tensors[number].size for number in reached if number in self.summed)
        return width if width >= _SORTED_WIDTH else 0

    def tensor(self, number: int, choice: Choice | None = None, padding: int = NONE) -> int:
        """The table of row addresses of an argument or output. The first request adds the command that fills it.

        ``padding`` is scratch memory that stands in for the rows past the end of a tile.
        """
        if (number, choice) not in self.tables:
            tensor, indices = self.tensors[number], self.program.indices
            record = Location(self._table((number, choice)), number, stride=0)
            if tensor.per_row:
                through = NONE if tensor.index is None else indices.index(tensor.index)
                record = record._replace(stride=NONE, follows_rows=1, through=through, padding=padding)
            elif choice:
                stride = choice.stride * self.plan.tile.itemsize
                record = record._replace(stride=stride, follows_rows=1, through=indices.index(choice.argument))
            command = Command(Locate(), record)
            if number in self.summed:
                command = Command(LocateSum(), record._replace(sum=self.summed.index(number)))
            commands = self.plan.each_tile if record.follows_rows else self.plan.before
            commands.append(command)
        return self.tables[number, choice]

    def scratch(self, pitch: int) -> int:
        """The table of everything in the scratch memory whose rows lie this many bytes apart."""
        return self._fixed(SCRATCH, pitch)

    def packed(self) -> int:
        """The table of the packed weights."""
        return self._fixed(PACKED, 0)

    def _fixed(self, memory: int, pitch: int) -> int:
        if (memory, pitch) not in self.tables:
            self.plan.before.append(Command(Locate(), Location(self._table((memory, pitch)), memory, pitch)))
        return self.tables[memory, pitch]

    def _table(self, key: tuple[int, Choice | int | None]) -> int:
        self.tables[key] = self.plan.scratch.reserve(8 * self.plan.tile_rows)
        return self.tables[key]


def _matrix_choosers(program: Program) -> list[int]:
    """The indices that choose matrices. All rows of a tile must agree on them."""
    views = [x.op.matrix for x in program.values if isinstance(x.op, Mix)]
    views += [term.matrix for term in program.outer_terms]
    return sorted({view.choice.argument for view in views if view.choice})
