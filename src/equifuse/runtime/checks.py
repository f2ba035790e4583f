"""The rules that a call's tensors must keep. Their errors name the argument, what was expected and what came.

No other file has rules of its own. ``binding.py`` and ``launch.py`` ask these before they give tensors to generated
code, and ``hosts/calls.py`` asks them whether a call is one for the host's code.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from equifuse import modes
from equifuse.tracing.features import Features, Layout, SharedLayout
from equifuse.tracing.opaque import OpaqueInput
from equifuse.tracing.rules import trimmed
from equifuse.tracing.tape import Expected, Tape

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)

#: All that a kernel needs to be true of a tensor: its layout, shape, dtype and device.
Form = tuple[torch.layout, tuple[int, ...], torch.dtype, torch.device]

_form_of = operator.attrgetter("layout", "shape", "dtype", "device")


def is_dense(x: object) -> bool:
    """Whether this is a tensor, and neither a sparse nor a nested one."""
    return isinstance(x, Tensor) and x.layout is torch.strided and not x.is_nested


def form(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Form:
    """The form of a dense tensor."""
    return torch.strided, shape, dtype, device


def have_forms(tensors: Sequence[object], forms: list[Form]) -> bool:
    """Whether these are tensors of exactly these forms. There may be hundreds, so no loop over them is Python's."""
    try:
        return list(map(_form_of, tensors)) == forms
    except (AttributeError, RuntimeError):  # One is no tensor, or is nested and so has no shape.
        return False


def in_order(owner: str, names: Collection[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """One input for each name, by position or keyword. Those left out are ``None``."""
    args = trimmed(args, len(names))
    later = list(names)[len(args) :]
    if len(args) > len(names) or any(name not in later for name in kwargs):
        got = ", ".join([f"{len(args)} by position", *kwargs])
        raise TypeError(f"{owner} takes the inputs {', '.join(names)}, but got {got}.")
    return (*args, *[kwargs.get(name) for name in later])


def trailing_shape(owner: str, name: str, rank: int, x: Any) -> tuple[int, ...] | None:
    """The last ``rank`` lengths of an input, or ``None`` if it is absent. Raises unless it is a dense tensor."""
    if x is None:
        return None
    if isinstance(x, OpaqueInput):
        return ()
    if isinstance(x, Features):
        raise TypeError(f"{owner} was called on symbolic features. Inside trace, write equifuse.trace(child, x).")
    if not isinstance(x, Tensor):
        fix = " Unpack it with *, or chain layers in equifuse.Sequential." if isinstance(x, tuple) else ""
        raise TypeError(f"{owner} expects {name} to be a tensor, but got {type(x).__name__}.{fix}")
    if not is_dense(x):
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
    """The error for a value that does not have the expected shape."""
    kind = "None" if x is None else type(x).__name__
    got = tuple(x.shape) if isinstance(x, Tensor) else kind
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
    """The tensors in one dtype. If theirs differ, that is float32 or better under autocast, and else an error."""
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
    """Raise unless inputs on the same kind of rows have equally many. Without an index, broadcast them in place."""
    entries = [(e, x) for e, x in zip(tape.inputs, inputs, strict=True) if e is not None and e.per_row]
    if all(e.into is None for e, _ in entries):
        for rows in {e.rows: None for e, _ in entries}:
            broadcast_rows(tape.owner, [e if e and e.rows == rows else None for e in tape.inputs], inputs)
        return
    first: dict[str, tuple[str, int]] = {}  # For each kind of rows, the first input that has them, and their count.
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
    leading = _leading_axes(expected, tensors)
    if all_equal(leading):
        return
    rows = [(i, e) for i, e in enumerate(expected) if e is not None and e.per_row]
    filled = [axes for axes, (_, e) in zip(leading, rows, strict=True) if 0 not in e.shape]
    try:
        common = torch.broadcast_shapes(*(filled or leading))
    except RuntimeError:
        got = " and ".join(f"{e.name} of shape {tuple(tensors[i].shape)}" for i, e in rows)
        raise ValueError(f"{owner} expects leading axes that broadcast, but got {got}.") from None
    for i, e in rows:
        shape = (*common, *e.shape)
        tensors[i] = tensors[i].reshape(shape) if 0 in e.shape else tensors[i].expand(shape)


def rows_agree(tape: Tape, inputs: Sequence[Any], may_broadcast: bool) -> bool:
    """Whether inputs that :func:`all_fit` also have the same rows, or rows that broadcast if those are allowed."""
    if tape.is_graph:
        try:
            check_graph(tape, list(inputs))
        except (TypeError, ValueError):
            return False
        return True
    leading = _leading_axes(tape.inputs, inputs)
    if all_equal(leading):
        return True
    # PyTorch's own rule would raise, and compiled code cannot catch that.
    axes = zip_longest(*(shape[::-1] for shape in leading), fillvalue=1)
    return may_broadcast and all(length == 1 or length == max(axis) for axis in axes for length in axis)


def need_no_conversion(tape: Tape, inputs: Sequence[Any], dtype: torch.dtype, device: torch.device) -> bool:
    """Whether all tensors among the inputs are on this device and, but for indices, have this dtype."""
    for expected, x in zip(tape.inputs, inputs, strict=True):
        if expected is not None and isinstance(x, Tensor):
            is_index = expected.into is not None
            if x.device != device or not (is_index or x.dtype is dtype):
                return False
    return True


def all_equal(shapes: Sequence[tuple[int, ...]]) -> bool:
    """Whether each shape equals the next. A set would not do, since a compiler's lengths cannot be hashed."""
    return shapes[1:] == shapes[:-1]


def _leading_axes(expected: Sequence[Expected | None], inputs: Sequence[Any]) -> list[tuple[int, ...]]:
    """For each input that has rows, the axes that count them."""
    return [tuple(inputs[i].shape)[: -len(e.shape)] for i, e in enumerate(expected) if e is not None and e.per_row]


def _pattern(shape: Sequence[int | None], per_row: bool) -> str:
    """A shape as errors show it."""
    axes = ["channels" if length is None else str(length) for length in shape]
    return f"({', '.join(['...', *axes])})" if per_row else str(tuple(shape))
