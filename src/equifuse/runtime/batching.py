"""Runs a program on a batch of calls, for ``vmap`` and batched backward passes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from equifuse.program import registry
from equifuse.program.ops import Mix, Shared
from equifuse.program.program import INDEX, Argument, Program, Total, view_of
from equifuse.program.registry import Key
from equifuse.program.value import Value, node
from equifuse.program.view import Choice, View
from equifuse.runtime import choice

Runner = Callable[[str, Key, Sequence[Tensor]], Sequence[Tensor]]

# Members with their own weights get a call each, unless they are many and small. One call for all needs another plan.
_FEW_MEMBERS = 8
_MANY_ROWS = 128


def run_batch(run: Runner, backend: str, key: Key, tensors: Sequence[Tensor], batched: Sequence[bool]) -> list[Tensor]:
    """The outputs, each with the batch as its first axis, which is where the ``batched`` tensors have it."""
    program, size = key.program, tensors[batched.index(True)].shape[0]
    shapes = program.shapes([x.shape[1:] if flag else x.shape for x, flag in zip(tensors, batched, strict=True)])
    own_weights = tuple(flag and not x.per_row for x, flag in zip(program.arguments, batched, strict=True))
    if not any(own_weights) and all(result.per_row for result in program.results):
        if program.counters.keys().isdisjoint(program.options):  # An index that also chooses weights cannot be shifted.
            return _as_rows(run, backend, key, tensors, batched, size)
    elif size > _FEW_MEMBERS and not program.options and choice.load(backend).READS_INDICES:
        leading = program.leading(shapes[program.first_row_argument])
        if math.prod(leading) < _MANY_ROWS:
            members = _numbers(size, len(leading), tensors[0]).expand(size, *leading)
            key = _for_members(key, own_weights, size)
            return _as_rows(run, backend, key, [*tensors, members], [*batched, True], size)
    if not size:
        return [tensors[0].new_empty((0, *shape)) for shape in shapes[len(tensors) :]]
    columns = [x.unbind() if flag else [x] * size for x, flag in zip(tensors, batched, strict=True)]
    results = [run(backend, key, member) for member in zip(*columns, strict=True)]
    return [torch.stack(outputs) for outputs in zip(*results, strict=True)]


def _as_rows(
    run: Runner, backend: str, key: Key, tensors: Sequence[Tensor], batched: Sequence[bool], size: int
) -> list[Tensor]:
    """Run a batch as one call, in which the batch's graphs lie side by side as one graph."""
    program = key.program
    counts = {}  # For each index, the rows of one graph that it points into.
    for index, counter in program.counters.items():
        counts[index] = tensors[counter].shape[1 if batched[counter] else 0]
    joined = []
    for position, (argument, x) in enumerate(zip(program.arguments, tensors, strict=True)):
        if argument.per_row and not batched[position]:
            x = x.expand(size, *x.shape)
        if argument.index is not None:
            x = x.flatten(0, 1)
        elif position in counts:
            starts = _numbers(size, x.ndim - 1, x) * counts[position]
            # An entry out of range must not come to point into a neighbour's graph.
            x = torch.where((x >= 0) & (x < counts[position]), x + starts, -1)
        joined.append(x)
    return [
        y if result.index is None else y.unflatten(0, (size, counts[result.index]))
        for result, y in zip(program.results, run(backend, key, joined), strict=True)
    ]


def _numbers(size: int, rank: int, like: Tensor) -> Tensor:
    """Each member's number, ready to broadcast over this many axes."""
    return torch.arange(size, device=like.device).reshape(size, *[1] * rank)


@lru_cache(maxsize=256)
def _for_members(key: Key, own_weights: tuple[bool, ...], size: int) -> Key:
    """The program with one more index, by which each row chooses its member's weights and weight gradients."""
    program = key.program

    def chosen(view: View, whole: Argument) -> View:
        return replace(view, choice=Choice(len(program.arguments), size, whole.size))

    def stacked(total: Total) -> Total:
        terms = [replace(term, matrix=chosen(term.matrix, total.argument)) for term in total.terms]
        return Total((size, *total.shape), tuple(terms))

    new: dict[Value, Value] = {}
    for x in program.values:
        op, view = x.op, view_of(x)
        if view is not None and own_weights[view.argument]:
            op = (Mix if isinstance(op, Mix) else Shared)(chosen(view, program.arguments[view.argument]))
        new[x] = node(op, [new[arg] for arg in x.args], *x.shape)
    pairs = zip(program.arguments, own_weights, strict=True)
    arguments = [Argument((size, *x.shape)) if flag else x for x, flag in pairs]
    outputs = [stacked(y) if isinstance(y, Total) else y for y in program.with_values(new).outputs]
    return registry.register(Program((*arguments, INDEX), tuple(outputs)))
