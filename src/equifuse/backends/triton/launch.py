"""Runs a plan on one device: holds its tables and kernels, and makes the launches of a call."""

from __future__ import annotations

import hashlib
import linecache
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from equifuse.backends.triton import routines, tuning
from equifuse.backends.triton.plan import Kernel, LaunchPlan, MatrixGradient, MatrixProduct, Span
from equifuse.backends.triton.source import source, tensors_of
from equifuse.program.functions import root_floor


class Workspace(NamedTuple):
    """The memory of one call."""

    scratch: Tensor
    packed: Tensor
    sums: Tensor


class Launcher:
    """A plan, ready to run on one device. ``dtype`` is that of the arithmetic.

    Calls only read what this holds, so threads and streams may share it.
    """

    def __init__(self, plan: LaunchPlan, dtype: torch.dtype, device: torch.device) -> None:
        self.plan = plan
        # `torch.compile(mode="reduce-overhead")` makes the first call with this thread's allocations routed to a CUDA
        # graph's pool, where they would be overwritten. The tables must outlive that.
        with ThreadPoolExecutor(1) as other_thread:
            tables = torch.from_numpy(plan.integers), torch.from_numpy(plan.numbers).to(dtype)
            self.integers, self.numbers = other_thread.map(lambda table: table.to(device), tables)
        self.kernels = _load(source(plan, root_floor(torch.finfo(dtype).tiny, torch.finfo(dtype).eps)))
        self.positions = {
            i: (tensors_of(stage, "load"), tensors_of(stage, "store"))
            for i, stage in enumerate(plan.stages)
            if isinstance(stage, Kernel)
        }
        words = dtype.itemsize // 4
        self.options = {
            "num_warps": tuning.WARPS,
            "maxnreg": min(tuning.REGISTERS * words, 255),
            "enable_reflect_ftz": False,
            "sanitize_overflow": False,
        }
        processors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2
        self.tiles = max(tuning.WORKSPACE // (plan.lines * tuning.ROWS), 1)  # As many as the scratch may hold.
        room = max(tuning.WORKSPACE // max(plan.reduce.block_sums, 1), 1)
        self.blocks = min(max(processors * tuning.BLOCKS_PER_SM // words, 1), self.tiles, room)

    def __call__(self, tensors: Sequence[Tensor], rows: int) -> None:
        """Fill the outputs, which follow the arguments in ``tensors``.

        Per-row arguments have two axes, and ``rows`` is positive.
        """
        plan, reduce = self.plan, self.plan.reduce
        workspace = self.workspace(tensors, rows)
        chunk = rows if plan.resident else self.tiles * tuning.ROWS
        for first in range(0, rows, chunk):
            stop = min(first + chunk, rows)
            for i, stage in enumerate(plan.stages):
                if isinstance(stage, Kernel):
                    self.launch(i, workspace, tensors, first, stop)
                else:
                    self.multiply(stage, workspace, first, stop)
        if reduce.programs:
            sizes = reduce.integers, reduce.library_sums, reduce.block_sums, min(self.blocks, _tiles(rows))
            totals = tuple([tensors[position] for position in reduce.outputs])
            routines.reduce[(reduce.programs,)](workspace.sums, self.integers, *sizes, totals, num_warps=tuning.WARPS)

    def workspace(self, tensors: Sequence[Tensor], rows: int) -> Workspace:
        plan, pack, empty = self.plan, self.plan.pack, self.numbers.new_empty
        if pack.shared:
            packed, weights = empty((pack.length,)), [tensors[position] for position in pack.shared]
            launch = self.kernels["pack"][(math.ceil(pack.length / tuning.BLOCK),)]
            launch(packed, self.integers, self.numbers, pack.integers, pack.numbers, pack.length, *weights)
        else:
            packed = self.numbers[pack.numbers : pack.numbers + pack.length]
        blocks = min(self.blocks, _tiles(rows))
        scratch = empty((plan.lines * tuning.ROWS * (blocks if plan.resident else min(self.tiles, _tiles(rows))),))
        return Workspace(scratch, packed, empty((plan.reduce.library_sums + blocks * plan.reduce.block_sums,)))

    def launch(self, index: int, workspace: Workspace, tensors: Sequence[Tensor], first: int, stop: int) -> None:
        """One kernel, on the rows from ``first`` to ``stop``."""
        loads, stores = self.positions[index]
        tf32 = self.numbers.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        self.kernels[f"stage_{index}"][(min(self.blocks, _tiles(stop - first)),)](
            *(*workspace, self.integers, self.numbers),
            *[tensors[position] for position in loads + stores],
            *(first, stop),
            *[tensors[position].stride(0) for position in loads],
            "tf32" if tf32 else "ieee",
            **self.options,
        )

    def multiply(self, stage: MatrixProduct | MatrixGradient, workspace: Workspace, first: int, stop: int) -> None:
        """One matrix product over the rows of all tiles and all components. In-place calls are not autocast."""
        scratch, packed, sums = workspace
        rows, (height, width) = stop - first, stage.shape
        length = _tiles(rows) * tuning.ROWS
        lines = scratch[: self.plan.lines * length].view(-1, length)
        small = slice(stage.offset, stage.offset + height * width)
        if isinstance(stage, MatrixProduct):
            x, y = (self.lines(lines, span) for span in (stage.operand, stage.result))
            y.view(height, -1).addmm_(packed[small].view(height, width), x.view(width, -1), beta=int(stage.adds))
            return
        a, b = (self.lines(lines, span) for span in (stage.a, stage.b))
        if rows < length:  # What lies past the last row must not be summed.
            a[:, rows:].zero_()
            b[:, rows:].zero_()
        gradient = sums[small].view(height, width)
        gradient.addmm_(a.view(height, -1), b.view(width, -1).T, beta=int(first > 0), alpha=stage.coefficient)

    def lines(self, lines: Tensor, span: Span) -> Tensor:
        chosen = slice(span.start, span.start + span.length)
        return lines.index_select(0, self.integers[chosen]) if span.listed else lines[chosen]


def _tiles(rows: int) -> int:
    return -(-rows // tuning.ROWS)


def _load(text: str) -> dict[str, Any]:
    """Run generated source. Triton reads it back through ``linecache``, and keeps the builds in its own cache."""
    name = f"<equifuse {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(text, name, "exec", dont_inherit=True), namespace)
    return namespace
