"""A call of a converted module: it plays tapes if they are sure to do as the host would, else the host's code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from equifuse.hosts.adapter import NOT_UNDERSTOOD, ChildError, assumptions, tree, trusted_equations
from equifuse.runtime import checks, choice, graphs
from equifuse.runtime.call import Shapes, play, shortcut
from equifuse.tracing.guard import Guard, memo_of
from equifuse.tracing.tape import Call, Parameter, Run, Tape
from equifuse.tracing.tracer import record


class Plan(NamedTuple):
    """The tapes of a call and where their tensors lie, or why there are none."""

    tapes: tuple[Tape, ...] = ()
    tensors: tuple[tuple[dict[str, Any], str, tuple[int, ...]], ...] = ()
    obstacle: str = ""


def plan(module: Any, shapes: Shapes) -> Plan:
    """For inputs of these trailing shapes. It is remembered until the module changes."""
    memo = memo_of(module)
    if known := memo.recall(shapes, module):
        return known
    try:
        tapes = tuple(_tapes(module, shapes))
        new = Plan(tapes, tuple(_tensors(module, tapes)))
    except NOT_UNDERSTOOD as error:
        new = Plan(obstacle=str(error))
    guard = Guard(module, tree(module), (), assumptions(module))
    memo.remember(shapes, guard, new)
    memo["newest"] = [(guard, new.tapes)]
    return new


def _tapes(module: Any, shapes: Shapes) -> Iterator[Tape]:
    equations = trusted_equations(module)
    given = dict(zip(equations[0].layouts, shapes, strict=True))
    for equation in equations:
        layouts = {
            name: checks.closed_layout(type(module).__name__, name, layout, given.get(name, layout.shape))
            for name, layout in equation.layouts.items()
        }
        _, tape = record(module, equation, layouts)
        # The host's own code calls such a child with the very arguments that a hook or a subclass expects.
        for step in tape.steps:
            if isinstance(step, Call):
                raise ChildError(name := ".".join(step.path), module.get_submodule(name))
        yield tape


def _tensors(module: nn.Module, tapes: Sequence[Tape]) -> Iterator[tuple[dict[str, Any], str, tuple[int, ...]]]:
    for source in (x for tape in tapes for step in tape.steps if isinstance(step, Run) for x in step.sources):
        if isinstance(source, Parameter):
            owner = module.get_submodule(".".join(source.path))
            yield owner._buffers if source.name in owner._buffers else owner._parameters, source.name, source.shape


def _tapes_in(module: Any, shapes: Shapes, dtype: torch.dtype, device: torch.device) -> tuple[Tape, ...]:
    """The plan's tapes, if its tensors are as it expects them. A parametrized one does not exist until it is read."""
    tapes, tensors, _ = plan(module, shapes)
    for table, name, shape in tensors:
        x = table.get(name)
        if x is not None and (x.shape != shape or (shape and x.dtype is not dtype) or x.device != device):
            return ()
    return tapes


def tapes_for(module: Any, inputs: Sequence[Any]) -> tuple[Tape, ...]:
    """The tapes that compute this call. There are none where the host would promote, broadcast, cast or raise."""
    first = inputs[0]
    if not isinstance(first, Tensor) or first.dtype not in checks.FLOATS or checks.is_autocast(first):
        return ()
    # Exporting lgatr's own code would leave fake tensors in its caches, which fused calls have not filled.
    if not (runs_kernels(first) or torch.compiler._is_exporting_flag):
        return ()
    dtype, device = first.dtype, first.device
    for x, rank in zip(inputs, module.ranks, strict=True):
        if x is not None and not (_is_dense(x) and (x.dtype is dtype or not rank) and x.device == device):
            return ()
    shapes = tuple([checks.trailing_shape("", "", rank, x) for rank, x in zip(module.ranks, inputs, strict=True)])
    if is_dynamo_compiling():
        from equifuse.runtime import dynamo

        tapes = dynamo.derived(_tapes_in, module, shapes, dtype, device)
    else:
        tapes = _tapes_in(module, shapes, dtype, device)
    if not tapes or not checks.all_fit(tapes[0].inputs, inputs):
        return ()
    if tapes[0].is_graph:
        try:
            graphs.check(tapes[0], list(inputs))
        except (TypeError, ValueError):
            return ()
        return tapes
    rows = [tuple(x.shape)[: -len(e.shape)] for x, e in zip(inputs, tapes[0].inputs, strict=True) if e and e.per_row]
    return tapes if rows[1:] == rows[:-1] or (module.broadcasts and _broadcast(rows)) else ()


def runs_kernels(x: Tensor) -> bool:
    """Where the runtime would interpret a program, the host's own operators are as good, unless that is forced."""
    backend, reason = choice.choose([x])
    return backend != "torch" or reason == "it is forced"


def _broadcast(shapes: Sequence[tuple[int, ...]]) -> bool:
    axes = zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return all(n == 1 or n == max(axis) for axis in axes for n in axis)


def _is_dense(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout is torch.strided and not x.is_nested


def run(module: Any, stock: Any, *inputs: Any) -> Any:
    """A call of a module with one equation. ``stock`` is the host's ``forward``."""
    if module.draws and not module.training:  # The host hands its inputs back, where a program would copy them.
        return stock(*inputs)
    # What a CPU kernel takes as it is needs none of the checks below.
    if not is_dynamo_compiling() and getattr(inputs[0], "is_cpu", False) and not torch.is_autocast_enabled("cpu"):
        tapes = memo_of(module).recall("newest", module)
        if tapes and (result := shortcut(module, tapes[0], inputs)) is not None:
            return result
    tapes = tapes_for(module, inputs)
    return play(module, tapes[0], inputs) if tapes else stock(*inputs)


def attempt(module: Any, *inputs: Any) -> Any:
    """For a ``forward`` that unpacks its arguments: the equation's result, or ``None`` if the host's code must run."""
    return run(module, lambda *_: None, *inputs)
