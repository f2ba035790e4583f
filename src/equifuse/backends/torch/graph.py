"""A graph of PyTorch calls, and the straight-line schedule that plays it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import getitem, itemgetter
from typing import Any

import torch
from torch import Tensor

from equifuse.program.program import in_order


class Node:
    """The call ``function(*operands)``. An operand is another node, or a hashable Python value."""

    def __init__(self, function: Callable[..., Any], *operands: Any) -> None:
        self.function, self.operands = function, operands

    @property
    def args(self) -> list[Node]:
        return [x for x in self.operands if isinstance(x, Node)]


def placeholder(position: int) -> Node:
    """An input of the schedule."""
    return Node(_input, position)


def numbers(data: float | Sequence[float], *shape: int) -> Node:
    """A constant in the dtype of the call."""
    return Node(_Constant, data if isinstance(data, int | float) else tuple(data), shape, False)


def integers(data: Sequence[int]) -> Node:
    return Node(_Constant, tuple(data), (len(data),), True)


def window(x: Node, axis: int, length: int, start: int, stop: int) -> Node:
    """``x[start:stop]`` along an axis of this length."""
    return x if (start, stop) == (0, length) else Node(_window, x, axis, length, start, stop)


def join(parts: Sequence[Node], axis: int) -> Node:
    return parts[0] if len(parts) == 1 else Node(concatenate, axis, *parts)


class Schedule:
    """Plays the calls in order, and drops each result after its last use."""

    def __init__(self, outputs: Sequence[Node], inputs: int, traced: bool) -> None:
        self.traced = traced
        # PyTorch 2.13's compiler saves a piece of a split beside the whole tensor, and then its backward pass
        # overwrites one while it still needs the other. It recomputes a plain slice instead.
        if not traced:
            _share_splits(in_order(outputs))
        nodes = in_order(outputs)
        self.blank: list[Any] = [None] * inputs
        self.constants: dict[int, _Constant] = {}
        self.uploaded: dict[tuple[torch.device, torch.dtype], list[Any]] = {}
        self.steps: list[tuple[Callable[..., Any], itemgetter[Any], int, list[int]]] = []
        slot: dict[Node, int] = {}
        last_user = {arg: node for node in nodes for arg in node.args}
        for node in nodes:
            slot[node] = node.operands[0] if node.function is _input else self._new_slot(None)
            if node.function is _Constant:
                self.constants[slot[node]] = _Constant(*node.operands)
            elif node.function is not _input:
                operands = [slot[x] if isinstance(x, Node) else self._new_slot(x) for x in node.operands]
                dead = [slot[x] for x in node.args if last_user[x] is node and x not in outputs]
                fetch = itemgetter(*operands) if operands[1:] else itemgetter(slice(operands[0], operands[0] + 1))
                self.steps.append((node.function, fetch, slot[node], dead))
        self.outputs = [slot[node] for node in outputs]

    def __call__(self, inputs: Sequence[Any], like: Tensor) -> list[Tensor]:
        slots = self._with_constants(like).copy()
        slots[: len(inputs)] = inputs
        for function, fetch, result, dead in self.steps:
            slots[result] = function(*fetch(slots))
            for i in dead:
                slots[i] = None
        return [slots[i] for i in self.outputs]

    def _new_slot(self, content: Any) -> int:
        self.blank.append(content)
        return len(self.blank) - 1

    def _with_constants(self, like: Tensor) -> list[Any]:
        # A tracer must see each constant being made, and what it makes is no real tensor, so none is kept.
        if self.traced:
            return self._upload(like)
        key = (like.device, like.dtype)
        if key not in self.uploaded:
            # What is kept must outlive the mode and the transform of the call that happens to come first.
            with torch.inference_mode(False), torch._C._DisableFuncTorch():
                self.uploaded[key] = self._upload(like)
        return self.uploaded[key]

    def _upload(self, like: Tensor) -> list[Any]:
        slots = self.blank.copy()
        for i, constant in self.constants.items():
            dtype = torch.int64 if constant.is_index else like.dtype
            slots[i] = torch.tensor(constant.data, dtype=dtype, device=like.device).reshape(constant.shape)
        return slots


@dataclass(frozen=True)
class _Constant:
    data: float | tuple[float, ...]
    shape: tuple[int, ...]
    is_index: bool


def _input(position: int) -> None:
    """Marks a placeholder, and is never called."""


def concatenate(axis: int, *parts: Tensor) -> Tensor:
    return torch.cat(parts, axis)


def _window(x: Tensor, axis: int, length: int, start: int, stop: int) -> Tensor:
    return x.narrow(axis, start, stop - start)


def merged(outputs: Sequence[Node]) -> list[Node]:
    """The same graph, with equal calls as one node. The call that makes an output stays its own: it allocates."""
    distinct: dict[tuple[Any, ...], Node] = {}
    twin: dict[Node, Node] = {}
    for node in in_order(outputs):
        key = (node.function, *(twin[x] if isinstance(x, Node) else x for x in node.operands))
        twin[node] = _whole(key) or distinct.setdefault(key, Node(node.function, *key[1:]))
    return [Node(node.function, *twin[node].operands) for node in outputs]


def _whole(call: tuple[Any, ...]) -> Node | None:
    """The tensor that a call puts together again from its windows."""
    if call[0] is not concatenate or any(x.function is not _window for x in call[2:]):
        return None
    (x, axis, length), cuts = call[2].operands[:3], [part.operands[3:] for part in call[2:]]
    covered = [0, *(stop for _, stop in cuts)] == [*(start for start, _ in cuts), length]
    return x if covered and axis == call[1] and all(part.operands[:2] == (x, axis) for part in call[2:]) else None


def _share_splits(nodes: Sequence[Node]) -> None:
    """Turn disjoint windows of a tensor into one split, whose gradient is one concatenation.

    The gradient of each lone window is a whole tensor of zeros to fill and add.
    """
    windows: dict[tuple[Node, int, int], list[Node]] = defaultdict(list)
    for node in nodes:
        if node.function is _window:
            windows[node.operands[:3]].append(node)
    for (x, axis, length), group in windows.items():
        disjoint: list[Node] = []
        for node in sorted(group, key=lambda node: node.operands[:2:-1]):
            if not disjoint or disjoint[-1].operands[4] <= node.operands[3]:
                disjoint.append(node)
        if len(disjoint) > 1:
            cuts = sorted({0, length, *(cut for node in disjoint for cut in node.operands[3:])})
            pieces = Node(torch.split_with_sizes, x, [b - a for a, b in pairwise(cuts)], axis)
            for node in disjoint:
                node.function, node.operands = getitem, (pieces, cuts.index(node.operands[3]))
