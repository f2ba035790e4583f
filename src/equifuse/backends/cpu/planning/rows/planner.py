"""From strips to a plan: schedules the work on a tile, gives each strip its memory, and writes the commands."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

from equifuse.backends.cpu.codegen.frames import NONE, SCRATCH
from equifuse.backends.cpu.codegen.moves import Bytes, Chunks, Clear, Transfer
from equifuse.backends.cpu.codegen.sums import Zero, Zeroing
from equifuse.backends.cpu.planning.indices import Locator
from equifuse.backends.cpu.planning.plan import Command, Plan
from equifuse.backends.cpu.planning.rows.fusion import fuse
from equifuse.backends.cpu.planning.rows.gradients import GradientPlanner
from equifuse.backends.cpu.planning.rows.loops import overwrites, plan_loop, plan_terms
from equifuse.backends.cpu.planning.rows.mixes import MixPlanner
from equifuse.backends.cpu.planning.rows.prefetch import plan_prefetches
from equifuse.backends.cpu.planning.rows.schedule import Chunk, Item, Members, Start, schedule
from equifuse.backends.cpu.target import Tile
from equifuse.backends.strips import Accumulation, Lowered, Products, Strip
from equifuse.program.program import Program


class RowPlanner:
    """Schedules a program once. :meth:`plan` then writes its commands, with or without packed weights."""

    def __init__(self, program: Program, lowered: Lowered, tile: Tile) -> None:
        self.program, self.tile = program, tile
        self.fused = fuse(lowered)
        self.tensors = program.arguments + program.results
        self.outputs = range(len(program.arguments), len(self.tensors))
        self.summed = [number for number in self.outputs if self.tensors[number].index is not None]
        self.items = schedule(self.fused, [tensor.size for tensor in self.tensors], self.summed, tile)

    def plan(self, packs: bool) -> Plan:
        tile = self.tile
        plan = Plan(tile, tile_rows=tile.rows, grain=tile.lanes)
        scratch, mixes, gradients = plan.scratch, MixPlanner(plan, packs), GradientPlanner(plan)
        for number in self.outputs:
            output = self.tensors[number]
            if not output.per_row and output.size:
                plan.prepare.append(Command(Zero(), Zeroing(number, output.size * tile.itemsize, NONE)))
        for item in self.items:
            if isinstance(item.work, Accumulation):
                gradients.reserve(item.work)
        plan.total_bytes = scratch.size  # So far it holds only the sums of the weight gradients.
        gradients.finish([tensor.size for tensor in self.tensors])

        released = self._released(gradients)
        transfers = _Transfers(plan, self.program, self.summed)
        for item in self.items:
            if isinstance(item.work, Members):
                for strip, operand in overwrites(self.fused, item.work.strips, set(released[item])):
                    scratch.inherit(strip, operand)
            for strip in item.touches:
                scratch.acquire(strip, strip.copies * tile.line)
            match item.work:
                case Chunk() as chunk:
                    transfers.add(chunk)
                case Members(strips):
                    plan_loop(plan, self.fused, strips)
                case Start(strip):
                    plan.each_tile.append(Command(Clear(), Bytes(SCRATCH, plan.line(strip), strip.copies * tile.line)))
                case Strip(Products()) as strip:
                    plan_terms(plan, strip)
                case Strip() as strip:
                    mixes.add(strip)
                case Accumulation() as accumulation:
                    gradients.add(accumulation)
            for key in released[item]:
                scratch.release(key)
        scratch.reserve(16 * tile.line)  # Weight gradients read whole blocks, past a strip's last line.
        if not self.program.indices:
            plan_prefetches(plan, [tensor.size * tile.line for tensor in self.tensors])
        return plan

    def _released(self, gradients: GradientPlanner) -> dict[Item, list[Hashable]]:
        """For each item, the keys of the scratch buffers that it is the last to use."""
        last_use: dict[Hashable, Item] = {}
        for item in self.items:
            last_use.update(dict.fromkeys(item.touches, item))
            if isinstance(item.work, Accumulation):
                last_use.update(dict.fromkeys(gradients.buffers(item.work), item))
        released = defaultdict(list)
        for key, item in last_use.items():
            released[item].append(key)
        return released


class _Transfers:
    """Writes the commands that load and store chunks. With indices, they find their rows in tables of addresses."""

    def __init__(self, plan: Plan, program: Program, summed: Sequence[int]) -> None:
        self.plan = plan
        self.locator = Locator(plan, program, summed) if program.indices else None
        # Offsets in the scratch memory: where a load puts the columns that it skips, what a store writes to those,
        # and the row that stands in for those past the end of the tile.
        self.unread = self.zeros = self.spare_row = plan.scratch.reserve(plan.tile.line)
        if program.indices:
            widest = max(x.size for x in program.arguments + program.results if x.per_row)
            self.spare_row = plan.scratch.reserve(widest * plan.tile.itemsize)
            self.zeros = plan.scratch.reserve(plan.tile.line)
            plan.before.append(Command(Clear(), Bytes(SCRATCH, self.zeros, plan.tile.line)))

    def add(self, chunk: Chunk) -> None:
        """Add a chunk to the last command if that is of the same kind and tensor, or else to a new one."""
        plan, commands = self.plan, self.plan.each_tile
        tensor = self.locator.tensor(chunk.tensor, padding=self.spare_row) if self.locator else chunk.tensor
        routine = Transfer(len(chunk.cells), chunk.store, self.locator is not None, plan.is_summed(chunk.tensor))
        if not commands or commands[-1].routine != routine or commands[-1].record.tensor != tensor:
            commands.append(Command(routine, Chunks(tensor, [])))
        words = commands[-1].record.words
        skipped = self.zeros if chunk.store else self.unread
        words.append(chunk.start * plan.tile.itemsize)
        words += (plan.line(*cell) if cell else skipped for cell in chunk.cells)
