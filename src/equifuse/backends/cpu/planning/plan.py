"""A plan: tables of commands, and the scratch memory that their records point into."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from equifuse.backends.cpu.codegen.frames import NONE, Header, Index, Sum
from equifuse.backends.cpu.codegen.records import Matrix, Record
from equifuse.backends.cpu.codegen.routines import Prefetch, Routine
from equifuse.backends.cpu.planning.scratch import Scratch
from equifuse.backends.cpu.target import Tile
from equifuse.backends.strips import Strip
from equifuse.program.ops import Take
from equifuse.program.view import View


@dataclass
class Command:
    """One call of a compiled routine."""

    routine: Routine
    record: Record  # Of the type that the routine takes.
    prefetch: Prefetch = field(default_factory=Prefetch)
    turn: int = NONE  # In a table that is not about a tile: commands of different turns may run at the same time.


def running_factors(coefficients: Sequence[float]) -> list[float]:
    """What to multiply a sum by after each of its terms, so that the inner loops need no coefficient."""
    following = [*coefficients[1:], 1.0]
    return [c / d for c, d in zip(coefficients, following, strict=True)]


@dataclass
class Plan:
    """The commands of a kernel, in five lists called *tables*.

    The rows of a call are cut into one *part* for each thread, and each part into tiles of ``tile_rows`` rows. See
    :class:`equifuse.backends.cpu.codegen.frames.Header` for when each table runs.
    """

    tile: Tile
    tile_rows: int
    grain: int  # Each part's rows are a multiple of this.
    scratch: Scratch = field(default_factory=Scratch)  # Each part's own.
    packed: Scratch = field(default_factory=Scratch)  # The weights that all parts read.
    indices: list[Index] = field(default_factory=list)
    sums: list[Sum] = field(default_factory=list)
    prepare: list[Command] = field(default_factory=list)
    before: list[Command] = field(default_factory=list)
    each_tile: list[Command] = field(default_factory=list)
    merge: list[Command] = field(default_factory=list)
    after: list[Command] = field(default_factory=list)
    total_bytes: int = 0  # Of the sums over all rows, which lie first in the scratch memory.
    packing_gain: float = 0  # The vector operations that each row saves, since the weights are packed.

    @property
    def tables(self) -> dict[Header, list[Command]]:
        return {
            Header.PREPARE: self.prepare,
            Header.BEFORE: self.before,
            Header.EACH_TILE: self.each_tile,
            Header.MERGE: self.merge,
            Header.AFTER: self.after,
        }

    @property
    def routines(self) -> list[Routine]:
        """In the order of the commands, so that every process lays out the code alike."""
        return [command.routine for table in self.tables.values() for command in table]

    def is_summed(self, tensor: int) -> bool:
        """Whether the tiles add to this output."""
        return any(each.tensor == tensor for each in self.sums)

    def prepare_in_turns(self, commands: Iterable[Command]) -> None:
        """Add commands that run before the tiles, and that different threads may run at the same time."""
        for command in commands:
            command.turn = len(self.prepare)
            self.prepare.append(command)

    def line(self, strip: Strip, copy: int = 0) -> int:
        """Where a copy of a live strip lies in the scratch memory, with rows in the lanes."""
        while isinstance(strip.op, Take):
            copy = strip.op.positions[copy]
            strip = strip.args[0]
        return self.scratch.live[strip] + copy * self.tile.line

    def matrix(self, view: View) -> Matrix:
        """A view of two axes, in bytes."""
        down, across = (stride * self.tile.itemsize for stride in view.strides)
        return Matrix(view.argument, view.offset * self.tile.itemsize, down, across)
