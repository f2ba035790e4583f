"""A program's plans as the driver reads them: an array of words, which the kernel cache keeps."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from equifuse.backends import cache as disk
from equifuse.backends.cpu import jit
from equifuse.backends.cpu.codegen import records
from equifuse.backends.cpu.codegen.frames import PAGE, Header
from equifuse.backends.cpu.codegen.routines import Head, Routine
from equifuse.backends.cpu.planning.channels.planner import ChannelPlanner
from equifuse.backends.cpu.planning.costs import Costs, Lanes
from equifuse.backends.cpu.planning.plan import Plan
from equifuse.backends.cpu.planning.rows.planner import RowPlanner
from equifuse.backends.cpu.target import Tile, rounded_up
from equifuse.backends.strips import lower
from equifuse.program.program import Program


class Tables(NamedTuple):
    """A program's plans, before their routines are loaded.

    At the positions ``calls``, ``words`` holds the number of one of the ``routines``, in place of its address.
    """

    words: np.ndarray
    calls: np.ndarray
    routines: Sequence[Routine]


def tables_for(program: Program, tile: Tile, lanes: Lanes) -> Tables:
    """Two plans, which share their routines: one reads the weights where they lie, and one packs them first."""

    def build() -> bytes:
        kind = RowPlanner if lanes is Lanes.ROWS else ChannelPlanner
        planner = kind(program, lower(program), tile)
        in_place, packing = planner.plan(packs=False), planner.plan(packs=True)
        writer = _Writer(program, lanes, in_place.routines + packing.routines)
        writer.add(in_place)
        writer.words[Header.PACKING] = len(writer.words)
        writer.add(packing)
        words, calls = (np.array(each, np.int64) for each in (writer.words, writer.calls))
        return pickle.dumps(Tables(words, calls, list(writer.numbers)))

    # The cache vouches for a pickle as it does for machine code.
    return pickle.loads(disk.fetch(jit.name_of(__name__, program.digest, tile, lanes), build))


class _Writer:
    """Writes plans as words: for each, its header, its lists, and its tables of commands."""

    def __init__(self, program: Program, lanes: Lanes, routines: Sequence[Routine]) -> None:
        self.program, self.lanes = program, lanes
        self.numbers = {routine: number for number, routine in enumerate(dict.fromkeys(routines))}
        self.words: list[int] = []
        self.calls: list[int] = []

    def add(self, plan: Plan) -> None:
        words, start = self.words, len(self.words)
        header = self._header(plan)
        words += [header.get(field, 0) for field in Header]
        for field, items in ((Header.INDICES, plan.indices), (Header.SUMS, plan.sums)):
            words[start + field] = len(words) - start
            records.write([items], plan.tile, words)
        for field, table in plan.tables.items():
            words[start + field] = len(words) - start
            words.append(len(table))
            for command in table:
                assert isinstance(command.record, command.routine.takes)
                record: list[int] = []
                records.write(command.record, plan.tile, record)
                length = records.size_of(Head) // 8 + len(record)
                head = Head(self.numbers[command.routine], length, command.turn, command.prefetch)
                self.calls.append(len(words))
                records.write(head, plan.tile, words)
                words += record

    def _header(self, plan: Plan) -> dict[Header, int]:
        tensors, itemsize = self.program.arguments + self.program.results, plan.tile.itemsize
        return {
            Header.TILE_ROWS: plan.tile_rows,
            Header.GRAIN: plan.grain,
            Header.TENSORS: len(tensors),
            Header.ROW_BYTES: sum(x.size for x in tensors if x.per_row and x.index is None) * itemsize,
            Header.SHARED_BYTES: sum(x.size for x in tensors if not x.per_row) * itemsize,
            Header.SCRATCH_BYTES: rounded_up(plan.scratch.size, PAGE),
            Header.TOTAL_BYTES: plan.total_bytes,
            Header.PACKED_BYTES: plan.packed.size,
            Header.ROW_WORK: round(Costs(self.program, plan.tile).per_row[self.lanes]),
            Header.PACKING_GAIN: round(plan.packing_gain),
            Header.PREPARE_WORK: sum(command.routine.work(command.record) for command in plan.prepare),
            Header.AFTER_WORK: sum(command.routine.work(command.record) for command in plan.after),
        }
