"""Sparse constant tables over the strips of bundles, each in a few calls."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from equifuse.backends.torch.bundles import Bundle
from equifuse.backends.torch.graph import Constant, Node, Operand
from equifuse.backends.torch.indexing import Grid, put, window
from equifuse.backends.torch.rows import packed
from equifuse.program.ops import Coefficients

# The most pairs of strips that a product forms at once. It bounds the memory, at a few more calls.
PAIRS = 256
# All pairs are formed if one in this many is needed. Selecting only those would copy each factor several times.
_SPARSEST = 6
# Up to this many entries, a table is applied as a dense matrix.
_DENSE = 2**16

Entries = Sequence[tuple[int, int, float]]
Scaled = tuple[Sequence[float], Operand]  # A coefficient for each strip.


def combine(terms: Sequence[Scaled]) -> Operand:
    """``Σ c x`` over one or more terms."""
    total: Operand | None = None
    for coefficients, x in sorted(terms, key=lambda term: set(term[0]) != {1}):
        c = coefficients[0]
        if len(set(coefficients)) > 1:
            factors = Constant(tuple(coefficients), (len(coefficients), 1, 1))
            total = Node(torch.mul, x, factors) if total is None else Node(torch.addcmul, total, x, factors)
        elif total is None:
            total = x if c == 1 else Node(torch.mul, x, c)
        else:
            total = Node(torch.add, total, x) if c == 1 else Node(add, total, x, c)
    assert total is not None
    return total


def project(entries: Entries, x: Bundle, dim: int) -> Scaled:
    """``y[k] = Σ c x[i]`` over the entries ``(k, i, c)``."""
    targets, sources, coefficients = zip(*sorted(entries), strict=True)
    if targets == tuple(range(dim)):
        return coefficients, x.select(sources).node
    if dim == 1 and len(set(coefficients)) == 1:
        return coefficients[:1], put([(targets, x.select(sources).node)], 0, dim)
    if dim * len(set(sources)) <= _DENSE:
        used = {i: number for number, i in enumerate(sorted(set(sources)))}
        return (1.0,), by_matrix([(k, used[i], c) for k, i, c in entries], x.select(tuple(used)), dim)
    return (1.0,), put([(targets, combine([(coefficients, x.select(sources).node)]))], 0, dim)


def by_matrix(entries: Entries, x: Bundle, dim: int) -> Node:
    """The sum of :func:`project`, as one matrix product."""
    return Node(transform, _dense(entries, dim, x.dim), x.node)


def product(table: Coefficients, a: Bundle, b: Bundle, dim: int) -> Scaled:
    """``y[k] = Σ c a[i] b[j]`` over the entries ``(k, i, j, c)``."""
    pairs = sorted({(i, j) for _, i, j, _ in table})
    left = tuple(sorted({i for i, _ in pairs}))  # The strips of each factor that are used.
    right = tuple(sorted({j for _, j in pairs}))
    if len(pairs) > max(len(left), len(right)):  # More than a scaling, a diagonal or a dot product needs.
        compact = tuple((k, left.index(i), right.index(j), c) for k, i, j, c in table)
        if len(pairs) > dim and _repeats(a).crosses(_repeats(b)):
            return (1.0,), _with_each(compact, a.select(left), b.select(right), dim)
        if len(table) == dim == len(left) * len(right) and not (a.repeats or b.repeats):  # An outer product.
            outer = Node(_pairs_of_strips, _packed(a.select(left)), _packed(b.select(right)))
            every = Bundle(Node(torch.reshape, outer, (dim, -1, a.copies)), dim, a.copies, a.varies or b.varies)
            return project([(k, i * len(right) + j, c) for k, i, j, c in compact], every, dim)
        if _SPARSEST * len(pairs) >= len(left) * len(right) > dim:
            return (1.0,), _all_pairs(compact, a.select(left), b.select(right), dim)
    if len(table) == dim:  # Each result is one pair, so pairs are formed in the order of the results.
        pairs = [(i, j) for _, i, j, _ in sorted(table)]
    # A lone strip broadcasts.
    x = a.select(tuple(i for i, _ in pairs) if len(left) > 1 else left)
    y = b.select(tuple(j for _, j in pairs) if len(right) > 1 else right)
    coefficients = [c for *_, c in sorted(table)]
    if len(set(coefficients)) == 1 and y.dim < dim:  # The coefficient goes where there are fewest numbers.
        y, coefficients = _scaled(y, coefficients[0]), [1.0] * len(table)
    terms = Node(torch.mul, x.node, y.node)
    if x.repeats and y.repeats and x.repeats[1].crosses(y.repeats[1]):
        slow, fast = (y.repeats, x.repeats) if x.repeats[1].tiled else (x.repeats, y.repeats)
        terms = Node(_pairs_of_copies, slow[0].node, fast[0].node)
    if len(table) == dim and max(x.dim, y.dim) == dim:
        return coefficients, terms
    number = {pair: t for t, pair in enumerate(dict.fromkeys(pairs))}
    entries = [(k, number[i, j], c) for (k, i, j, _), c in zip(sorted(table), coefficients, strict=True)]
    return project(entries, Bundle(terms, len(number), a.copies, a.varies or b.varies), dim)


def as_scaling(table: Coefficients, a: Bundle, b: Bundle, dim: int) -> tuple[Bundle, Bundle] | None:
    """The product as a bundle that repeats copies, and a single strip that scales it, if it is one."""
    for entries, x, y in ((table, a, b), (_swapped(table), b, a)):
        if x.repeats is not None and len({j for _, _, j, _ in entries}) == 1:
            once, pattern = x.repeats
            projected = combine([project([(k, i, c) for k, i, _, c in entries], once, dim)])
            return once.derived(projected, dim).repeated(pattern), y.select((entries[0][2],))
    return None


def _swapped(table: Coefficients) -> Coefficients:
    """The table of the same product, with its factors in the other order."""
    return tuple((k, j, i, c) for k, i, j, c in table)


def _scaled(x: Bundle, c: float) -> Bundle:
    if x.repeats is not None:
        return _scaled(x.repeats[0], c).repeated(x.repeats[1])
    return x.derived(combine([((c,), x.node)]))


def _repeats(x: Bundle) -> Grid:
    """How a bundle repeats its copies. One that does not is a grid of one repeat, which is not tiled."""
    return x.repeats[1] if x.repeats else Grid(tuple(range(x.copies)), 1, False)


def _all_pairs(table: Coefficients, a: Bundle, b: Bundle, dim: int) -> Node:
    """Form all pairs of strips, a few at a time, and apply the table to them as a dense matrix."""
    total = None
    step = max(PAIRS // b.dim, 1)
    for start in range(0, a.dim, step):
        stop = min(start + step, a.dim)
        entries = [(k, (i - start) * b.dim + j, c) for k, i, j, c in table if start <= i < stop]
        matrix = _dense(entries, dim, (stop - start) * b.dim)
        pairs = Node(_pairs_of_strips, window(_packed(a), 0, a.dim, start, stop), _packed(b))
        total = Node(torch.mm, matrix, pairs) if total is None else Node(torch.addmm, total, matrix, pairs)
    return Node(torch.reshape, total, (dim, -1, a.copies))


def _packed(x: Bundle) -> Operand:
    """Its tensor with the strips outermost. Else their pairs would lie otherwise too, and each be copied."""
    return Node(packed, x.node) if x.interleaved else x.node


def _with_each(table: Coefficients, a: Bundle, b: Bundle, dim: int) -> Node:
    """Every copy of ``a`` with every copy of ``b``. The table turns the fewer into a matrix for each row."""
    if len(_repeats(a).distinct) < len(_repeats(b).distinct):
        table, a, b = _swapped(table), b, a
    x, y = (z.repeats[0] if z.repeats else z for z in (a, b))
    entries = [(k * a.dim + i, j, c) for k, i, j, c in table]
    matrices = y.derived(combine([project(entries, y, dim * a.dim)]))
    varies = x.varies or y.varies
    return Node(_matrix_times_each, matrices.with_rows(varies), x.with_rows(varies), _repeats(a).tiled)


def _dense(entries: Entries, height: int, width: int) -> Constant:
    matrix = [0.0] * (height * width)
    for row, column, c in entries:
        matrix[row * width + column] += c
    return Constant(tuple(matrix), (height, width))


def add(a: Tensor, b: Tensor, c: float) -> Tensor:
    return torch.add(a, b, alpha=c)


def transform(matrix: Tensor, x: Tensor) -> Tensor:
    return torch.mm(matrix, x.reshape(x.shape[0], -1)).reshape(matrix.shape[0], -1, *x.shape[2:])


def _pairs_of_strips(a: Tensor, b: Tensor) -> Tensor:
    return (a.unsqueeze(1) * b).reshape(a.shape[0] * b.shape[0], -1)


def _pairs_of_copies(a: Tensor, b: Tensor) -> Tensor:
    pairs = a.unsqueeze(3) * b.unsqueeze(2)
    return pairs.reshape(pairs.shape[0], -1, a.shape[2] * b.shape[2])


def _matrix_times_each(matrices: Tensor, x: Tensor, tiled: bool) -> Tensor:
    (left, _, u), v = x.shape, matrices.shape[2]
    dim = matrices.shape[0] // left
    by_row = matrices.reshape(dim, left, -1, v).permute(2, 0, 3, 1).reshape(-1, dim * v, left)
    y = torch.bmm(by_row.contiguous(), x.transpose(0, 1)).reshape(-1, dim, v, u)
    return (y if tiled else y.mT).reshape(-1, dim, u * v).transpose(0, 1)
