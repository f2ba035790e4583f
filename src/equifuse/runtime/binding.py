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

_CAUSE = "Was a tensor replaced since it was traced or saved?"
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


def recall(key: Key, tensors: Sequence[Any], begun_on: str | None = None) -> Binding | None:
    """The binding of an earlier call whose tensors were like these, if there was one."""
    if not modes.is_quiet():
        return None
    latest, known = key.latest
    try:
        description = [begun_on, choice.thread.forced, *map(describe, tensors)]
        if description == latest:  # Twice as quick as hashing.
            return known
        known = key.bindings.get(tuple(description))
    except (AttributeError, RuntimeError, TypeError):  # No tensor, or one whose shape is not plain numbers.
        return None
    if known is not None:
        key.latest = description, known
    return known


def bind(key: Key, tensors: Sequence[Any], begun_on: str | None = None) -> Binding:
    """Check that the tensors are just what the program takes, choose a back end, and find the kernel."""
    _check(key.program, tensors)
    backend, reason = choice.choose(tensors, begun_on)
    if not modes.is_quiet() or modes.is_traced(tensors) or modes.is_exporting():
        return Binding(key, backend, reason, partial(launch, key, backend), False)
    binding = Binding(key, backend, reason, _kernel(key, backend, tensors[0].dtype), choice.generates_code(backend))
    if len(key.bindings) >= _REMEMBERED:
        key.bindings.clear()
    key.bindings[(begun_on, choice.thread.forced, *map(describe, tensors))] = binding
    return binding


def launch(key: Key, backend: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Check and run, for tensors that have come through a transform or the dispatcher since they were bound."""
    _check(key.program, tensors)
    return _kernel(key, backend, tensors[0].dtype)(tensors)


def _check(program: Program, tensors: Sequence[Any]) -> None:
    """The errors name no tensor. A call's own have been checked by name, so these are a recorded graph's, or saved."""
    if len(tensors) != len(program.arguments):
        raise ValueError(f"An equifuse program takes {len(program.arguments)} tensors, but got {len(tensors)}.")
    for x in tensors:
        if not isinstance(x, Tensor) or x.layout is not torch.strided or x.is_nested:
            got = "a nested or sparse one" if isinstance(x, Tensor) else type(x).__name__
            raise ValueError(f"An equifuse program expects dense tensors, but got {got}. {_CAUSE}")
    dtype, device = tensors[0].dtype, tensors[0].device
    shapes = program.shapes([x.shape for x in tensors])
    for argument, shape, x in zip(program.arguments, shapes, tensors, strict=False):
        has_dtype = x.dtype is torch.int64 if argument.is_index else x.dtype is dtype and dtype in FLOATS
        if x.shape != shape or not has_dtype or x.device != device:
            kind = "int64" if argument.is_index else f"floats like its first tensor's ({dtype})"
            raise ValueError(
                f"An equifuse program expects dense {kind} of shape {shape} on {device}, but got {x.dtype} of "
                f"shape {tuple(x.shape)} on {x.device}. {_CAUSE}"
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
