"""Takes and puts along one axis, as views, concatenations and sums wherever the positions have a pattern.

No index tensor repeats an entry that carries a gradient, so neither direction needs atomic sums on any device.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from itertools import chain, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from equifuse.backends.strips import elements
from equifuse.backends.torch.graph import Constant, Node, Operand
from equifuse.program.ops import Positions, progression
from equifuse.program.view import View


class Grid(NamedTuple):
    """Positions that list ``distinct`` ``times`` times: as a whole if ``tiled``, else entry by entry."""

    distinct: Positions
    times: int
    tiled: bool

    def crosses(self, other: Grid) -> bool:
        """Whether the two list every pair of their entries once."""
        return (self.times, other.times) == (len(other.distinct), len(self.distinct)) and self.tiled != other.tiled


def grid(positions: Positions) -> Grid | None:
    """The pattern in which these positions repeat, if they do so evenly."""
    distinct = tuple(dict.fromkeys(positions))
    times = len(positions) // len(distinct)
    if times > 1 and positions == distinct * times:
        return Grid(distinct, times, True)
    if times > 1 and positions == tuple(u for u in distinct for _ in range(times)):
        return Grid(distinct, times, False)
    return None


def window(x: Operand, axis: int, length: int, start: int, stop: int, step: int = 1) -> Operand:
    """``x[start:stop:step]`` along an axis of this length."""
    return x if (start, stop, step) == (0, length, 1) else Node(sliced, x, axis, length, start, stop, step)


def join(parts: Sequence[Operand], axis: int) -> Operand:
    return parts[0] if len(parts) == 1 else Node(concatenate, axis, *parts)


def take(x: Operand, axis: int, length: int, positions: Positions) -> Operand:
    """``y[u] = x[positions[u]]`` along an axis of this length."""
    start, step = progression(positions) or (0, 0)
    if step > 0:
        return window(x, axis, length, start, positions[-1] + 1, step)
    if step < 0:
        return Node(torch.flip, take(x, axis, length, positions[::-1]), (axis,))
    if pattern := grid(positions):
        return repeat(take(x, axis, length, pattern.distinct), axis, pattern)
    places, times = _distinct_places(positions, length)
    tiled = x if times == 1 else Node(_repeat, x, axis, times, True)
    return Node(torch.index_select, tiled, axis, Constant(places, (len(places),), is_index=True))


def repeat(x: Operand, axis: int, pattern: Grid) -> Node:
    return Node(_repeat, x, axis, pattern.times, pattern.tiled)


def put(parts: Sequence[tuple[Positions, Operand]], axis: int, length: int) -> Operand:
    """``y[targets[u]] += x[u]`` over one or more pairs ``(targets, x)``, along an axis of this length, from zero."""
    layers: list[dict[Positions, Operand]] = []  # The parts of a layer have no target in common.
    for targets, x in (_without_repeats(targets, x, axis) for targets, x in parts):
        own = set(targets)
        layer = next((layer for layer in layers if own.isdisjoint(chain(*layer))), None)
        if layer is None:
            layer = {}
            layers.append(layer)
        layer[targets] = x
    return reduce(lambda a, b: Node(torch.add, a, b), [_place(layer, axis, length) for layer in layers])


def strided(x: Operand, size: int, view: View) -> Node:
    """A view of a shared tensor of this size, by slices and reshapes, which every transform understands."""
    axes = sorted((axis for axis, n in enumerate(view.shape) if n > 1), key=lambda axis: -view.strides[axis])
    part, offset, length = reshaped(x, (size,)), view.offset, size
    outer: tuple[int, ...] = ()
    # From the largest stride to the smallest, cut out the range that an axis spans, and split it into that axis.
    for depth, axis in enumerate(axes):
        count, stride = view.shape[axis], view.strides[axis]
        extent = 1 + sum((view.shape[inner] - 1) * view.strides[inner] for inner in axes[depth + 1 :])
        start = min(offset - offset % max(stride, 1), length - count * stride)  # Views that interleave start alike.
        if offset - start + extent > stride:
            start = min(offset, length - count * stride)
        if start < 0 or offset - start + extent > stride:  # The axes do not nest, so take the elements one by one.
            return reshaped(take(reshaped(x, (size,)), 0, size, positions_of(view)), view.shape)
        outer = (*outer, count)
        part = reshaped(window(part, depth, length, start, start + count * stride), (*outer, stride))
        offset, length = offset - start, stride
    last = window(part, len(axes), length, offset, offset + 1)
    if axes == sorted(axes):
        return reshaped(last, view.shape)
    axes = [axis for axis in range(len(view.shape)) if axis not in axes] + axes
    in_memory = reshaped(last, tuple(view.shape[axis] for axis in axes))
    return Node(torch.permute, in_memory, tuple(map(axes.index, range(len(axes)))))


def reshaped(x: Operand, shape: tuple[int, ...]) -> Node:
    if isinstance(x, Node) and x.function is torch.reshape:  # One reshape does for both.
        x = x.operands[0]
    return Node(torch.reshape, x, shape)


def positions_of(view: View) -> Positions:
    return tuple(elements(view).ravel().tolist())


def _without_repeats(targets: Positions, x: Operand, axis: int) -> tuple[Positions, Operand]:
    """The same part of a put, with the entries that share a target summed."""
    distinct = tuple(dict.fromkeys(targets))
    if len(distinct) == len(targets):
        return targets, x
    if len(distinct) == 1 and axis == 2 and isinstance(x, Node) and x.function is fold and x.operands[1] == 0:
        return distinct, Node(_fold_with_copies, x.operands[0], *x.operands[2:])
    if pattern := grid(targets):
        return distinct, Node(fold, x, axis, pattern.times, pattern.tiled)
    rank = {target: i for i, target in enumerate(distinct)}
    places, times = _distinct_places([rank[target] for target in targets], len(distinct))
    return distinct, Node(fold, _place({places: x}, axis, times * len(distinct)), axis, times, True)


def _place(parts: dict[Positions, Operand], axis: int, length: int) -> Operand:
    """A put in which no target repeats: the parts and zeros end to end, and then in order."""
    in_turns = [tuple(range(start, length, len(parts))) for start in range(len(parts))]
    if len(parts) > 1 and length % len(parts) == 0 and length > len(parts) and sorted(parts) == in_turns:
        return Node(_interleave, axis, *(parts[targets] for targets in in_turns))
    like = next(iter(parts.values()))
    missing = sorted(set(range(length)).difference(*parts))
    cuts = [i for i in range(1, len(missing)) if missing[i] != missing[i - 1] + 1]
    if any(progression(targets) != (targets[0], 1) for targets in parts):
        cuts = []
    gaps = [tuple(missing[a:b]) for a, b in pairwise([0, *cuts, len(missing)]) if a < b]
    zeros: dict[Positions, Operand] = {gap: Node(_zeros, like, axis, len(gap)) for gap in gaps}
    sections = sorted((parts | zeros).items())
    joined_targets = [target for targets, _ in sections for target in targets]
    source = {target: u for u, target in enumerate(joined_targets)}
    return take(join([x for _, x in sections], axis), axis, length, tuple(source[target] for target in range(length)))


def _distinct_places(positions: Sequence[int], length: int) -> tuple[Positions, int]:
    """A place of its own for each entry in an axis that is tiled some times, and how many times."""
    seen: Counter[int] = Counter()
    places = []
    for u in positions:
        places.append(seen[u] * length + u)
        seen[u] += 1
    return tuple(places), max(seen.values())


def sliced(x: Tensor, axis: int, length: int, start: int, stop: int, step: int) -> Tensor:
    if step == 1:
        return x.narrow(axis, start, stop - start)
    earlier_axes = (slice(None),) * axis
    return x[(*earlier_axes, slice(start, stop, step))]


def concatenate(axis: int, *parts: Tensor) -> Tensor:
    return torch.cat(parts, axis)


def _interleave(axis: int, *parts: Tensor) -> Tensor:
    return torch.stack(parts, axis + 1).reshape(_resized(parts[0], axis, (parts[0].shape[axis] * len(parts),)))


def fold(x: Tensor, axis: int, times: int, tiled: bool) -> Tensor:
    """Sum the ``times`` repeats along an axis: the transpose of repeating."""
    count = x.shape[axis] // times
    if count == 1:
        return x.sum(axis, keepdim=True)
    if tiled:
        return x.reshape(_resized(x, axis, (times, count))).sum(axis)
    return x.reshape(_resized(x, axis, (count, times))).sum(axis + 1)


def _fold_with_copies(x: Tensor, times: int, tiled: bool) -> Tensor:
    """A sum over strips and then over all copies, as one long sum: 1.2× for an RMS norm."""
    return x.sum((0, 2), keepdim=True) if x.shape[0] == times else fold(x.sum(2, keepdim=True), 0, times, tiled)


def _repeat(x: Tensor, axis: int, times: int, tiled: bool) -> Tensor:
    if x.shape[axis] == 1:
        return x.expand([times if i == axis else -1 for i in range(x.ndim)])
    lengths = (times, x.shape[axis]) if tiled else (x.shape[axis], times)
    repeated = x.unsqueeze(axis if tiled else axis + 1).expand(_resized(x, axis, lengths))
    return repeated.reshape(_resized(x, axis, (math.prod(lengths),)))


def _zeros(like: Tensor, axis: int, count: int) -> Tensor:
    return torch.zeros(_resized(like, axis, (count,)), dtype=like.dtype, device=like.device)


def _resized(x: Tensor, axis: int, lengths: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of ``x``, with these lengths in the place of one axis."""
    shape = tuple(x.shape)
    return shape[:axis] + lengths + shape[axis + 1 :]
