"""A plan: tables of steps, and the scratch memory that their records point into."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from equifuse.backends.cpu.codegen.driver import Header, Prefetch, Routine
from equifuse.backends.cpu.codegen.records import Matrix
from equifuse.backends.cpu.planning.scratch import Scratch
from equifuse.backends.cpu.target import Tile
from equifuse.backends.strips import Strip
from equifuse.program.ops import Take
from equifuse.program.view import View


@dataclass
class Step:
    routine: Routine
    record: Any  # Of the type that the routine takes.
    prefetch: Prefetch = field(default_factory=Prefetch)


def running_factors(coefficients: Sequence[float]) -> list[float]:
    """What to multiply a sum by after each of its terms, so that the inner loops need no coefficient."""
    return [c / following for c, following in zip(coefficients, [*coefficients[1:], 1.0], strict=True)]


@dataclass
class Plan:
    """See :class:`equifuse.backends.cpu.codegen.driver.Header` for when each table runs."""

    tile: Tile
    tile_rows: int
    grain: int
    scratch: Scratch = field(default_factory=Scratch)
    prepare: list[Step] = field(default_factory=list)
    before: list[Step] = field(default_factory=list)
    each_tile: list[Step] = field(default_factory=list)
    merge: list[Step] = field(default_factory=list)
    after: list[Step] = field(default_factory=list)
    summed: tuple[int, ...] = ()  # The outputs that have an extra.
    total_bytes: int = 0

    @property
    def tables(self) -> dict[Header, list[Step]]:
        return {
            Header.PREPARE: self.prepare,
            Header.BEFORE: self.before,
            Header.EACH_TILE: self.each_tile,
            Header.MERGE: self.merge,
            Header.AFTER: self.after,
        }

    @property
    def routines(self) -> list[Routine]:
        """In the order of the steps, so that every process lays out the code alike."""
        return [step.routine for table in self.tables.values() for step in table]

    def line(self, strip: Strip, copy: int = 0) -> int:
        """Where a copy of a live strip lies in the scratch memory, with rows in the lanes."""
        while isinstance(strip.op, Take):
            copy = strip.op.positions[copy]
            strip = strip.args[0]
        return self.scratch.live[strip] + copy * self.tile.line

    def matrix(self, view: View) -> Matrix:
        down, across = (stride * self.tile.itemsize for stride in view.strides)
        return Matrix(view.argument, view.offset * self.tile.itemsize, down, across)
