"""The weight gradient of a narrow matrix, whose copies would leave most lanes empty."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from equifuse.backends.cpu.codegen.driver import Context, Routine
from equifuse.backends.cpu.codegen.emit import Function, Pointer, Real, Variable


@dataclass(frozen=True)
class Dots(Routine):
    """``sums[u, v] += Σ_terms c a[u] b[v]`` lane by lane, so that each sum is a whole vector until all rows are done.

    It works in blocks of ``height × width``. Those at the edges read past the strips, into sums that nothing uses.

    Record: the sums, their two lengths, number of terms; then for each term the lines of ``a`` and ``b``, and ``c``.
    """

    height: int
    width: int

    def emit(self, f: Function, c: Context) -> None:
        size, line = f.tile.target.vector_bytes, f.tile.line
        pitch = c.record[2] * size
        for u in f.range(c.record[1], step=self.height):
            for v in f.range(c.record[2], step=self.width):
                corner = c.scratch + (c.record[0] + u * pitch + v * size)
                places = [corner + (pitch * i + j * size) for i in range(self.height) for j in range(self.width)]
                sums = [Variable(place.load()) for place in places]
                for vector in f.range(c.vectors):
                    valid, scratch = f.lanes_below(c.valid - vector * f.tile.lanes), c.scratch + vector * size
                    for number in f.range(c.record[3]):
                        term = c.record + (number * 3 + 4) * 8
                        left = _lines(scratch + (term[0] + u * line), self.height)
                        right = _lines(scratch + (term[1] + v * line), self.width)
                        left = [valid.select(x * (term + 16).splat(), 0.0, x) for x in left]
                        right = [valid.select(x, 0.0, x) for x in right]
                        for total, product in zip(sums, (a * b for a in left for b in right), strict=True):
                            total.set(total.get() + product)
                for place, total in zip(places, sums, strict=True):
                    place.store(total.get())


def _lines(first: Pointer, count: int) -> Sequence[Real]:
    return [(first + k * first.f.tile.line).load() for k in range(count)]
