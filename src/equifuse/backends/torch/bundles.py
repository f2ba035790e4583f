"""Alike strips are computed together, as one tensor of shape ``(strips, rows, copies)``: a bundle.

So the number of calls follows the steps of an equation, and not its grades, heads or layouts.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from equifuse.backends.strips import Mixes, Polynomial, Strip
from equifuse.backends.torch.graph import Input, Node, Operand
from equifuse.backends.torch.indexing import Grid, grid, join, repeat, take
from equifuse.backends.torch.rows import packed
from equifuse.program.ops import Positions, Shared, Take
from equifuse.program.view import View

#: A schedule's inputs are the number of rows, the shape that counts them, and from this position on, the arguments.
ROW_COUNT, LEADING, ARGUMENTS = Input(0), Input(1), 2


@dataclass(eq=False)
class Bundle:
    """The node of a tensor of shape ``(dim, rows, copies)``, which holds ``dim`` strips.

    Unless it ``varies`` from row to row it has one row, so that its gradient is summed over the rows early.
    """

    node: Operand
    dim: int
    copies: int
    varies: bool
    interleaved: bool = False  # Whether its strips lie innermost in memory.
    repeats: tuple[Bundle, Grid] | None = None  # If it repeats the copies of another.
    factors: tuple[Bundle, Bundle] | None = None  # If it is the product of a repeating bundle and a single strip.
    serial: int = field(default_factory=count().__next__)

    def derived(self, node: Operand, dim: int | None = None, copies: int | None = None) -> Bundle:
        """A bundle that is computed from this one, and by default has its shape."""
        return Bundle(node, dim or self.dim, copies or self.copies, self.varies)

    def select(self, strips: Positions) -> Bundle:
        """The bundle of these of its strips."""
        if strips == tuple(range(self.dim)):
            return self
        if self.repeats is not None:
            return self.repeats[0].select(strips).repeated(self.repeats[1])
        if self.interleaved:  # Cut as they lie, their gradient has that layout. Packed, later calls run on vectors.
            part = take(Node(torch.permute, self.node, (1, 2, 0)), 2, self.dim, strips)
            return self.derived(Node(packed, Node(torch.permute, part, (2, 0, 1))), len(strips))
        return self.derived(take(self.node, 0, self.dim, strips), len(strips))

    def repeated(self, pattern: Grid) -> Bundle:
        node = repeat(self.node, 2, pattern)
        return Bundle(node, self.dim, self.copies * pattern.times, self.varies, repeats=(self, pattern))

    def with_rows(self, varies: bool = True) -> Operand:
        """Its tensor, with as many rows as a bundle that varies, or does not."""
        return Node(_in_every_row, self.node, ROW_COUNT) if varies and not self.varies else self.node


class Place(NamedTuple):
    """Where a strip lies: its bundle, and its number in that."""

    bundle: Bundle
    strip: int

    @property
    def rank(self) -> tuple[int, int, int]:
        """Sorts the strips of a bundle together, and the largest bundle first."""
        return -self.bundle.dim, self.bundle.serial, self.strip


def gather(places: Sequence[Place]) -> Bundle:
    """These strips as one bundle, which is a view if they lie in order."""
    runs = []
    for bundle, run in groupby(places, lambda place: place.bundle):
        runs.append(bundle.select(tuple(place.strip for place in run)))
    if len(runs) == 1:
        return runs[0]
    varies = any(x.varies for x in runs)
    return Bundle(join([x.with_rows(varies) for x in runs], 0), len(places), runs[0].copies, varies)


def family(view: View) -> Hashable:
    """A key that is equal for views that interleave, as the weights of a multivector's grades do."""
    if view.choice is not None:
        return view
    return view.argument, view.shape, view.strides, view.offset // max(min(view.strides), 1)


def _vector_family(vector: View) -> Hashable:
    """A key that is equal for vectors that interleave, or that are rows of one table."""
    (length,), (stride,) = vector.shape, vector.strides
    place = vector.offset // stride if stride > 1 else vector.offset % length
    return vector.argument, length, stride, vector.choice, place


def alike(strips: Sequence[Strip], places: Mapping[Strip, Place]) -> Iterator[list[Strip]]:
    """The strips that have no place yet, in groups. The caller gives each group its places before it takes the next."""
    missing = {x: {arg for arg in x.args if arg not in places} for x in strips if x not in places}
    users = defaultdict(list)
    for x, args in missing.items():
        for arg in args:
            users[arg].append(x)
    ready: dict[Hashable, list[Strip]] = defaultdict(list)
    freed = [x for x, args in missing.items() if not args]

    def patience(kind: Hashable) -> int:
        """Only mixes may have operands from different bundles, so they wait for each other, large groups longest."""
        return len(ready[kind]) if isinstance(ready[kind][0].op, Mixes) else 0

    while freed or ready:
        for x in freed:
            ready[_kind(x, places)].append(x)
        group = ready.pop(min(ready, key=patience))
        yield sorted(group, key=lambda x: _rank(x, places))
        freed = []
        for x in group:
            for user in users[x]:
                missing[user].remove(x)
                if not missing[user]:
                    freed.append(user)


def terms(x: Strip, places: Mapping[Strip, Place]) -> list[tuple[float, list[Place]]]:
    """Each term of a polynomial, as its coefficient and its factors."""
    assert isinstance(x.op, Polynomial)
    return [(c, sorted((places[x.args[i]] for i in factors), key=lambda p: p.rank)) for c, factors in x.op.terms]


def _kind(x: Strip, places: Mapping[Strip, Place]) -> Hashable:
    """A key that is equal for strips that one call can compute without first joining their operands."""
    sources = tuple(places[arg].bundle for arg in x.args)
    match x.op:
        case Shared(vector):
            return _vector_family(vector)
        case Mixes(mixes):
            return family(mixes[0][1])
        case Polynomial():
            return x.copies, frozenset(tuple(p.bundle for p in factors) for _, factors in terms(x, places))
        case Take(positions) if grid(positions) is None:
            return Take, x.copies, sources
    return x.op, x.copies, sources


def _rank(x: Strip, places: Mapping[Strip, Place]) -> tuple[object, ...]:
    """The key that sorts the strips of a group.

    They keep the order of their operands. Where each sums several strips of a bundle, they keep the program's order.
    """
    match x.op:
        case Shared(vector):
            return (vector.offset,)
        case Take(positions):
            return positions, places[x.args[0]].strip
        case Mixes(mixes):
            return mixes[0][1].offset, places[x.args[0]].rank
        case Polynomial():
            factors = [term for _, term in terms(x, places)]
            if len({tuple(p.bundle for p in term) for term in factors}) < len(factors):
                return 1, x.serial
            return 0, sorted([p.rank for p in term] for term in factors)
    return tuple(places[arg].strip for arg in x.args)


def _in_every_row(x: Tensor, rows: int) -> Tensor:
    return x.expand(-1, rows, -1)
