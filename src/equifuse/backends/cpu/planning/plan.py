"""A plan: tables of steps, and the scratch memory that their records point into."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from equifuse.backends.cpu.codegen.driver import Routine
from equifuse.backends.cpu.planning.scratch import Scratch
from equifuse.backends.cpu.target import Tile
from equifuse.backends.strips import Strip
from equifuse.program.ops import Take
from equifuse.program.view import View


@dataclass
class Step:
    routine: Routine
    record: list[int]
    prefetch: tuple[int, int, int] = (0, 0, 0)


class Matrix(NamedTuple):
    """Where numbers lie: a tensor or the scratch memory, an offset and two strides, in bytes."""

    tensor: int
    offset: int
    down: int
    across: int


@dataclass
class Plan:
    """See :class:`equifuse.backends.cpu.codegen.driver.Header` for when each table runs."""

    tile: Tile
    scratch: Scratch = field(default_factory=Scratch)
    before: list[Step] = field(default_factory=list)
    each_tile: list[Step] = field(default_factory=list)
    after: list[Step] = field(default_factory=list)
    total_bytes: int = 0
    work: int = 0  # Vector operations for one tile, roughly.

    @property
    def routines(self) -> set[Routine]:
        return {step.routine for step in (*self.before, *self.each_tile, *self.after)}

    def line(self, strip: Strip, copy: int = 0) -> int:
        """Where a copy of a live strip lies in the scratch memory."""
        while isinstance(strip.op, Take):
            copy = strip.op.positions[copy]
            strip = strip.args[0]
        return self.scratch.live[strip] + copy * self.tile.line

    def matrix(self, view: View) -> Matrix:
        down, across = (stride * self.tile.itemsize for stride in view.strides)
        return Matrix(view.argument, view.offset * self.tile.itemsize, down, across)
