"""Sums over copies, as batched matrix products: with shared weights, or with a matrix for each row."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from equifuse.backends.strips import Column, Mixes, Strip
from equifuse.backends.torch import rows, species
from equifuse.backends.torch.bundles import Bundle, Place, family, gather
from equifuse.backends.torch.graph import Constant, Node, Operand
from equifuse.backends.torch.indexing import Grid
from equifuse.backends.torch.tables import Entries, by_matrix, combine, project
from equifuse.program.view import View

# The multiply-adds that take as long as transposing one number: about this many on a CPU, and more on a GPU.
_TRANSPOSITION = 32

Stacker = Callable[[Sequence[View]], tuple[Bundle, dict[View, int]]]


class _Addend(NamedTuple):
    """``y[strip] += c matrix x``, or without a matrix, ``y[strip] += x``."""

    strip: int
    x: Place
    c: float = 1.0
    matrix: View | None = None


def is_chosen(y: Strip) -> bool:
    """Whether an index chooses any of the matrices that make it."""
    return isinstance(y.op, Mixes) and any(matrix.choice for _, matrix in y.op.terms)


def is_narrow(y: Strip) -> bool:
    """Whether it only mixes arguments, and ``W ⊗ 1`` spends less on its zeros than two transpositions would take."""
    if not isinstance(y.op, Mixes) or len(y.args) > len(y.op.terms) or is_chosen(y):
        return False
    return all(
        isinstance(x.op, Column) and matrix.size * (x.op.step - 1) <= _TRANSPOSITION * sum(matrix.shape)
        for x, (_, matrix) in zip(y.args, y.op.terms, strict=True)
    )


def mixed(group: Sequence[Strip], places: Mapping[Strip, Place], stacked: Stacker, in_rows: bool) -> Bundle:
    """The bundle of a group of strips that are each a sum of mixes.

    ``in_rows`` asks for ``W ⊗ 1``, which keeps the layout of the arguments. A narrow linear map runs twice as fast so.
    """
    dim, copies = len(group), group[0].copies
    varies = any(map(is_chosen, group)) or any(places[x].bundle.varies for y in group for x in y.args)
    rounds = _rounds(group, places)
    all_weights = _weights(rounds, stacked)
    total: Operand | None = None
    for number, addends in enumerate(rounds):
        x = gather([each.x for each in addends])
        matrix = addends[0].matrix
        is_whole = len(addends) == dim  # Whether every strip has an addend in this round.
        part = x.with_rows(varies)
        if matrix is not None and matrix.choice is not None:
            stack, _ = stacked([species.all_options(matrix)])
            options = combine([((addends[0].c,), Node(torch.squeeze, stack.node, 0))])
            part = Node(species.mix, part, options, species.blocks_of(matrix.choice))
        elif matrix is not None:
            weights = all_weights[number]
            if weights.dim == 1 < x.dim and in_rows:
                part = _mix_in_rows(part, weights, x.dim)
            elif weights.dim == 1 and (smaller := _mix_of_pairs(x, weights.node, copies)):
                part = smaller
            elif is_whole and total is not None:
                total = Node(add_mix, total, part, weights.node)
                continue
            else:
                part = Node(mix, part, weights.node)
        elif is_whole:
            part = x.node  # A bias broadcasts.
        if total is None:
            total = part
        elif is_whole:
            total = Node(torch.add, part, total)
        else:
            strips = Constant(tuple(each.strip for each in addends), (len(addends),), is_index=True)
            total = Node(torch.index_add, total, 0, strips, part)
    assert total is not None
    return Bundle(total, dim, copies, varies)


def _rounds(group: Sequence[Strip], places: Mapping[Strip, Place]) -> list[list[_Addend]]:
    """The addends of a group, in *rounds* that each take one batched product.

    A round holds at most one addend of each strip, with matrices of one family. Whole rounds come first.
    """
    rounds: dict[Hashable, list[_Addend]] = defaultdict(list)
    for k, y in enumerate(group):
        assert isinstance(y.op, Mixes)
        seen: Counter[Hashable] = Counter()
        for (c, matrix), x in zip(y.op.terms, y.args, strict=False):
            kind = family(matrix), c if matrix.choice else None
            seen[kind] += 1
            rounds[kind, seen[kind]].append(_Addend(k, places[x], c, matrix))
        if len(y.args) > len(y.op.terms):
            rounds[None].append(_Addend(k, places[y.args[-1]]))
    return sorted(rounds.values(), key=lambda addends: (-len(addends), addends[0].matrix is not None))


def _weights(rounds: Sequence[Sequence[_Addend]], stacked: Stacker) -> dict[int, Bundle]:
    """For each round of shared matrices: each addend's times its coefficient, or one for all if they are equal."""
    families: dict[Hashable, dict[int, list[tuple[View, float]]]] = defaultdict(dict)
    for number, addends in enumerate(rounds):
        if (first := addends[0].matrix) is not None and first.choice is None:
            families[family(first)][number] = [(each.matrix, each.c) for each in addends if each.matrix]
    weights = {}
    for members in families.values():
        views = [matrix for terms in members.values() for matrix, _ in terms]
        stack, numbers = stacked(views)
        entries: list[tuple[int, int, float]] = []
        spans = {}
        for number, terms in members.items():
            if len(set(terms)) == 1:
                matrix, c = terms[0]
                scaled = project([(0, numbers[matrix], c)], stack, 1)
                weights[number] = stack.derived(combine([scaled]), dim=1)
                continue
            spans[number] = range(len(entries), len(entries) + len(terms))
            entries += [(k, numbers[matrix], c) for k, (matrix, c) in zip(spans[number], terms, strict=True)]
        if entries:  # All rounds' matrices are made in one call.
            made = stack.derived(_scaled_copies(entries, stack, views[0]), dim=len(entries))
            weights |= {number: made.select(tuple(span)) for number, span in spans.items()}
    return weights


