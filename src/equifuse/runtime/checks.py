"""Checks on the tensors of a call, with errors that name the argument, what was expected and what came."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from equifuse.runtime.features import Layout, SharedLayout
from equifuse.runtime.tape import Expected

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def bind(owner: str, names: Collection[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """One input for each name, by position or keyword. Those left out are ``None``."""
    later = list(names)[len(args) :]
    if len(args) > len(names) or any(name not in later for name in kwargs):
        got = ", ".join([f"{len(args)} by position", *kwargs])
        raise TypeError(f"{owner} takes the inputs {', '.join(names)}, but got {got}.")
    return (*args, *[kwargs.get(name) for name in later])


def trailing_shape(owner: str, name: str, rank: int, x: Any) -> tuple[int, ...] | None:
    if x is None:
        return None
    if not isinstance(x, Tensor):
        raise TypeError(f"{owner} expects {name} to be a tensor, but got {type(x).__name__}.")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{owner} expects {name} to be a dense tensor, but got a nested or sparse one.")
    return tuple([operator.index(length) for length in x.shape[max(x.ndim - rank, 0) :]])


def closed_layout(owner: str, name: str, layout: Layout, shape: tuple[int, ...] | None) -> Layout | None:
    """The layout of an input with this trailing shape. A shape that does not fit is reported when the tape plays."""
    if shape is None and not layout.optional:
        pattern = _pattern(layout.shape, not isinstance(layout, SharedLayout))
        raise ValueError(f"{owner} expects {name} of shape {pattern} for {layout}, but got None.")
    if shape is None:
        return None
    return layout.closed((1,) * (len(layout.shape) - len(shape)) + shape)


def fits(expected: Expected | None, x: Any) -> bool:
    if expected is None or not isinstance(x, Tensor):
        return expected is None and x is None
    return (x.shape[-len(expected.shape) :] if expected.per_row else x.shape) == expected.shape


def misfit(owner: str, expected: Expected, x: Any) -> ValueError:
    got = tuple(x.shape) if isinstance(x, Tensor) else None if x is None else type(x).__name__
    meaning = f" for {expected.meaning}" if expected.meaning else ""
    pattern = _pattern(expected.shape, expected.per_row)
    return ValueError(f"{owner} expects {expected.name} of shape {pattern}{meaning}, but got {got}.")


def unify(owner: str, names: Sequence[str], tensors: Sequence[Tensor]) -> list[Tensor]:
    """For tensors that differ in dtype or device: under autocast their common dtype, float32 or better; or an error."""
    first = tensors[0]
    for name, x in zip(names, tensors, strict=True):
        if x.dtype not in FLOATS:
            raise TypeError(f"{owner} expects {name} to be float16, bfloat16, float32 or float64, but got {x.dtype}.")
        if x.device != first.device:
            raise ValueError(
                f"{owner} expects {names[0]} and {name} on one device, but got {first.device} and {x.device}."
            )
    if torch.amp.is_autocast_available(first.device.type) and torch.is_autocast_enabled(first.device.type):
        common = torch.float64 if any(x.dtype == torch.float64 for x in tensors) else torch.float32
        return [x.to(common) for x in tensors]
    name, x = next((name, x) for name, x in zip(names, tensors, strict=True) if x.dtype != first.dtype)
    raise TypeError(
        f"{owner} expects {names[0]} and {name} to have one dtype, but got {first.dtype} and {x.dtype}. "
        "Convert the input or the module with .to(dtype)."
    )


def broadcast_rows(owner: str, expected: Sequence[Expected | None], tensors: list[Any]) -> None:
    """Expand in place the per-row inputs to their common leading axes."""
    rows = [(i, e) for i, e in enumerate(expected) if e is not None and e.per_row]
    leading = [tensors[i].shape[: -len(e.shape)] for i, e in rows]
    if all(shape == leading[0] for shape in leading):
        return
    try:
        common = torch.broadcast_shapes(*leading)
    except RuntimeError:
        got = " and ".join(f"{e.name} of shape {tuple(tensors[i].shape)}" for i, e in rows)
        raise ValueError(f"{owner} expects leading axes that broadcast, but got {got}.") from None
    for i, e in rows:
        tensors[i] = tensors[i].expand(*common, *e.shape)


def _pattern(shape: Sequence[int | None], per_row: bool) -> str:
    axes = ["channels" if length is None else str(length) for length in shape]
    return f"({', '.join(['...', *axes])})" if per_row else str(tuple(shape))
