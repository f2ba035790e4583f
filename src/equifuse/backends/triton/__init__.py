"""The ``triton`` back end: one kernel takes each tile of rows through a whole program.

``divide`` and ``fusion`` turn strips into ``tasks`` on lines, and ``scratch`` places the lines. ``planner``, with
``packing`` and ``reduction``, makes a ``plan`` of the tasks. ``source`` writes its kernels from ``routines`` and
``functions``, and ``launch`` runs them.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equifuse.backends import Kernel
from equifuse.backends.indices import run_with_indices, without_indices
from equifuse.backends.triton.planner import plan
from equifuse.program.program import Argument, Program

try:
    import triton
except ModuleNotFoundError as error:
    raise RuntimeError("The triton back end needs Triton 3.6, which CUDA builds of PyTorch include.") from error

from equifuse.backends.triton.launch import Launcher

_ARITHMETIC = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
}

GENERATES_CODE = True
READS_INDICES = False
DTYPES = tuple(_ARITHMETIC)

_INTERPRETER = threading.Lock()

_plan = lru_cache(maxsize=1024)(plan)


def obstacle(device: str) -> str | None:
    return None if device in ("cuda", "cpu") else f"the tensors are on {device}"


def kernel_for(program: Program, dtype: torch.dtype) -> Kernel:
    return partial(run, program)


def run(program: Program, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The outputs, in the dtype of the tensors, which the runtime has checked."""
    return run_with_indices(_run, program, tensors)


def _run(program: Program, tensors: Sequence[Tensor]) -> list[Tensor]:
    like = tensors[program.first_row_argument]
    leading = program.leading(like.shape)
    rows = math.prod(leading)
    with _entered(like.device):
        arguments = [_dense(x, y, rows) for x, y in zip(tensors, program.arguments, strict=True)]
        new = like.new_empty if rows else like.new_zeros
        outputs = [new(y.shape_at(leading)) for y in program.results]
        if rows:
            _launcher(program, _ARITHMETIC[like.dtype], like.device)(arguments + outputs, rows)
    return outputs


def kernel_count(program: Program, dtype: torch.dtype) -> int:
    """The launches of a call: packing the weights, the stages, and reducing the weight gradients."""
    planned = _plan(without_indices(program).program)
    return bool(planned.pack.shared) + len(planned.stages) + bool(planned.reduce.programs)


@lru_cache(maxsize=1024)
def _launcher(program: Program, dtype: torch.dtype, device: torch.device) -> Launcher:
    return Launcher(_plan(program), dtype, device)


def _entered(device: torch.device) -> AbstractContextManager[Any]:
    """The context in which kernels run on this device."""
    if device.type == "cuda" and torch.version.hip is None:
        return torch.cuda.device(device)
    if device.type == "cpu" and triton.knobs.runtime.interpret:
        return _interpreting()
    raise RuntimeError(
        f"The triton back end runs on NVIDIA GPUs, but got tensors on {device}. Choose another back end, or set "
        "TRITON_INTERPRET=1 before Python starts, to check it slowly on CPU tensors."
    )


@contextmanager
def _interpreting() -> Iterator[None]:
    """The interpreter keeps its state in globals. Like a GPU, it computes both sides of a ``where``."""
    with _INTERPRETER, np.errstate(all="ignore"):
        yield


def _dense(x: Tensor, argument: Argument, rows: int) -> Tensor:
    """A contiguous shared tensor, or a per-row one with two axes whose rows are contiguous but any distance apart."""
    if x.numel() and not x.untyped_storage().data_ptr():
        raise ValueError(f"A tensor of shape {tuple(x.shape)} has no memory. Was its storage freed?")
    x = x.resolve_neg()
    if not argument.per_row:
        return x.contiguous()
    x = x.reshape(rows, argument.size)
    if x.stride(1) == 1:
        return x
    return x[:1].contiguous().expand_as(x) if x.stride(0) == 0 else x.contiguous()
