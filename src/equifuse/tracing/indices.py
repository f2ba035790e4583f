"""Inputs that hold integers: they move features between kinds of rows, and choose weights by species."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, TypeVar

from equifuse.program import functions
from equifuse.program import value as v
from equifuse.program.builtin import Builtin
from equifuse.program.program import INDEX, Argument
from equifuse.program.value import Value
from equifuse.program.view import View
from equifuse.tracing.features import GRAPHS, Features, Indices, Layout, refuse_array
from equifuse.tracing.options import check_count
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.state import current
from equifuse.tracing.tape import Apply, Expected

F = TypeVar("F", bound=Features)
Moved = TypeVar("Moved", bound="Features | Pointer | RowSpecies")


@dataclass(frozen=True)
class _Integers(Layout):
    @property
    def shape(self) -> tuple[()]:
        return ()

    @property
    def argument(self) -> Argument:
        return INDEX

    def accept(self, features: Any) -> Any | None:
        """An index of this layout, whatever rows it is on. Each use of it checks those."""
        return features if isinstance(features, Indices) and features.layout == self else None

    def _column(self, position: int, end: int | None = None) -> int:
        """The symbol of an input's integers, or of one ``end`` of an edge index, as programs take them."""
        return current().symbols.integers(Builtin.COLUMN, (position,), self.rows, end)


@dataclass(frozen=True)
class Index(_Integers):
    """``(rows,)`` integers, each the number of a row of the kind ``into``."""

    into: str = field(kw_only=True, compare=False)

    def read(self, position: int) -> Pointer:
        pointer = Pointer.at(self._column(position), self.rows, self.into)
        current().groupings.append(pointer)
        return pointer

    def expected(self, name: str) -> Expected:
        return super().expected(name)._replace(into=self.into)

    def __str__(self) -> str:
        return f"an index from {self.rows} into {self.into}"


def Batch(*, optional: bool = False) -> Index:
    """PyTorch Geometric's ``batch``: each node's graph."""
    return Index(rows="nodes", into=GRAPHS, optional=optional)


@dataclass(frozen=True)
class EdgeIndex(_Integers):
    """PyTorch Geometric's ``edge_index``, of shape ``(2, edges)``: each edge's source node, then its target."""

    rows: str = field(default="edges", kw_only=True, compare=False)

    def read(self, position: int) -> Edges:
        source, target = (Pointer.at(self._column(position, end), self.rows, "nodes") for end in (0, 1))
        return Edges(position, self, source, target)

    def expected(self, name: str) -> Expected:
        return super().expected(name)._replace(into="nodes", ends=(2,))

    def __str__(self) -> str:
        return "an edge index"


@dataclass(frozen=True)
class Species(_Integers):
    """``(rows,)`` integers from 0 to ``count - 1``."""

    count: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "count", check_count("count", self.count))

    def read(self, position: int) -> RowSpecies:
        return RowSpecies(self._column(position), self)

    def expected(self, name: str) -> Expected:
        return super().expected(name)._replace(into=self.count)

    def __str__(self) -> str:
        return f"one of {self.count} species"


