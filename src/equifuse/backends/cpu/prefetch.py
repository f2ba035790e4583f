"""Decides when the next tile's rows are fetched from memory.

Matrix products leave the memory system idle, so their inner loops ask for the rows a little at a time. Where they are
too few for that, each load or store asks for its own successor.
"""

from __future__ import annotations

from bisect import bisect
from collections.abc import Mapping
from itertools import accumulate

from equifuse.backends.cpu.matmul import PREFETCH_STRIDE, Matmul, iterations
from equifuse.backends.cpu.moves import Locate, Transfer
from equifuse.backends.cpu.steps import Plan, Step

_TILE_BYTES = 256 << 10  # Rows that take more than this would push the current tile out of the cache.
_ALONG_ROW = 256  # Bytes: how far such rows are fetched ahead instead.


def plan_prefetches(plan: Plan, sizes: Mapping[int, int]) -> None:
    """Fill in the records. ``sizes`` has the bytes of one tile of each tensor that is loaded or stored."""
    ahead = dict.fromkeys(sizes, _ALONG_ROW) if sum(sizes.values()) > _TILE_BYTES else _spread(plan, sizes)
    tensors = {record[1]: record[0] for routine, record in plan.each_tile if isinstance(routine, Locate)}
    for routine, record in plan.each_tile:
        if isinstance(routine, Transfer):
            record[1] = ahead[tensors[record[0]]]


def _spread(plan: Plan, sizes: Mapping[int, int]) -> dict[int, int]:
    """Share the products among the tensors. Returns how far ahead each tensor's transfers must still fetch."""
    products = [(step, iterations(step.record)) for step in plan.each_tile if isinstance(step.routine, Matmul)]
    total = sum(count for _, count in products)
    tensors = [t for t, end in zip(sizes, accumulate(sizes.values()), strict=True) if end <= total * PREFETCH_STRIDE]
    ends = list(accumulate(sizes[tensor] for tensor in tensors))
    shares: dict[int, list[tuple[Step, int]]] = {}
    done = 0
    for step, count in products if tensors else ():
        shares.setdefault(tensors[bisect(ends, (done + count / 2) / total * ends[-1])], []).append((step, count))
        done += count
    ahead = dict(sizes)
    for tensor, share in shares.items():
        stride, offset = -(-sizes[tensor] // sum(count for _, count in share)), sizes[tensor]
        if stride <= PREFETCH_STRIDE:
            ahead[tensor] = 0
            for step, count in share:
                step.record[6:9] = tensor, offset, stride
                offset += count * stride
    return ahead
