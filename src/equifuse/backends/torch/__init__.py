"""The ``torch`` back end: runs a program as ordinary operations, on any device and under any transform.

PyTorch differentiates these operations itself.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from equifuse import modes
from equifuse.backends import Kernel
from equifuse.backends.indices import run_with_indices
from equifuse.backends.torch.plan import plan
from equifuse.backends.watcher import watcher_of
from equifuse.program.program import Program

GENERATES_CODE = False
DTYPES = (torch.float32, torch.float64)

_schedule = lru_cache(maxsize=1024)(plan)


def obstacle(device: str) -> str | None:
    return None


def kernel_for(program: Program, dtype: torch.dtype) -> Kernel:
    return partial(run, program)


def run(program: Program, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The outputs, in the dtype of the tensors, which is float32 or float64."""
    return run_with_indices(_run, program, tensors)


def _run(program: Program, tensors: Sequence[Tensor]) -> list[Tensor]:
    like = tensors[program.first_row_argument]
    device = like.device.type
    if modes.is_autocast(device):
        with torch.autocast(device, enabled=False):
            return _run(program, tensors)
    schedule = _schedule(program, watcher_of(tensors))
    leading = program.leading(like.shape)
    outputs = schedule([*tensors, math.prod(leading), leading], like)
    return [_tied(output, program, tensors) for output in outputs] if torch.is_grad_enabled() else outputs


def kernel_count(program: Program, dtype: torch.dtype) -> int:
    return 0


def _tied(output: Tensor, program: Program, tensors: Sequence[Tensor]) -> Tensor:
    """The output plus an empty sum of each unused tensor, whose gradient is then zero as on the other back ends."""
    used = program.used if output.requires_grad else ()
    loose = [x.reshape(-1)[:0] for position, x in enumerate(tensors) if x.requires_grad and position not in used]
    return output + torch.cat(loose).sum() if loose else output
