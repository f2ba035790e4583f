"""A call of a converted module: it plays a tape if that is sure to do as the host would, else the host's code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from equifuse import modes
from equifuse.hosts import autocast
from equifuse.hosts.adapter import ChildError, as_reason, guard_of, tree, trusted_equation
from equifuse.runtime import checks, choice
from equifuse.runtime.binding import FLOATS
from equifuse.runtime.call import Shapes, derived, known_tape
from equifuse.runtime.play import play
from equifuse.tracing.guard import Guard, memo_of
from equifuse.tracing.opaque import OpaqueInput
from equifuse.tracing.state import is_users
from equifuse.tracing.tape import CallChild, Parameter, Run, Tape
from equifuse.tracing.tracer import record


class Plan(NamedTuple):
    """The tape of a call and where its tensors lie, or why there is none."""

    tape: Tape | None = None
    tensors: tuple[tuple[dict[str, Any], str, tuple[int, ...]], ...] = ()
    obstacle: str = ""


_WITNESSES: dict[int, set[nn.Module]] = {}


@contextmanager
def witnessing() -> Iterator[set[nn.Module]]:
    """The converted modules that meanwhile run their programs, and not their host's code."""
    played: set[nn.Module] = set()
    _WITNESSES[id(played)] = played
    try:
        yield played
    finally:
        del _WITNESSES[id(played)]


def run(module: Any, stock: Any, *inputs: Any) -> Any:
    """A call of a converted module. ``stock`` is the host's ``forward``."""
    result = attempt(module, *inputs, are_arguments=True)
    return stock(*inputs) if result is None else result


def attempt(module: Any, *inputs: Any, are_arguments: bool = False) -> Any:
    """For a ``forward`` that unpacks its arguments: the equation's result, or ``None`` if the host's code must run.

    If the inputs ``are_arguments`` of the host's ``forward``, the module also stays fused under autocast.
    """
    if module.draws and not module.training:  # The host hands its inputs back, where a program would copy them.
        return None
    try:
        if not _is_autocast(inputs[0]):
            result = _played(module, inputs)
        else:
            result = _played_in_float32(module, inputs) if are_arguments else None
    except IndexError:  # The host counts a negative index from the end, or raises its own error.
        if all(x.is_floating_point() for x in inputs if isinstance(x, Tensor)):
            raise
        return None
    if not is_dynamo_compiling() and _WITNESSES and result is not None:
        for witness in list(_WITNESSES.values()):
            witness.add(module)
    return result


def _is_autocast(x: Any) -> bool:
    if not isinstance(x, Tensor):
        return False
    return torch.is_autocast_enabled("cpu") if x.is_cpu else modes.is_autocast(x.device.type)  # The first is quicker.


def _played_in_float32(module: Any, inputs: Sequence[Any]) -> Any:
    wide = autocast.widened(inputs)
    tape = _tape_for(module, wide)
    if tape is None or any([x is not None and x.into is not None for x in tape.inputs]):  # noqa: C419
        return None
    device, given = inputs[0].device, tuple([x.dtype if isinstance(x, Tensor) else None for x in inputs])
    dtypes = derived(
        _host_dtypes, module, _shapes(module, inputs), given, device, torch.get_autocast_dtype(device.type)
    )
    if dtypes is None:
        return None
    result = play(module, tape, wide, copies=True)
    return autocast.narrowed(result, dtypes) if dtypes else result


def _host_dtypes(module: Any, shapes: Shapes, *call: Any) -> autocast.Dtypes:
    """What :func:`autocast.host_dtypes` finds, remembered until the module changes."""
    memo, tape = memo_of(module), plan(module, shapes).tape
    if (dtypes := memo.recall((shapes, call), module)) is None:
        dtypes = autocast.host_dtypes(module, tape, *call) if tape else ()
        memo.remember((shapes, call), guard_of(module), dtypes)
    return dtypes


def _shapes(module: Any, inputs: Sequence[Any]) -> Shapes:
    return tuple([checks.trailing_shape("", "", rank, x) for rank, x in zip(module.ranks, inputs, strict=True)])


def _played(module: Any, inputs: Sequence[Any]) -> Any:
    # A host's layer saves copies of its inputs, so that its users may write `h += layer(h)`.
    if not is_dynamo_compiling() and (tape := _likely_tape(module, inputs)):
        try:
            return play(module, tape, inputs, copies=True)
        except (TypeError, ValueError):
            if _tape_for(module, inputs):  # Then no tensor is at fault.
                raise
            return None
    tape = _tape_for(module, inputs)
    return tape and play(module, tape, inputs, copies=True)


def runs_kernels(x: Tensor) -> bool:
    """Where a program would be standard operators, the host's own are as good, unless that is forced."""
    backend, _ = choice.choose([x])
    return choice.thread.forced is not None or choice.generates_code(backend)


