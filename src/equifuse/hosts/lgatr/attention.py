"""A transformer block as two programs around lgatr's attention.

The first writes queries, keys and values as the attention reads them, and the second reads its result where it lies,
so nothing is copied in between.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lgatr.primitives.attention import scaled_dot_product_attention
from torch import Tensor

from equifuse.hosts.calls import tapes_for
from equifuse.program.program import Argument
from equifuse.program.value import Value
from equifuse.runtime.play import play
from equifuse.tracing.features import Features, Layout
from equifuse.tracing.rules import Equation
from equifuse.tracing.tracer import trace


@dataclass(frozen=True)
class HeadLayout(Layout):
    """``(..., heads, width)``, where each head holds ``blocks`` end to end."""

    heads: int
    blocks: tuple[tuple[int, int], ...]

    @property
    def shape(self) -> tuple[int, int]:
        return self.heads, sum(copies * dim for copies, dim in self.blocks)

    @property
    def argument(self) -> Argument:
        return Argument(self.shape, self.blocks * self.heads)

    def read(self, position: int) -> Heads:
        values = iter(self.argument.read(position))
        return Heads([[next(values) for _ in self.blocks] for _ in range(self.heads)])

    def accept(self, features: Any) -> Heads | None:
        return features if isinstance(features, Heads) and features.layout == self else None


@dataclass(frozen=True)
class Heads(Features):
    heads: Sequence[Sequence[Value]]

    @property
    def layout(self) -> HeadLayout:
        return HeadLayout(len(self.heads), tuple(x.shape for x in self.heads[0]))

    @property
    def values(self) -> tuple[Value, ...]:
        return tuple(x for head in self.heads for x in head)


def split_heads(x: Any, s: Any, parts: int, heads: int) -> list[list[tuple[Any, Any]]]:
    """For each part, each head's pair of features. The channels come in the order (part, channel, head)."""

    def channels(y: Any, part: int, head: int) -> Any:
        return None if y is None else y[part * len(y) // parts + head : (part + 1) * len(y) // parts : heads]

    return [[(channels(x, part, head), channels(s, part, head)) for head in range(heads)] for part in range(parts)]


def block_equations(block: Any, before: Equation, after: Equation) -> list[Equation]:
    """``h = x + attention(norm1(x))`` and ``y = h + mlp(norm2(h))``, from the two halves of the attention."""
    assert before.layouts is not None
    assert after.layouts is not None

    def first(x: Any, s: Any, *others: Any) -> Any:
        return before.trace(*trace(block.norm1, x, s), *others)

    def second(x: Any, s: Any, attended: Heads) -> tuple[Any, Any]:
        x, s = _added((x, s), after.trace(attended))
        return _added((x, s), trace(block.mlp, *trace(block.norm2, x, s)))

    return [Equation(first, before.layouts), Equation(second, dict([*before.layouts.items()][:2], **after.layouts))]


def _added(left: Sequence[Any], right: Sequence[Any]) -> tuple[Any, Any]:
    x, s = (b if a is None else a if b is None else a + b for a, b in zip(left, right, strict=True))
    return x, s


def run_around_attention(
    module: Any, stock: Callable[..., Any], inputs: Sequence[Tensor | None], options: Mapping[str, Any]
) -> Any:
    """A call of a module with two equations. The second takes the first few inputs, and then the attention's result."""
    tapes = tapes_for(module, inputs)
    if not tapes or inputs[0] is None or inputs[0].ndim < 3:
        return stock(*inputs, **options)
    # lgatr hands its GPU back ends dense tensors. PyTorch's CPU attention takes any strides between rows.
    q, k, v = [x.transpose(-3, -2) for x in play(module, tapes[0], inputs, copies=True)]
    if not q.is_cpu:
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    attended = scaled_dot_product_attention(q, k, v, **options).transpose(-3, -2)
    return play(module, tapes[1], (*inputs[: len(tapes[1].inputs) - 1], attended), copies=True)
