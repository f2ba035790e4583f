"""A module call: finds the tape for its inputs, tracing if need be, and plays it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from equifuse import modes
from equifuse.runtime import checks
from equifuse.runtime.play import play
from equifuse.tracing.guard import memo_of
from equifuse.tracing.rules import Equation, Traceable, equation_of
from equifuse.tracing.tape import Tape
from equifuse.tracing.tracer import record

Part = tuple[int, ...]  # Which of a module's equations is meant. Most have one, ``()``.
Signature = tuple[tuple[str, int], ...]  # The name and trailing rank of each input.
Shapes = tuple[tuple[int, ...] | None, ...]  # The trailing shape of each input.


def call(module: nn.Module, inputs: Sequence[Any], part: Part = ()) -> Any:
    """Compute a module's equation, or that of a ``part`` of it, on one input for each of its layouts."""
    if not is_dynamo_compiling():
        return play(module, known_tape(module, inputs, part) or tape_for(module, inputs, part), inputs)
    from equifuse.runtime import dynamo

    signature = dynamo.derived(_signature, module, part, guarded=False)  # The tape holds it too.
    tape = dynamo.derived(_tape, module, part, _shapes(module, signature, inputs)) if signature else None
    if not tape or not checks.all_fit(tape.inputs, inputs):
        return dynamo.eagerly(call, module, inputs, part)
    return play(module, tape, inputs)


def derived(function: Callable[..., Any], module: nn.Module, *arguments: Any) -> Any:
    """``function(module, *arguments)``, which gives nested tuples.

    Compiled code gets it as a constant, or gets ``None`` if the module is built or changed inside that code.
    """
    if not is_dynamo_compiling():
        return function(module, *arguments)
    from equifuse.runtime import dynamo

    result = dynamo.derived(function, module, *arguments)
    return dynamo.eagerly(function, module, *arguments) if result is False else result


@modes.never_a_frame
def known_tape(module: nn.Module, inputs: Sequence[Any], part: Part = ()) -> Tape | None:
    """An earlier call's tape, if one fits the inputs and the module as it is."""
    for guard, tape in memo_of(module).get(part, ()):
        if checks.all_fit(tape.inputs, inputs) and guard.holds(module):
            return tape
    return None


@modes.never_a_frame
def tape_for(module: nn.Module, inputs: Sequence[Any], part: Part = ()) -> Tape:
    """The tape of a call, traced now if need be. Raises if an input does not fit."""
    tape = _tape(module, part, _shapes(module, _signature(module, part), inputs))
    for expected, x in zip(tape.inputs, inputs, strict=True):
        if expected is not None and not checks.all_fit([expected], [x]):
            raise checks.misfit(tape.owner, expected, x)
    return tape


def _equation(module: nn.Module, part: Part) -> Equation:
    equation = module.equation(*part) if isinstance(module, Traceable) else equation_of(module)
    if equation is None or not equation.layouts:
        raise TypeError(f"{type(module).__name__} does not declare the layouts of its inputs.")
    return equation


def _signature(module: nn.Module, part: Part) -> Signature:
    return tuple((name, len(layout.shape)) for name, layout in (_equation(module, part).layouts or {}).items())


def _shapes(module: nn.Module, signature: Signature, inputs: Sequence[Any]) -> Shapes:
    owner = type(module).__name__
    return tuple([checks.trailing_shape(owner, *entry, x) for entry, x in zip(signature, inputs, strict=True)])


def _tape(module: nn.Module, part: Part, shapes: Shapes) -> Tape:
    """The tape for inputs of these trailing shapes: an earlier one that still holds, or else a new one."""
    memo = memo_of(module)
    for guard, tape in memo.get(part, ()):
        if shapes == tuple([expected and expected.shape for expected in tape.inputs]) and guard.holds(module):
            return tape
    equation = _equation(module, part)
    layouts = {
        name: checks.closed_layout(type(module).__name__, name, layout, shape)
        for (name, layout), shape in zip((equation.layouts or {}).items(), shapes, strict=True)
    }
    guard, tape = record(module, equation, layouts)
    memo.remember(part, guard, tape)
    return tape
