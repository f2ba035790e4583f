"""The matrix product for a few rows, which would leave most lanes of a line empty."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from equifuse.backends.cpu.codegen.driver import Context, Routine
from equifuse.backends.cpu.codegen.emit import Function, Int, Pointer, Real, Variable
from equifuse.backends.cpu.codegen.moves import transpose

_SUMS = 8  # Vectors of results in flight.


@dataclass(frozen=True)
class Matvec(Routine):
    """``y[j] += c Σ_k a[j, k] b[k]`` for each row in turn, with the dense axis of ``a`` in the lanes.

    That axis is ``k`` with ``dots``, and then holds whole vectors; else it is ``j``. There is at least one vector of
    ``j``, and a block that would pass the end moves back.

    Record: the lines of ``y`` and ``b``, their lengths, room for a dense copy of each; the tensor and offset of ``a``,
    its stride along the other axis, and ``c``.
    """

    dots: bool

    def emit(self, f: Function, c: Context) -> None:
        size, line = f.tile.itemsize, f.tile.line
        length, depth, dense_y, dense_b = c.record[2], c.record[3], c.scratch + c.record[4], c.scratch + c.record[5]
        a, stride, factor = c.tensor(c.record[6]) + c.record[7], c.record[8], (c.record + 9 * 8).splat()
        vectors, lanes = 1 if self.dots else _SUMS, f.tile.lanes
        for row in f.range(c.valid):
            y, b = (c.scratch + (c.record[word] + row * size) for word in (0, 1))
            for k in f.range(depth):
                (dense_b + k * size).store((b + k * line).scalar())
            for first in f.range(length, step=vectors * lanes):
                starts = [(first + v * lanes).intrinsic("smin", length - lanes) for v in range(vectors)]
                if self.dots:
                    sums = [_dots(f, a + starts[0] * stride, stride, dense_b, depth)]
                else:
                    sums = _scaled_rows(f, [a + start * size for start in starts], stride, dense_b, depth)
                for start, total in zip(starts, sums, strict=True):
                    (dense_y + start * size).store(total * factor)
            for j in f.range(length):
                (y + j * line).store((y + j * line).scalar() + (dense_y + j * size).scalar())


def _dots(f: Function, a: Pointer, stride: Int, b: Pointer, depth: Int) -> Real:
    sums = [Variable(f.constant(0)) for _ in range(f.tile.lanes)]
    for offset in f.range(depth * f.tile.itemsize, step=f.tile.target.vector_bytes):
        x = (b + offset).load()
        for j, total in enumerate(sums):
            total.set(total.get() + (a + (stride * j + offset)).load() * x)
    return reduce(Real.__add__, transpose(f, [total.get() for total in sums]))


def _scaled_rows(f: Function, columns: Sequence[Pointer], stride: Int, b: Pointer, depth: Int) -> list[Real]:
    sums = [Variable(f.constant(0)) for _ in columns]
    for k in f.range(depth):
        x = (b + k * f.tile.itemsize).splat()
        for column, total in zip(columns, sums, strict=True):
            total.set(total.get() + (column + k * stride).load() * x)
    return [total.get() for total in sums]
