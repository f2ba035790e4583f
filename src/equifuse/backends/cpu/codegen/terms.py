"""A sum of products whose terms lie in its record. Very long programs use it, since it needs no code of its own."""

from __future__ import annotations

from dataclasses import dataclass

from equifuse.backends.cpu.codegen.driver import Context, Routine
from equifuse.backends.cpu.codegen.emit import Function, Variable


@dataclass(frozen=True)
class Terms(Routine):
    """``y[u] = Σ c a[u] b[u]``, with rows in the lanes, in blocks of ``height`` copies.

    Record: the lines of ``y``, the numbers of blocks and of terms; then for each term the lines of ``a`` and ``b``, and
    ``c``.
    """

    height: int

    def emit(self, f: Function, c: Context) -> None:
        size = self.height * f.tile.line
        offsets = range(0, size, f.tile.target.vector_bytes)
        for block in f.range(c.record[1] * size, step=size):
            scratch, sums = c.scratch + block, [Variable(f.constant(0)) for _ in offsets]
            for number in f.range(c.record[2]):
                term = c.record + (number * 3 + 3) * 8
                a, b, factor = scratch + term[0], scratch + term[1], (term + 16).splat()
                for offset, total in zip(offsets, sums, strict=True):
                    total.set(total.get() + (a + offset).load() * factor * (b + offset).load())
            for offset, total in zip(offsets, sums, strict=True):
                (scratch + (c.record[0] + offset)).store(total.get())