def plan(module: Any, shapes: Shapes) -> Plan:
    """For inputs of these trailing shapes. It is remembered until the module changes."""
    memo = memo_of(module)
    if known := memo.recall(shapes, module):
        return known
    try:
        guard, tape = _record(module, shapes)
        new = Plan(tape, tuple(_tensors(module, tape)))
    except Exception as error:
        guard, new = guard_of(module), Plan(obstacle=as_reason(module, error))
    memo.remember(shapes, guard, new)
    return new


def _likely_tape(module: Any, inputs: Sequence[Any]) -> Tape | None:
    """An earlier call's tape, for a plain call on the CPU. It refuses every tensor that the host would convert."""
    first = inputs[0]
    if type(first) is not Tensor or not first.is_cpu or not modes.is_quiet():
        return None
    tape = known_tape(module, inputs)
    return tape if tape and (len(inputs) == 1 or tape.is_graph or _rows_agree(module, tape, inputs)) else None


def _tape_for(module: Any, inputs: Sequence[Any]) -> Tape | None:
    """The tape that computes this call. There is none where the host would promote, broadcast, cast or raise."""
    floats = [x for x in inputs if isinstance(x, Tensor) and x.dtype in FLOATS]
    if not floats:
        return None
    # Exporting lgatr's own code would leave fake tensors in its caches, which fused calls have not filled.
    if not (runs_kernels(floats[0]) or modes.is_exporting()):
        return None
    dtype, device = floats[0].dtype, floats[0].device
    if not all(isinstance(x, OpaqueInput | None) or (_is_dense(x) and x.device == device) for x in inputs):
        return None
    shapes = _shapes(module, inputs)
    tape = derived(_tape_in, module, shapes, dtype, device)
    if not tape or not _fit(module, tape, inputs, dtype):
        return None
    if not is_dynamo_compiling() and modes.is_plain(floats):
        memo = memo_of(module)
        memo[()] = [(guard, known.tape) for guard, known in memo[shapes] if known.tape is tape]
    return tape


def _tape_in(module: Any, shapes: Shapes, dtype: torch.dtype, device: torch.device) -> Tape | None:
    """The plan's tape, if its tensors are as it expects them. A parametrized one does not exist until it is read."""
    tape, tensors, _ = plan(module, shapes)
    for table, name, shape in tensors:
        x = table.get(name)
        if x is not None and (x.shape != shape or (shape and x.dtype is not dtype) or x.device != device):
            return None
    return tape


def _record(module: Any, shapes: Shapes) -> tuple[Guard, Tape]:
    equation = trusted_equation(module)
    given = zip((equation.layouts or {}).items(), shapes, strict=True)
    layouts = {name: checks.closed_layout(type(module).__name__, name, x, shape) for (name, x), shape in given}
    guard, tape = record(module, equation, layouts)
    # The host's own code calls such a child with the very arguments that a hook or a subclass expects.
    for step in tape.steps:
        if isinstance(step, CallChild):
            raise ChildError(name := ".".join(step.path), module.get_submodule(name))
    # The trace's own guard repeats each child's tests, but only it knows what a user's equation has read.
    return guard if any(map(is_users, tree(module))) else guard_of(module), tape


def _tensors(module: nn.Module, tape: Tape) -> Iterator[tuple[dict[str, Any], str, tuple[int, ...]]]:
    for source in (x for step in tape.steps if isinstance(step, Run) for x in step.sources):
        if isinstance(source, Parameter):
            owner = module.get_submodule(".".join(source.path))
            holder = next((table for table in (owner._buffers, vars(owner)) if source.name in table), owner._parameters)
            yield holder, source.name, source.shape


def _fit(module: Any, tape: Tape, inputs: Sequence[Any], dtype: torch.dtype) -> bool:
    if not checks.all_fit(tape.inputs, inputs):
        return False
    for expected, x in zip(tape.inputs, inputs, strict=True):
        if isinstance(x, Tensor) and expected and expected.into is None and x.dtype is not dtype:
            return False
    if not tape.is_graph:
        return _rows_agree(module, tape, inputs)
    try:
        checks.check_graph(tape, list(inputs))
    except (TypeError, ValueError):
        return False
    return True


def _rows_agree(module: Any, tape: Tape, inputs: Sequence[Any]) -> bool:
    rows = []
    for position, expected in enumerate(tape.inputs):
        if expected and expected.per_row:
            rows.append(tuple(inputs[position].shape)[: -len(expected.shape)])
    if rows[1:] == rows[:-1]:
        return True
    axes = zip_longest(*(shape[::-1] for shape in rows), fillvalue=1)
    return module.broadcasts and all(n == 1 or n == max(axis) for axis in axes for n in axis)


def _is_dense(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout is torch.strided and not x.is_nested
