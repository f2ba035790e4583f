"""Tracing: runs a module's equation on symbolic features, and records the programs that compute it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import nn
from torch.jit import ScriptModule

from equifuse.program.builtin import Builtin
from equifuse.program.view import View
from equifuse.tracing.children import apply_child
from equifuse.tracing.cutting import cut
from equifuse.tracing.features import Layout
from equifuse.tracing.guard import Guard, memo_of
from equifuse.tracing.indices import Pointer
from equifuse.tracing.jets import SCOPES, scopes_of
from equifuse.tracing.rules import Equation
from equifuse.tracing.scalars import ScalarLayout, Scalars
from equifuse.tracing.state import Like, Tracer, as_tuple, current, is_users
from equifuse.tracing.tape import Apply, CallChild, Run, Tape, TapeStep, name_of, spent_slots


def trace(module: nn.Module, *inputs: Any, like: Like | None = None, batch: Any = None) -> Any:
    """Apply a child module to symbolic features, inside a block's ``trace``.

    The child's equation becomes part of the caller's program. A child that is hooked, or has no equation, is called
    as usual between two programs. ``like`` is then the layout of its result; without it, the child's own
    description (``irreps_out``, ``out_features``) is expected, or that of the one module it wraps, or else the layout
    of its inputs.

    An attention in the child stays inside the jets of the block's ``Batch``. ``batch`` chooses another index for that,
    or a pair of them for a cross-attention's queries and keys.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"trace takes a submodule, but got {module!r}. For a function of invariants, use .apply(name).")
    if batch is None:
        return apply_child(current(), module, inputs, like)
    if not all(isinstance(x, Pointer) for x in as_tuple(batch)):
        raise TypeError(f"batch takes an input whose layout is equifuse.Batch() or Index(...), but got {batch!r}.")
    with scopes_of(current(), dict.fromkeys(SCOPES, batch)):
        return apply_child(current(), module, inputs, like)


def parameter(module: nn.Module, name: str, shape: Sequence[int] | None = None) -> View:
    """A parameter, buffer or property of a module, read anew at every call. It must have ``shape``, if given."""
    if not isinstance(name, str):
        raise TypeError(f'parameter takes a name, as in parameter(self, "weight"), but got a {type(name).__name__}.')
    *path, name = name.split(".")
    module = module.get_submodule(".".join(path)) if path else module
    return current().parameter(module, name, shape)


def dropout_mask(probability: float, width: int) -> Scalars:
    """Per row, ``width`` numbers from PyTorch's generator: 0 with this probability, else ``1 / (1 - probability)``."""
    tracer, layout = current(), ScalarLayout(width)
    counter, rank = tracer.counter(tracer.latest_rows)
    step = Apply(Builtin.DROPOUT, (counter,), (rank, width, probability))
    return tracer.effect(step, [counter], [replace(layout, rows=tracer.latest_rows)])[0]


def watch(*modules: nn.Module) -> None:
    """Trace again when these modules change. For those that an equation reads without tracing through them."""
    current().traced += modules


def assume(*conditions: Callable[[], bool]) -> None:
    """Trace again once one of these is false. For what an equation has read from the values of tensors."""
    current().assumed += conditions


def record(root: nn.Module, equation: Equation, layouts: dict[str, Layout | None]) -> tuple[Guard, Tape]:
    """Trace a call whose inputs have these layouts, or are absent."""
    tracer = Tracer(root)
    result = tracer.apply(equation, layouts.values())
    written = [None if y is None else tracer.result(y) for y in as_tuple(result)]
    memo = memo_of(root)
    history = memo.history if memo else None  # Most modules are traced once, and need none.
    present = [position for position in written if position is not None]
    steps = cut(tracer.symbols, tracer.given, present, history)
    slots = tuple(None if position is None else steps.slot(position) for position in written)
    tape = Tape(
        owner=type(root).__name__,
        inputs=tuple(layout.expected(name) if layout else None for name, layout in layouts.items()),
        steps=tuple(steps),
        result=slots if isinstance(result, tuple) else slots[0],
        is_graph=tracer.is_graph,
        names=_slot_names(layouts, steps),
        spent=spent_slots(steps, len(layouts), slots),
    )
    read = [part for module in tracer.traced if is_users(module) for part in _parts(module, tracer.called)]
    if tracer.settings.found:
        tracer.assumed.append(tracer.settings.unchanged(root))
    return Guard(root, [*tracer.traced, *read], tracer.called, tracer.assumed), tape


def result_layouts(root: nn.Module, equation: Equation, layouts: Iterable[Layout | None]) -> Like:
    """The layouts of the results of a call, without running it."""
    tracer = Tracer(root)
    return tracer.layouts(tracer.apply(equation, layouts))


def _slot_names(inputs: Iterable[str], steps: Iterable[TapeStep]) -> tuple[str, ...]:
    """What errors call each slot. A result of a program or function is named after its first source."""
    names = list(inputs)
    for step in steps:
        if isinstance(step, CallChild):
            names += [f"the result of {'.'.join(step.path)}"] * len(step.results)
        else:
            count = len(step.program.program.outputs) if isinstance(step, Run) else 1
            names += [name_of(step.sources[0], names)] * count
    return tuple(names)


def _parts(module: nn.Module, called: Sequence[nn.Module]) -> Iterator[nn.Module]:
    """The descendants that an equation may have read or looped over. Called ones may change at every call."""
    for child in module.children():
        if child not in called and not isinstance(child, ScriptModule):
            yield child
            yield from _parts(child, called)
