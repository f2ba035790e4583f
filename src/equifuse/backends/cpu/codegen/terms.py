"""A routine that reads the terms of a sum of products from its record.

It is slower than a compiled loop, but one routine serves every sum. So very long programs use it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from equifuse.backends.cpu.codegen.emit import Function, Variable
from equifuse.backends.cpu.codegen.routines import Context, Routine


class LineProduct(NamedTuple):
    """The term ``c a b``. ``a`` and ``b`` are where the first copies of two strips lie in the scratch memory."""

    a: int
    b: int
    c: float


class SumOfProducts(NamedTuple):
    y: int  # An offset in the scratch memory.
    blocks: int
    terms: list[LineProduct]


@dataclass(frozen=True)
class Terms(Routine):
    """``y[u] = Σ c a[u] b[u]``, with rows in the lanes, in blocks of ``height`` copies."""

    takes = SumOfProducts

    height: int

    def emit(self, f: Function, c: Context) -> None:
        size = self.height * f.tile.line
        offsets = range(0, size, f.tile.target.vector_bytes)
        for block in f.range(c.record.blocks * size, step=size):
            scratch = c.scratch + block
            sums = [Variable(f.constant(0)) for _ in offsets]
            for term in c.record.terms:
                a, b, factor = scratch + term.a, scratch + term.b, term.c
                for offset, total in zip(offsets, sums, strict=True):
                    total.set(total.get() + (a + offset).load() * factor * (b + offset).load())
            for offset, total in zip(offsets, sums, strict=True):
                (scratch + (c.record.y + offset)).store(total.get())
