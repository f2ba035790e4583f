"""Finds a program's kernel for some tensors. Generated code trusts its pointers, so they are first checked."""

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
from equifuse.runtime import checks, choice

_CAUSE = "Was a tensor replaced since it was traced or saved?"
_REMEMBERED = 256  # Bindings of one program. Each row count has its own, and checking again takes microseconds.

# What the checks read of a dense tensor. A sparse one that passes for it has no address to give to a kernel.
_describe = attrgetter("__class__", "shape", "dtype", "device")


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
        description = [begun_on, choice.thread.forced, *map(_describe, tensors)]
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
        return Binding(key, backend, reason, partial(check_and_run, key, backend), False)
    binding = Binding(key, backend, reason, _kernel(key, backend, tensors[0].dtype), choice.generates_code(backend))
    if len(key.bindings) >= _REMEMBERED:
        key.bindings.clear()
    key.bindings[(begun_on, choice.thread.forced, *map(_describe, tensors))] = binding
    return binding


def check_and_run(key: Key, backend: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Run a program on tensors that have come through a transform or the dispatcher since they were bound."""
    _check(key.program, tensors)
    return _kernel(key, backend, tensors[0].dtype)(tensors)


def _check(program: Program, tensors: Sequence[Any]) -> None:
    """Raise unless the tensors are just what the program takes.

    The errors name no tensor. A call's own have been checked by name, so these are a recorded graph's, or were saved.
    """
    if len(tensors) != len(program.arguments):
        raise ValueError(f"An equifuse program takes {len(program.arguments)} tensors, but got {len(tensors)}.")
    for x in tensors:
        if not checks.is_dense(x):
            got = "a nested or sparse one" if isinstance(x, Tensor) else type(x).__name__
            raise ValueError(f"An equifuse program expects dense tensors, but got {got}. {_CAUSE}")
    dtype, device = tensors[0].dtype, tensors[0].device
    if dtype not in checks.FLOATS:
        raise ValueError(f"An equifuse program expects floats, but got {dtype}. {_CAUSE}")
    shapes = program.shapes([x.shape for x in tensors])
    for argument, shape, x in zip(program.arguments, shapes, tensors, strict=False):
        wanted = torch.int64 if argument.is_index else dtype
        if not checks.have_forms([x], [checks.form(shape, wanted, device)]):
            raise ValueError(
                f"An equifuse program expects {wanted} of shape {shape} on {device}, but got {x.dtype} of "
                f"shape {tuple(x.shape)} on {x.device}. {_CAUSE}"
            )


def _kernel(key: Key, name: str, dtype: torch.dtype) -> Kernel:
    """A program's kernel on the back end of this name, built on first use."""
    if (name, dtype) not in key.kernels:
        backend = choice.load(name)
        if dtype in backend.DTYPES:
            key.kernels[name, dtype] = backend.kernel_for(key.program, dtype)
        else:
            key.kernels[name, dtype] = partial(_widened, _kernel(key, name, torch.float32), dtype)
    return key.kernels[name, dtype]


def _widened(kernel: Kernel, dtype: torch.dtype, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Run a float32 kernel on tensors of a narrower dtype."""
    return [y.to(dtype) for y in kernel([x.float() if x.dtype is dtype else x for x in tensors])]
