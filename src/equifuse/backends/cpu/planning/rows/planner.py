"""From a program to a plan: schedules the work on a tile, gives each strip its memory, and writes the steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from equifuse.backends.cpu.codegen.driver import SCRATCH
from equifuse.backends.cpu.codegen.moves import Clear, Transfer
from equifuse.backends.cpu.planning.plan import Plan, Step
from equifuse.backends.cpu.planning.rows.fusion import fuse
from equifuse.backends.cpu.planning.rows.loops import overwrites, plan_loop
from equifuse.backends.cpu.planning.rows.mixes import Batch, MixPlanner
from equifuse.backends.cpu.planning.rows.prefetch import plan_prefetches
from equifuse.backends.cpu.planning.rows.schedule import Chunk, Members, Start, Task, schedule
from equifuse.backends.cpu.planning.rows.totals import TotalPlanner
from equifuse.backends.cpu.target import Tile
from equifuse.backends.strips import Accumulation, Strip, lower
from equifuse.program.program import Program


def plan(program: Program, tile: Tile, batch: Batch) -> Plan:
    result, fused = Plan(tile), fuse(lower(program))
    scratch, mixes, totals = result.scratch, MixPlanner(result, batch), TotalPlanner(result)
    tensors = [*program.arguments, *program.results]
    for number in range(len(program.arguments), len(tensors)):
        if not tensors[number].per_row and tensors[number].size:
            result.after.append(Step(Clear(), [number, 0, tensors[number].size * tile.itemsize]))

    widths = [tensor.size for tensor in tensors]
    tasks = schedule(fused, widths, tile)
    last_use: dict[Hashable, Task] = {}
    for task in tasks:
        last_use.update(dict.fromkeys(task.touches, task))
        if isinstance(task.work, Accumulation):
            last_use.update(dict.fromkeys(totals.prepare(task.work), task))
    result.total_bytes = scratch.size
    released = defaultdict(list)
    for key, task in last_use.items():
        released[task].append(key)

    unread = scratch.reserve(tile.line)
    for task in tasks:
        if isinstance(task.work, Members):
            for strip, operand in overwrites(fused, task.work.strips, set(released[task])):
                scratch.inherit(strip, operand)
        for strip in task.touches:
            scratch.acquire(strip, strip.copies * tile.line)
        match task.work:
            case Chunk() as chunk:
                _transfer(result, chunk, unread)
            case Members(strips):
                plan_loop(result, fused, strips)
            case Start(strip):
                result.each_tile.append(Step(Clear(), [SCRATCH, result.line(strip), strip.copies * tile.line]))
            case Strip() as strip:
                mixes.add(strip)
            case Accumulation() as accumulation:
                totals.add(accumulation)
        for key in released[task]:
            scratch.release(key)
    scratch.reserve(16 * tile.line)  # Weight gradients read whole blocks, past a strip's last line.
    plan_prefetches(result, [width * tile.line for width in widths])
    return result


def _transfer(plan: Plan, chunk: Chunk, unread: int) -> None:
    """Successive chunks of one tensor share a step. Columns that nothing reads go to the line ``unread``."""
    routine, steps = Transfer(len(chunk.cells), chunk.store), plan.each_tile
    if not steps or steps[-1].routine != routine or steps[-1].record[0] != chunk.tensor:
        steps.append(Step(routine, [chunk.tensor, 0]))
    record = steps[-1].record
    record[1] += 1
    record.append(chunk.start * plan.tile.itemsize)
    record += (plan.line(*cell) if cell else unread for cell in chunk.cells)
    plan.work += 4 * plan.tile.rows
