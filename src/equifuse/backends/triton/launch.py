"""Runs a plan on one device: holds its tables and kernels, and makes the launches of a call."""

from __future__ import annotations

import hashlib
import linecache
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from equifuse.backends.triton import steps, tuning
from equifuse.backends.triton.plan import Kernel, MatrixGradient, MatrixProduct, Plan, Span
from equifuse.backends.triton.source import source, tensors_of
from equifuse.program.functions import root_floor


class Launcher:
    """``dtype`` is that of the arithmetic. Calls only read what this holds, so threads and streams may share it."""

    def __init__(self, plan: Plan, dtype: torch.dtype, device: torch.device) -> None:
        self.plan = plan
        self.integers = torch.from_numpy(plan.integers.array()).to(device)
        self.numbers = torch.from_numpy(plan.numbers.array()).to(device, dtype)
        module = _load(source(plan, root_floor(torch.finfo(dtype).tiny, torch.finfo(dtype).eps)))
        self.kernels = {
            i: (module[f"stage_{i}"], tensors_of(stage, "load"), tensors_of(stage, "store"))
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
        room = max(tuning.WORKSPACE // max(plan.block_sums, 1), 1)
        self.blocks = min(max(processors * tuning.BLOCKS_PER_SM // words, 1), self.tiles, room)

    def __call__(self, tensors: Sequence[Tensor], totals: Sequence[Tensor], rows: int) -> None:
        """``tensors`` are the arguments, then the outputs; per-row arguments have two axes. ``rows`` is positive."""
        plan, empty = self.plan, self.numbers.new_empty
        tiles = -(-rows // tuning.ROWS)
        blocks = min(self.blocks, tiles)
        packed, sums = self.pack(tensors), empty((plan.library_sums + blocks * plan.block_sums,))
        scratch = empty((plan.lines * tuning.ROWS * (blocks if plan.resident else min(tiles, self.tiles)),))
        tf32 = scratch.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        chunk = rows if plan.resident else self.tiles * tuning.ROWS
        for first in range(0, rows, chunk):
            stop = min(first + chunk, rows)
            for i, stage in enumerate(plan.stages):
                if not isinstance(stage, Kernel):
                    self.multiply(stage, scratch, packed, sums, first, stop)
                    continue
                kernel, loads, stores = self.kernels[i]
                kernel[(blocks,)](
                    *(scratch, packed, sums, self.integers, self.numbers),
                    *[tensors[position] for position in loads + stores],
                    *(first, stop),
                    *[tensors[position].stride(0) for position in loads],
                    "tf32" if tf32 else "ieee",
                    **self.options,
                )
        if plan.reduce.length:
            sizes = plan.reduce.integers, plan.library_sums, plan.block_sums, blocks
            steps.reduce[(plan.reduce.length,)](sums, self.integers, *sizes, tuple(totals), num_warps=tuning.WARPS)

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        """The weights, scaled and laid out for this call alone."""
        call = self.plan.pack
        if not self.plan.shared:
            return self.numbers[call.numbers : call.numbers + call.length]
        packed, shared = self.numbers.new_empty((call.length,)), tuple([tensors[i] for i in self.plan.shared])
        grid = (-(-call.length // tuning.BLOCK),)
        steps.pack[grid](packed, self.integers, self.numbers, call.integers, call.numbers, call.length, shared)
        return packed

    def multiply(
        self,
        stage: MatrixProduct | MatrixGradient,
        scratch: Tensor,
        packed: Tensor,
        sums: Tensor,
        first: int,
        stop: int,
    ) -> None:
        """One matrix product over the rows of all tiles and all components. In-place calls are not autocast."""
        rows, (height, width) = stop - first, stage.shape
        length = -(-rows // tuning.ROWS) * tuning.ROWS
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


def _load(text: str) -> dict[str, Any]:
    """Run generated source. Triton reads it back through ``linecache``, and keeps the builds in its own cache."""
    name = f"<equifuse {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(text, name, "exec", dont_inherit=True), namespace)
    return namespace
