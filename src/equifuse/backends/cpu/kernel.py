"""A program ready to run: checks the tensors, allocates the outputs and calls the generated code."""

from __future__ import annotations

import ctypes
import math
import os
import struct
import threading
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from equifuse.backends.cpu import jit, outputs
from equifuse.backends.cpu.codegen.driver import Driver, Frame, Header
from equifuse.backends.cpu.planning.costs import Costs, Lanes
from equifuse.backends.cpu.planning.indices import Extras
from equifuse.backends.cpu.tables import ALIGNMENT, Tables, tables_for
from equifuse.backends.cpu.target import Target, Tile
from equifuse.program.program import Program

_WORK_PER_THREAD = 12_000  # Vector operations that take about as long as starting a thread on them.
_TILES_TO_PACK = 6  # With fewer tiles for each thread, repacking the weights does not pay.
_LAUNCHES = 64  # Row counts remembered. Another one costs a few microseconds.
_SUM_BYTES = 32 << 20  # All threads' private sums may take this much, or as much as the call's tensors.


class _Linked:
    """Tables in memory, with the addresses of their routines."""

    def __init__(self, tables: Tables, loaded: Sequence[jit.Loaded]) -> None:
        self.tables, self.loaded, self.words = tables, loaded, tables.words.copy()
        self.words[tables.calls] = np.array([each.address for each in loaded], np.int64)[tables.words[tables.calls]]
        self.words[Header.PARALLEL_FOR] = parallel_for()
        self.address = self.words.ctypes.data


