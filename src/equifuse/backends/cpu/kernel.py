"""A program ready to run: checks the tensors, allocates the outputs and calls the generated code."""

from __future__ import annotations

import ctypes
import math
import os
import struct
import threading
from collections.abc import Sequence
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from equifuse.backends.cpu import jit, outputs
from equifuse.backends.cpu.driver import Driver, Frame, Header
from equifuse.backends.cpu.plan import plan
from equifuse.backends.cpu.plan_products import packing_routines
from equifuse.backends.cpu.steps import Plan
from equifuse.backends.cpu.target import Target, Tile
from equifuse.program.program import Program

_WORK_PER_THREAD = 12_000  # Vector operations that take about as long as starting a thread on them.
_TILES_TO_PACK = 6  # With fewer tiles for each thread, repacking the weights does not pay.
_ALIGNMENT = 4096


class _Tables:
    """A plan in memory, as the driver reads it."""

    def __init__(self, steps: Plan) -> None:
        self.work, self.scratch_bytes = steps.work, -(-steps.scratch.size // _ALIGNMENT) * _ALIGNMENT
        words = [_parallel_for(), self.scratch_bytes, steps.total_bytes, 0, 0, 0]
        tables = {Header.BEFORE: steps.before, Header.EACH_TILE: steps.each_tile, Header.AFTER: steps.after}
        for which, table in tables.items():
            words[which] = len(words)
            words.append(len(table))
            for routine, record in table:
                words += (jit.address(routine, steps.tile), len(record) + 2, *record)
        self.words = np.array(words, dtype=np.int64)
        self.address = self.words.ctypes.data


class _Workspace(threading.local):
    """Scratch memory, kept between calls. Each Python thread has its own."""

    size = 0
    address = 0

    def grow(self, size: int) -> None:
        self.memory = np.zeros(size + _ALIGNMENT, dtype=np.uint8)
        self.size, self.address = size, -(-self.memory.ctypes.data // _ALIGNMENT) * _ALIGNMENT


_workspace = _Workspace()


class Kernel:
    """Generated code trusts its pointers, so every tensor is checked here, whatever its caller has checked."""

    def __init__(self, program: Program, dtype: torch.dtype, target: Target) -> None:
        if dtype not in (torch.float32, torch.float64):
            raise TypeError(f"The cpu back end computes in float32 or float64, but got {dtype}.")
        self.program, self.dtype, self.tile = program, dtype, Tile(target, dtype.itemsize)
        # For each tensor: its shape after any leading axes, whether it has those, and the bytes of that shape.
        self.arguments = [(x.shape, x.per_row, x.size * dtype.itemsize) for x in program.arguments]
        self.outputs = [(y.shape, y.argument.per_row, y.argument.size * dtype.itemsize) for y in program.outputs]
        self.frame = struct.Struct(f"{Frame.TENSORS + 2 * (len(self.arguments) + len(self.outputs))}q").pack
        self.enter = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(jit.address(Driver(), self.tile))
        direct = plan(program, self.tile, pack=False)
        self.direct = _Tables(direct)
        for routine in packing_routines(direct):  # So that no later row count waits for the compiler.
            jit.address(routine, self.tile)

    @cached_property
    def packed(self) -> _Tables:
        return _Tables(plan(self.program, self.tile, pack=True))

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        position, rank = self.program.first_row_argument
        like = tensors[position]
        leading = tuple(like.shape)[: like.ndim - rank]
        rows, dtype = math.prod(leading), self.dtype
        words: list[int] = []
        alive = []
        for x, (shape, per_row, size) in zip(tensors, self.arguments, strict=True):
            if x.shape != (leading + shape if per_row else shape) or x.dtype is not dtype or not x.is_cpu:
                raise ValueError(
                    f"A kernel expects a {dtype} CPU tensor of shape {leading + shape if per_row else shape}, but got "
                    f"{x.dtype} on {x.device} of shape {tuple(x.shape)}. Was it replaced since the forward pass?"
                )
            stride = size
            if not x.is_contiguous() or x.is_neg():
                x, stride = _dense_rows(x, rows if per_row else 1, size)
                alive.append(x)
            if not (address := x.data_ptr()) and size and (rows or not per_row):
                raise ValueError(f"A tensor of shape {tuple(x.shape)} has no memory. Was its storage freed?")
            words += (address, stride)
        results = []
        for shape, per_row, size in self.outputs:
            results.append(y := outputs.empty(like, leading + shape, rows * size) if per_row else like.new_empty(shape))
            words += (y.data_ptr(), size)

        tiles = -(-rows // self.tile.rows)
        parts = min(torch.get_num_threads(), tiles, tiles * self.direct.work // _WORK_PER_THREAD) or 1
        tables = self.packed if tiles >= _TILES_TO_PACK * parts else self.direct
        if _workspace.size < parts * tables.scratch_bytes:
            _workspace.grow(parts * tables.scratch_bytes)
        self.enter(self.frame(tables.address, rows, parts, _workspace.address, *words))
        return results


def _dense_rows(x: Tensor, rows: int, size: int) -> tuple[Tensor, int]:
    """The tensor with contiguous, evenly spaced rows, copied only if need be, and their distance in bytes."""
    flat = x.resolve_neg().reshape(rows, size // x.itemsize)
    if flat.stride(1) == 1:
        return flat, flat.stride(0) * x.itemsize
    return (flat[:1].contiguous(), 0) if flat.stride(0) == 0 else (flat.contiguous(), size)


@cache
def _parallel_for() -> int:
    """From PyTorch's stable C interface: runs a function on PyTorch's own threads."""
    library = ctypes.CDLL("torch_cpu.dll" if os.name == "nt" else torch._C.__file__)
    return ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value or 0
