"""Checks on the tensors of a call, with errors that name the argument, what was expected and what came."""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from equifuse import modes
from equifuse.runtime.binding import FLOATS
from equifuse.tracing.features import Features, Layout, SharedLayout
from equifuse.tracing.opaque import OpaqueInput
from equifuse.tracing.rules import trimmed
from equifuse.tracing.tape import Expected, Tape


def in_order(owner: str, names: Collection[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """One input for each name, by position or keyword. Those left out are ``None``."""
    args = trimmed(args, len(names))
    later = list(names)[len(args) :]
    if len(args) > len(names) or any(name not in later for name in kwargs):
        got = ", ".join([f"{len(args)} by position", *kwargs])
        raise TypeError(f"{owner} takes the inputs {', '.join(names)}, but got {got}.")
    return (*args, *[kwargs.get(name) for name in later])


def trailing_shape(owner: str, name: str, rank: int, x: Any) -> tuple[int, ...] | None:
    if x is None:
        return None
    if isinstance(x, OpaqueInput):
        return ()
    if isinstance(x, Features):
        raise TypeError(f"{owner} was called on symbolic features. Inside trace, write equifuse.trace(child, x).")
    if not isinstance(x, Tensor):
        fix = " Unpack it with *, or chain layers in equifuse.Sequential." if isinstance(x, tuple) else ""
        raise TypeError(f"{owner} expects {name} to be a tensor, but got {type(x).__name__}.{fix}")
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


def all_fit(expected: Sequence[Expected | None], inputs: Sequence[Any]) -> bool:
    """Whether each input is of the kind, and has the trailing shape, that a tape was traced for."""
    if len(expected) != len(inputs):
        return False
    position = 0  # Every call passes here, and `zip` would take a fifth longer.
    for wanted in expected:
        x = inputs[position]
        position += 1  # noqa: SIM113
        if wanted is None or x is None:
            fits = wanted is None and x is None
        elif not isinstance(x, Tensor):
            fits = wanted.is_opaque and isinstance(x, OpaqueInput)
        elif x.layout is not torch.strided or x.is_nested or wanted.is_opaque:
            fits = False
        elif wanted.into is not None:  # An index, whose shape is checked with the other inputs on its rows.
            fits = True
        elif not wanted.per_row:
            fits = x.shape == wanted.shape
        elif len(wanted.shape) == 1:  # The commonest case, in half the time.
            fits = x.ndim > 0 and x.shape[-1] == wanted.shape[0]
        else:
            fits = tuple(x.shape)[-len(wanted.shape) :] == wanted.shape
        if not fits:
            return False
    return True


def misfit(owner: str, expected: Expected, x: Any) -> ValueError:
    got = tuple(x.shape) if isinstance(x, Tensor) else None if x is None else type(x).__name__
    meaning = f" for {expected.meaning}" if expected.meaning else ""
    pattern = _pattern(expected.shape, expected.per_row)
    return ValueError(f"{owner} expects {expected.name} of shape {pattern}{meaning}, but got {got}.")


def unify(owner: str, names: Sequence[str], tensors: Sequence[Tensor], indices: Sequence[int]) -> list[Tensor]:
    """The tensors of a program, on one device and, but for its indices, in one dtype."""
    first = tensors[0]
    for name, x in zip(names, tensors, strict=True):
        if x.device != first.device:
            got = f"{first.device} and {x.device}"
            raise ValueError(f"{owner} expects {names[0]} and {name} on one device, but got {got}.")
    floats = [i for i in range(len(tensors)) if i not in indices]
    unified = _in_one_dtype(owner, [names[i] for i in floats], [tensors[i] for i in floats])
    for i in indices:
        unified.insert(i, tensors[i])
    return unified


def _in_one_dtype(owner: str, names: Sequence[str], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Where dtypes differ: under autocast their common one, float32 or better; or an error."""
    first = tensors[0]
    if first.dtype in FLOATS and all(x.dtype is first.dtype for x in tensors):
        return list(tensors)
    if first.dtype in FLOATS:  # As in PyTorch's own promotion, a lone number takes the call's dtype.
        tensors = [x if x.ndim else x.to(first.dtype) for x in tensors]
    for name, x in zip(names, tensors, strict=True):
        if x.dtype not in FLOATS:
            raise TypeError(f"{owner} expects {name} to be float16, bfloat16, float32 or float64, but got {x.dtype}.")
    if modes.is_autocast(first.device.type):
        common = torch.float64 if any(x.dtype == torch.float64 for x in tensors) else torch.float32
        return [x.to(common) for x in tensors]
    for name, x in zip(names, tensors, strict=True):
        if x.dtype != first.dtype:
            raise TypeError(
                f"{owner} expects {names[0]} and {name} to have one dtype, but got {first.dtype} and {x.dtype}. "
                "Convert the input or the module with .to(dtype)."
            )
    return list(tensors)


def check_graph(tape: Tape, inputs: list[Any]) -> None:
    """Inputs on the same rows must be equally many. Where there is no index, they are broadcast in place."""
    entries = [(e, x) for e, x in zip(tape.inputs, inputs, strict=True) if e is not None and e.per_row]
    if all(e.into is None for e, _ in entries):
        for rows in {e.rows: None for e, _ in entries}:
            broadcast_rows(tape.owner, [e if e and e.rows == rows else None for e in tape.inputs], inputs)
        return
    first: dict[str, tuple[str, int]] = {}
    for expected, x in entries:
        name, rows, axis = expected.name, expected.rows, len(expected.ends)
        if expected.into is not None and x.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{tape.owner} expects {name} to be int32 or int64, but got {x.dtype}.")
        if x.ndim != axis + 1 + len(expected.shape) or x.shape[:axis] != expected.ends:
            pattern = ", ".join([str(length) for length in (*expected.ends, rows, *expected.shape)])
            raise ValueError(f"{tape.owner} expects {name} of shape ({pattern}), but got {tuple(x.shape)}.")
        other, count = first.setdefault(rows, (name, x.shape[axis]))
        if x.shape[axis] != count:
            raise ValueError(f"{tape.owner} expects {count} {rows} in {name}, as in {other}, but got {x.shape[axis]}.")


def broadcast_rows(owner: str, expected: Sequence[Expected | None], tensors: list[Any]) -> None:
    """Expand in place the per-row inputs to their common leading axes. One with no channels has no say in them."""
    rows = [(i, e) for i, e in enumerate(expected) if e is not None and e.per_row]
    leading = [tuple(tensors[i].shape)[: -len(e.shape)] for i, e in rows]
    if leading[1:] == leading[:-1]:
        return
    filled = [axes for axes, (_, e) in zip(leading, rows, strict=True) if 0 not in e.shape]
    try:
        common = torch.broadcast_shapes(*(filled or leading))
    except RuntimeError:
        got = " and ".join(f"{e.name} of shape {tuple(tensors[i].shape)}" for i, e in rows)
        raise ValueError(f"{owner} expects leading axes that broadcast, but got {got}.") from None
    for i, e in rows:
        shape = (*common, *e.shape)
        tensors[i] = tensors[i].reshape(shape) if 0 in e.shape else tensors[i].expand(shape)


def _pattern(shape: Sequence[int | None], per_row: bool) -> str:
    axes = ["channels" if length is None else str(length) for length in shape]
    return f"({', '.join(['...', *axes])})" if per_row else str(tuple(shape))
