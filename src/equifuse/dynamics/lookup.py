"""Splines inside an equation: finding each row's piece, and evaluating it."""

from __future__ import annotations

from collections.abc import Sequence

from equifuse.dynamics.splines import ORDER
from equifuse.o3.weights import RowWeights, spans
from equifuse.program import value as v
from equifuse.program.value import Value
from equifuse.program.view import View
from equifuse.tracing.indices import RowSpecies, Species, stored
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.state import current

OUTSIDE = -1  # An index that every back end refuses.


def search(keys: Scalars, starts: Sequence[float], values: Sequence[int], count: int, refusal: str = "") -> RowSpecies:
    """In each row, the value of the last start that is at most the key. A ``refusal`` words the error for none."""
    symbols = current().symbols
    rows = str(symbols.rows_of(keys.values))
    written = symbols.once(("keys", keys.value), lambda: symbols.tensor(keys.layout.argument, keys.values, rows))
    position = symbols.integers("search", (written,), rows, tuple(starts), (OUTSIDE, *values), refusal)
    return RowSpecies(position, Species(count, rows=rows))


def chosen_polynomials(piece: RowSpecies, polynomials: View) -> list[Value]:
    return [v.shared(piece.choose(polynomials)[k : k + 1]) for k in range(polynomials.shape[1])]


def chosen_coefficients(row: RowSpecies, table: View, sizes: Sequence[int]) -> list[Value]:
    """The blocks of each row's own row of a table, and of the next ``ORDER - 1``."""
    columns = spans([(size,) for size in sizes])
    return [v.shared(row.choose(table[k : k + row.count])[span]) for k in range(ORDER) for span in columns]


def evaluate_splines(
    length: Value, polynomials: Sequence[Value], tables: Sequence[Sequence[Value]]
) -> list[tuple[Value, ...]]:
    """Each group's blocks, from the numbers of an edge's piece and the blocks of its ``ORDER`` rows of each table."""
    start, *powers = polynomials
    offset, count = length - start, ORDER - 1
    basis = stored(RowWeights(tuple(_horner(powers[k::count], offset) for k in range(count)))).blocks
    blocks = []
    for coefficients in tables:
        paths = len(coefficients) // ORDER
        blocks.append(tuple(_spline(basis, *coefficients[path::paths]) for path in range(paths)))
    return blocks


def _spline(basis: tuple[Value, ...], first: Value, *others: Value) -> Value:
    return v.add(first, *(b * (c - first) for b, c in zip(basis, others, strict=True)))


def _horner(coefficients: list[Value], x: Value) -> Value:
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total