@dataclass(frozen=True, eq=False)
class Pointer(Indices):
    """For each row, a row of another kind: one end of an edge, or a node's graph."""

    layout: Index

    @classmethod
    def at(cls, position: int, rows: str, into: str) -> Pointer:
        current().symbols.targets[position] = into
        return cls(position, Index(rows=rows, into=into))

    def gather(self, x: Moved) -> Moved:
        """``y[row] = x[index[row]]``, of features, of species, or of another index."""
        symbols, rows = current().symbols, self.layout.rows
        self._expect("gather", x, self.layout.into)
        if isinstance(x, Features):
            return _mapped(x, lambda block: symbols.gather(block, self.position), rows)
        position = symbols.integers(Builtin.LOOKUP, (x.position, self.position), rows)
        if isinstance(x, Pointer):
            return Pointer.at(position, rows, x.layout.into)  # type: ignore[return-value]
        return RowSpecies(position, replace(x.layout, rows=rows))  # type: ignore[return-value]

    def sum(self, x: F) -> F:
        """``y[i] = Σ x[row]`` over the rows whose index is ``i``."""
        symbols = current().symbols
        self._expect("sum", x, self.layout.rows)
        self.counter()  # Raises if nothing says how many sums there are.
        return _mapped(x, lambda block: symbols.store(block, self.layout.rows, self.position), self.layout.into)

    def mean(self, x: F) -> F:
        """The sum over its number of terms, and 0 where there are none."""
        share = functions.inverse(self.sum(Scalars(v.fill(1))).value)
        return self.sum(x).map_blocks(lambda block: block * share)

    def softmax(self, s: Features, envelope: Scalars | None = None) -> Scalars:
        """In each channel, ``exp(s)`` over its sum among the rows that have the same index.

        An ``envelope`` multiplies each ``exp(s)``, in the sum too. So a row where it is 0 or less takes no weight from
        the others. Where that holds for all of them, the result is 0.
        """
        self._expect("softmax", s, self.layout.rows)
        symbols, logits = current().symbols, s.invariants_for("A softmax")
        layout = logits.layout
        written = symbols.tensor(layout.argument, logits.values, self.layout.rows)
        step = Apply(Builtin.LARGEST, (written, self.position, self.counter()))
        largest = layout.read(symbols.applied(step, layout.argument, self.layout.into))
        weights = (layout.read(written) - self.gather(largest)).apply("exp")
        if envelope is None:
            return weights / self.gather(self.sum(weights))
        self._expect("softmax", envelope, self.layout.rows)
        # Rounding takes an envelope below 0 near its cutoff, and then the divisor's terms could cancel.
        weights = weights * envelope.invariants_for("A softmax").clamp(min=0)
        return weights * self.gather(Scalars(functions.inverse(self.sum(weights).value)))

    def counter(self) -> int:
        """The symbol of a tensor that has the rows which this index names."""
        symbols, into = current().symbols, self.layout.into
        if into not in symbols.counters:
            raise ValueError(
                f"{symbols.owner} sums into {into}, but no input says how many there are. Add one on those rows, if "
                f'only equifuse.ScalarLayout(0, rows="{into}").'
            )
        return symbols.counters[into]

    def _expect(self, step: str, x: Any, rows: str) -> None:
        refuse_array(x)
        if not isinstance(x, Features) and not (step == "gather" and isinstance(x, Pointer | RowSpecies)):
            raise TypeError(f"{step} takes features, but got {type(x).__name__}.")
        symbols = current().symbols
        given = symbols.rows_of(x.values) if isinstance(x, Features) else x.layout.rows
        if given not in (None, rows):
            raise ValueError(
                f"In {symbols.owner}, the {step} of {self.layout} takes values on {rows}, but got {x.layout} on "
                f'{given}. An input is on nodes unless its layout says otherwise, as in rows="edges".'
            )


@dataclass(frozen=True, eq=False)
class Edges(Indices):
    """An edge index inside an equation: each edge's source node, and its target."""

    source: Pointer
    target: Pointer

    def __getitem__(self, end: int) -> Pointer:
        return (self.source, self.target)[end]

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"Edges have the ends .source and .target, but no {name}. Try edges.target.sum(x).")


@dataclass(frozen=True, eq=False)
class RowSpecies(Indices):
    """Each row's species."""

    layout: Species

    @property
    def count(self) -> int:
        return self.layout.count

    def choose(self, weights: View, axis: int = 0) -> View:
        """A parameter without this axis, along which each row takes the part of its species."""
        refuse_array(weights)
        if not isinstance(weights, View):
            raise TypeError(f"choose takes an equifuse.parameter(...), but got {type(weights).__name__}.")
        if not -len(weights.shape) <= axis < len(weights.shape) or weights.shape[axis] != self.count:
            raise ValueError(f"Axis {axis} must count the {self.count} species, but the shape is {weights.shape}.")
        return weights.chosen(axis, self.position)

    def pair(self, other: RowSpecies) -> RowSpecies:
        """Each ordered pair as one species, numbered ``self * other.count + other``."""
        rows = self.layout.rows
        if other.layout.rows != rows:
            raise ValueError(f"A pair takes species on the same rows, but got {rows} and {other.layout.rows}.")
        sources = self.position, other.position
        position = current().symbols.integers(Builtin.PAIR, sources, rows, self.count, other.count)
        return RowSpecies(position, Species(self.count * other.count, rows=rows))


def stored(x: F) -> F:
    """The same features, but written to memory once, and read from there by whatever follows.

    Costs already decide what is stored. This overrules them.
    """
    symbols = current().symbols
    rows = symbols.rows_of(x.values)
    if rows is None:
        return x
    return _mapped(x, lambda block: symbols.store(block, rows) if symbols.reads([block]) else block, rows)


def _mapped(x: F, function: Callable[[Value], Value], rows: str) -> F:
    """The features with a function applied to each block, noted as lying on these rows."""
    tracer = current()
    y = x.map_blocks(function)
    tracer.latest_rows = rows
    tracer.place(y, rows)
    return y
