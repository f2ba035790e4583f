"""Which back end runs a call, and why."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from equifuse import modes
from equifuse.backends import Backend

NAMES = ("torch", "cpu", "triton")

_PREFERRED = "cpu"
#: Made of standard operators, so it can serve any call.
FALLBACK = "torch"

_FROM_ENVIRONMENT = os.environ.get("EQUIFUSE_BACKEND") or None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.forced = _FROM_ENVIRONMENT
        self.for_graph = False


thread = _Thread()


@contextmanager
def backend(name: str | None) -> Iterator[None]:
    """Force ``"torch"``, ``"cpu"`` or ``"triton"`` in this thread. A call that it cannot run raises.

    ``None`` lets each call's tensors decide again.
    """
    if name is not None:
        _check(name)
    previous, thread.forced = thread.forced, name
    try:
        # Otherwise a GPU's backward pass, and what a checkpoint recomputes in it, would run in another thread.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        thread.forced = previous


def for_graph(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function that traces for ``torch.compile``, whose graph may later get other tensors than the module's."""
    previous, thread.for_graph = thread.for_graph, True
    try:
        return function(*arguments)
    finally:
        thread.for_graph = previous


def is_for_graph() -> bool:
    """Whether this thread is inside :func:`for_graph`."""
    return thread.for_graph


@cache
def load(name: str) -> Backend:
    """Import a back end."""
    _check(name)
    module: Any = import_module(f"equifuse.backends.{name}")
    return module


def choose(tensors: Sequence[Tensor], begun_on: str | None = None) -> tuple[str, str]:
    """The back end for tensors on one device, and the reason. A derivative stays on ``begun_on`` if it can."""
    forced = None if begun_on else thread.forced
    name = begun_on or forced or _PREFERRED
    device = tensors[0].device.type
    reason = (modes.obstacle(tensors) or _obstacle(name, device)) if generates_code(name) else None
    if reason is None:
        return name, "it is forced" if forced else f"the tensors are on the {device.upper()}"
    if forced:
        raise RuntimeError(f"The {forced} back end is forced, but cannot run this call: {reason}.")
    return FALLBACK, reason


@modes.constant_when_compiled
def generates_code(name: str) -> bool:
    return load(name).GENERATES_CODE


@modes.constant_when_compiled
def _obstacle(name: str, device: str) -> str | None:
    return load(name).obstacle(device)


def _check(name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"Unknown back end {name!r}. The choices are {', '.join(NAMES)}.")
