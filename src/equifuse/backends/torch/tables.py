"""Sparse constant tables over components, each in a few calls on whole blocks. Components are the first axis."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from equifuse.backends.torch.graph import Node, numbers, window
from equifuse.backends.torch.indexing import fold, gather, join
from equifuse.program.ops import Table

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
            total = Node(_add, total, x, c)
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
            x = gather(parts[p].node, 0, parts[p].dim, index)
            if count > 1 and len(set(coefficients)) > 1:
                x, coefficients = combine([(coefficients, x)], rank), (1.0,)
            terms.append((coefficients, x if count == 1 else Node(fold, x, 0, count, False)))
        segments.append(combine(terms, rank) if terms else Node(_zeros, parts[0].node, len(segment)))
    return join(segments, 0)


def product(table: Table, a: Block, b: Block, dim: int, rank: int = 3) -> Node:
    """``y[k] = Σ c a[i] b[j]`` over the entries ``(k, i, j, c)``. The other axes broadcast."""
    pairs = sorted({(i, j) for _, i, j, _ in table})
    if len(pairs) <= max(a.dim, b.dim, dim):  # Scalings, diagonals and dot products.
        number = {pair: t for t, pair in enumerate(dict.fromkeys((i, j) for _, i, j, _ in table))}
        left, right = (gather(x.node, 0, x.dim, index) for x, index in zip((a, b), zip(*number), strict=True))  # noqa: B905
        terms = Block(Node(torch.mul, left, right), len(number))
        return project(tuple((k, 0, number[i, j], c) for k, i, j, c in table), [terms], dim, rank)
    if len({i for i, _ in pairs}) > len({j for _, j in pairs}):
        table, a, b = tuple((k, j, i, c) for k, i, j, c in table), b, a
    # y = Σ_i a[i] (C_i b): two calls for each i, and no intermediate larger than y.
    matrices: dict[int, list[float]] = defaultdict(lambda: [0.0] * (dim * b.dim))
    for k, i, j, c in table:
        matrices[i][k * b.dim + j] = c
    total, flat = None, Node(_as_matrix, b.node)
    for i, matrix in matrices.items():
        factors = window(a.node, 0, a.dim, i, i + 1), Node(_transform, numbers(matrix, dim, b.dim), flat, b.node)
        total = Node(torch.mul, *factors) if total is None else Node(torch.addcmul, total, *factors)
    assert total is not None
    return total


def _add(a: Tensor, b: Tensor, c: float) -> Tensor:
    return a + b if c == 1 else torch.add(a, b, alpha=c)


def _as_matrix(x: Tensor) -> Tensor:
    return x.reshape(x.shape[0], math.prod(x.shape[1:]))


def _transform(matrix: Tensor, flat: Tensor, like: Tensor) -> Tensor:
    return torch.mm(matrix, flat).reshape(matrix.shape[0], *like.shape[1:])


def _zeros(like: Tensor, dim: int) -> Tensor:
    return torch.zeros((dim, *like.shape[1:]), dtype=like.dtype, device=like.device)
