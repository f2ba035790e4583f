"""The ``cpu`` back end: LLVM code for this processor's vectors, on PyTorch's threads.

A program runs on a few rows at a time, a *tile*, so that its intermediates stay in the cache. ``planning`` turns it
into a list of commands, ``codegen`` writes the small routines that those call, and ``kernel`` runs them on tensors.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import cache, partial

import llvmlite.binding as llvm
import torch

from equifuse.backends import Kernel
from equifuse.backends.cpu import kernel
from equifuse.backends.cpu.attention import MOST_KEYS, attend
from equifuse.backends.cpu.launch import NativeLaunch
from equifuse.backends.cpu.target import this_processor
from equifuse.backends.groups import Groups
from equifuse.backends.script import Script
from equifuse.program.program import Program

GENERATES_CODE = True
READS_INDICES = True
DTYPES = (torch.float32, torch.float64)


def obstacle(device: str) -> str | None:
    return _denial() if device == "cpu" else f"the tensors are on {device}"


def kernel_for(program: Program, dtype: torch.dtype) -> Kernel:
    llvm.check_jit_execution()  # For a process that has given up executable memory since its first call.
    return kernel.Kernel(program, dtype, this_processor()).__call__


def attention_for(groups: Groups, scale: float, dtype: torch.dtype) -> Callable[..., list[torch.Tensor]] | None:
    return partial(attend, groups, scale) if dtype in DTYPES and groups.most_keys <= MOST_KEYS else None


def launch_for(script: Script, dtype: torch.dtype) -> NativeLaunch | None:
    return NativeLaunch(script, dtype) if dtype in DTYPES else None


def kernel_count(program: Program, dtype: torch.dtype) -> int:
    return 1


@cache
def _denial() -> str | None:
    """Why this process cannot run generated code, if it cannot. It warns once."""
    try:
        llvm.check_jit_execution()
    except OSError:
        reason = "this process may not allocate executable memory"
        warnings.warn(f"equifuse runs as ordinary PyTorch operators, which is slower, since {reason}.", stacklevel=1)
        return reason
    return None
