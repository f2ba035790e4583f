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
    """The outputs, in the dtype of the tensors, which is float32 or float64."""
    return run_with_indices(_run, program, tensors)


def _run(program: Program, tensors: Sequence[Tensor]) -> list[Tensor]:
    like = tensors[program.first_row_argument]
    device = like.device.type
    if modes.is_autocast(device):
        with torch.autocast(device, enabled=False):
            return _run(program, tensors)
    is_eager = modes.is_plain(tensors) and not any(map(_refuses_writes, tensors))
    needs_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    schedule, leading = _schedule(program, is_eager, needs_gradients), program.leading(like.shape)
    outputs = schedule([math.prod(leading), leading, *tensors], like, not is_eager and modes.is_traced(tensors))
    if not needs_gradients:
        return outputs
    unused = [x for position, x in enumerate(tensors, start=ARGUMENTS) if position not in schedule.used]
    return [_tied(output, unused if output.requires_grad else tensors) for output in outputs]


def kernel_count(program: Program, dtype: torch.dtype) -> int:
    return 0


def _refuses_writes(x: Tensor) -> bool:
    """Two kinds of cotangent look like plain tensors, but what is computed from them cannot be written in place."""
    return modes.has_hidden_axis(x) or modes.is_symbolic_zero(x)


def _tied(output: Tensor, unused: Sequence[Tensor]) -> Tensor:
    """The output plus an empty sum of each unused tensor, whose gradient is then zero as on the other back ends."""
    loose = [x.reshape(-1)[:0] for x in unused if x.requires_grad]
    return output + torch.cat(loose).sum() if loose else output
