"""Graph calls in float16. They run in float32, since a sum or a count between two programs may pass 65,504."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from equifuse import modes
from equifuse.tracing.tape import Run, Tape


def would_overflow(module: nn.Module, tape: Tape, inputs: Sequence[Any]) -> bool:
    """Whether this call would pass values from one program to the next in float16."""
    for x in inputs:
        if isinstance(x, Tensor) and x.is_floating_point():
            break
    else:  # With integers alone, the weights give the dtype.
        x = next(module.parameters(), None)
    if x is None or x.dtype is not torch.float16 or modes.is_autocast(x.device.type):
        return False
    return sum([isinstance(step, Run) for step in tape.steps]) > 1


def widen_under_autocast(inputs: list[Any]) -> None:
    """Replace halves by float32 under autocast. Else a sum that meets no weights would be stored as a half."""
    for i, x in enumerate(inputs):
        if isinstance(x, Tensor) and x.dtype in (torch.float16, torch.bfloat16) and modes.is_autocast(x.device.type):
            inputs[i] = x.float()


def widened(values: Sequence[Any]) -> list[Any]:
    return [x.float() if isinstance(x, Tensor) and x.dtype is torch.float16 else x for x in values]


def narrowed(values: Sequence[Any]) -> list[Any]:
    return [x.half() if isinstance(x, Tensor) and x.dtype is torch.float32 else x for x in values]
