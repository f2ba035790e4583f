"""The one way to a kernel. Generated code trusts its pointers, so every tensor is checked here, for every back end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from equifuse import modes
from equifuse.backends import Kernel
from equifuse.program.program import Program
from equifuse.program.registry import Flags, Key
from equifuse.runtime import choice

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)

_REMEMBERED = 256  # Bindings of one program. Each row count has its own, and checking again takes microseconds.

#: What the checks read of a dense tensor. A sparse one that passes for it has no address to give to a kernel.
describe = attrgetter("__class__", "shape", "dtype", "device")


@dataclass(frozen=True, slots=True)
class Binding:
    """How a program runs on tensors that fit it."""

    key: Key
    backend: str
    reason: str
    kernel: Kernel
    is_direct: bool  # Whether the tensors can go to generated code as they are, with only autograd to tell.
    keepers: dict[Flags, Binding | None] = field(default_factory=dict)  # What runs in its place for these gradients.


def bind(key: Key, tensors: Sequence[Any], begun_on: str | None = None) -> Binding | None:
    """``None`` unless the tensors are just what the program takes. Those like an earlier call's pass at once."""
    description = None
    if modes.is_quiet():
        try:
            description = [begun_on, choice.thread.forced, *map(describe, tensors)]
            latest, known = key.latest
            if description == latest:  # Twice as quick as hashing.
                return known
            if known := key.bindings.get(tuple(description)):
                key.latest = description, known
                return known
        except (AttributeError, RuntimeError, TypeError):  # No tensor, or one whose shape is not plain numbers.
            description = None
    if misfit(key.program, tensors) is not None:
        return None
    backend, reason = choice.choose(tensors, begun_on)
    if description is None or modes.is_traced(tensors) or modes.is_exporting():
        return Binding(key, backend, reason, partial(launch, key, backend), False)
    binding = Binding(key, backend, reason, _kernel(key, backend, tensors[0].dtype), choice.generates_code(backend))
    if len(key.bindings) >= _REMEMBERED:
        key.bindings.clear()
    key.bindings[tuple(description)] = binding
    return binding


def launch(key: Key, backend: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Check and run, for tensors that have come through a transform or the dispatcher since they were bound."""
    if misfit(key.program, tensors) is not None:
        raise refusal(key.program, tensors)
    return _kernel(key, backend, tensors[0].dtype)(tensors)


def misfit(program: Program, tensors: Sequence[Any]) -> int | None:
    """The position of the first tensor that is missing, surplus, or of the wrong kind, shape, dtype or device."""
    if len(tensors) != len(program.arguments):
        return min(len(tensors), len(program.arguments))
    for position, x in enumerate(tensors):
        if not isinstance(x, Tensor) or x.layout is not torch.strided or x.is_nested:
            return position
    dtype, device = tensors[0].dtype, tensors[0].device
    if dtype not in FLOATS:
        return 0
    shapes = program.shapes([x.shape for x in tensors])
    for position, (argument, x) in enumerate(zip(program.arguments, tensors, strict=True)):
        wanted = torch.int64 if argument.is_index else dtype
        if x.shape != shapes[position] or x.dtype is not wanted or x.device != device:
            return position
    return None


def refusal(program: Program, tensors: Sequence[Tensor]) -> ValueError:
    """For tensors that have no names: those of a recorded graph, or those saved for a backward pass."""
    if len(tensors) != len(program.arguments):
        return ValueError(f"An equifuse program takes {len(program.arguments)} tensors, but got {len(tensors)}.")
    position = misfit(program, tensors) or 0
    first, x, shapes = tensors[0], tensors[position], program.shapes([x.shape for x in tensors])
    kind = "int64" if program.arguments[position].is_index else f"floats like its first tensor's ({first.dtype})"
    return ValueError(
        f"An equifuse program expects dense {kind} of shape {shapes[position]} on {first.device}, but got {x.dtype} of "
        f"shape {tuple(x.shape)} on {x.device}. Was a tensor replaced since it was traced or saved?"
    )


def _kernel(key: Key, name: str, dtype: torch.dtype) -> Kernel:
    if (name, dtype) not in key.kernels:
        backend = choice.load(name)
        if dtype in backend.DTYPES:
            key.kernels[name, dtype] = backend.kernel_for(key.program, dtype)
        else:
            key.kernels[name, dtype] = partial(_widened, _kernel(key, name, torch.float32), dtype)
    return key.kernels[name, dtype]


def _widened(kernel: Kernel, dtype: torch.dtype, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [y.to(dtype) for y in kernel([x.float() if x.dtype is dtype else x for x in tensors])]
