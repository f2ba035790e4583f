"""A potential as one block, from edge vectors to each atom's energy."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import nn

from equifuse import o3
from equifuse.block import Block
from equifuse.dynamics.lookup import evaluate_splines
from equifuse.dynamics.potential import Graph, Potential
from equifuse.dynamics.splines import ORDER
from equifuse.o3.weights import RowWeightLayout, spans
from equifuse.program import value as v
from equifuse.program.value import Value
from equifuse.tracing.features import Layout
from equifuse.tracing.indices import Index, Species, stored
from equifuse.tracing.scalars import ScalarLayout, Scalars
from equifuse.tracing.tracer import parameter, trace


class _Network(Block):
    """With an ``exchange``, senders are rows of what that module makes of the atoms' features: the ``ghosts``."""

    def __init__(self, potential: Potential, exchange: nn.Module | None, **radial: Layout) -> None:
        super().__init__(
            vectors=o3.Layout("1o", rows="edges"),
            species=Species(len(potential.numbers)),
            senders=Index(rows="edges", into="nodes" if exchange is None else "ghosts"),
            receivers=Index(rows="edges", into="nodes"),
            ghosts=ScalarLayout(0, rows="ghosts", optional=True),
            **radial,
        )
        self.potential, self.exchange = potential, exchange

    def radial(self, vectors: o3.Features, *inputs: Any) -> list[tuple[Value, ...]]:
        raise NotImplementedError

    def trace(self, vectors: Any, species: Any, senders: Any, receivers: Any, ghosts: Any, *inputs: Any) -> Scalars:
        def at_senders(x: o3.Features) -> o3.Features:
            if self.exchange is None:
                return senders.gather(x)
            like = o3.Layout(x.irreps, ir_mul=True, rows="ghosts")
            shared = trace(self.exchange, replace(x, ir_mul=True), senders, like=like)
            return senders.gather(replace(shared, ir_mul=False))

        harmonics = stored(self.potential.harmonics(vectors))
        return self.potential.energies(Graph(species, receivers, at_senders, harmonics, self.radial(vectors, *inputs)))


class Exact(_Network):
    """Takes each group's hidden layer. The last, which is far wider, is computed where it is used."""

    def __init__(self, potential: Potential, exchange: nn.Module | None, dtype: Any) -> None:
        groups = potential.radial.groups
        hidden = {f"hidden{i}": ScalarLayout(len(group.matrix), rows="edges") for i, group in enumerate(groups)}
        super().__init__(potential, exchange, **hidden)
        for i, group in enumerate(groups):
            self.register_buffer(f"matrix{i}", group.matrix.to(dtype).contiguous())

    def radial(self, vectors: o3.Features, *hidden: Scalars) -> list[tuple[Value, ...]]:
        blocks = []
        for i, group in enumerate(self.potential.radial.groups):
            matrix = parameter(self, f"matrix{i}")
            columns = spans([(size,) for size in group.sizes])
            blocks.append(tuple(v.mix(matrix[:, span], hidden[i].value) for span in columns))
        return blocks


class Tabulated(_Network):
    """Takes what :meth:`Tables.lookup` gives: each edge's piece of a spline, and the :class:`Pieces`."""

    def __init__(self, potential: Potential, exchange: nn.Module | None) -> None:
        groups = potential.radial.groups
        super().__init__(
            potential,
            exchange,
            piece=Index(rows="edges", into="pieces"),
            row=Index(rows="edges", into="knots"),
            polynomials=RowWeightLayout((1,) * (1 + ORDER * (ORDER - 1)), rows="pieces"),
            **{f"table{i}": RowWeightLayout(group.sizes * ORDER, rows="knots") for i, group in enumerate(groups)},
        )

    def radial(self, vectors: o3.Features, *inputs: Any) -> list[tuple[Value, ...]]:
        piece, row, polynomials, *tables = inputs
        rows = [row.gather(table).blocks for table in tables]
        return evaluate_splines(vectors.norms().value, piece.gather(polynomials).blocks, rows)
