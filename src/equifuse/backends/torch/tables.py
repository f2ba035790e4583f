"""Sparse constant tables over components, each in a few calls on whole blocks. Components are the first axis."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from equifuse.backends.torch.graph import Node, join, numbers, window
from equifuse.backends.torch.indexing import fold, take
from equifuse.program.ops import Table

# The most pairs of components that a product forms at once. It bounds the memory, at a few more calls.
_PAIRS = 64

Term = tuple[Sequence[float], Node]  # One coefficient for each component, or one for all.


class Block(NamedTuple):
    node: Node
    dim: int


def combine(terms: Sequence[Term], rank: int = 3) -> Node:
    """``Σ c x`` over one or more terms."""
    total = None
    for coefficients, x in sorted(terms, key=lambda term: set(term[0]) != {1}):
        c = coefficients[0]
        if len(set(coefficients)) > 1:
            factors = numbers(coefficients, len(coefficients), *[1] * (rank - 1))
            total = Node(torch.mul, x, factors) if total is None else Node(torch.addcmul, total, x, factors)
        elif total is None:
            total = x if c == 1 else Node(torch.mul, x, c)
        else:
            total = Node(torch.add, total, x) if c == 1 else Node(add, total, x, c)
    assert total is not None
    return total


def project(table: Table, parts: Sequence[Block], dim: int, rank: int = 3) -> Node:
    """``y[k] = Σ c parts[p][i]`` over the entries ``(k, p, i, c)``. Neighbours that read the same parts share calls."""
    reads: list[dict[int, list[tuple[int, float]]]] = [defaultdict(list) for _ in range(dim)]
    for k, p, i, c in table:
        reads[k][p].append((i, c))
    segments = []
    for counts, group in groupby(reads, lambda read: {p: len(entries) for p, entries in read.items()}):
        segment = list(group)
        terms: list[Term] = []
        for p, count in counts.items():
            index, coefficients = zip(*(entry for read in segment for entry in read[p]), strict=True)
            x = take(parts[p].node, 0, parts[p].dim, index)
            if count > 1 and len(set(coefficients)) > 1:
                x, coefficients = combine([(coefficients, x)], rank), (1.0,)
            terms.append((coefficients, x if count == 1 else Node(fold, x, 0, count, False)))
        segments.append(combine(terms, rank) if terms else Node(_zeros, parts[0].node, len(segment)))
    return join(segments, 0)


def is_pairwise(table: Table, left: int, right: int, dim: int) -> bool:
    """Whether a product needs no more pairs of components than it has components: scalings, diagonals and dots."""
    return len({(i, j) for _, i, j, _ in table}) <= max(left, right, dim)


def product(table: Table, a: Block, b: Block, dim: int, rank: int = 3) -> Node:
    """``y[k] = Σ c a[i] b[j]`` over the entries ``(k, i, j, c)``. The other axes broadcast."""
    if is_pairwise(table, a.dim, b.dim, dim):
        return _pairwise(table, a, b, dim, rank)
    total, step = None, max(_PAIRS // b.dim, 1)
    for start in sorted({i - i % step for _, i, _, _ in table}):
        stop = min(start + step, a.dim)
        entries = [(k, (i - start) * b.dim + j, c) for k, i, j, c in table if start <= i < stop]
        matrix = _dense(entries, dim, (stop - start) * b.dim)
        pairs = Node(_all_pairs, window(a.node, 0, a.dim, start, stop), b.node)
        total = Node(torch.mm, matrix, pairs) if total is None else Node(torch.addmm, total, matrix, pairs)
    return Node(shaped_like, total, b.node)


def product_with_each(table: Table, a: Block, b: Block, dim: int) -> Node:
    """The product of every copy of ``a`` with every copy of ``b``, on axes 2 and 3: the table meets ``b`` alone."""
    matrix = _dense([(j, i * dim + k, c) for k, i, j, c in table], b.dim, a.dim * dim)
    return Node(_with_each, a.node, b.node, matrix, dim)


def _pairwise(table: Table, a: Block, b: Block, dim: int, rank: int) -> Node:
    number = {pair: t for t, pair in enumerate(dict.fromkeys((i, j) for _, i, j, _ in table))}
    scales = {c for *_, c in table}
    if len(scales) == 1 and b.dim < dim:  # The coefficient goes where there are fewest components.
        b, table = Block(combine([([*scales], b.node)]), b.dim), tuple((k, i, j, 1.0) for k, i, j, _ in table)
    left, right = (  # A lone component broadcasts.
        x.node if x.dim == 1 else take(x.node, 0, x.dim, tuple(pair[side] for pair in number))
        for side, x in enumerate((a, b))
    )
    terms = Node(torch.mul, left, right)
    if len(table) > dim and (dim > 1 or len(scales) > 1):
        return Node(transform, _dense([(k, number[i, j], c) for k, i, j, c in table], dim, len(number)), terms)
    return project(tuple((k, 0, number[i, j], c) for k, i, j, c in table), [Block(terms, len(number))], dim, rank)


def _dense(entries: Iterable[tuple[int, int, float]], height: int, width: int) -> Node:
    matrix = [0.0] * (height * width)
    for row, column, c in entries:
        matrix[row * width + column] += c
    return numbers(matrix, height, width)


def add(a: Tensor, b: Tensor, c: float, **out: Any) -> Tensor:
    return torch.add(a, b, alpha=c, **out)


def _all_pairs(a: Tensor, b: Tensor) -> Tensor:
    return (a.unsqueeze(1) * b).reshape(a.shape[0] * b.shape[0], b.shape[1] * b.shape[2])


def shaped_like(matrix: Tensor, x: Tensor) -> Tensor:
    """A matrix with a row for each component, as a block with the other axes of ``x``."""
    return matrix.reshape(matrix.shape[0], *x.shape[1:])


def transform(matrix: Tensor, x: Tensor) -> Tensor:
    flat = x.reshape(x.shape[0], math.prod(x.shape[1:]))
    return shaped_like(torch.mm(matrix, flat), x)


def _with_each(a: Tensor, b: Tensor, matrix: Tensor, dim: int) -> Tensor:
    (left, rows, u), (right, _, v) = a.shape, b.shape
    per_row = torch.mm(b.permute(1, 2, 0).reshape(rows * v, right), matrix).reshape(rows, v, left, dim)
    y = torch.bmm(a.permute(1, 2, 0), per_row.transpose(1, 2).reshape(rows, left, v * dim))
    return y.reshape(rows, u, v, dim).permute(3, 0, 1, 2)


def _zeros(like: Tensor, dim: int) -> Tensor:
    return torch.zeros((dim, *like.shape[1:]), dtype=like.dtype, device=like.device)
