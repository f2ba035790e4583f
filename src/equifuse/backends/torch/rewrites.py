"""Saves copies and allocations in a finished graph, for calls that no tracer or transform sees.

No rewrite changes a bit between inference and training. A note such as "1.3× for a gate" is a speed-up,
measured on two CPU cores at 4,096 rows.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from operator import getitem
from typing import Any

import torch
from torch import Tensor

from equifuse.backends.torch import rows
from equifuse.backends.torch.functions import FUSED, LayerNorm, normalize
from equifuse.backends.torch.graph import ZERO, Node
from equifuse.backends.torch.indexing import sliced
from equifuse.backends.torch.mixes import add_mix, batch_for, mix
from equifuse.program.program import in_order

# Sums of matrix products accumulate in place: 1.2× for a linear map of multivectors.
_IN_PLACE: dict[object, Callable[..., Tensor]] = {
    add_mix: lambda total, x, weights: total.baddbmm_(x, batch_for(x, weights)),
    torch.addmm: Tensor.addmm_,
    torch.index_add: Tensor.index_add_,
}
# Each of these allocates its result, and its derivative does not read that result.
_PRODUCTS = {mix, torch.mm, *_IN_PLACE}
_ALLOCATING = {*_PRODUCTS, torch.mul, torch.add, *FUSED.values()}


def rewrite(results: Sequence[Node], needs_gradients: bool) -> None:
    """Rewrite in place the graph of these results, whose equal calls must be merged."""
    nodes = in_order(results)
    uses = Counter(arg for node in nodes for arg in node.args)

    def used_once(x: object, makers: Collection[object]) -> bool:
        return isinstance(x, Node) and x.function in makers and uses[x] == 1

    # Users come first, so that they still find their operands as the planner made them.
    for node in reversed(nodes):
        if node.function is mix:
            node.function = _mix_as_it_lies
        elif node.function is normalize:
            node.function = LayerNorm.apply
        elif node.function in _IN_PLACE and used_once(node.operands[0], _PRODUCTS):
            node.function = _IN_PLACE[node.function]
        elif node.function is rows.joined and len(node.operands) == 4 and used_once(node.operands[3], _ALLOCATING):
            node.function = _handed_over
        elif node.function is rows.joined and needs_gradients:
            node.function = rows.Joined.apply
        elif node.function is rows.joined:
            _write_early(node, [x for x in node.args if used_once(x, {torch.mul})])
        elif node.function is torch.mul and not needs_gradients and used_once(node.operands[0], _PRODUCTS):
            node.function = _scale_in_place
    if needs_gradients:
        _share_splits(nodes)
        _share_deals(nodes)


def _scale_in_place(x: Tensor, factors: Tensor | float) -> Tensor:
    """``x * factors``, in place unless the factors broadcast ``x``: 1.1× for a wide GLU."""
    grows = isinstance(factors, Tensor) and any(n not in (1, m) for n, m in zip(factors.shape, x.shape, strict=True))
    return x * factors if grows else x.mul_(factors)


def _mix_as_it_lies(x: Tensor, weights: Tensor) -> Tensor:
    """A mix whose result lies row by row if its operand does, as what it meets next will: 1.3× for a wide GLU."""
    by_row = x.transpose(0, 1)
    if len(x) == 1:
        return torch.mm(x.squeeze(0), weights.squeeze(0)).unsqueeze(0)
    if len(weights) == 1 and by_row.is_contiguous():
        return torch.matmul(by_row, weights.squeeze(0)).transpose(0, 1)
    return mix(x, weights)


def _handed_over(leading: rows.Shape, shape: rows.Shape, spans: Sequence[rows.Span], x: Tensor) -> Tensor:
    """A lone bundle that lies in the order of the rows becomes the output: 1.1× for a layer norm."""
    in_rows = x.permute((1, 2, 0) if spans[0].interleaved else (1, 0, 2))
    return in_rows.view((*leading, *shape)) if in_rows.is_contiguous() else rows.Joined.apply(leading, shape, spans, x)


def _write_early(output: Node, products: Collection[Node]) -> None:
    """Each bundle is copied to the output as soon as it exists, or if a product, made there: 1.4× for a gate."""
    leading, shape, spans, *bundles = output.operands
    targets = Node(rows.empty, leading, shape, spans, ZERO)
    writes = []
    for number, x in enumerate(bundles, start=1):
        target = Node(getitem, targets, number)
        writes.append(Node(_multiply_into, target, *x.operands) if x in products else Node(Tensor.copy_, target, x))
    output.function, output.operands = _after, (Node(getitem, targets, 0), *writes)


def _multiply_into(target: Tensor, a: Tensor, b: Any) -> Tensor:
    return torch.mul(a, b, out=target)


def _after(result: Tensor, *writes: Tensor) -> Tensor:
    return result


def _share_splits(nodes: Sequence[Node]) -> None:
    """Disjoint slices of a tensor become one split, whose gradient is one concatenation: 1.3× for training a gate.

    Never for a tracer: PyTorch 2.13's compiler saves one section of a split beside the whole tensor, and then its
    backward pass overwrites one while it still needs the other.
    """
    slices: dict[tuple[Node, int, int], dict[tuple[int, int], Node]] = defaultdict(dict)
    for node in nodes:
        if node.function is sliced:
            x, axis, length, start, stop, step = node.operands
            if step == 1:
                slices[x, axis, length][start, stop] = node
    for (x, axis, length), by_range in slices.items():
        disjoint: list[tuple[int, int]] = []
        for start, stop in sorted(by_range, key=lambda cuts: cuts[::-1]):
            if not disjoint or disjoint[-1][1] <= start:
                disjoint.append((start, stop))
        if len(disjoint) > 1:
            cuts = sorted({0, length}.union(*disjoint))
            sections = Node(torch.split_with_sizes, x, tuple(b - a for a, b in pairwise(cuts)), axis)
            for start, stop in disjoint:
                node = by_range[start, stop]
                node.function, node.operands = getitem, (sections, cuts.index(start))


def _share_deals(nodes: Sequence[Node]) -> None:
    """Slices that take a tensor's entries in turns become one call, whose gradient is one stack."""
    hands: dict[tuple[Node, int, int], dict[int, Node]] = defaultdict(dict)
    for node in nodes:
        if node.function is sliced:
            x, axis, length, start, stop, step = node.operands
            if start < step > 1 and length % step == 0 and stop > length - step + start:
                hands[x, axis, step][start] = node
    for (x, axis, step), by_start in hands.items():
        if len(by_start) == step:
            dealt = Node(_deal, x, axis, step)
            for start, node in by_start.items():
                node.function, node.operands = getitem, (dealt, start)


def _deal(x: Tensor, axis: int, hands: int) -> tuple[Tensor, ...]:
    return x.unflatten(axis, (x.shape[axis] // hands, hands)).unbind(axis + 1)
