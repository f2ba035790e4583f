"""Attention within groups of rows, ready to run: checks the tensors, allocates the results and calls the code."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from equifuse.backends.cpu import jit, outputs
from equifuse.backends.cpu.codegen.attention import Attention, AttentionWord
from equifuse.backends.cpu.codegen.records import encode
from equifuse.backends.cpu.target import Tile, this_processor
from equifuse.backends.cpu.threads import parallel_for
from equifuse.backends.groups import Groups

MOST_KEYS = 2048  # In a group. Past this a span's weights leave the second-level cache, and PyTorch's do not.
WORK_PER_THREAD = 100_000  # Pairs times the numbers in a query's row: about as long as starting a thread takes.


def attend(groups: Groups, scale: float, tensors: Sequence[Tensor]) -> list[Tensor]:
    """``y`` from ``q, k, v``, or ``dq, dk, dv`` from ``q, k, v, dy``. All are ``(..., heads, width)``."""
    tensors = [x.resolve_neg().contiguous() for x in tensors]
    q, k, *_ = tensors
    _check(groups, tensors)
    heads, width = q.shape[-2:]
    code = Attention(heads, width, shared_keys=k.shape[-2] != heads, backward=len(tensors) == 4)
    tile, _, enter = _entry(code, q.itemsize)
    results = [_empty(q, q.shape)]
    if code.backward:
        results += [_empty(k, (*k.shape[:-2], heads, width)).zero_() for _ in range(2)]
    parts = min(torch.get_num_threads(), groups.pairs * heads * width // WORK_PER_THREAD) or 1
    scratch_bytes = code.scratch_bytes(groups.most_keys, tile)
    workspace = q.new_empty(parts * scratch_bytes, dtype=torch.uint8)
    words = [0] * AttentionWord.TENSORS
    words[AttentionWord.GROUPS] = groups.bounds.ctypes.data
    words[AttentionWord.COUNT] = len(groups.bounds)
    words[AttentionWord.SCALE] = encode(scale, tile)
    words[AttentionWord.PARALLEL_FOR] = parallel_for()
    words[AttentionWord.PARTS] = parts
    words[AttentionWord.WORKSPACE] = workspace.data_ptr()
    words[AttentionWord.SCRATCH_BYTES] = scratch_bytes
    words += [x.data_ptr() for x in (*tensors, *results)]
    enter(struct.pack(f"{len(words)}q", *words))
    if code.backward and code.shared_keys:
        results[1:] = [x.sum(-2, keepdim=True) for x in results[1:]]
    return results


def _empty(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    is_large = outputs.is_reused(math.prod(shape) * like.itemsize)
    return outputs.empty(shape, like.dtype) if is_large else like.new_empty(shape)


@lru_cache(64)
def _entry(code: Attention, itemsize: int) -> tuple[Tile, jit.Loaded, Callable[[bytes], None]]:
    """Load the code. Returns its tile, what keeps it in memory, and the function that calls it."""
    tile = Tile(this_processor(), itemsize)
    (loaded,) = jit.load([code], tile)
    return tile, loaded, ctypes.CFUNCTYPE(None, ctypes.c_char_p)(loaded.address)


def _check(groups: Groups, tensors: Sequence[Tensor]) -> None:
    """Raise unless the tensors have just the rows that the groups name. Generated code trusts its pointers."""
    q, k, v, *cotangent = tensors
    heads, width = q.shape[-2:]
    fits = (
        k.shape[-2:] in ((heads, width), (1, width))
        and (q.numel(), k.numel()) == (groups.queries * heads * width, groups.keys * k.shape[-2] * width)
        and v.shape == k.shape
        and all(x.shape == q.shape for x in cotangent)
        and q.dtype in (torch.float32, torch.float64)
        and all(x.dtype is q.dtype and x.is_cpu and (x.data_ptr() or not x.numel()) for x in tensors)
    )
    if not fits:
        got = ", ".join(f"{tuple(x.shape)} ({x.dtype}, {x.device})" for x in tensors)
        raise ValueError(f"Attention expects {groups.queries} queries and {groups.keys} keys alike, but got {got}.")
