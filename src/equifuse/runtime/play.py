"""Plays a tape: gathers the tensors of each step, binds them and runs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress, count
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from equifuse import modes
from equifuse.program import registry
from equifuse.program.registry import Key
from equifuse.runtime import checks, choice, graphs, halves, ranges
from equifuse.runtime.binding import Binding, bind, refusal
from equifuse.runtime.execute import execute, run_named
from equifuse.runtime.launch import launched
from equifuse.tracing.tape import Apply, Call, Expected, Parameter, Piece, Run, Tape, name_of

Computed = dict[Any, Any]  # What this call has evaluated: properties, parametrizations and copies of inputs.

#: Each is told of every program that runs eagerly: its module's name, its binding and its tensors.
LISTENERS: list[Callable[[str, Binding, Sequence[Tensor]], None]] = []


@modes.never_a_frame
def play(module: nn.Module, tape: Tape, inputs: Sequence[Any], copies: bool = False) -> Any:
    """The result of a tape on inputs that fit it. With ``copies``, they may be written to before the backward pass."""
    slots, computed = list(inputs), {}  # type: ignore[var-annotated]
    if tape.is_graph:
        graphs.check(tape, slots)
        graphs.widen(slots)
        ranges.check_unless_kernels_do(tape, slots)
    elif len(tape.steps) > 1:  # A lone program's inputs are broadcast only once they prove to need it.
        checks.broadcast_rows(tape.owner, tape.inputs, slots)
    if is_half := tape.is_graph and halves.would_overflow(module, tape, slots):
        slots = _in_float32(module, tape, slots, computed)
    is_launchable = len(tape.steps) > 2 and not is_dynamo_compiling() and not LISTENERS and not is_half
    if is_launchable and (results := launched(module, tape, slots)) is not None:
        return tuple(results) if isinstance(tape.result, tuple) else results[0]
    try:
        for step, spent in zip(tape.steps, tape.spent, strict=True):
            if isinstance(step, Run):
                slots += _run(module, tape, step, slots, computed, copies)
            elif isinstance(step, Call):
                slots += _call_child(module, tape, step, slots, computed, is_half)
            else:
                slots.append(_apply(module, tape, step, slots, computed))
            for slot in spent:
                slots[slot] = None
    except (IndexError, RuntimeError):
        if tape.is_graph and not is_dynamo_compiling():
            ranges.check(tape, inputs)
        raise
    result = tape.result
    if type(result) is int:
        return slots[result].half() if is_half else slots[result]
    if result is None:
        return None
    return tuple(halves.narrowed(_picked(slots, result))) if is_half else _picked(slots, result)


def _in_float32(module: nn.Module, tape: Tape, inputs: list[Any], computed: Computed) -> list[Any]:
    """The inputs of a float16 call in float32. Its weights are put in ``computed`` likewise."""
    sources = [source for step in tape.steps if not isinstance(step, Call) for source in step.sources]
    weights = [source for source in sources if isinstance(source, Parameter)]
    floats = [slot for slot, expected in enumerate(tape.inputs) if expected and expected.into is None]
    floats = [slot for slot in floats if isinstance(inputs[slot], Tensor)]
    given: list[int | Parameter] = [*floats, *weights]
    tensors = _checked(tape, given, _gather(module, given, inputs, computed))
    tensors = checks.unify(tape.owner, [name_of(source, tape.names) for source in given], tensors, ())
    for source, x in zip(weights, tensors[len(floats) :], strict=True):
        computed[source.path, source.name] = x.float()
    return halves.widened(inputs)


def _picked(slots: list[Any], chosen: Sequence[int | None]) -> tuple[Any, ...]:
    return tuple([None if slot is None else slots[slot] for slot in chosen])


def _run(
    module: nn.Module, tape: Tape, step: Run, slots: list[Any], computed: Computed, copies: bool
) -> Sequence[Tensor]:
    key, sources = step.program, step.sources
    tensors = _gather(module, sources, slots, computed)
    if is_dynamo_compiling():
        return _record(key, _conformed(tape, step, slots, tensors))
    if type(key) is str:  # A tape that compiled code holds, played after a graph break.
        key = registry.find(key)
    binding = bind(key, tensors)
    if binding is None:
        tensors = _conformed(tape, step, slots, tensors)
        if (binding := bind(key, tensors)) is None:
            raise refusal(key.program, tensors)
    for listener in LISTENERS:
        listener(tape.owner, binding, tensors)
    if torch.is_grad_enabled() and (copies or modes.hooks_saved_tensors()):
        _copy_saved_inputs(tape, key, sources, tensors, computed)
    return execute(binding, tensors)


def _apply(module: nn.Module, tape: Tape, step: Apply, slots: list[Any], computed: Computed) -> Any:
    tensors = _checked(tape, step.sources, _gather(module, step.sources, slots, computed))
    return graphs.STEPS[step.function](*tensors, *step.settings)


def _record(name: str, tensors: list[Tensor]) -> Sequence[Tensor]:
    """Put a program in Dynamo's graph. Its tensors are bound when the graph runs."""
    backend, _ = choice.choose(tensors)
    if choice.generates_code(backend):
        return torch.ops.equifuse.run(name, backend, tensors)
    return run_named(name, backend, tensors)


