"""Indices for a back end that has none of its own: rows are gathered before a program, and summed after it.

Weights that an index chooses become weights of each row. No shape depends on an index's entries, so compilers,
exporters and transforms can follow.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from equifuse import modes
from equifuse.program import value as v
from equifuse.program.ops import Mix
from equifuse.program.program import Argument, Program, Rows, Total, view_of
from equifuse.program.value import Value
from equifuse.program.view import Choice, View

Run = Callable[[Program, Sequence[Tensor]], list[Tensor]]


class WithoutIndices(NamedTuple):
    """``program`` has one more argument for each of ``weights``, and one more output for each of ``gradients``."""

    program: Program
    weights: tuple[tuple[View, Choice], ...]
    gradients: tuple[tuple[int, View, Choice], ...]  # Each is added to a view of the output with this number.


def run_with_indices(run: Run, program: Program, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The outputs of a program, from a back end's ``run`` for programs without indices."""
    if not program.indices:
        return run(program, tensors)
    plain = without_indices(program)
    leading = program.leading(tensors[program.first_row_argument].shape)
    rows = math.prod(leading)
    counts = {index: tensors[counter].shape[0] for index, counter in program.counters.items()}
    pointing = {index: _in_range(tensors[index].reshape(rows), count) for index, count in counts.items()}
    choosing = {index: _in_range(tensors[index].reshape(rows), count) for index, count in program.options.items()}

    def gathered(x: Tensor, index: Tensor) -> Tensor:
        return x.index_select(0, index).reshape(*leading, *x.shape[1:])

    arguments = list(tensors)
    for position, argument in enumerate(program.arguments):
        if argument.is_index:
            arguments[position] = tensors[0].new_zeros((*leading, 0))
        elif argument.index is not None:
            arguments[position] = gathered(tensors[position], pointing[argument.index])
    for view, choice in plain.weights:
        options = tensors[view.argument].reshape(-1).index_select(0, _positions(view, choice, tensors[0].device))
        arguments.append(gathered(options.reshape(choice.options, view.size), choosing[choice.argument]))

    results = run(plain.program, arguments)
    outputs = results[: len(program.outputs)]
    for number, result in enumerate(program.results):
        if result.index is not None:
            terms = outputs[number].reshape(rows, *result.shape)
            outputs[number] = _summed(terms, pointing[result.index], counts[result.index])
    for (number, view, choice), terms in zip(plain.gradients, results[len(outputs) :], strict=True):
        total = outputs[number]
        sums = _summed(terms.reshape(rows, view.size), choosing[choice.argument], choice.options)
        added = total.reshape(-1).index_add(0, _positions(view, choice, total.device), sums.reshape(-1))
        outputs[number] = added.reshape(total.shape)
    return outputs


@lru_cache(maxsize=1024)
def without_indices(program: Program) -> WithoutIndices:
    """The program on gathered rows. Arguments keep their positions, with an empty one in the place of each index."""
    arguments = [Argument((0,), ()) if x.is_index else replace(x, index=None) for x in program.arguments]
    weights: dict[tuple[View, Choice], Value] = {}
    new: dict[Value, Value] = {}
    for x in program.values:
        operands, view = [new[arg] for arg in x.args], view_of(x)
        if view is None or view.choice is None:
            new[x] = v.node(x.op, operands, *x.shape)
            continue
        if (view, view.choice) not in weights:
            arguments.append(Argument((view.size,), ((view.size, 1),)))
            (weights[view, view.choice],) = arguments[-1].read(len(arguments) - 1)
        in_row = weights[view, view.choice]
        if isinstance(x.op, Mix):
            sources, targets = _pairs(view)
            new[x] = v.put([(targets, v.take(operands[0], sources) * in_row)], x.copies)
        else:
            new[x] = in_row

    outputs: list[Rows | Total] = []
    gradients, gradients_in_rows = [], []
    for number, output in enumerate(program.with_values(new).outputs):
        if isinstance(output, Rows):
            outputs.append(replace(output, index=None))
            continue
        outputs.append(Total(output.shape, tuple(term for term in output.terms if term.matrix.choice is None)))
        for term in output.terms:
            if term.matrix.choice is not None:
                sources, targets = _pairs(term.matrix)
                outer = v.dot(v.take(term.a, sources), v.take(term.b, targets))
                gradients.append((number, term.matrix, term.matrix.choice))
                gradients_in_rows.append(Rows((term.matrix.size,), (outer,)))
    return WithoutIndices(Program(tuple(arguments), (*outputs, *gradients_in_rows)), tuple(weights), tuple(gradients))


def _pairs(matrix: View) -> tuple[list[int], list[int]]:
    """The row and the column of each entry of a matrix."""
    height, width = matrix.shape
    return [u for u in range(height) for _ in range(width)], list(range(width)) * height


def _positions(view: View, choice: Choice, device: torch.device) -> Tensor:
    """Where the elements of each option lie in their tensor, option after option."""
    positions = torch.arange(choice.options, device=device) * choice.stride + view.offset
    for length, stride in zip(view.shape, view.strides, strict=True):
        positions = positions.unsqueeze(-1) + torch.arange(length, device=device) * stride
    return positions.reshape(-1)


def _summed(terms: Tensor, index: Tensor, count: int) -> Tensor:
    """``y[index[row]] += terms[row]``, in at least float32."""
    wide = terms.to(torch.promote_types(terms.dtype, torch.float32))
    return wide.new_zeros((count, *terms.shape[1:])).index_add(0, index, wide).to(terms.dtype)


def _in_range(index: Tensor, count: int) -> Tensor:
    """The index, checked to lie in ``[0, count)``.

    Where its entries cannot be read now, negative ones are moved past the end, so that PyTorch's operators refuse them.
    """
    unreadable = index.is_meta or (index.is_cuda and torch.cuda.is_current_stream_capturing())
    if unreadable or not modes.is_plain([index]):
        return torch.where(index < 0, count, index)
    if index.numel():
        least, most = torch.stack(index.aminmax()).tolist()
        if least < 0 or most >= count:
            raise IndexError(f"An index must lie in [0, {count}), but it holds {least if least < 0 else most}.")
    return index
