"""A module call: finds the tape for its inputs, tracing if need be, and plays it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from equifuse.program.registry import PROGRAMS
from equifuse.runtime import checks, choice, graphs
from equifuse.runtime.execute import execute, execute_on_cpu
from equifuse.tracing.guard import memo_of
from equifuse.tracing.rules import Equation, Traceable, equation_of
from equifuse.tracing.tape import Call, Expected, Parameter, Path, Piece, Run, Tape
from equifuse.tracing.tracer import record

F = TypeVar("F", bound=Callable[..., Any])
Signature = tuple[tuple[str, int], ...]  # The name and trailing rank of each input.
Shapes = tuple[tuple[int, ...] | None, ...]  # The trailing shape of each input.

# While `explain` runs, each program call is reported here as (owner, key, back end, reason, dtype).
LISTENERS: list[Callable[[str, str, str, str, torch.dtype], None]] = []


def call(module: nn.Module, inputs: Sequence[Any], part: tuple[int, ...] = ()) -> Any:
    """Compute a module's equation, or that of a ``part`` of it, on one input for each of its layouts."""
    if is_dynamo_compiling():
        return _call_compiled(module, inputs, part)
    result = replay(module, inputs, part)
    return play(module, _new_tape(module, inputs, part), inputs) if result is NotImplemented else result


def replay(module: nn.Module, inputs: Sequence[Any], part: tuple[int, ...] = ()) -> Any:
    """The result from an earlier call's tape, or ``NotImplemented`` if none fits the inputs and the module as it is."""
    for guard, tape in memo_of(module).get(part, ()):
        if guard.holds(module):
            if (result := shortcut(module, tape, inputs)) is not None:
                return result
            if checks.all_fit(tape.inputs, inputs):
                return _play_steps(module, tape, inputs)
    return NotImplemented


def _new_tape(module: nn.Module, inputs: Sequence[Any], part: tuple[int, ...]) -> Tape:
    tape = _tape(module, part, _shapes(module, _signature(module, part), inputs))
    for expected, x in zip(tape.inputs, inputs, strict=True):
        if expected is not None and not checks.all_fit([expected], [x]):
            raise checks.misfit(tape.owner, expected, x)
    return tape


def _call_compiled(module: nn.Module, inputs: Sequence[Any], part: tuple[int, ...]) -> Any:
    from equifuse.runtime import dynamo

    signature = dynamo.derived(_signature, module, part, guarded=False)  # The tape holds it too.
    tape = None if signature is None else dynamo.derived(_tape, module, part, _shapes(module, signature, inputs))
    if tape is None or not checks.all_fit(tape.inputs, inputs):
        return dynamo.eagerly(call, module, inputs, part)
    return _play_steps(module, tape, inputs)


def _equation(module: nn.Module, part: tuple[int, ...]) -> Equation:
    equation = module.equation(*part) if isinstance(module, Traceable) else equation_of(module)
    if equation is None or not equation.layouts:
        raise TypeError(f"{type(module).__name__} does not declare the layouts of its inputs.")
    return equation


def _signature(module: nn.Module, part: tuple[int, ...]) -> Signature:
    return tuple((name, len(layout.shape)) for name, layout in (_equation(module, part).layouts or {}).items())


def _shapes(module: nn.Module, signature: Signature, inputs: Sequence[Any]) -> Shapes:
    owner = type(module).__name__
    return tuple([checks.trailing_shape(owner, *entry, x) for entry, x in zip(signature, inputs, strict=True)])


def _tape(module: nn.Module, part: tuple[int, ...], shapes: Shapes) -> Tape:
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


def play(module: nn.Module, tape: Tape, inputs: Sequence[Any]) -> Any:
    """The result of a tape on inputs that fit it."""
    result = None if is_dynamo_compiling() else shortcut(module, tape, inputs)
    return _play_steps(module, tape, inputs) if result is None else result


def shortcut(module: nn.Module, tape: Tape, inputs: Sequence[Any]) -> Any:
    """The result of one program on plain CPU tensors that need no broadcast or conversion, or else ``None``.

    The kernel checks every shape, dtype and device, so they are not checked here too. What it refuses takes the long
    way, which names the culprit.
    """
    _, expected, steps, result, is_graph = tape
    step = steps[0] if len(steps) == 1 else None
    if not isinstance(step, Run) or len(inputs) != len(expected) or LISTENERS or is_graph:
        return None
    key, sources = step
    # A lone program takes the inputs that are present, in order, and then the parameters.
    tensors = list(inputs)
    if None in expected:
        if [x is None for x in inputs] != [x is None for x in expected]:
            return None
        tensors = [x for x in inputs if x is not None]
    for path, name, _ in sources[len(tensors) :]:  # type: ignore[misc]
        owner: Any = module
        for child in path:
            owner = owner._modules[child]
        tensor = owner._parameters.get(name)
        tensors.append(owner._buffers.get(name) if tensor is None else tensor)
    if (outputs := execute_on_cpu(key, tensors)) is None:
        return None
    if isinstance(result, int):
        return outputs[0]
    return tuple(outputs) if None not in result else tuple([slot and outputs[slot - len(inputs)] for slot in result])


