"""Splines inside an equation: finding each row's piece, and evaluating it."""

from __future__ import annotations

from torch import Tensor, nn

from equifuse.dynamics.splines.fitting import ORDER, Pieces
from equifuse.o3.weights import RowWeights
from equifuse.program import value as v
from equifuse.program.builtin import Builtin
from equifuse.program.program import INDEX
from equifuse.program.value import Value
from equifuse.tracing.indices import RowSpecies, Species, stored
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.state import current
from equifuse.tracing.tape import Apply
from equifuse.tracing.tracer import parameter

_MARGIN = 2.0**-20  # Of a table's largest bound. A number at a bound stays inside, though float32 has rounded it.


def searched_starts(pieces: Pieces) -> Tensor:
    """Where the search lets each piece start. The first ``searched_count`` of them are the bounds of real pieces."""
    starts = pieces.starts.clone()
    margin = _MARGIN * starts.abs().max()
    starts[0] -= margin
    starts[1 - ORDER :] += margin
    return starts


def searched_count(pieces: Pieces) -> int:
    """The rows that a search reads: all pieces, then the upper bound."""
    return len(pieces.starts) - ORDER + 2


class Lookup:
    """The splines of a module at each row's ``x``.

    The module holds tables end to end, as ``polynomials``, ``coefficients`` and ``starts``. Row ``t`` of its ``spans``
    says where the search of table ``t`` starts and stops. Each row reads its own ``table``, or else table 0.
    """

    def __init__(self, module: nn.Module, x: Scalars, table: RowSpecies | None = None, refusal: str = "") -> None:
        self.coefficients = parameter(module, "coefficients")
        count = self.coefficients.shape[0] - ORDER + 1
        self.piece = _find_piece(module, x, table, count, refusal)
        numbers = self.piece.choose(parameter(module, "polynomials")[:count])
        start, *powers = (v.shared(numbers[k : k + 1]) for k in range(numbers.size))
        polynomials = [_horner(powers[k :: ORDER - 1], x.value - start) for k in range(ORDER - 1)]
        self.basis = stored(RowWeights(tuple(polynomials))).blocks

    def columns(self, start: int, stop: int) -> Value:
        """Some of the table's functions."""
        rows = [self.coefficients[k : k + self.piece.count, start:stop] for k in range(ORDER)]
        first, *others = (v.shared(self.piece.choose(row)) for row in rows)
        return v.add(first, *(weight * (c - first) for weight, c in zip(self.basis, others, strict=True)))


def _find_piece(module: nn.Module, x: Scalars, table: RowSpecies | None, count: int, refusal: str) -> RowSpecies:
    symbols = current().symbols
    rows = symbols.rows_of(x.values) or current().latest_rows
    keys = symbols.once(("keys", x.value), lambda: symbols.tensor(x.layout.argument, x.values, rows))
    tables = () if table is None else (table.position,)
    spans, starts = (parameter(module, name).argument for name in ("spans", "starts"))
    position = symbols.applied(Apply(Builtin.SPLINE_PIECE, (keys, *tables, spans, starts), (refusal,)), INDEX, rows)
    return RowSpecies(position, Species(count, rows=rows))


def _horner(coefficients: list[Value], x: Value) -> Value:
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total
