"""Which back end runs a call, and why."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

NAMES = ("torch", "cpu", "triton")

_PLAIN = frozenset((Tensor, nn.Parameter))
_TRACED = ("FakeTensor", "FunctionalTensor")
_is_transforming, _jit_state = torch._C._are_functorch_transforms_active, torch._C._get_tracing_state


_FROM_ENVIRONMENT = os.environ.get("EQUIFUSE_BACKEND") or None


class _Forced(threading.local):
    def __init__(self) -> None:
        self.name = _FROM_ENVIRONMENT
        self.for_graph = False


_forced = _Forced()


@contextmanager
def backend(name: str | None) -> Iterator[None]:
    """Force ``"torch"``, ``"cpu"`` or ``"triton"`` in this thread. A call that it cannot run raises.

    ``None`` lets each call's tensors decide again.
    """
    if name is not None:
        _check(name)
    previous, _forced.name = _forced.name, name
    try:
        # Otherwise a GPU's backward pass, and what a checkpoint recomputes in it, would run in another thread.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _forced.name = previous


@contextmanager
def for_graph() -> Iterator[None]:
    """Around tracing for ``torch.compile``, whose graph may later be given other tensors than the module's."""
    previous, _forced.for_graph = _forced.for_graph, True
    try:
        yield
    finally:
        _forced.for_graph = previous


def is_for_graph() -> bool:
    return _forced.for_graph


def choose(tensors: Sequence[Tensor]) -> tuple[str, str]:
    """The back end for tensors of one dtype and device, and the reason."""
    forced, first = _forced.name, tensors[0]
    if forced == "torch":
        return forced, "it is forced"
    reason = obstacle(tensors)
    if forced is None:
        if reason is None and first.is_cpu:
            return "cpu", "the tensors are on the CPU"
        return "torch", reason or f"the tensors are on {first.device.type}"
    _check(forced)
    if reason is None and forced == "cpu" and not first.is_cpu:
        reason = f"the tensors are on {first.device.type}"
    if reason is not None:
        raise RuntimeError(f"The {forced} back end is forced, but cannot run this call: {reason}.")
    return forced, "it is forced"


def obstacle(tensors: Sequence[Tensor]) -> str | None:
    """Why generated kernels cannot serve this call, if they cannot."""
    if _is_transforming():
        return "a torch.func transform is active"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation is active"
    if torch.compiler._is_exporting_flag:  # In torch 2.10, `is_exporting()` holds under `torch.compile` too.
        return "an export must hold standard operators only"
    if not is_dynamo_compiling():
        if _jit_state():
            return "a TorchScript trace must hold standard operators only"
        if _PLAIN.issuperset(map(type, tensors)):
            return None
    for kind in map(type, tensors):
        if kind is not Tensor and kind is not nn.Parameter and kind.__name__ not in _TRACED:
            return f"a tensor is a {kind.__name__}"
    return None


def is_plain_cpu(tensors: Sequence[Tensor]) -> bool:
    """In one step, for the commonest call: :func:`choose` would give ``cpu``, and nothing records operators."""
    return (
        _PLAIN.issuperset(map(type, tensors))
        and tensors[0].is_cpu
        and _forced.name in (None, "cpu")
        and forward_ad._current_level < 0
        and not (_is_transforming() or _jit_state() or is_in_torch_dispatch_mode() or torch.compiler._is_exporting_flag)
    )


def is_traced(tensors: Sequence[Tensor]) -> bool:
    """Whether something records operators, so that a call must go through the registered one."""
    if is_dynamo_compiling() or is_in_torch_dispatch_mode():
        return True
    return not _PLAIN.issuperset(map(type, tensors))


def _check(name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"Unknown back end {name!r}. The choices are {', '.join(NAMES)}.")
