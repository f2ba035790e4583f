"""The plain norm ``|v|`` of a copy, as an invariant that a network reads.

It has a kink at zero, and its slope ``v / |v|`` has length 1 however short ``v`` is. Where symmetry makes a copy
vanish, that slope would point along rounding noise. So a copy that is far shorter than its row has no slope.
"""

from __future__ import annotations

from collections.abc import Sequence

from equifuse.program import functions as f
from equifuse.program import value as v
from equifuse.program.value import Value

#: The share of its row's length below which a copy counts as noise. Positions in float32, 100 Å from the origin,
#: leave up to 4e-5.
NOISE = 2e-4


def plain_norms(block: Value, row: Sequence[Value]) -> Value:
    """The norm of each copy of a block, which is one of the blocks of ``row``."""
    norms = f.norm(block)
    if sum(x.copies for x in row) == 1:  # A lone copy, such as an edge's vector, is its whole row.
        return norms
    row_square = v.add(*(v.sum_copies(v.dot(x, x)) for x in row))
    return f.where(v.dot(block, block) - row_square * NOISE**2, norms, f.detach(norms))


def smooth_norms(block: Value) -> Value:
    """``√(1 + |v|²) − 1`` of each copy, in a form that does not cancel."""
    square = v.dot(block, block)
    return square * f.reciprocal(f.sqrt(square + 1) + 1)