class _Workspace(threading.local):
    """Scratch memory, kept between calls. Each Python thread has its own."""

    size = 0
    address = 0

    def grow(self, size: int) -> None:
        self.memory = np.zeros(size + ALIGNMENT, dtype=np.uint8)
        self.size, self.address = size, -(-self.memory.ctypes.data // ALIGNMENT) * ALIGNMENT


_workspace = _Workspace()


class _Launch(NamedTuple):
    """All that follows from the numbers of rows and threads."""

    arguments: list[tuple[tuple[int, ...], torch.dtype, int, int]]  # The shape, dtype, rows, and the bytes of one.
    outputs: list[tuple[tuple[int, ...], int, bool]]  # The shape, the bytes of a row, and if it reuses memory.
    head: tuple[int, int, int]  # The frame's first words,
    extras: list[int]  # and its last.
    pack: Callable[..., bytes]
    workspace_bytes: int


class Kernel:
    """Generated code trusts its pointers, so every tensor is checked here, whatever its caller has checked.

    The code itself checks the entries of indices. ``lanes`` forces a planner; by default the cheaper one is taken.
    """

    def __init__(self, program: Program, dtype: torch.dtype, target: Target, lanes: Lanes | None = None) -> None:
        if dtype not in (torch.float32, torch.float64):
            raise TypeError(f"The cpu back end computes in float32 or float64, but got {dtype}.")
        self.program, self.dtype, self.tile, self.lanes = program, dtype, Tile(target, dtype.itemsize), lanes
        self.costs = Costs(program, self.tile)
        self.counters = tuple(program.counters.values())
        (self.driver,) = jit.load([Driver()], self.tile)
        self.enter = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(self.driver.address)
        self.linked: dict[Lanes, list[_Linked]] = {}
        self.launch = lru_cache(_LAUNCHES)(self._launch)

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        program, dtype = self.program, self.dtype
        if len(tensors) != len(program.arguments):
            raise ValueError(f"A kernel expects {len(program.arguments)} tensors, but got {len(tensors)}.")
        counted = [tensors[counter].shape for counter in self.counters] if self.counters else ()
        launch = self.launch(torch.get_num_threads(), tensors[program.first_row_argument].shape, *counted)
        words: list[int] = []
        alive = []
        for x, (shape, kind, rows, stride) in zip(tensors, launch.arguments):  # noqa: B905  (checked above)
            if x.shape != shape or x.dtype is not kind or not x.is_cpu:
                raise ValueError(
                    f"A kernel expects a {kind} CPU tensor of shape {shape}, but got {x.dtype} on {x.device} of "
                    f"shape {tuple(x.shape)}. Was it replaced since the forward pass?"
                )
            if not x.is_contiguous() or x.is_neg():
                x, stride = _dense_rows(x, rows, stride)
                alive.append(x)
            if not (address := x.data_ptr()) and x.numel():
                raise ValueError(f"A tensor of shape {shape} has no memory. Was its storage freed?")
            words += (address, stride)
        results = []
        for shape, stride, large in launch.outputs:
            results.append(y := outputs.empty(shape, dtype) if large else tensors[0].new_empty(size=shape))
            words += (y.data_ptr(), stride)
        if _workspace.size < launch.workspace_bytes:
            _workspace.grow(launch.workspace_bytes)
        if refusal := self.enter(launch.pack(*launch.head, _workspace.address, *words, *launch.extras)):
            index = tensors[refusal - 1]
            bound = Extras(program, ()).bounds([x.shape for x in tensors])[refusal - 1]
            raise IndexError(f"An index must lie in [0, {bound}), but runs from {index.min()} to {index.max()}.")
        return results

    def _launch(self, threads: int, shape: torch.Size, *counted: torch.Size) -> _Launch:
        program, itemsize = self.program, self.tile.itemsize
        given = {program.first_row_argument: shape, **dict(zip(self.counters, counted, strict=True))}
        shapes = program.shapes([given.get(position, ()) for position in range(len(program.arguments))])
        rows = math.prod(program.leading(shape))
        lanes = self.lanes or self.costs.cheaper(rows)
        in_place, packed = self._linked(lanes)
        extras = Extras(program, in_place.tables.summed)
        tiles = -(-rows // in_place.tables.tile_rows)
        parts = min(threads, tiles, int(rows * self.costs.per_row[lanes]) // _WORK_PER_THREAD) or 1
        # Each part has its own sums. Past a point, adding those up costs more than more threads save.
        room = max(sum(map(math.prod, shapes)) * itemsize, _SUM_BYTES)
        private = sum(math.prod(shapes[output]) * itemsize for output in extras.buffers(shapes, parts))
        parts = min(parts, max(room // max(private + in_place.tables.total_bytes, 1), 4))
        linked = packed if tiles >= _TILES_TO_PACK * parts else in_place
        words, size = extras.layout(shapes, rows, parts, itemsize, parts * linked.tables.scratch_bytes)

        arguments = []
        for x, expected in zip(program.arguments, shapes, strict=False):
            kind, count = torch.int64 if x.is_index else self.dtype, math.prod(expected[: len(expected) - len(x.shape)])
            arguments.append((expected, kind, count, x.size * kind.itemsize))
        results = [
            (expected, y.size * itemsize, y.per_row and outputs.is_reused(math.prod(expected) * itemsize))
            for y, expected in zip(program.results, shapes[len(arguments) :], strict=True)
        ]
        pack = struct.Struct(f"{Frame.TENSORS + 2 * len(shapes) + len(words)}q").pack
        return _Launch(arguments, results, (linked.address, rows, parts), words, pack, size)

    def _linked(self, lanes: Lanes) -> list[_Linked]:
        """Both ways to read the weights at once, so that a later row count need not wait for the compiler."""
        if lanes not in self.linked:
            both = tables_for(self.program, self.tile, lanes)
            loaded = jit.load(both[0].routines, self.tile)
            self.linked.setdefault(lanes, [_Linked(tables, loaded) for tables in both])
        return self.linked[lanes]


def _dense_rows(x: Tensor, rows: int, size: int) -> tuple[Tensor, int]:
    """The tensor with contiguous, evenly spaced rows, copied only if need be, and their distance in bytes."""
    flat = x.resolve_neg().reshape(rows, size // x.itemsize)
    if flat.stride(1) == 1:
        return flat, flat.stride(0) * x.itemsize
    return (flat[:1].contiguous(), 0) if flat.stride(0) == 0 else (flat.contiguous(), size)


@cache
def parallel_for() -> int:
    """From PyTorch's stable C interface: runs a function on PyTorch's own threads."""
    library = ctypes.CDLL("torch_cpu.dll" if os.name == "nt" else torch._C.__file__)
    return ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value or 0
