"""Saves copies and allocations in a finished graph, as far as what watches the call allows.

No rewrite changes a bit of a result, so inference equals training. That rules out fused multiply-adds, and matrix
products into strided memory, for which a library may pick another kernel.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from equifuse.backends.torch import outputs, rows
from equifuse.backends.torch.graph import Node, concatenate
from equifuse.backends.torch.indexing import flatten, fold, packed
from equifuse.backends.torch.patterns import FUSED_ACTIVATIONS
from equifuse.backends.torch.tables import add, shaped_like, transform
from equifuse.backends.watcher import Watcher, watcher_of
from equifuse.program.program import in_order

_ELEMENTWISE = {torch.mul, torch.add, add, torch.addcmul}
# Each allocates its result, and its derivative does not read that result.
_ALLOCATES = {*_ELEMENTWISE, torch.mm, torch.addmm, concatenate, fold, packed, transform}
_ALLOCATES.update(FUSED_ACTIVATIONS.values())
_RESHAPES = {flatten, shaped_like, rows.stacked, rows.unstacked, rows.block}


def rewrite(results: Sequence[Node], watcher: Watcher) -> None:
    """For a graph whose equal calls are merged."""
    for node in in_order(results):
        node.operands = tuple(map(_without_round_trip, node.operands))
    nodes = in_order(results)
    uses = Counter(arg for node in nodes for arg in node.args)
    spare: set[Node] = set()  # The results whose memory nothing but their one user reads.
    for node in nodes:
        if uses[node] == 1 and (node.function in _ALLOCATES or (node.function in _RESHAPES and node.args[0] in spare)):
            spare.add(node)
    # Users come first, so that they still find their operands as the planner made them.
    for node in reversed(nodes):
        function, operands = node.function, node.operands
        if function is outputs.joined and len(operands) == 3 and operands[2] in spare:
            node.function = outputs.handed_over
        elif watcher is Watcher.AUTOGRAD and function is torch.mul and operands[0] is operands[1]:
            node.function, node.operands = _square, operands[:1]
        elif watcher is Watcher.NOBODY:
            _reuse_memory(node, spare)


def _without_round_trip(x: Any) -> Any:
    """The matrix itself, for one that is viewed as a block and then as that matrix again."""
    if not isinstance(x, Node) or x.function not in (rows.stacked, rows.columns):
        return x
    block = x.operands[0]
    if block.function is rows.unstacked:
        undone = block.operands[1:2] == x.operands[1:] or block.operands[2] == 1
    else:
        undone = block.function is rows.block and (x.function is rows.columns or block.operands[2] == 1)
    return block.operands[0] if undone else x


def _reuse_memory(node: Node, spare: set[Node]) -> None:
    function, operands = node.function, node.operands
    # Not for a sum: a second operand to transpose costs more than the pass that it would save.
    if function is Tensor.copy_ and operands[1] in spare and operands[1].function is torch.mul:
        node.function, node.operands = _multiply_into, (operands[0], *operands[1].operands)
    elif function is torch.addmm and operands[0] in spare:
        node.function = _accumulate
    elif function in _ELEMENTWISE and (free := next((x for x in node.args if x in spare), None)):
        node.function, node.operands = _over, (function, free, *operands)


def _multiply_into(target: Tensor, a: Tensor, b: Tensor | float) -> Tensor:
    return torch.mul(a, b, out=target)


def _accumulate(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return total.contiguous().addmm_(a, b)


def _over(function: Callable[..., Tensor], spare: Tensor, *operands: Any) -> Tensor:
    """The result in the memory of an operand, if that has the shape and the layout that the result would get."""
    shape = spare.shape
    fits = spare.stride() == operands[0].stride() and all(
        x.shape == shape or all(n in (1, m) for n, m in zip(x.shape, shape, strict=True))
        for x in operands
        if isinstance(x, Tensor)
    )
    return function(*operands, out=spare if fits else None)


def _square(x: Tensor) -> Tensor:
    return _Square.apply(x) if x.requires_grad else x * x


class _Square(torch.autograd.Function):
    """Autograd would take two products and a sum, each into new memory, for the derivative of ``x x``."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Tensor:
        half = ctx.saved_tensors[0] * cotangent
        return half.mul_(2) if watcher_of([half]) is Watcher.NOBODY else half * 2
