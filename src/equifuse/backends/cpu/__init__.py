"""The ``cpu`` back end: LLVM code for the host's vectors, on PyTorch's threads.

A tile of rows is transposed so that the rows lie in the vector lanes, the whole program runs on it inside the cache,
and the results are transposed back.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from equifuse.backends.cpu.kernel import Kernel
from equifuse.backends.cpu.target import host
from equifuse.program.program import Program


@cache
def kernel_for(program: Program, dtype: torch.dtype) -> Kernel:
    return Kernel(program, dtype, host())


def run(program: Program, tensors: Sequence[Tensor]) -> list[Tensor]:
    return kernel_for(program, tensors[0].dtype)(tensors)


def kernel_count(program: Program, dtype: torch.dtype) -> int:
    return 1