def _gather(module: Any, sources: Sequence[Any], slots: list[Any], computed: Computed) -> list[Any]:
    tensors = []
    for source in sources:
        if type(source) is int:
            tensors.append(slots[source])
            continue
        if computed and (source.path, source.name) in computed:
            tensors.append(computed[source.path, source.name])
            continue
        owner = module
        for child in source.path:
            owner = owner._modules[child]
        tensor = owner._parameters.get(source.name)
        tensors.append(_attribute(owner, source, computed) if tensor is None else tensor)
    return tensors


def _attribute(owner: nn.Module, source: Parameter, computed: Computed) -> Any:
    if (buffer := owner._buffers.get(source.name)) is not None:
        return buffer
    computed[source.path, source.name] = value = getattr(owner, source.name)
    return value


def _checked(tape: Tape, sources: Sequence[int | Parameter], tensors: list[Any]) -> list[Any]:
    """The same tensors, unless a parameter has been replaced by one of another shape."""
    for source, x in zip(sources, tensors, strict=True):
        if not isinstance(source, int) and not (isinstance(x, Tensor) and x.shape == source.shape):
            raise checks.misfit(tape.owner, Expected(name_of(source, tape.names), source.shape, False, ""), x)
    return tensors


def _conformed(tape: Tape, step: Run, slots: list[Any], tensors: list[Any]) -> list[Tensor]:
    """A program's tensors, broadcast and converted as far as the rules allow. Else an error that names the culprit."""
    if not tape.is_graph:
        checks.broadcast_rows(tape.owner, tape.inputs, slots)
    pairs = zip(step.sources, _checked(tape, step.sources, tensors), strict=True)
    tensors = [slots[source] if isinstance(source, int) else x for source, x in pairs]
    return checks.unify(
        tape.owner, [name_of(source, tape.names) for source in step.sources], tensors, _indices(step.program)
    )


def _copy_saved_inputs(tape: Tape, key: Key, sources: Sequence[Any], tensors: list[Tensor], computed: Computed) -> None:
    """Leaves that want a gradient are left as they are, since PyTorch refuses to write to them.

    So are indices and shared inputs, as in a host, unless hooks would hide a write to them from autograd.
    """
    wanted = tuple([x.requires_grad for x in tensors])
    for position in compress(count(), registry.saved(key, wanted) if True in wanted else ()):
        source, argument, x = sources[position], key.program.arguments[position], tensors[position]
        is_input = argument.is_index or (isinstance(source, int) and source < len(tape.inputs))
        if is_input and (argument.blocks or modes.hooks_saved_tensors()) and not (wanted[position] and x.is_leaf):
            if source not in computed:
                computed[source] = x.clone()
            tensors[position] = computed[source]


def _call_child(
    module: Any, tape: Tape, step: Call, slots: list[Any], computed: Computed, is_half: bool
) -> list[Tensor | None]:
    child = module
    for name in step.path:
        child = child._modules[name]
    arguments = [_argument(module, tape, source, slots, computed) for source in step.sources]
    result = child(*(halves.narrowed(arguments) if is_half else arguments))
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
    return halves.widened(results) if is_half else results


def _argument(module: nn.Module, tape: Tape, source: int | Piece | None, slots: list[Any], computed: Computed) -> Any:
    if not isinstance(source, Piece):
        return None if source is None else slots[source]
    (whole,) = _checked(tape, [source.whole], _gather(module, [source.whole], slots, computed))
    return whole.flatten().clone().as_strided(source.shape, source.strides, source.offset)


@modes.constant_when_compiled
def _indices(name: str) -> tuple[int, ...]:
    return registry.find(name).program.indices
