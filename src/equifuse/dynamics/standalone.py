"""A tabulated force field as one block that holds its tables and finds its own pieces, so that it can be exported."""

from __future__ import annotations

from typing import Any

import torch

from equifuse import o3
from equifuse.block import Block
from equifuse.dynamics.lookup import OUTSIDE, chosen_coefficients, chosen_polynomials, evaluate_splines, search
from equifuse.dynamics.potential import Graph, Potential
from equifuse.dynamics.splines import ORDER
from equifuse.dynamics.tables import Tables
from equifuse.program.value import Value
from equifuse.tracing.indices import Index, RowSpecies, Species, stored
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.tracer import parameter

_NUMBERS = 119  # Atomic numbers stay below this.


class Standalone(Block):
    """Each atom's energy, as its share of the interactions and its element's constant, whose sum would lose digits.

    An element that the tables do not serve, or a pair closer than they reach, is an index out of range. A pair past
    the cutoff counts as one at the cutoff.
    """

    def __init__(self, potential: Potential, tables: Tables) -> None:
        ends = {name: Index(rows="edges", into="nodes") for name in ("senders", "receivers")}
        super().__init__(vectors=o3.Layout("1o", rows="edges"), atomic_numbers=Species(_NUMBERS), **ends)
        assert tables.pieces is not None
        self.potential, self.cutoff, self.is_by_pair = potential, tables.cutoff, tables.radial.pairs != "none"
        species = torch.full((_NUMBERS, 1), float(OUTSIDE))
        for served in tables.species:
            species[potential.numbers[served]] = served
        buffers = {"species": species, "shifts": tables.shifts.reshape(-1, 1), "offsets": potential.offsets[:, None]}
        buffers["polynomials"] = tables.tensors[0]
        buffers |= {f"table{i}": table for i, table in enumerate(tables.pieces.coefficients)}
        for name, x in buffers.items():
            self.register_buffer(name, x.to(tables.dtype))

        # The pairs' tables lie end to end on one axis, each followed by a gap that reaches to the next.
        shifts = tables.shifts.unique().tolist()
        starts, rows = [tables.pieces.starts[0].item(), *tables.bounds.tolist()], tables.pieces.rows.tolist()
        places = list(zip(starts, range(len(starts)), rows, strict=True))
        places += [(shift + 1.5 * self.cutoff, OUTSIDE, OUTSIDE) for shift in shifts]
        self.starts, self.pieces, self.rows = zip(*sorted(places), strict=True)

    def trace(
        self, vectors: o3.Features, atomic_numbers: RowSpecies, senders: Any, receivers: Any
    ) -> tuple[Scalars, Scalars]:
        count = len(self.potential.numbers)
        listed = Scalars.of(atomic_numbers.choose(parameter(self, "species")))
        species = search(listed, range(count), range(count), count)
        keys = lengths = vectors.norms().clamp(max=self.cutoff)
        if self.is_by_pair:
            pair = senders.gather(species).pair(receivers.gather(species))
            keys = lengths + pair.choose(parameter(self, "shifts"))

        polynomials = parameter(self, "polynomials")
        piece = search(keys, self.starts, self.pieces, polynomials.shape[0])
        numbers = chosen_polynomials(piece, polynomials)
        groups = self.potential.radial.groups
        radial = evaluate_splines(lengths.value, numbers, [self._coefficients(keys, i) for i in range(len(groups))])
        graph = Graph(species, receivers, senders.gather, stored(self.potential.harmonics(vectors)), radial)
        return self.potential.energies(graph), Scalars.of(species.choose(parameter(self, "offsets")))

    def _coefficients(self, keys: Scalars, group: int) -> list[Value]:
        table = parameter(self, f"table{group}")
        row = search(keys, self.starts, self.rows, table.shape[0] - ORDER + 1)
        return chosen_coefficients(row, table, self.potential.radial.groups[group].sizes)
