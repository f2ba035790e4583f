"""A report of how a call runs."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from equifuse.program.program import Program
from equifuse.runtime.binding import Binding
from equifuse.runtime.choice import load
from equifuse.runtime.play import LISTENERS


@dataclass(frozen=True)
class ProgramCall:
    """One program of the forward pass. Costs are per row; ``kernels`` is 0 when PyTorch's own operators run it."""

    module: str
    backend: str
    reason: str
    kernels: int
    multiply_adds: int
    bytes_moved: int
    program: Program = field(repr=False, compare=False)

    def __str__(self) -> str:
        kernels = f"{self.kernels} kernel{'s' * (self.kernels > 1)}" if self.kernels else "PyTorch's operators"
        return (
            f"{self.module}: {self.backend} back end, since {self.reason}; {kernels}; "
            f"{self.multiply_adds:,} multiply-adds and {self.bytes_moved:,} bytes per row"
        )


@dataclass(frozen=True)
class Explanation:
    """The programs that a call ran, in order. A fully fused block has one."""

    programs: tuple[ProgramCall, ...]

    @property
    def kernels(self) -> int:
        return sum(program.kernels for program in self.programs)

    @property
    def multiply_adds(self) -> int:
        return sum(program.multiply_adds for program in self.programs)

    def __str__(self) -> str:
        return "\n".join(map(str, self.programs)) or "No equifuse block ran."

    __repr__ = __str__


def explain(module: nn.Module, /, *inputs: Any, **named: Any) -> Explanation:
    """Call a module once, and say which back end ran each program and why, in how many kernels, at what cost."""
    with listening() as calls, torch.compiler.set_stance("force_eager"):
        module(*inputs, **named)
    return Explanation(tuple(calls))


@contextmanager
def listening() -> Iterator[list[ProgramCall]]:
    """A list of the programs that this thread's eager calls run."""
    calls: list[ProgramCall] = []
    thread = threading.get_ident()

    def listen(owner: str, binding: Binding, dtype: torch.dtype) -> None:
        if threading.get_ident() == thread:
            program = binding.key.program
            kernels = load(binding.backend).kernel_count(program, dtype)
            costs = program.multiply_adds, program.traffic * dtype.itemsize
            calls.append(ProgramCall(owner, binding.backend, binding.reason, kernels, *costs, program))

    LISTENERS.append(listen)
    try:
        yield calls
    finally:
        LISTENERS.remove(listen)
