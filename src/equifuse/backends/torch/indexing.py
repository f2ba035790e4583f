"""Gathers and puts along one axis, as views, concatenations and sums wherever the index has a pattern.

No index tensor repeats an entry that carries a gradient, so neither direction needs atomic sums on any device.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from equifuse.backends.torch.graph import Node, integers, join, window
from equifuse.program.ops import Positions, progression
from equifuse.program.view import View

# An index of more runs than this is cheaper as one indexed copy than as a concatenation of views.
_RUNS = 6


class Grid(NamedTuple):
    """An index that lists ``distinct`` ``times`` times: as a whole if ``tiled``, else entry by entry."""

    distinct: Positions
    times: int
    tiled: bool

    def crosses(self, other: Grid) -> bool:
        """Whether the two indices list every pair of their entries once."""
        return (self.times, other.times) == (len(other.distinct), len(self.distinct)) and self.tiled != other.tiled


def grid(index: Positions) -> Grid | None:
    distinct = tuple(dict.fromkeys(index))
    times = len(index) // len(distinct)
    if times > 1 and index == distinct * times:
        return Grid(distinct, times, True)
    if times > 1 and index == tuple(u for u in distinct for _ in range(times)):
        return Grid(distinct, times, False)
    return None


def take(x: Node, axis: int, length: int, index: Positions) -> Node:
    """``y[u] = x[index[u]]`` along an axis of this length."""
    start, step = progression(index) or (0, 0)
    if step == 1:
        return window(x, axis, length, start, index[-1] + 1)
    if step > 1 and len(index) * step <= length:
        # A column of a table, so that the combs of one tensor share a split.
        first = min(start - start % step, length - len(index) * step)
        table = Node(_unflatten, window(x, axis, length, first, first + len(index) * step), axis, (len(index), step))
        return Node(flatten, window(table, axis + 1, step, start - first, start - first + 1), axis)
    if step < 0:
        return Node(torch.flip, take(x, axis, length, index[::-1]), (axis,))
    if pattern := grid(index):
        return Node(_repeat, take(x, axis, length, pattern.distinct), axis, pattern.times, pattern.tiled)
    if len(runs := _runs(index)) <= _RUNS:
        return join([take(x, axis, length, run) for run in runs], axis)
    places, times = _distinct_places(index, length)
    return Node(torch.index_select, x if times == 1 else Node(_repeat, x, axis, times, True), axis, integers(places))


def put(parts: Sequence[tuple[Positions, Node]], axis: int, length: int) -> Node:
    """``y[index[u]] += x[u]`` over one or more pairs ``(index, x)``, along an axis of this length, from zero."""
    layers: list[list[tuple[Positions, Node]]] = []  # The parts of a layer have no target in common.
    taken: list[set[int]] = []
    for index, x in (_without_repeats(index, x, axis) for index, x in parts):
        free = next((i for i, targets in enumerate(taken) if targets.isdisjoint(index)), len(taken))
        if free == len(taken):
            layers.append([])
            taken.append(set())
        layers[free].append((index, x))
        taken[free].update(index)
    return reduce(lambda a, b: Node(torch.add, a, b), [_place(layer, axis, length) for layer in layers])


def strided(x: Node, whole: tuple[int, ...], view: View) -> Node:
    """A view of a shared tensor of shape ``whole``, by slices and reshapes, which every transform understands."""
    if view == (all_of_it := View.whole(view.argument, whole)):
        return x
    if len(whole) == 2 and view == all_of_it.T:
        return Node(torch.t, x)
    size = math.prod(whole)
    flat = x = x if len(whole) == 1 else reshaped(x, (size,))
    axes = sorted((axis for axis, n in enumerate(view.shape) if n > 1), key=lambda axis: -view.strides[axis])
    offset, length = view.offset, size
    shape: tuple[int, ...] = ()
    for depth, axis in enumerate(axes):
        count, stride = view.shape[axis], view.strides[axis]
        extent = 1 + sum((view.shape[inner] - 1) * view.strides[inner] for inner in axes[depth + 1 :])
        # Aligned starts let views that interleave share their reshapes.
        starts = (offset - offset % max(stride, 1), min(offset, length - count * stride))
        fitting = [s for s in starts if 0 <= s <= length - count * stride and offset - s + extent <= stride]
        if not fitting:
            return reshaped(take(flat, 0, size, positions(view)), view.shape)
        start, shape = fitting[0], (*shape, count)
        x = reshaped(window(x, depth, length, start, start + count * stride), (*shape, stride))
        offset, length = offset - start, stride
    if len(axes) == 2 and length > 1:  # A matrix product would copy each of several interleaved matrices by itself.
        (height, width), matrices = view.shape, Node(packed, Node(torch.permute, x, (2, *axes)))
        pile = length * height
        return window(reshaped(matrices, (pile, width)), 0, pile, offset * height, (offset + 1) * height)
    x = reshaped(window(x, len(axes), length, offset, offset + 1), shape)
    return reshaped(x, view.shape) if axes == sorted(axes) else Node(torch.t, x)


def reshaped(x: Node, shape: tuple[int, ...]) -> Node:
    return Node(torch.reshape, x.args[0] if x.function is torch.reshape else x, shape)


def positions(view: View) -> Positions:
    """Where each element of a view lies in its tensor."""
    places = [view.offset]
    for count, stride in zip(view.shape, view.strides, strict=True):
        places = [place + i * stride for place in places for i in range(count)]
    return tuple(places)


def packed(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def flatten(x: Tensor, axis: int) -> Tensor:
    """Merge an axis with the next. The batching of ``is_grads_batched`` has no rule for ``torch.flatten``."""
    shape = [*x.shape]
    shape[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
    return x.reshape(shape)


def fold(x: Tensor, axis: int, times: int, tiled: bool) -> Tensor:
    """Sum the ``times`` repeats along an axis: the transpose of repeating."""
    if x.shape[axis] == times:
        return x.sum(axis, keepdim=True)
    count = x.shape[axis] // times
    return _unflatten(x, axis, (times, count) if tiled else (count, times)).sum(axis + (not tiled))


def _without_repeats(index: Positions, x: Node, axis: int) -> tuple[Positions, Node]:
    """The same part of a put, with the entries that share a target summed."""
    distinct = tuple(dict.fromkeys(index))
    if len(distinct) == len(index):
        return index, x
    if len(distinct) == 1 and axis == 2 and x.function is fold and x.operands[1] == 0 and not x.operands[3]:
        return distinct, Node(_fold_with_copies, x.operands[0], x.operands[2])
    if pattern := grid(index):
        return distinct, Node(fold, x, axis, pattern.times, pattern.tiled)
    rank = {target: i for i, target in enumerate(distinct)}
    places, times = _distinct_places([rank[target] for target in index], len(distinct))
    return distinct, Node(fold, _place([(places, x)], axis, times * len(distinct)), axis, times, True)


def _place(parts: Sequence[tuple[Positions, Node]], axis: int, length: int) -> Node:
    """A put in which no target repeats."""
    combs = [tuple(range(p, length, len(parts))) for p in range(len(parts))]
    if 1 < len(parts) < length and length % len(parts) == 0 and [index for index, _ in parts] == combs:
        return Node(_interleave, axis, *(x for _, x in parts))
    origin = {target: (p, u) for p, (index, _) in enumerate(parts) for u, target in enumerate(index)}
    runs: list[list[int]] = []  # The part (or -1 for zeros), its first entry and the count.
    for target in range(length):
        p, u = origin.get(target, (-1, 0))
        if runs and runs[-1][0] == p and (p < 0 or runs[-1][1] + runs[-1][2] == u):
            runs[-1][2] += 1
        else:
            runs.append([p, u, 1])
    like = parts[0][1]
    if len(runs) <= 2 * len(parts) + _RUNS:
        pieces = [
            Node(_zeros, like, axis, n) if p < 0 else window(parts[p][1], axis, len(parts[p][0]), u, u + n)
            for p, u, n in runs
        ]
        return join(pieces, axis)
    source = {target: i for i, target in enumerate(origin)}
    zero = [Node(_zeros, like, axis, 1)] if len(source) < length else []
    index = integers([source.get(target, len(source)) for target in range(length)])
    return Node(torch.index_select, join([x for _, x in parts] + zero, axis), axis, index)


def _runs(index: Positions) -> list[Positions]:
    """The index cut into runs that count up by one or stand still."""
    runs = [[index[0]]]
    for u in index[1:]:
        run = runs[-1]
        if u - run[-1] in ((0, 1) if len(run) == 1 else (run[1] - run[0],)):
            run.append(u)
        else:
            runs.append([u])
    return list(map(tuple, runs))


def _distinct_places(index: Sequence[int], length: int) -> tuple[Positions, int]:
    """A place of its own for each entry in an axis that is tiled some times, and how many times."""
    seen: Counter[int] = Counter()
    places = []
    for u in index:
        places.append(seen[u] * length + u)
        seen[u] += 1
    return tuple(places), max(seen.values())


def _fold_with_copies(x: Tensor, times: int) -> Tensor:
    """A sum over components and then over all copies, as one long sum: short ones are slow."""
    return _unflatten(x, 0, (x.shape[0] // times, times)).sum((1, 3)).unsqueeze(2)


def _interleave(axis: int, *parts: Tensor) -> Tensor:
    return flatten(torch.stack(parts, axis + 1), axis)


def _repeat(x: Tensor, axis: int, times: int, tiled: bool) -> Tensor:
    if x.shape[axis] == 1:
        return x.expand(_resized(x, axis, (times,)))
    shape = (times, x.shape[axis]) if tiled else (x.shape[axis], times)
    return (
        x.unsqueeze(axis + (not tiled)).expand(_resized(x, axis, shape)).reshape(_resized(x, axis, (math.prod(shape),)))
    )


def _zeros(like: Tensor, axis: int, count: int) -> Tensor:
    return torch.zeros(_resized(like, axis, (count,)), dtype=like.dtype, device=like.device)


def _unflatten(x: Tensor, axis: int, shape: tuple[int, ...]) -> Tensor:
    return x.reshape(_resized(x, axis, shape))


def _resized(x: Tensor, axis: int, lengths: tuple[int, ...]) -> tuple[int, ...]:
    shape = tuple(x.shape)
    return shape[:axis] + lengths + shape[axis + 1 :]
