"""A program ready to run: checks the tensors, allocates the outputs and calls the generated code."""

from __future__ import annotations

import ctypes
import math
import os
import struct
import threading
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from equifuse.backends.cpu import jit, outputs
from equifuse.backends.cpu.codegen.driver import STEP_WORDS, Driver, Frame, Header
from equifuse.backends.cpu.planning.plan import Plan
from equifuse.backends.cpu.planning.rows.mixes import Batch, matvecs, other_routines
from equifuse.backends.cpu.planning.rows.planner import plan
from equifuse.backends.cpu.target import Target, Tile
from equifuse.program.program import Program

_WORK_PER_THREAD = 12_000  # Vector operations that take about as long as starting a thread on them.
_TILES_TO_PACK = 6  # With fewer tiles for each thread, repacking the weights does not pay.
_LANES_PER_ROW = 4  # A row on its own costs about as much as this many lanes of a vector of rows.
_LAUNCHES = 64  # Row counts remembered. Another one costs a few microseconds.
_SUM_BYTES = 32 << 20  # All threads' weight gradients may take this much, or as much as the rows.
_ALIGNMENT = 4096


class _Tables:
    """A plan in memory, as the driver reads it."""

    def __init__(self, steps: Plan) -> None:
        self.work, self.scratch_bytes = steps.work, -(-steps.scratch.size // _ALIGNMENT) * _ALIGNMENT
        self.total_bytes = steps.total_bytes
        words = [_parallel_for(), self.scratch_bytes, steps.total_bytes, 0, 0, 0]
        tables = {Header.BEFORE: steps.before, Header.EACH_TILE: steps.each_tile, Header.AFTER: steps.after}
        for which, table in tables.items():
            words[which] = len(words)
            words.append(len(table))
            for step in table:
                routine = jit.address(step.routine, steps.tile)
                words += (routine, STEP_WORDS + len(step.record), *step.prefetch, *step.record)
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


class _Launch(NamedTuple):
    """All that follows from the leading axes and the number of threads."""

    arguments: list[tuple[tuple[int, ...], int, int]]  # Each tensor's shape, its rows, and the bytes of one.
    outputs: list[tuple[tuple[int, ...], int, bool]]  # The shape, the bytes of a row, and if it reuses memory.
    head: tuple[int, int, int]  # The frame's first words.
    scratch_bytes: int


class Kernel:
    """Generated code trusts its pointers, so every tensor is checked here, whatever its caller has checked."""

    def __init__(self, program: Program, dtype: torch.dtype, target: Target) -> None:
        if dtype not in (torch.float32, torch.float64):
            raise TypeError(f"The cpu back end computes in float32 or float64, but got {dtype}.")
        self.program, self.dtype, self.tile = program, dtype, Tile(target, dtype.itemsize)
        self.frame = struct.Struct(f"{Frame.TENSORS + 2 * (len(program.arguments) + len(program.outputs))}q").pack
        self.enter = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(jit.address(Driver(), self.tile))
        self.launch = lru_cache(_LAUNCHES)(self._launch)
        self.few_rows = self.tile.lanes // _LANES_PER_ROW if matvecs(program, self.tile) else 0
        steps = plan(program, self.tile, Batch.SOME)
        self.tables = {Batch.SOME: _Tables(steps)}
        for routine in other_routines(program, steps):  # So that no later row count waits for the compiler.
            jit.address(routine, self.tile)

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        like, dtype = tensors[self.program.first_row_argument], self.dtype
        arguments, shapes, head, scratch_bytes = self.launch(like.shape, torch.get_num_threads())
        if len(tensors) != len(arguments):
            raise ValueError(f"A kernel expects {len(arguments)} tensors, but got {len(tensors)}.")
        words: list[int] = []
        alive = []
        for position, x in enumerate(tensors):
            shape, rows, stride = arguments[position]
            if x.shape != shape or x.dtype is not dtype or not x.is_cpu:
                raise ValueError(
                    f"A kernel expects a {dtype} CPU tensor of shape {shape}, but got {x.dtype} on {x.device} of "
                    f"shape {tuple(x.shape)}. Was it replaced since the forward pass?"
                )
            if not x.is_contiguous() or x.is_neg():
                x, stride = _dense_rows(x, rows, stride)
                alive.append(x)
            if not (address := x.data_ptr()) and x.numel():
                raise ValueError(f"A tensor of shape {shape} has no memory. Was its storage freed?")
            words += (address, stride)
        results = []
        for shape, stride, large in shapes:
            results.append(y := outputs.empty(shape, dtype) if large else like.new_empty(size=shape))
            words += (y.data_ptr(), stride)
        if _workspace.size < scratch_bytes:
            _workspace.grow(scratch_bytes)
        self.enter(self.frame(*head, _workspace.address, *words))
        return results

    def _launch(self, shape: torch.Size, threads: int) -> _Launch:
        program, itemsize = self.program, self.tile.itemsize
        leading = program.leading(shape)
        rows = math.prod(leading)
        tiles = -(-rows // self.tile.rows)
        parts = self._parts(tiles, threads)
        batch = Batch.MANY if tiles >= _TILES_TO_PACK * parts else Batch.SOME
        batch = Batch.FEW if 0 < rows <= self.few_rows else batch
        tables = self.tables.get(batch) or self.tables.setdefault(batch, _Tables(plan(program, self.tile, batch)))
        arguments = [(x.shape_at(leading), rows if x.per_row else 1, x.size * itemsize) for x in program.arguments]
        results = [
            (y.shape_at(leading), y.size * itemsize, y.per_row and outputs.is_reused(rows * y.size * itemsize))
            for y in program.results
        ]
        return _Launch(arguments, results, (tables.address, rows, parts), parts * tables.scratch_bytes)

    def _parts(self, tiles: int, threads: int) -> int:
        """Each part has its own weight gradients. Past a point, adding those up costs more than more threads save."""
        tables = self.tables[Batch.SOME]
        room = max(tiles * self.tile.line * self.program.traffic, _SUM_BYTES)
        affordable = max(room // max(tables.total_bytes, 1), 4)
        return min(threads, tiles, tiles * tables.work // _WORK_PER_THREAD, affordable) or 1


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
