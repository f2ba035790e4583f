"""Spreads the fetching of the next tile's rows over the steps of this one, so that memory is never idle or flooded."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from equifuse.backends.cpu.codegen.driver import Prefetch
from equifuse.backends.cpu.codegen.matmul import Matmul
from equifuse.backends.cpu.codegen.moves import Transfer
from equifuse.backends.cpu.planning.plan import Plan, Step
from equifuse.backends.cpu.planning.scratch import CACHE_LINE


def plan_prefetches(plan: Plan, sizes: Sequence[int]) -> None:
    """``sizes`` has the bytes of one tile of each tensor."""
    tensors = sorted({step.record.tensor for step in plan.each_tile if isinstance(step.routine, Transfer)})
    if not tensors:
        return
    steps = [(step, count) for step in plan.each_tile if (count := step.routine.prefetches(step.record, plan.tile))]
    # Matrix products have load slots to spare, so the other steps take part only if those are too few.
    for carriers in ([each for each in steps if isinstance(each[0].routine, Matmul)], steps):
        owners, counts = _share(carriers, tensors, sizes)
        if all(counts[tensor] * CACHE_LINE >= sizes[tensor] for tensor in tensors):
            break
    offsets = list(sizes)
    for (step, count), tensor in zip(carriers, owners, strict=True):
        stride = min(-(-sizes[tensor] // counts[tensor]), CACHE_LINE)
        step.prefetch = Prefetch(tensor, offsets[tensor], stride)
        offsets[tensor] += count * stride


def _share(steps: list[tuple[Step, int]], tensors: list[int], sizes: Sequence[int]) -> tuple[list[int], Counter[int]]:
    """A tensor for each step: a transfer's own, else the one served worst so far. Also each tensor's prefetches."""
    owners, counts = [], Counter[int]()
    for step, count in steps:
        if isinstance(step.routine, Transfer):
            counts[step.record.tensor] += count
    for step, count in steps:
        if isinstance(step.routine, Transfer):
            owners.append(step.record.tensor)
        else:
            owners.append(min(tensors, key=lambda tensor: counts[tensor] / sizes[tensor]))
            counts[owners[-1]] += count
    return owners, counts
