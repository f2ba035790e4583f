"""Finds the values of an equation that depend only on an edge's length and its two species, and are worth a table."""

from __future__ import annotations

from enum import Flag, auto
from functools import reduce
from operator import or_

from equifuse.dynamics.freezing.recording import Gather, Recording, Store
from equifuse.program.builtin import Builtin
from equifuse.program.ops import Map, Mix, Product, Read
from equifuse.program.program import in_order, view_of
from equifuse.program.value import Value, unscaled
from equifuse.tracing.symbols import Returned
from equifuse.tracing.tape import Apply

# These cost less than a lookup, so harmonics and polynomial cutoffs stay exact.
_CHEAP = {"absolute", "detach", "inverse", "reciprocal", "root", "sqrt", "where"}
_KINKED = (Map("where"), Map("absolute"))


class Needs(Flag):
    """What a value depends on, beside the weights."""

    NOTHING = 0
    LENGTH = auto()
    SPECIES = auto()  # On atoms: the atom's own.
    SOURCE = auto()  # On edges: the species of the source.
    TARGET = auto()
    MORE = auto()


class Radial:
    """What a table can stand in for.

    Attributes:
        tabulated: the largest such values that the rest of the equation reads.
        switches: the functions of the length at whose zeros those may have a kink.
        needs: all that they depend on.
    """

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self._needs: dict[Value, Needs] = {}
        self._columns: dict[Value, int] = {}  # For a value that is costly, the columns of table that it would read.
        self._closed: set[Value] = set()  # Values that only a further costly step would bring into a table.
        worthy = set()
        for x in in_order(recording.roots):
            self._needs[x] = self._needs_of(x)
            if self._is_of_length(x) and self._weigh(x):
                worthy.add(x)
        self.tabulated = [x for x in in_order(recording.roots, lambda x: x not in worthy) if x in worthy]
        self.needs = reduce(or_, (self._needs[x] for x in self.tabulated), Needs.NOTHING)
        conditions = (x.args[0] for x in in_order(self.tabulated) if x.op in _KINKED)
        self.switches = list(dict.fromkeys(filter(self._is_of_length, conditions)))

    def squared_length(self, x: Value) -> float | None:
        """The factor by which a value is the square of the edge's length, if it is that."""
        if not isinstance(x.op, Product) or x.shape != (1, 1):
            return None
        (first_factor, first), (second_factor, second) = map(unscaled, x.args)
        factor = x.op.table[0][3]
        if first is second is self.recording.vectors and x.op.table == tuple((0, k, k, factor) for k in range(3)):
            return factor * first_factor * second_factor
        return None

    def _is_of_length(self, x: Value) -> bool:
        return Needs.LENGTH in self._needs[x] and Needs.MORE not in self._needs[x]

    def _needs_of(self, x: Value) -> Needs:
        if self.squared_length(x) is not None:
            return Needs.LENGTH
        if isinstance(x.op, Read) or (isinstance(x.op, Store) and x.op.index is not None):
            return Needs.MORE
        needs = reduce(or_, (self._needs[arg] for arg in x.args), Needs.NOTHING)
        if isinstance(x.op, Gather):
            return self._gathered(needs, x.op.index)
        if (view := view_of(x)) is not None and view.choice is not None:
            return needs | self._needs_of_index(view.choice.argument)
        return needs

    def _needs_of_index(self, position: int) -> Needs:
        if position == self.recording.species:
            return Needs.SPECIES
        match self.recording.symbols[position].origin:
            case Returned(Apply(Builtin.LOOKUP, (int(table), int(index)))):
                return self._gathered(self._needs_of_index(table), index)
            case Returned(Apply(Builtin.PAIR, (int(first), int(second)))):
                return self._needs_of_index(first) | self._needs_of_index(second)
        return Needs.MORE

    def _gathered(self, needs: Needs, index: int) -> Needs:
        ends = {self.recording.source: Needs.SOURCE, self.recording.target: Needs.TARGET}
        if index not in ends or needs not in (Needs.NOTHING, Needs.SPECIES):
            return Needs.MORE
        return ends[index] if needs else Needs.NOTHING

    def _weigh(self, x: Value) -> bool:
        """Whether a function of the length is worth a table of its own. Its operands have been weighed."""
        if isinstance(x.op, Mix) or (isinstance(x.op, Map) and x.op.function not in _CHEAP):
            self._columns[x] = x.copies * x.dim
            return x.dim == 1
        costly = {arg for arg in x.args if arg in self._columns}
        if not costly:
            return False
        # A cheap step joins the table unless the table would grow by it: in columns, or in pairs of species.
        adds_species = self._needs[x] != reduce(or_, (self._needs[arg] for arg in costly))
        reads_embedding = any(arg.copies > 1 and self._needs[arg] and not self._is_of_length(arg) for arg in x.args)
        if adds_species or reads_embedding or not costly.isdisjoint(self._closed):
            self._closed.add(x)
        columns = sum(self._columns[arg] for arg in costly)
        self._columns[x] = min(columns, x.copies * x.dim)
        return x.dim == 1 and x.copies <= columns and x not in self._closed
