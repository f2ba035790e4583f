"""Plays a tape. Each program's tensors go one way: they are fetched, conformed, bound to a kernel, and run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from equifuse import modes
from equifuse.program import registry
from equifuse.runtime import checks, choice, halves, ranges
from equifuse.runtime.binding import Binding, bind, recall
from equifuse.runtime.execute import execute, run_named
from equifuse.runtime.launch import launched
from equifuse.runtime.operands import Operands
from equifuse.runtime.steps import STEPS
from equifuse.tracing.tape import CallChild, Expected, Run, Tape

#: Each is told of every program that runs eagerly: its module's name, its binding and its tensors.
LISTENERS: list[Callable[[str, Binding, Sequence[Tensor]], None]] = []

#: A tape with fewer steps never goes to ``launch.py``, whose own work would take as long as they do.
FEWEST_STEPS_TO_LAUNCH = 3


@modes.never_a_frame
def play(module: nn.Module, tape: Tape, inputs: Sequence[Any], copies: bool = False) -> Any:
    """The result of a tape on inputs that fit it. With ``copies``, they may be written to before the backward pass."""
    slots, steps = list(inputs), tape.steps
    operands = Operands(module, tape, slots)
    if tape.is_graph:
        return _play_graph(operands, copies)
    if len(steps) == 1 and isinstance(step := steps[0], Run):  # Most layers. Rows are broadcast only if they are new.
        slots += _record(step, operands) if is_dynamo_compiling() else _run(step, operands, copies)
        return _picked(slots, tape.result)
    if len(steps) > 1:
        checks.broadcast_rows(tape.owner, tape.inputs, slots)
    return _play_steps(operands, copies)


def _play_graph(operands: Operands, copies: bool) -> Any:
    """Play a tape that has indices, or several kinds of rows."""
    tape, slots = operands.tape, operands.slots
    checks.check_graph(tape, slots)
    halves.widen_under_autocast(slots)
    ranges.check_unless_kernels_do(tape, slots)
    if halves.would_overflow(operands.module, tape, slots):
        operands.widen_halves()
    try:
        return _play_steps(operands, copies)
    except (IndexError, RuntimeError):
        if not is_dynamo_compiling():
            ranges.check(tape, slots)  # If an index is at fault, this error names it.
        raise


def _play_steps(operands: Operands, copies: bool) -> Any:
    """Take all steps: in one native launch if that is possible, and else one by one."""
    tape, slots, is_widened = operands.tape, operands.slots, operands.is_widened
    may_launch = not is_dynamo_compiling() and not LISTENERS and not is_widened
    if may_launch and len(tape.steps) >= FEWEST_STEPS_TO_LAUNCH:
        results = launched(operands.module, tape, slots)
        if results is not None:
            return tuple(results) if isinstance(tape.result, tuple) else results[0]
    for step, spent in zip(tape.steps, tape.spent):  # noqa: B905  (a keyword would slow every call)
        if isinstance(step, Run):
            slots += _record(step, operands) if is_dynamo_compiling() else _run(step, operands, copies)
        elif isinstance(step, CallChild):
            slots += _call_child(step, operands)
        else:
            slots.append(STEPS[step.function](*operands.checked(step.sources), *step.settings))
        for slot in spent:
            slots[slot] = None
    result = _picked(slots, tape.result)
    if not is_widened:
        return result
    return tuple(halves.narrowed(result)) if isinstance(result, tuple) else halves.narrowed([result])[0]


def _picked(slots: list[Any], result: int | tuple[int | None, ...] | None) -> Any:
    """What a call returns, from its tape's ``result``."""
    if isinstance(result, int):
        return slots[result]
    if result is None:
        return None
    return tuple([None if slot is None else slots[slot] for slot in result])


def _run(step: Run, operands: Operands, copies: bool) -> Sequence[Tensor]:
    """Run a program now, and return its outputs."""
    key = step.program
    if type(key) is str:  # A tape that compiled code holds, played after a graph break.
        key = registry.find(key)
    tensors = operands.fetch(step.sources)
    binding = recall(key, tensors)
    if binding is None:  # No earlier call had such tensors.
        tensors = operands.conformed(step.sources, key.program.indices)
        binding = recall(key, tensors) or bind(key, tensors)
    for listener in LISTENERS:
        listener(operands.tape.owner, binding, tensors)
    if torch.is_grad_enabled() and (copies or modes.hooks_saved_tensors()):
        tensors = operands.with_saved_inputs_copied(key, step.sources, tensors)
    return execute(binding, tensors)


def _record(step: Run, operands: Operands) -> Sequence[Tensor]:
    """Put a program in Dynamo's graph. Its tensors are bound when the graph runs."""
    tensors = operands.conformed(step.sources, _indices(step.program))
    backend, _ = choice.choose(tensors)
    if choice.generates_code(backend):
        return torch.ops.equifuse.run(step.program, backend, tensors)
    return run_named(step.program, backend, tensors)


def _call_child(step: CallChild, operands: Operands) -> list[Tensor | None]:
    """Call a child as PyTorch would, and check the shapes of its results."""
    child: Any = operands.module
    for name in step.path:
        child = child._modules[name]
    arguments = [operands.for_child(source) for source in step.sources]
    result = child(*(halves.narrowed(arguments) if operands.is_widened else arguments))
    results, owner = list(result) if isinstance(result, tuple | list) else [result], operands.tape.owner
    if len(results) != len(step.results):
        name = ".".join(step.path)
        raise ValueError(f"{owner} expects {len(step.results)} results of {name}, but got {len(results)}.")
    for expected, counter, y in zip(step.results, step.counters, results, strict=True):
        if expected is None or counter is None:
            continue
        slot, rank = counter
        shape = (*operands.slots[slot].shape[:-rank], *expected.shape)
        if not (isinstance(y, Tensor) and y.shape == shape):
            error = checks.misfit(owner, Expected(expected.name, shape, False, expected.meaning), y)
            raise ValueError(f"{error} If that result is right, state its layout: trace(child, x, like=layout).")
    return halves.widened(results) if operands.is_widened else results


@modes.constant_when_compiled
def _indices(name: str) -> tuple[int, ...]:
    """The positions of a program's indices among its arguments."""
    return registry.find(name).program.indices
