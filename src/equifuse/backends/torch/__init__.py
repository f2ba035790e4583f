"""The ``torch`` back end: runs a program as ordinary operations, on any device and under any transform.

PyTorch differentiates these operations itself, unless a call is so large that it cannot keep their results.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from equifuse import modes
from equifuse.backends import Kernel
from equifuse.backends.torch import chunks
from equifuse.backends.torch.bundles import ARGUMENTS
from equifuse.backends.torch.plan import plan
from equifuse.program.program import Program

GENERATES_CODE = False
READS_INDICES = False
DTYPES = (torch.float32, torch.float64)

_schedule = lru_cache(maxsize=1024)(plan)


def obstacle(device: str) -> str | None:
    return None


def kernel_for(program: Program, dtype: torch.dtype) -> Kernel:
    return partial(run, program)


def run(program: Program, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The outputs, in the dtype of the tensors, which is float32 or float64.

    PyTorch's operators refuse an index that is out of range. Looking first would make a GPU wait.
    """
    device = tensors[0].device.type
    if modes.is_autocast(device):
        with torch.autocast(device, enabled=False):
            return run(program, tensors)
    if not _is_eager(tensors):
        tensors = [_unwrappable(x) if i in program.indices else x for i, x in enumerate(tensors)]
    elif not _needs_gradients(tensors):
        made = chunks.bytes_made(program, tensors)
        if made > chunks.CHUNK_BYTES:
            return chunks.run_in_chunks(_run, program, tensors, math.ceil(made / chunks.CHUNK_BYTES))
    return chunks.run_whole(_run, program, tensors)


def is_large(program: Program, tensors: Sequence[Tensor]) -> bool:
    """Whether autograd would keep so much of this call that derived programs should run instead."""
    return _is_eager(tensors) and chunks.bytes_made(program, tensors) > chunks.LARGE_BYTES


def _run(program: Program, leading: tuple[int, ...], tensors: Sequence[Tensor]) -> list[Tensor]:
    is_eager, needs_gradients = _is_eager(tensors), _needs_gradients(tensors)
    schedule = _schedule(program, is_eager, needs_gradients)
    is_traced = not is_eager and modes.is_traced(tensors)
    outputs = schedule([math.prod(leading), leading, *tensors], tensors[0], is_traced)
    if not needs_gradients:
        return outputs
    unused = [x for position, x in enumerate(tensors, start=ARGUMENTS) if position not in schedule.used]
    return [_tied(output, unused if output.requires_grad else tensors) for output in outputs]


def kernel_count(program: Program, dtype: torch.dtype) -> int:
    return 0


def _is_eager(tensors: Sequence[Tensor]) -> bool:
    """Whether no tracer or transform sees the call, so that it may write in place."""
    return modes.is_plain(tensors) and not any(map(_refuses_writes, tensors))


def _needs_gradients(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def _unwrappable(index: Tensor) -> Tensor:
    """The index with negative entries moved past the end. Compiled operators would count them from the end."""
    return torch.where(index < 0, 2**31 - 1, index)


def _refuses_writes(x: Tensor) -> bool:
    """Whether this is a cotangent that looks like a plain tensor, but whose results cannot be written in place."""
    return modes.has_hidden_axis(x) or modes.is_symbolic_zero(x)


def _tied(output: Tensor, unused: Sequence[Tensor]) -> Tensor:
    """The output plus an empty sum of each unused tensor, whose gradient is then zero as on the other back ends."""
    loose = [x.reshape(-1)[:0] for x in unused if x.requires_grad]
    return output + torch.cat(loose).sum() if loose else output
