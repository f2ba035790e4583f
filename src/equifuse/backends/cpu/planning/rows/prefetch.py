"""Spreads the fetching of the next tile's rows over this tile's commands, so that memory is never idle or flooded."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from equifuse.backends.cpu.codegen.frames import CACHE_LINE
from equifuse.backends.cpu.codegen.matmul import Matmul
from equifuse.backends.cpu.codegen.moves import Transfer
from equifuse.backends.cpu.codegen.routines import Prefetch
from equifuse.backends.cpu.planning.plan import Command, Plan


class _Carrier(NamedTuple):
    """A command, and how many prefetches it can issue."""

    command: Command
    prefetches: int


def plan_prefetches(plan: Plan, sizes: Sequence[int]) -> None:
    """Give the commands their shares of the next tile. ``sizes`` has the bytes of one tile of each tensor."""
    tensors = sorted({command.record.tensor for command in plan.each_tile if isinstance(command.routine, Transfer)})
    if not tensors:
        return
    able = [_Carrier(command, command.routine.prefetches(command.record, plan.tile)) for command in plan.each_tile]
    able = [carrier for carrier in able if carrier.prefetches]
    products = [carrier for carrier in able if isinstance(carrier.command.routine, Matmul)]
    # Matrix products have load slots to spare, so the other commands take part only if those are too few.
    for carriers in (products, able):
        owners, counts = _share(carriers, tensors, sizes)
        if all(counts[tensor] * CACHE_LINE >= sizes[tensor] for tensor in tensors):
            break
    offsets = list(sizes)  # The next tile starts where this one ends.
    for (command, count), tensor in zip(carriers, owners, strict=True):
        stride = min(math.ceil(sizes[tensor] / counts[tensor]), CACHE_LINE)
        command.prefetch = Prefetch(tensor, offsets[tensor], stride)
        offsets[tensor] += count * stride


def _share(carriers: list[_Carrier], tensors: list[int], sizes: Sequence[int]) -> tuple[list[int], Counter[int]]:
    """The tensor that each command should prefetch, and how many prefetches each tensor then gets.

    A transfer takes its own tensor. Any other command takes the one that is served worst so far.
    """
    owners, counts = [], Counter[int]()
    for command, count in carriers:
        if isinstance(command.routine, Transfer):
            counts[command.record.tensor] += count
    for command, count in carriers:
        if isinstance(command.routine, Transfer):
            owners.append(command.record.tensor)
        else:
            neediest = min(tensors, key=lambda tensor: counts[tensor] / sizes[tensor])
            owners.append(neediest)
            counts[neediest] += count
    return owners, counts
