"""Routines that copy the operands of matrix products into *panels*, so that the products read adjacent memory.

A panel holds some columns of a matrix, row after row.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from equifuse.backends.cpu.codegen.emit import Function, Pointer, Real
from equifuse.backends.cpu.codegen.records import Matrix, Place
from equifuse.backends.cpu.codegen.routines import Context, Routine
from equifuse.backends.cpu.codegen.shuffles import transpose

_ROWS_TOGETHER = 4  # Read side by side. More rows that lie pages apart would push each other out of the cache.


def copy_run(target: Pointer, source: Pointer, count: int, factor: Real | None = None) -> None:
    """Copy this many adjacent numbers."""
    tile = target.f.tile
    for first in range(0, count, tile.lanes):
        lanes, offset = min(count - first, tile.lanes), first * tile.itemsize
        x = (source + offset).load(lanes)
        (target + offset).store(x if factor is None else x * factor, lanes)


class Packing(NamedTuple):
    target: Matrix  # The first panel.
    advance: int  # From one panel to the next.
    source: Matrix
    depth: int
    panels: int


@dataclass(frozen=True)
class PackWeights(Routine):
    """Copies a matrix into panels of ``width`` columns.

    The source's rows are dense; or, if it ``transposes``, its columns are, and its depth is a multiple of the lanes.
    If the matrices are ``located``, the first entry of a table of addresses takes each tensor's place.
    """

    takes = Packing

    width: int
    transposes: bool
    located: bool

    def work(self, record: Packing) -> int:
        return 3 * record.depth * record.panels * self.width // 2

    def emit(self, f: Function, c: Context) -> None:
        record = c.record
        find = c.address if self.located else c.tensor
        target, source = (find(side.tensor) + side.offset for side in (record.target, record.source))
        depth, advance, pitch = record.depth, record.advance, record.target.down
        down, across, itemsize = record.source.down, record.source.across, f.tile.itemsize
        if not self.transposes:
            for first in f.range(depth, step=_ROWS_TOGETHER):
                for panel in f.range(record.panels):
                    to, start = target + panel * advance, source + panel * (self.width * itemsize)
                    for row in f.range((first + _ROWS_TOGETHER).min(depth), start=first):
                        copy_run(to + row * pitch, start + row * down, self.width)
            return
        for panel in f.range(record.panels):
            for column in range(0, self.width, f.tile.lanes):
                to = target + (panel * advance + column * itemsize)
                start = source + (panel * self.width + column) * across
                count = min(self.width - column, f.tile.lanes)
                for first in f.range(depth, step=f.tile.lanes):
                    columns = [(start + (across * j + first * itemsize)).load() for j in range(count)]
                    rows = transpose(f, columns + [f.constant(0)] * (f.tile.lanes - count))
                    for k, numbers in enumerate(rows):
                        (to + (first + k) * pitch).store(numbers, count)


class Scaled(NamedTuple):
    x: Place
    c: float


class RowPacking(NamedTuple):
    target: int  # In the scratch memory.
    pitch: int
    advance: int
    panels: int
    terms: list[Scaled]


@dataclass(frozen=True)
class PackRows(Routine):
    """Copies the tile's rows of some strips, one strip below the other, into panels of ``width`` copies."""

    takes = RowPacking

    width: int

    def emit(self, f: Function, c: Context) -> None:
        pitch, advance, panels = c.record.pitch, c.record.advance, c.record.panels
        for number in f.range(c.record.terms.count):
            term = c.record.terms[number]
            first = c.scratch + (c.record.target + number * c.valid * pitch)
            factor = term.c
            for row in f.range(c.valid):
                target, source = first + row * pitch, c.find(term.x, row)
                for panel in f.range(panels):
                    to, start = target + panel * advance, source + panel * (self.width * f.tile.itemsize)
                    copy_run(to, start, self.width, factor)
