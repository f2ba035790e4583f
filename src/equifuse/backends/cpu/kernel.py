"""A program ready to run: allocates the outputs and calls the generated code."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from equifuse import modes
from equifuse.backends.cpu import jit, outputs
from equifuse.backends.cpu.codegen.driver import Driver
from equifuse.backends.cpu.codegen.frames import UNLIMITED, FrameWord, frame_of, tensor_word
from equifuse.backends.cpu.codegen.team import WORK_PER_THREAD
from equifuse.backends.cpu.planning.costs import Costs, Lanes
from equifuse.backends.cpu.tables import Tables, tables_for
from equifuse.backends.cpu.target import Target, Tile
from equifuse.backends.cpu.threads import team
from equifuse.program.program import Program

_SHAPES = 256  # How many numbers of rows a kernel remembers. Another one costs ten microseconds.
_TEAM, _FIRST_TENSOR = int(FrameWord.TEAM), tensor_word(0)  # Quicker to read.


class Linked:
    """Tables in memory, with the addresses of their routines."""

    def __init__(self, tables: Tables, loaded: Sequence[jit.Loaded]) -> None:
        self.loaded, self.words = loaded, tables.words.copy()
        addresses = np.array([each.address for each in loaded], np.int64)
        self.words[tables.calls] = addresses[tables.words[tables.calls]]
        self.address = self.words.ctypes.data


# Where the frame holds an output's address, its shape, its strides, and whether it is large enough to reuse memory.
# A named tuple takes longer to unpack.
_Output = tuple[int, tuple[int, ...], tuple[int, ...], bool]


@dataclass(frozen=True, slots=True)
class _Sized:
    """All that follows from the numbers of rows."""

    frame: list[int]  # With no address yet of a tensor or of the team. Writing to an array would take longer.
    pack: Callable[..., bytes]  # Turns the frame's words into bytes.
    rows: dict[int, int]  # Of each argument, by the word that holds its address.
    outputs: list[_Output]


class Kernel:
    """Runs a program on tensors whose shapes, dtypes and device the runtime has checked.

    The generated code checks the entries of indices. ``lanes`` forces a planner; by default the cheaper one runs.
    """

    def __init__(self, program: Program, dtype: torch.dtype, target: Target, lanes: Lanes | None = None) -> None:
        if dtype not in (torch.float32, torch.float64):
            raise TypeError(f"The cpu back end computes in float32 or float64, but got {dtype}.")
        self.program, self.dtype, self.lanes = program, dtype, lanes
        self.tile = Tile(target, dtype.itemsize)
        self.costs = Costs(program, self.tile)
        self.first = program.first_row_argument
        self.counters = tuple(program.counters.values())  # The arguments that count the rows of the indices.
        self.words = [tensor_word(position) for position in range(len(program.arguments))]
        (self.driver,) = jit.load([Driver(WORK_PER_THREAD)], self.tile)
        self.enter = ctypes.CFUNCTYPE(ctypes.c_int64)(self.driver.address)  # Bytes pass as a pointer, unconverted.
        self.linked: dict[Lanes, Linked] = {}
        self.sized = lru_cache(_SHAPES)(self._sized)

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        shape = tensors[self.first].shape
        sized = self.sized(shape, *self._counted(tensors)) if self.counters else self.sized(shape)
        frame, copies, word = sized.frame.copy(), [], _FIRST_TENSOR
        for x in tensors:
            if not x.is_contiguous() or x.is_neg():
                x, frame[word + 1] = _dense_rows(x, sized.rows[word], row_bytes=frame[word + 1])
                copies.append(x)  # It must outlive the call.
            frame[word] = address = x.data_ptr()
            if not address and x.numel():
                raise ValueError(f"A tensor of shape {tuple(x.shape)} has no memory. Was its storage freed?")
            word += 2  # Past its address and its row stride.
        results = []
        for word, sizes, strides, is_large in sized.outputs:
            y = outputs.empty(sizes, self.dtype) if is_large else modes.empty_on_cpu(sizes, strides, self.dtype)
            results.append(y)
            frame[word] = y.data_ptr()
        frame[_TEAM] = team.address
        if refusal := team.run(self.enter, sized.pack(*frame)):  # The driver writes to these bytes, which are new.
            raise self._out_of_range(tensors, refusal - 1)
        return results

    def _counted(self, tensors: Sequence[Tensor]) -> list[torch.Size]:
        return [tensors[counter].shape for counter in self.counters]

    def _out_of_range(self, tensors: Sequence[Tensor], position: int) -> IndexError:
        index, bound = tensors[position], self.program.options.get(position, UNLIMITED)
        if position in self.program.counters:
            bound = min(bound, len(tensors[self.program.counters[position]]))
        return IndexError(f"An index must lie in [0, {bound}), but runs from {index.min()} to {index.max()}.")

    def _sized(self, shape: torch.Size, *counted: torch.Size) -> _Sized:
        """Prepare calls whose first row argument, and whose ``counters``, have these shapes."""
        program, itemsize = self.program, self.tile.itemsize
        given = {self.first: shape, **dict(zip(self.counters, counted, strict=True))}
        shapes = program.shapes([given.get(position, ()) for position in range(len(program.arguments))])
        rows = math.prod(program.leading(shape))
        counts = {index: shapes[counter][0] for index, counter in program.counters.items()}
        row_bytes = [x.size * (8 if x.is_index else itemsize) for x in program.arguments + program.results]
        plan = self._linked(self.lanes or self.costs.cheaper(rows))
        frame = frame_of(plan.address, rows, 0, [(0, size) for size in row_bytes], counts, program.indices)

        argument_rows, results = {}, []
        for word, x, expected in zip(self.words, program.arguments, shapes, strict=False):
            leading = expected[: len(expected) - len(x.shape)]
            argument_rows[word] = math.prod(leading)
        for position in range(len(program.arguments), len(shapes)):
            sizes = tuple(map(int, shapes[position]))
            is_large = outputs.is_reused(math.prod(sizes) * itemsize)
            results.append((tensor_word(position), sizes, _contiguous_strides(sizes), is_large))
        return _Sized(frame, struct.Struct(f"{len(frame)}q").pack, argument_rows, results)

    def _linked(self, lanes: Lanes) -> Linked:
        if lanes not in self.linked:
            tables = tables_for(self.program, self.tile, lanes)
            self.linked.setdefault(lanes, Linked(tables, jit.load(tables.routines, self.tile)))
        return self.linked[lanes]


def _contiguous_strides(sizes: tuple[int, ...]) -> tuple[int, ...]:
    """The strides that ``torch.empty`` would give. It counts an empty axis as 1."""
    lengths = [max(size, 1) for size in sizes]
    return tuple(math.prod(lengths[axis + 1 :]) for axis in range(len(sizes)))


def _dense_rows(x: Tensor, rows: int, row_bytes: int) -> tuple[Tensor, int]:
    """The tensor with contiguous, evenly spaced rows, copied only if need be, and their distance in bytes."""
    flat = x.resolve_neg().reshape(rows, row_bytes // x.itemsize)
    if flat.stride(1) == 1:
        return flat, flat.stride(0) * x.itemsize
    if flat.stride(0) == 0:  # One row, expanded.
        return flat[:1].contiguous(), 0
    return flat.contiguous(), row_bytes
