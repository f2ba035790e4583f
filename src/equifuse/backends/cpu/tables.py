"""A program's plans as the driver reads them: arrays of words, which the kernel cache keeps."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from equifuse.backends import cache as disk
from equifuse.backends.cpu import jit
from equifuse.backends.cpu.codegen import records
from equifuse.backends.cpu.codegen.driver import Header, Routine
from equifuse.backends.cpu.planning.channels.planner import ChannelPlanner
from equifuse.backends.cpu.planning.costs import Lanes
from equifuse.backends.cpu.planning.plan import Plan
from equifuse.backends.cpu.planning.rows.planner import RowPlanner
from equifuse.backends.cpu.target import Tile
from equifuse.backends.strips import lower
from equifuse.program.program import Program

ALIGNMENT = 4096  # Of each part's scratch memory.


class Tables(NamedTuple):
    """At the positions ``calls``, ``words`` holds the number of one of the ``routines``, in place of its address."""

    words: np.ndarray
    calls: np.ndarray
    routines: Sequence[Routine]
    summed: tuple[int, ...]

    @property
    def scratch_bytes(self) -> int:
        return int(self.words[Header.SCRATCH_BYTES])

    @property
    def total_bytes(self) -> int:
        return int(self.words[Header.TOTAL_BYTES])

    @property
    def tile_rows(self) -> int:
        return int(self.words[Header.TILE_ROWS])


def tables_for(program: Program, tile: Tile, lanes: Lanes) -> list[Tables]:
    """For a few tiles, which read the weights where they lie, and for many, which pack them. They share routines."""

    def build() -> bytes:
        planner = (RowPlanner if lanes is Lanes.ROWS else ChannelPlanner)(program, lower(program), tile)
        plans = [planner.plan(packs) for packs in (False, True)]
        routines = list(dict.fromkeys(plans[0].routines + plans[1].routines))
        return pickle.dumps([_tables(plan, routines) for plan in plans])

    # The cache vouches for a pickle as it does for machine code.
    return pickle.loads(disk.fetch(jit.name_of(__name__, program.digest, tile, lanes), build))


def _tables(plan: Plan, routines: Sequence[Routine]) -> Tables:
    numbers = {routine: number for number, routine in enumerate(routines)}
    words, calls = [0] * len(Header), []
    words[Header.SCRATCH_BYTES] = plan.scratch.size + -plan.scratch.size % ALIGNMENT
    words[Header.TOTAL_BYTES] = plan.total_bytes
    words[Header.TILE_ROWS], words[Header.GRAIN] = plan.tile_rows, plan.grain
    for which, table in plan.tables.items():
        words[which] = len(words)
        words.append(len(table))
        for step in table:
            calls.append(len(words))
            assert isinstance(step.record, step.routine.takes)
            words += (numbers[step.routine], 0, *step.prefetch)
            records.write(step.record, plan.tile, words)
            words[calls[-1] + 1] = len(words) - calls[-1]
    return Tables(np.array(words, np.int64), np.array(calls, np.int64), routines, plan.summed)
