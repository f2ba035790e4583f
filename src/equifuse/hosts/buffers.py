"""Buffers that decide the shape of an equation, such as an exponent or a table of paths."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from equifuse import modes
from equifuse.tracing.guard import memo_of

T = TypeVar("T")


def read(module: nn.Module, name: str, interpret: Callable[[Tensor], T]) -> T | None:
    """``interpret`` of a descendant's buffer, or ``None`` if that holds no data.

    The result is the same object until a byte of the buffer changes, however that is written.
    """
    x = module.get_buffer(name)
    if type(x) is not Tensor or x.is_meta or modes.is_wrapped(x):
        return None
    memo: Any = memo_of(module)
    with modes.unwatched():
        x = x.detach().cpu().contiguous()
        content = x.flatten().view(torch.uint8).numpy().data
        form, old_content, result = memo.get(name, (None, None, None))
        if form != (x.dtype, x.shape) or old_content != content:
            result = interpret(x)
            memo[name] = (x.dtype, x.shape), bytearray(content), result
    return result


def required(reading: T | None, name: str) -> T:
    """What :func:`read` gave. Raises if the buffer of this name held no data."""
    if reading is None:
        raise ValueError(f"its buffer {name} holds no data")
    return reading


def unchanged(reader: Callable[[], object]) -> Callable[[], bool]:
    """A test that the reader still gives what it gives now."""
    now = reader()
    return lambda: reader() == now
