"""Traces a converted module, and remembers its tape or the reason why it has none."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from equifuse.hosts.adapter import guard_of, tree, trusted_equation
from equifuse.hosts.refusals import ChildError, Refusal, refusal_in
from equifuse.runtime import checks
from equifuse.runtime.call import Shapes
from equifuse.tracing.guard import Guard, memo_of
from equifuse.tracing.state import is_users
from equifuse.tracing.tape import CallChild, Parameter, Run, Tape
from equifuse.tracing.tracer import record


class _Weight(NamedTuple):
    """The dictionary that holds a weight, its name there, and the shape that a tape expects."""

    table: dict[str, Any]
    name: str
    shape: tuple[int, ...]


class Outcome(NamedTuple):
    """What tracing a module gave: a tape and the weights that it reads, or a refusal."""

    tape: Tape | None = None
    weights: tuple[_Weight, ...] = ()
    refusal: Refusal | None = None


def traced(module: nn.Module, shapes: Shapes) -> Outcome:
    """Trace a module for inputs of these trailing shapes. The outcome is remembered until the module changes."""
    memo = memo_of(module)
    if known := memo.recall(shapes, module):
        return known
    try:
        guard, tape = _record(module, shapes)
    except Exception as error:
        outcome = Outcome(refusal=refusal_in(error, module))
        guard = guard_of(module)
    else:
        outcome = Outcome(tape, tuple(_weights(module, tape)))
    memo.remember(shapes, guard, outcome)
    return outcome


def tape_in(module: nn.Module, shapes: Shapes, dtype: torch.dtype, device: torch.device) -> Tape | None:
    """A module's tape, if it has one and its weights suit a call in this dtype on this device."""
    tape, weights, _ = traced(module, shapes)
    tensors, forms = [], []
    for table, name, shape in weights:
        if (x := table.get(name)) is not None:  # A parametrized weight does not exist until it is read.
            tensors.append(x)
            forms.append(checks.form(shape, dtype if shape else x.dtype, device))  # A lone number may have any dtype.
    return tape if checks.have_forms(tensors, forms) else None


def offer_again(module: nn.Module, shapes: Shapes, tape: Tape) -> None:
    """Let ``known_tape`` find this tape, so that the next call like this one need not look further."""
    memo = memo_of(module)
    memo[()] = [(guard, tape) for guard, outcome in memo[shapes] if outcome.tape is tape]


def _record(module: nn.Module, shapes: Shapes) -> tuple[Guard, Tape]:
    equation, owner = trusted_equation(module), type(module).__name__
    given = zip((equation.layouts or {}).items(), shapes, strict=True)
    layouts = {name: checks.closed_layout(owner, name, layout, shape) for (name, layout), shape in given}
    guard, tape = record(module, equation, layouts)
    # The host's own code calls such a child with the very arguments that a hook or a subclass expects.
    for step in tape.steps:
        if isinstance(step, CallChild):
            name = ".".join(step.path)
            raise ChildError(name, module.get_submodule(name))
    # The trace's own guard repeats each child's tests, but only it knows what a user's equation has read.
    has_users_equation = any(map(is_users, tree(module)))
    return guard if has_users_equation else guard_of(module), tape


def _weights(module: nn.Module, tape: Tape) -> Iterator[_Weight]:
    for source in (x for step in tape.steps if isinstance(step, Run) for x in step.sources):
        if isinstance(source, Parameter):
            owner = module.get_submodule(".".join(source.path))
            table = next((table for table in (owner._buffers, vars(owner)) if source.name in table), owner._parameters)
            yield _Weight(table, source.name, source.shape)
