"""The weight gradient of a narrow matrix, whose copies would leave most lanes empty."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from equifuse.backends.cpu.codegen.emit import Function, Pointer, Real, Variable
from equifuse.backends.cpu.codegen.routines import Context, Routine
from equifuse.backends.cpu.codegen.terms import LineProduct


class LaneSums(NamedTuple):
    """The record of a gradient of ``height × width`` vectors, at the offset ``sums`` of the scratch memory."""

    sums: int
    height: int
    width: int
    terms: list[LineProduct]


@dataclass(frozen=True)
class Dots(Routine):
    """``sums[u, v] += Σ_terms c a[u] b[v]`` lane by lane, so that each sum is a whole vector until all rows are done.

    It works in blocks of ``height × width``. Those at the edges read past the strips, into sums that nothing uses.
    """

    takes = LaneSums

    height: int
    width: int

    def emit(self, f: Function, c: Context) -> None:
        size, line = f.tile.target.vector_bytes, f.tile.line
        pitch = c.record.width * size
        for u in f.range(c.record.height, step=self.height):
            for v in f.range(c.record.width, step=self.width):
                corner = c.scratch + (c.record.sums + u * pitch + v * size)
                places = [corner + (pitch * i + j * size) for i in range(self.height) for j in range(self.width)]
                sums = [Variable(place.load()) for place in places]
                for vector in f.range(c.vectors):
                    valid = f.lanes_below(c.valid - vector * f.tile.lanes)
                    scratch = c.scratch + vector * size
                    for term in c.record.terms:
                        left = _lines(scratch + (term.a + u * line), self.height)
                        right = _lines(scratch + (term.b + v * line), self.width)
                        # Lanes past the last row may hold NaN, so both factors are zeroed there.
                        left = [valid.select(x * term.c, 0.0, x) for x in left]
                        right = [valid.select(x, 0.0, x) for x in right]
                        for total, product in zip(sums, (a * b for a in left for b in right), strict=True):
                            total.set(total.get() + product)
                for place, total in zip(places, sums, strict=True):
                    place.store(total.get())


def _lines(first: Pointer, count: int) -> Sequence[Real]:
    """One vector of each of ``count`` consecutive copies."""
    return [(first + k * first.f.tile.line).load() for k in range(count)]
