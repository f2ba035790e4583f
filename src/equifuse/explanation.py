"""A report of how a call runs."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from equifuse.program.program import Program
from equifuse.runtime import attention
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
    rows: int = field(default=1, compare=False)

    def __str__(self) -> str:
        kernels = {0: "PyTorch's operators", 1: "1 kernel"}.get(self.kernels, f"{self.kernels} kernels")
        return (
            f"{self.module}: {self.backend} back end, since {self.reason}; {kernels}; "
            f"{self.multiply_adds:,} multiply-adds and {self.bytes_moved:,} bytes per row"
        )


@dataclass(frozen=True)
class AttentionCall:
    """One attention of the forward pass, with its ``rows`` of queries and its ``pairs`` of a query and a key."""

    rows: int
    pairs: int
    multiply_adds_per_pair: int

    @property
    def multiply_adds(self) -> int:
        """Per row, on average."""
        return round(self.pairs * self.multiply_adds_per_pair / max(self.rows, 1))

    def __str__(self) -> str:
        return f"attention: {self.pairs:,} pairs; {self.multiply_adds:,} multiply-adds per row"


@dataclass(frozen=True)
class Explanation:
    """The programs and attentions that a call ran, in order. A fully fused block has one program."""

    calls: tuple[ProgramCall | AttentionCall, ...]

    @property
    def programs(self) -> tuple[ProgramCall, ...]:
        return tuple(call for call in self.calls if isinstance(call, ProgramCall))

    @property
    def attentions(self) -> tuple[AttentionCall, ...]:
        return tuple(call for call in self.calls if isinstance(call, AttentionCall))

    @property
    def kernels(self) -> int:
        return sum(program.kernels for program in self.programs)

    @property
    def multiply_adds(self) -> int:
        """For one row, in the programs and the attentions."""
        return sum(call.multiply_adds for call in self.calls)

    @property
    def total_multiply_adds(self) -> int:
        """For all the rows of the call."""
        in_programs = sum(call.rows * call.multiply_adds for call in self.programs)
        return in_programs + sum(call.pairs * call.multiply_adds_per_pair for call in self.attentions)

    def __str__(self) -> str:
        return "\n".join(map(str, self.calls)) or "No equifuse block ran."

    __repr__ = __str__


def explain(module: nn.Module, /, *inputs: Any, **named: Any) -> Explanation:
    """Call a module once, and say which back end ran each program and why, in how many kernels, at what cost."""
    calls: list[ProgramCall | AttentionCall] = []

    def attended(q: Tensor, pairs: int) -> None:
        # Each pair has a product of the query and the key, and adds the value.
        calls.append(AttentionCall(math.prod(q.shape[:-2]), pairs, 2 * math.prod(q.shape[-2:])))

    with listening(calls), _told(attention.LISTENERS, attended), torch.compiler.set_stance("force_eager"):
        module(*inputs, **named)
    return Explanation(tuple(calls))


@contextmanager
def listening(calls: list[Any] | None = None) -> Iterator[list[ProgramCall]]:
    """A list, new or given, of the programs that this thread's eager calls run."""
    calls = [] if calls is None else calls

    def ran(owner: str, binding: Binding, tensors: Sequence[Tensor]) -> None:
        program, dtype = binding.key.program, tensors[0].dtype
        kernels = load(binding.backend).kernel_count(program, dtype)
        costs = program.multiply_adds, program.traffic * dtype.itemsize
        rows = math.prod(program.leading(tensors[program.first_row_argument].shape))
        calls.append(ProgramCall(owner, binding.backend, binding.reason, kernels, *costs, program, rows))

    with _told(LISTENERS, ran):
        yield calls


@contextmanager
def _told(listeners: list[Any], listener: Callable[..., None]) -> Iterator[None]:
    """Meanwhile, the listener hears of what this thread does."""
    thread = threading.get_ident()

    def listen(*news: Any) -> None:
        if threading.get_ident() == thread:
            listener(*news)

    listeners.append(listen)
    try:
        yield
    finally:
        listeners.remove(listen)
