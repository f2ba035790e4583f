"""A program ready to run: allocates the outputs and calls the generated code."""

from __future__ import annotations

import ctypes
import math
import os
import struct
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from equifuse import modes
from equifuse.backends.cpu import jit, outputs
from equifuse.backends.cpu.codegen.driver import WORK_PER_THREAD, Driver, Frame, Header
from equifuse.backends.cpu.planning.costs import Costs, Lanes
from equifuse.backends.cpu.planning.indices import Extras
from equifuse.backends.cpu.tables import ALIGNMENT, Tables, tables_for
from equifuse.backends.cpu.target import Target, Tile
from equifuse.program.program import Program

TILES_TO_PACK = 24  # With fewer tiles for each thread, repacking the weights does not pay.
_LAUNCHES = 256  # Row counts remembered. Another one costs ten microseconds.
_WORKSPACE, _TENSORS = int(Frame.WORKSPACE), int(Frame.TENSORS)  # Quicker to read.
_SUM_BYTES = 32 << 20  # All threads' private sums may take this much, or as much as the call's tensors.


class Linked:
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


@dataclass(frozen=True, slots=True)
class _Launch:
    """All that follows from the numbers of rows and threads."""

    rows: list[int]  # Of each argument.
    outputs: list[tuple[tuple[int, ...], tuple[int, ...], bool]]  # The shape, the strides, and if it reuses memory.
    frame: list[int]  # With no address yet of a tensor or of the workspace.
    pack: Callable[..., bytes]
    workspace_bytes: int


class Kernel:
    """Takes tensors whose shapes, dtypes and device the runtime has checked. The code checks the entries of indices.

    ``lanes`` forces a planner; by default the cheaper one is taken.
    """

    def __init__(self, program: Program, dtype: torch.dtype, target: Target, lanes: Lanes | None = None) -> None:
        if dtype not in (torch.float32, torch.float64):
            raise TypeError(f"The cpu back end computes in float32 or float64, but got {dtype}.")
        self.program, self.dtype, self.tile, self.lanes = program, dtype, Tile(target, dtype.itemsize), lanes
        self.costs = Costs(program, self.tile)
        self.first, self.counters = program.first_row_argument, tuple(program.counters.values())
        (self.driver,) = jit.load([Driver()], self.tile)
        self.enter = ctypes.CFUNCTYPE(ctypes.c_int64)(self.driver.address)  # Bytes pass as a pointer, unconverted.
        self.linked: dict[Lanes, list[Linked]] = {}
        self.extras = cache(partial(Extras, program))
        self.launch = lru_cache(_LAUNCHES)(self._launch)

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        threads, shape = torch.get_num_threads(), tensors[self.first].shape
        launch = self.launch(threads, shape, *self._counted(tensors)) if self.counters else self.launch(threads, shape)
        frame, alive, place = launch.frame.copy(), [], _TENSORS
        for x in tensors:
            if not x.is_contiguous() or x.is_neg():
                x, frame[place + 1] = _dense_rows(x, launch.rows[(place - _TENSORS) // 2], frame[place + 1])
                alive.append(x)
            frame[place] = address = x.data_ptr()
            if not address and x.numel():
                raise ValueError(f"A tensor of shape {tuple(x.shape)} has no memory. Was its storage freed?")
            place += 2
        results = []
        for sizes, strides, is_large in launch.outputs:
            y = outputs.empty(sizes, self.dtype) if is_large else modes.empty_on_cpu(sizes, strides, self.dtype)
            results.append(y)
            frame[place] = y.data_ptr()
            place += 2
        if _workspace.size < launch.workspace_bytes:
            _workspace.grow(launch.workspace_bytes)
        frame[_WORKSPACE] = _workspace.address
        if refusal := self.enter(launch.pack(*frame)):
            index = tensors[refusal - 1]
            bound = self.extras(()).bounds([x.shape for x in tensors])[refusal - 1]
            raise IndexError(f"An index must lie in [0, {bound}), but runs from {index.min()} to {index.max()}.")
        return results

    def _counted(self, tensors: Sequence[Tensor]) -> list[torch.Size]:
        return [tensors[counter].shape for counter in self.counters]

    def _launch(self, threads: int, shape: torch.Size, *counted: torch.Size) -> _Launch:
        program, itemsize = self.program, self.tile.itemsize
        given = {program.first_row_argument: shape, **dict(zip(self.counters, counted, strict=True))}
        shapes = program.shapes([given.get(position, ()) for position in range(len(program.arguments))])
        rows = math.prod(program.leading(shape))
        lanes = self.lanes or self.costs.cheaper(rows)
        in_place, packed = self._linked(lanes)
        extras = self.extras(in_place.tables.summed)
        tiles = -(-rows // in_place.tables.tile_rows)
        parts = min(threads, tiles, int(rows * self.costs.per_row[lanes]) // WORK_PER_THREAD) or 1
        # Each part has its own sums. Past a point, adding those up costs more than more threads save.
        room = max(sum(map(math.prod, shapes)) * itemsize, _SUM_BYTES)
        private = sum(math.prod(shapes[output]) * itemsize for output in extras.buffers(shapes, parts))
        parts = min(parts, max(room // max(private + in_place.tables.total_bytes, 1), 4))
        linked = packed if tiles >= TILES_TO_PACK * parts else in_place
        words, size = extras.layout(shapes, rows, parts, itemsize, parts * linked.tables.scratch_bytes)

        frame, counts, results = [linked.address, rows, parts, int(parts == 1 < threads), 0], [], []
        for x, expected in zip(program.arguments, shapes, strict=False):
            counts.append(math.prod(expected[: len(expected) - len(x.shape)]))
            frame += (0, x.size * (torch.int64.itemsize if x.is_index else itemsize))
        for y, expected in zip(program.results, shapes[len(counts) :], strict=True):
            sizes = tuple(map(int, expected))
            strides = tuple(math.prod(filter(None, sizes[axis + 1 :])) for axis in range(len(sizes)))
            results.append((sizes, strides, outputs.is_reused(math.prod(sizes) * itemsize)))
            frame += (0, y.size * itemsize)
        frame += words
        return _Launch(counts, results, frame, struct.Struct(f"{len(frame)}q").pack, size)

    def _linked(self, lanes: Lanes) -> list[Linked]:
        """Both ways to read the weights at once, so that a later row count need not wait for the compiler."""
        if lanes not in self.linked:
            both = tables_for(self.program, self.tile, lanes)
            loaded = jit.load(both[0].routines, self.tile)
            self.linked.setdefault(lanes, [Linked(tables, loaded) for tables in both])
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
