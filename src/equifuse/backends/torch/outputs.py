"""The outputs of a program: always new contiguous tensors, which alias no input and nothing saved for backward."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from equifuse.backends.torch import rows
from equifuse.backends.torch.graph import Node, numbers, window
from equifuse.backends.torch.indexing import flatten, packed, positions, put
from equifuse.program.program import Total
from equifuse.program.value import Value

Shape = tuple[int, ...]


def written(leading: Node, shape: Shape, count: Node, blocks: Sequence[tuple[Value, Node]]) -> Node:
    """``count`` rows to which each block is copied as soon as it exists, while it is in the cache."""
    result = Node(_empty, leading, shape, numbers(0.0), object())  # The object keeps it apart from other outputs.
    cuts = list(accumulate((x.copies * x.dim for x, _ in blocks), initial=0))
    matrix = Node(rows.matrix, result, count, cuts[-1])
    copies = [
        Node(Tensor.copy_, Node(rows.block, window(matrix, 1, cuts[-1], *span), *x.shape), node)
        for (x, node), span in zip(blocks, pairwise(cuts), strict=True)
    ]
    return Node(_after, result, *copies)


def total(output: Total, factors: Sequence[tuple[Node, Node]]) -> Node:
    """From the two matrices of each term."""
    terms = zip(output.terms, factors, strict=True)
    parts = [(positions(term.matrix), Node(_outer, *pair)) for term, pair in terms if term.matrix.size]
    if not parts:
        return Node(zeros, (), output.shape, numbers(0.0))
    return Node(_shaped_copy, put(parts, 0, output.argument.size), output.shape)


def zeros(leading: Shape, shape: Shape, like: Tensor) -> Tensor:
    return like.new_zeros((*leading, *shape))


def concatenated(leading: Shape, shape: Shape, *matrices: Tensor) -> Tensor:
    return torch.cat(matrices, 1).reshape((*leading, *shape))


def joined(leading: Shape, shape: Shape, *blocks: Tensor) -> Tensor:
    return rows.join(blocks).reshape((*leading, *shape))


def handed_over(leading: Shape, shape: Shape, x: Tensor) -> Tensor:
    """The same for a block that nothing else holds, with no copy if it lies in the order of rows."""
    return rows.join([x], is_spare=True).reshape((*leading, *shape))


def _empty(leading: Shape, shape: Shape, like: Tensor, _: object) -> Tensor:
    return like.new_empty((*leading, *shape))


def _after(result: Tensor, *writes: Tensor) -> Tensor:
    return result


def _outer(a: Tensor, b: Tensor) -> Tensor:
    return flatten(torch.mm(a.t(), b), 0)


def _shaped_copy(x: Tensor, shape: Shape) -> Tensor:
    return packed(x.reshape(shape))