def _play_steps(module: nn.Module, tape: Tape, inputs: Sequence[Any]) -> Any:
    slots = list(inputs)
    if not tape.is_graph:
        if len(slots) > 1:
            checks.broadcast_rows(tape.owner, tape.inputs, slots)
        return _fill_slots(module, tape, slots)
    graphs.check(tape, slots)
    if is_dynamo_compiling():
        return _fill_slots(module, tape, slots)
    try:
        return _fill_slots(module, tape, slots)
    except (IndexError, RuntimeError):
        graphs.blame(tape, inputs)
        raise


def _fill_slots(module: nn.Module, tape: Tape, slots: list[Any]) -> Any:
    for step in tape.steps:
        if isinstance(step, Run):
            slots += _run(module, tape, step, slots)
        elif isinstance(step, Call):
            slots += _call_child(module, tape, step, slots)
        else:
            tensors = [slots[x] if isinstance(x, int) else _fetch(module, tape, x) for x in step.sources]
            slots.append(graphs.STEPS[step.function](*tensors, *step.settings))
    result = tape.result
    if isinstance(result, tuple):
        return tuple([None if slot is None else slots[slot] for slot in result])
    return None if result is None else slots[result]


def _run(module: nn.Module, tape: Tape, step: Run, slots: list[Any]) -> Sequence[Tensor]:
    key, sources = step
    tensors = [slots[x] if isinstance(x, int) else _fetch(module, tape, x) for x in sources]
    if not (LISTENERS or is_dynamo_compiling()) and (results := execute_on_cpu(key, tensors)) is not None:
        return results
    dtype, device = tensors[0].dtype, tensors[0].device
    if dtype not in checks.FLOATS or any(x.dtype is not dtype or x.device != device for x in tensors):
        tensors = checks.unify(tape.owner, [_name(tape, source) for source in sources], tensors, _indices(key))
    backend, reason = choice.choose(tensors)
    for listener in LISTENERS:
        listener(tape.owner, key, backend, reason, tensors[0].dtype)
    return execute(key, backend, tensors)


def _descend(module: Any, path: Path) -> Any:
    for name in path:
        module = module._modules[name]
    return module


def _fetch(module: Any, tape: Tape, source: Parameter) -> Tensor:
    path, name, shape = source
    module = _descend(module, path)
    tensor = module._parameters.get(name)
    if tensor is None:
        tensor = getattr(module, name)
    if not isinstance(tensor, Tensor) or tensor.shape != shape:
        raise checks.misfit(tape.owner, Expected(_name(tape, source), shape, False, ""), tensor)
    return tensor


def _name(tape: Tape, source: int | Parameter) -> str:
    if not isinstance(source, int):
        return ".".join((*source.path, source.name))
    expected = tape.inputs[source] if source < len(tape.inputs) else None
    return "the result of a submodule" if expected is None else expected.name


def _argument(module: nn.Module, tape: Tape, source: int | Piece | None, slots: list[Any]) -> Tensor | None:
    if not isinstance(source, Piece):
        return None if source is None else slots[source]
    whole = slots[source.whole] if isinstance(source.whole, int) else _fetch(module, tape, source.whole)
    return whole.flatten().clone().as_strided(source.shape, source.strides, source.offset)


def _call_child(module: nn.Module, tape: Tape, step: Call, slots: list[Any]) -> list[Tensor | None]:
    result = _descend(module, step.path)(*[_argument(module, tape, source, slots) for source in step.sources])
    results = list(result) if isinstance(result, tuple | list) else [result]
    if len(results) != len(step.results):
        name = ".".join(step.path)
        raise ValueError(f"{tape.owner} expects {len(step.results)} results of {name}, but got {len(results)}.")
    for expected, counter, y in zip(step.results, step.counters, results, strict=True):
        if expected is None or counter is None:
            continue
        leading = slots[counter[0]].shape[: -counter[1]]
        if not (isinstance(y, Tensor) and y.shape == (*leading, *expected.shape)):
            whole = Expected(expected.name, (*leading, *expected.shape), False, expected.meaning)
            raise checks.misfit(tape.owner, whole, y)
    return results


def constant_when_compiled(function: F) -> F:
    """``torch.compiler.assume_constant_result``, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def _indices(key: str) -> tuple[int, ...]:
    return PROGRAMS[key].indices
