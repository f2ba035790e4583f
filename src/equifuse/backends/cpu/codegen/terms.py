"""A sum of products whose terms lie in its record. Very long programs use it, since it needs no code of its own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from equifuse.backends.cpu.codegen.emit import Function, Variable
from equifuse.backends.cpu.codegen.routines import Context, Routine


class LineProduct(NamedTuple):
    """``c a b``, from the first lines of ``a`` and ``b``."""

    a: int
    b: int
    c: float


class SumOfProducts(NamedTuple):
    y: int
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
            scratch, sums = c.scratch + block, [Variable(f.constant(0)) for _ in offsets]
            for term in c.record.terms:
                a, b, factor = scratch + term.a, scratch + term.b, term.c
                for offset, total in zip(offsets, sums, strict=True):
                    total.set(total.get() + (a + offset).load() * factor * (b + offset).load())
            for offset, total in zip(offsets, sums, strict=True):
                (scratch + (c.record.y + offset)).store(total.get())
