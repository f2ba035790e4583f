"""A graph of PyTorch calls, and the straight-line schedule that plays it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from equifuse import modes
from equifuse.program.program import in_order


class Node:
    """The call ``function(*operands)``. An operand is another node, an input, a constant or a hashable Python value."""

    def __init__(self, function: Callable[..., Any], *operands: Any) -> None:
        self.function, self.operands = function, operands

    @property
    def args(self) -> list[Node]:
        return [x for x in self.operands if isinstance(x, Node)]


@dataclass(frozen=True)
class Input:
    position: int


@dataclass(frozen=True)
class Constant:
    """A tensor on the device of the call, and unless it is an index, in its dtype."""

    data: tuple[float, ...]
    shape: tuple[int, ...]
    is_index: bool = False

    def like(self, x: Tensor) -> Tensor:
        nested = np.reshape(self.data, self.shape).tolist()
        return torch.tensor(nested, dtype=torch.int64 if self.is_index else x.dtype, device=x.device)


ZERO = Constant((0.0,), ())
Operand = Node | Input | Constant


def merged(outputs: Sequence[Node]) -> list[Node]:
    """The same graph, with equal calls as one node. The call that makes an output stays its own: it allocates."""
    distinct: dict[tuple[Any, ...], Node] = {}
    twin: dict[Node, Node] = {}
    for node in in_order(outputs):
        operands = [twin[x] if isinstance(x, Node) else x for x in node.operands]
        twin[node] = distinct.setdefault((node.function, *operands), Node(node.function, *operands))
    return [Node(node.function, *twin[node].operands) for node in outputs]


class _Instruction(NamedTuple):
    """One call of a schedule. ``result`` and ``last_used`` are slots."""

    function: Callable[..., Any]
    fetch_operands: Callable[[list[Any]], Sequence[Any]]
    result: int
    last_used: list[int]


class Schedule:
    """Plays the calls in order on a list of slots, and drops each result after its last use."""

    def __init__(self, outputs: Sequence[Node], inputs: int) -> None:
        self.blank: list[Any] = [None] * inputs  # The slots before a call: only constants are filled in.
        self.uploaded: dict[tuple[torch.device, torch.dtype], list[Any]] = {}
        self.slots: dict[Any, int] = {Input(position): position for position in range(inputs)}
        self.calls = []
        nodes = in_order(outputs)
        self.used = {x.position for node in nodes for x in node.operands if isinstance(x, Input)}
        last_user = {arg: node for node in nodes for arg in node.args}
        for node in nodes:
            first, *others = map(self._slot, node.operands)
            # With one position, itemgetter would give the operand itself, and not a sequence.
            fetch = itemgetter(first, *others) if others else itemgetter(slice(first, first + 1))
            last_used = [self.slots[x] for x in node.args if last_user[x] is node]
            self.calls.append(_Instruction(node.function, fetch, self._slot(node), last_used))
        self.outputs = [self.slots[node] for node in outputs]

    def __call__(self, inputs: Sequence[Any], like: Tensor, is_traced: bool) -> list[Tensor]:
        # A tracer must see each constant being made, and what it makes is no real tensor, so none is kept.
        slots = self._with_constants(like) if is_traced else self._kept_constants(like).copy()
        slots[: len(inputs)] = inputs
        for function, fetch_operands, result, last_used in self.calls:
            slots[result] = function(*fetch_operands(slots))
            for i in last_used:
                slots[i] = None
        return [slots[i] for i in self.outputs]

    def _slot(self, x: Any) -> int:
        """The slot of an operand. Each Python value gets a new one, since 1 and 1.0 are equal keys."""
        if not isinstance(x, Operand) or x not in self.slots:
            self.slots[x] = len(self.blank)
            self.blank.append(None if isinstance(x, Node) else x)
        return self.slots[x]

    def _with_constants(self, like: Tensor) -> list[Any]:
        return [x.like(like) if isinstance(x, Constant) else x for x in self.blank]

    def _kept_constants(self, like: Tensor) -> list[Any]:
        key = (like.device, like.dtype)
        if key not in self.uploaded:
            # What is kept must outlive the mode and the transform of the call that happens to come first.
            with torch.inference_mode(False), modes.unwatched():
                self.uploaded[key] = self._with_constants(like)
        return self.uploaded[key]
