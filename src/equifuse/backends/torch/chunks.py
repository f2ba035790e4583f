"""Runs a program over its rows: all at once, or in chunks if its intermediates would take gigabytes.

Rows that an index names are gathered before each chunk, and summed after it. So a large graph's messages never exist
all at once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from equifuse.backends.torch.tables import PAIRS
from equifuse.program.ops import Product
from equifuse.program.program import Program, Rows
from equifuse.program.sharing import size

# Both limits are on what all values of a call would take together.
#: Beyond this, a call is differentiated by derived programs. For forces, autograd would keep twice as much.
LARGE_BYTES = 3 << 29
#: The most for one chunk. Under half of it is alive at a time, and a wide convolution gets over 20,000 edges.
CHUNK_BYTES = 6 << 30

Shape = tuple[int, ...]
Run = Callable[[Program, Shape, Sequence[Tensor]], list[Tensor]]  # Takes the axes that count the rows.


def bytes_made(program: Program, tensors: Sequence[Tensor]) -> int:
    """What the values of all rows take. 0 if that is hardly more than the arguments and outputs hold anyway."""
    numbers = _footprint(program)
    if not numbers:
        return 0
    rows = math.prod(program.leading(tensors[program.first_row_argument].shape))
    return rows * numbers * max(tensors[0].itemsize, 4)


def run_whole(run: Run, program: Program, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Run all rows at once, with functional operators only, which every transform and tracer can follow."""
    leading = program.leading(tensors[program.first_row_argument].shape)
    if not program.counters:
        return run(program, leading, tensors)
    outputs = run(_gathered(program), leading, _gather(program, tensors))
    for number, y in enumerate(program.results):
        if y.index is not None:
            zeros = outputs[number].new_zeros((tensors[program.counters[y.index]].shape[0], *y.shape))
            terms = outputs[number].reshape(math.prod(leading), *y.shape)
            outputs[number] = zeros.index_add(0, tensors[y.index].reshape(-1), terms)
    return outputs


def run_in_chunks(run: Run, program: Program, tensors: Sequence[Tensor], count: int) -> list[Tensor]:
    """Run the rows in ``count`` equal chunks. For plain tensors, without gradients."""
    rows = math.prod(program.leading(tensors[program.first_row_argument].shape))
    step = math.ceil(rows / count)
    is_direct = [x.per_row and x.index is None for x in program.arguments]
    flat = [x.reshape(rows, *program.arguments[i].shape) if is_direct[i] else x for i, x in enumerate(tensors)]
    shapes = program.shapes([x.shape for x in tensors])[len(tensors) :]
    outputs = []
    for y, shape in zip(program.results, shapes, strict=True):
        is_sum = y.index is not None or not y.per_row
        outputs.append(tensors[0].new_zeros(shape) if is_sum else tensors[0].new_empty(shape))

    def add_chunk(span: slice) -> None:
        own = [x[span] if is_direct[i] else x for i, x in enumerate(flat)]
        parts = run(_gathered(program), (span.stop - span.start,), _gather(program, own))
        for y, whole, part in zip(program.results, outputs, parts, strict=True):
            if y.index is not None:
                whole.index_add_(0, own[y.index], part)
            elif y.per_row:
                whole.view(rows, *y.shape)[span] = part
            else:
                whole += part

    for start in range(0, rows, step):
        add_chunk(slice(start, min(start + step, rows)))
    return outputs


def _gather(program: Program, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each argument's rows, as the program reads them."""
    return [
        x if argument.index is None else torch.index_select(x, 0, tensors[argument.index].reshape(-1))
        for argument, x in zip(program.arguments, tensors, strict=True)
    ]


@lru_cache(maxsize=1024)
def _gathered(program: Program) -> Program:
    """The program on gathered rows, with its sums through indices left to the caller."""
    if not program.counters:
        return program
    arguments = [replace(x, index=None) for x in program.arguments]
    outputs = [replace(y, index=None) if isinstance(y, Rows) else y for y in program.outputs]
    return Program(tuple(arguments), tuple(outputs))


@lru_cache(maxsize=1024)
def _footprint(program: Program) -> int:
    """The numbers that one row's values take, or 0 if that is at most three times its arguments and outputs."""
    ends = [x for x in (*program.arguments, *program.results) if x.per_row]
    numbers = sum(map(size, program.values)) + sum(x.size for x in ends if x.index is not None)
    products = [x for x in program.values if isinstance(x.op, Product)]
    numbers += max((min(x.args[0].dim * x.args[1].dim, PAIRS) * x.copies for x in products), default=0)
    return numbers if numbers > 3 * sum(x.size for x in ends if x.index is None) else 0
