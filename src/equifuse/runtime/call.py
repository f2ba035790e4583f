"""A module call: finds the tape for its inputs, tracing if need be, and plays it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from equifuse.runtime import checks, choice
from equifuse.runtime.execute import execute, interpret
from equifuse.runtime.guard import memo_of
from equifuse.runtime.rules import Equation, Traceable, equation_of
from equifuse.runtime.tape import Call, Draw, Expected, Parameter, Path, Run, Tape
from equifuse.runtime.tracer import record

F = TypeVar("F", bound=Callable[..., Any])

# While `explain` runs, each program call is reported here as (owner, key, back end, reason, dtype).
LISTENERS: list[Callable[[str, str, str, str, torch.dtype], None]] = []


def constant_when_compiled(function: F) -> F:
    """``torch.compiler.assume_constant_result``, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def call(module: nn.Module, inputs: Sequence[Any], part: tuple[int, ...] = ()) -> Any:
    """Compute a module's equation, or that of a ``part`` of it, on one input for each of its layouts."""
    if torch.compiler.is_dynamo_compiling():
        return _play(module, _compiled_tape(module, inputs, part), inputs)
    for guard, tape in memo_of(module).get(part, ()):
        if all(map(checks.fits, tape.inputs, inputs)) and guard.holds(module):
            return _play(module, tape, inputs)
    return _play(module, _checked_tape(module, inputs, part), inputs)


def _equation(module: nn.Module, part: tuple[int, ...]) -> Equation:
    equation = module.equation(*part) if isinstance(module, Traceable) else equation_of(module)
    if equation is None or equation.layouts is None:
        raise TypeError(f"{type(module).__name__} does not declare the layouts of its inputs.")
    return equation


@constant_when_compiled
def _signature(module: nn.Module, part: tuple[int, ...]) -> tuple[tuple[str, int], ...]:
    return tuple((name, len(layout.shape)) for name, layout in (_equation(module, part).layouts or {}).items())


@constant_when_compiled
def _record(module: nn.Module, part: tuple[int, ...], shapes: tuple[tuple[int, ...] | None, ...]) -> Tape:
    equation, memo = _equation(module, part), memo_of(module)
    layouts = {
        name: checks.closed_layout(type(module).__name__, name, layout, shape)
        for (name, layout), shape in zip((equation.layouts or {}).items(), shapes, strict=True)
    }
    guard, tape = record(module, equation, layouts)
    memo.remember(part, guard, tape)
    return tape


def _checked_tape(module: nn.Module, inputs: Sequence[Any], part: tuple[int, ...]) -> Tape:
    owner, signature = type(module).__name__, _signature(module, part)
    shapes = [checks.trailing_shape(owner, name, rank, x) for (name, rank), x in zip(signature, inputs, strict=True)]
    tape = _record(module, part, tuple(shapes))
    for expected, x in zip(tape.inputs, inputs, strict=True):
        if expected is not None and not checks.fits(expected, x):
            raise checks.misfit(owner, expected, x)
    return tape


@constant_when_compiled
def _prepare_compiler() -> None:
    torch.compiler.allow_in_graph(interpret)


def _compiled_tape(module: nn.Module, inputs: Sequence[Any], part: tuple[int, ...]) -> Tape:
    _prepare_compiler()
    return _checked_tape(module, inputs, part)


def _play(module: nn.Module, tape: Tape, inputs: Sequence[Any]) -> Any:
    slots = list(inputs)
    if len(slots) > 1:
        checks.broadcast_rows(tape.owner, tape.inputs, slots)
    for step in tape.steps:
        if isinstance(step, Run):
            slots += _run(module, tape, step, slots)
        elif isinstance(step, Call):
            slots += _call_child(module, tape, step, slots)
        else:
            slots.append(_draw(tape, step, slots))
    if isinstance(tape.result, tuple):
        return tuple([None if slot is None else slots[slot] for slot in tape.result])
    return None if tape.result is None else slots[tape.result]


def _run(module: nn.Module, tape: Tape, step: Run, slots: list[Any]) -> Sequence[Tensor]:
    tensors = [slots[x] if isinstance(x, int) else _fetch(module, tape, x) for x in step.sources]
    dtype, device = tensors[0].dtype, tensors[0].device
    for x in tensors:
        if x.dtype != dtype or x.device != device or dtype not in checks.FLOATS:
            tensors = checks.unify(tape.owner, [_name(tape, source) for source in step.sources], tensors)
            break
    backend, reason = choice.choose(tensors)
    for listener in LISTENERS:
        listener(tape.owner, step.program, backend, reason, tensors[0].dtype)
    return execute(step.program, backend, tensors)


def _descend(module: Any, path: Path) -> Any:
    for name in path:
        module = module._modules[name]
    return module


def _fetch(module: nn.Module, tape: Tape, source: Parameter) -> Tensor:
    path, name, shape = source
    owner = _descend(module, path)
    tensor = owner._parameters.get(name)
    if tensor is None:
        tensor = getattr(owner, name)
    if not isinstance(tensor, Tensor) or tensor.shape != shape:
        raise checks.misfit(tape.owner, Expected(_name(tape, source), shape, False, ""), tensor)
    return tensor


def _name(tape: Tape, source: int | Parameter) -> str:
    if not isinstance(source, int):
        return ".".join((*source.path, source.name))
    expected = tape.inputs[source] if source < len(tape.inputs) else None
    return "the result of a submodule" if expected is None else expected.name


def _first_rows(tape: Tape, slots: list[Any]) -> tuple[Tensor, torch.Size]:
    """The first per-row input and its leading axes."""
    slot, rank = next((i, len(e.shape)) for i, e in enumerate(tape.inputs) if e is not None and e.per_row)
    return slots[slot], slots[slot].shape[:-rank]


def _call_child(module: nn.Module, tape: Tape, step: Call, slots: list[Any]) -> list[Tensor | None]:
    result = _descend(module, step.path)(*[None if slot is None else slots[slot] for slot in step.sources])
    results = list(result) if isinstance(result, tuple | list) else [result]
    if len(results) != len(step.results):
        name = ".".join(step.path)
        raise ValueError(f"{tape.owner} expects {len(step.results)} results of {name}, but got {len(results)}.")
    _, leading = _first_rows(tape, slots)
    for expected, y in zip(step.results, results, strict=True):
        if expected is not None and not (isinstance(y, Tensor) and y.shape == (*leading, *expected.shape)):
            whole = Expected(expected.name, (*leading, *expected.shape), False, expected.meaning)
            raise checks.misfit(tape.owner, whole, y)
    return results


def _draw(tape: Tape, step: Draw, slots: list[Any]) -> Tensor:
    like, leading = _first_rows(tape, slots)
    return nn.functional.dropout(like.new_ones((*leading, step.width)), step.probability)