def _scaled_copies(entries: Entries, stack: Bundle, matrix: View) -> Node:
    """Scaled copies of a stack's matrices. Those that lie column after column stay so, which saves a copy."""
    if matrix.strides[0] >= matrix.strides[1]:
        return by_matrix(entries, stack, len(entries))
    as_they_lie = stack.derived(Node(torch.transpose, stack.node, 1, 2))
    return Node(torch.transpose, by_matrix(entries, as_they_lie, len(entries)), 1, 2)


def summed_over_repeats(y: Bundle, sums: Grid) -> Node | None:
    """``Σ_u x[u] w[u, v]`` with weights in each row, if ``y`` holds its terms."""
    if y.factors is None or y.factors[0].repeats is None:
        return None
    (x, pattern), weights = y.factors[0].repeats, y.factors[1]
    if not pattern.crosses(sums) or x.copies == 1:
        return None
    return Node(_mix_per_row, x.with_rows(y.varies), weights.with_rows(y.varies), x.copies, pattern.tiled)


def _mix_in_rows(x: Operand, weights: Bundle, dim: int) -> Node:
    """A mix of ``dim`` interleaved strips, as one product of their rows with ``W ⊗ 1``."""
    identity = Constant(tuple(float(i == j) for i in range(dim) for j in range(dim)), (dim, 1, dim))
    columns = rows.viewed_columns(x, True) or Node(rows.columns_of, x, True)
    product = Node(torch.mm, columns, Node(_kronecker, weights.node, identity))
    return Node(rows.bundle_in, product, rows.Span(weights.copies, dim, True))


def _mix_of_pairs(y: Bundle, weights: Operand, copies: int) -> Node | None:
    """A mix of ``y``, if that holds every copy times each of some numbers, and there is a cheaper way. Else ``None``.

    The numbers meet the weights first, which gives a matrix for each row, and is 1.8× as fast.
    """
    if y.factors is None or y.factors[0].repeats is None or y.factors[1].repeats is None or not y.varies:
        return None
    (x, pattern), (numbers, other) = y.factors[0].repeats, y.factors[1].repeats
    if not pattern.crosses(other) or copies > y.dim * numbers.copies:
        return None
    matrices = Node(mix, numbers.with_rows(), Node(_by_number, weights, x.copies, pattern.tiled))
    return Node(_mix_per_row, x.with_rows(), matrices, x.copies, False)


def mix(x: Tensor, weights: Tensor) -> Tensor:
    return torch.bmm(x, batch_for(x, weights))


def add_mix(total: Tensor, x: Tensor, weights: Tensor) -> Tensor:
    return torch.baddbmm(total, x, batch_for(x, weights))


def batch_for(x: Tensor, weights: Tensor) -> Tensor:
    return weights if weights.shape[0] == x.shape[0] else weights.expand(x.shape[0], -1, -1)


def _kronecker(weights: Tensor, identity: Tensor) -> Tensor:
    (_, u, v), dim = weights.shape, identity.shape[0]
    return (weights.reshape(u, 1, v, 1) * identity).reshape(u * dim, v * dim)


def _by_number(weights: Tensor, copies: int, tiled: bool) -> Tensor:
    """The weights of all pairs of copies and numbers, with one row for each number."""
    numbers, width = weights.shape[1] // copies, weights.shape[2]
    ordered = weights if tiled else weights.reshape(copies, numbers, width).transpose(0, 1)
    return ordered.reshape(1, numbers, copies * width)


def _mix_per_row(x: Tensor, matrices: Tensor, copies: int, transposed: bool) -> Tensor:
    width = matrices.shape[2] // copies
    matrices = matrices.reshape(-1, width, copies).mT if transposed else matrices.reshape(-1, copies, width)
    return torch.bmm(x.transpose(0, 1), matrices).transpose(0, 1)
