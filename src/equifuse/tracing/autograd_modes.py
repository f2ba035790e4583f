"""PyTorch's modes as an equation sees them.

Gradients are enabled during a trace, so that one tape serves every mode and ``torch.no_grad()`` inside an equation can
be noticed. An equation that asks for a mode is instead shown its caller's, and is traced again when that changes.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch

_QUESTIONS = (torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.is_autocast_enabled)
_SHOWS_NO_GRAD = ContextVar("shows_no_grad", default=False)


class Modes(NamedTuple):
    grad: bool
    inference: bool
    autocast: tuple[bool, ...]

    @classmethod
    def now(cls) -> Modes:
        autocast = tuple(torch.is_autocast_enabled(device) for device in ("cpu", "cuda"))
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)

    def still_hold(self) -> bool:
        return self == Modes.now()

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Switch gradients off if the caller had them off, without detaching any features."""
        token = _SHOWS_NO_GRAD.set(not self.grad)
        try:
            with torch.set_grad_enabled(self.grad and torch.is_grad_enabled()):
                yield
        finally:
            _SHOWS_NO_GRAD.reset(token)


def are_asked_for(reached: Collection[int]) -> bool:
    """Whether code that reaches the objects with these ids can ask for a mode."""
    return any(id(question) in reached for question in _QUESTIONS)


def is_detaching() -> bool:
    """Whether the running equation has itself said ``torch.no_grad()``."""
    return not torch.is_grad_enabled() and not _SHOWS_NO_GRAD.get()
