"""Memory for large outputs and scratch, used again once their tensors are gone.

The system allocator hands large blocks back to the operating system, and touching fresh pages can take longer than
the kernel that fills them. The price is that such a tensor's storage cannot be resized.
"""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

IDLE_LIMIT = int(os.environ.get("EQUIFUSE_IDLE_MB", "512")) << 20
_SMALLEST = 1 << 20
_ALIGNMENT = 64

# Oldest first. A tensor may die in any thread at any time, so there is no lock: a block is owned by who pops it.
_idle: dict[int, np.ndarray] = {}


def is_reused(size: int) -> bool:
    """Whether an output of this many bytes should come from :func:`empty`."""
    return size >= _SMALLEST and IDLE_LIMIT > 0


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """An uninitialised tensor, whose storage covers no more than its own bytes."""
    block = _take(math.prod(shape) * dtype.itemsize)
    lease = np.ndarray(shape, f"f{dtype.itemsize}", block)
    weakref.finalize(lease, _give_back, block).atexit = False
    return torch.from_numpy(lease)


@contextmanager
def borrowed(size: int) -> Iterator[np.ndarray]:
    """At least this many uninitialised bytes, which are idle memory again afterwards."""
    block = _take(size)
    try:
        yield block
    finally:
        _give_back(block)


def release() -> None:
    """Give all idle memory back to the system."""
    _idle.clear()


def _take(size: int) -> np.ndarray:
    """The newest idle block that holds this many bytes and at most twice as many, or else a new one."""
    blocks = _idle.copy()
    for key, block in reversed(blocks.items()):
        if size <= block.size <= 2 * size and _idle.pop(key, None) is not None:
            return block
    for key, block in blocks.items():
        if size // 2 <= block.size < size:  # The new block will serve these sizes too.
            _idle.pop(key, None)
    room = size + size // 16  # Row counts vary from batch to batch. Pages that are never touched cost nothing.
    memory = np.empty(room + _ALIGNMENT, dtype=np.uint8)  # NumPy asks for huge pages.
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + room]


def _give_back(block: np.ndarray) -> None:
    """Keep a block as idle memory, and drop the oldest ones down to the limit."""
    if block.size > IDLE_LIMIT:
        return
    _idle[id(block)] = block
    blocks = _idle.copy()
    excess = sum(other.size for other in blocks.values()) - IDLE_LIMIT
    for key, other in blocks.items():
        if excess <= 0:
            break
        _idle.pop(key, None)
        excess -= other.size
