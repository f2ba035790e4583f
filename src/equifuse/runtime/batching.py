"""Runs a program on a batch of calls, for ``vmap`` and batched backward passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from equifuse.program.program import Program

Run = Callable[[Sequence[Tensor]], Sequence[Tensor]]


def run_batch(program: Program, run: Run, tensors: Sequence[Tensor], batched: Sequence[bool]) -> list[Tensor]:
    """The outputs, each with the batch as its first axis, which is where the ``batched`` tensors have it."""
    size = tensors[batched.index(True)].shape[0]
    if _has_only_more_rows(program, batched):
        return _as_rows(program, run, tensors, batched, size)
    if not size:
        shapes = program.shapes([x.shape[flag:] for x, flag in zip(tensors, batched, strict=True)])
        return [tensors[0].new_empty((0, *shape)) for shape in shapes[len(tensors) :]]
    members = [x.unbind() if flag else [x] * size for x, flag in zip(tensors, batched, strict=True)]
    return [torch.stack(outputs) for outputs in zip(*map(run, zip(*members, strict=True)), strict=True)]


def _has_only_more_rows(program: Program, batched: Sequence[bool]) -> bool:
    """Whether the calls share their weights, sum no weight gradient, and choose none by an index to rows."""
    return (
        all(argument.per_row or not flag for argument, flag in zip(program.arguments, batched, strict=True))
        and all(result.per_row for result in program.results)
        and program.counters.keys().isdisjoint(program.options)
    )


def _as_rows(program: Program, run: Run, tensors: Sequence[Tensor], batched: Sequence[bool], size: int) -> list[Tensor]:
    """One call, in which the batch's graphs lie side by side as one graph."""
    counts = {index: tensors[counter].shape[batched[counter]] for index, counter in program.counters.items()}
    joined = []
    for position, (argument, x) in enumerate(zip(program.arguments, tensors, strict=True)):
        if argument.per_row and not batched[position]:
            x = x.expand(size, *x.shape)
        if argument.index is not None:
            x = x.flatten(0, 1)
        elif position in counts:
            starts = torch.arange(size, device=x.device).reshape(size, *[1] * (x.ndim - 1)) * counts[position]
            # An entry out of range must not come to point into a neighbour's graph.
            x = torch.where((x >= 0) & (x < counts[position]), x + starts, -1)
        joined.append(x)
    return [
        y if result.index is None else y.unflatten(0, (size, counts[result.index]))
        for result, y in zip(program.results, run(joined), strict=True)
    ]
