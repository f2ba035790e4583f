"""What every attention shares: heads as symbolic features, the step between them, and its options as an input.

Programs write queries, keys and values as the attention reads them, and read its result where it lies.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from equifuse.block import Block
from equifuse.program.builtin import Builtin
from equifuse.program.program import Argument
from equifuse.program.value import Value
from equifuse.runtime.scope import with_options
from equifuse.tracing.features import Features, Layout
from equifuse.tracing.jets import CONDITION, Attends
from equifuse.tracing.opaque import Opaque
from equifuse.tracing.state import current
from equifuse.tracing.tape import Apply
from equifuse.tracing.tracer import trace


def cross_layouts(
    own: Mapping[str, Layout], other: Mapping[str, Layout], own_suffix: str = "", other_suffix: str = "_cond"
) -> dict[str, Layout]:
    """The inputs of a layer with a condition: each of ``own``, followed by the condition's input of the same name."""
    layouts = {}
    for name in own:
        layouts[name + own_suffix] = own[name]
        layouts[name + other_suffix] = replace(other[name], rows=CONDITION)
    return layouts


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

    def accept(self, features: object) -> Heads | None:
        return features if isinstance(features, Heads) and features.layout == self else None


@dataclass(frozen=True, eq=False)
class Heads(Features):
    heads: Sequence[Sequence[Value]]

    @property
    def layout(self) -> HeadLayout:
        return HeadLayout(len(self.heads), tuple(x.shape for x in self.heads[0]))

    @property
    def values(self) -> tuple[Value, ...]:
        return tuple(x for head in self.heads for x in head)


def normalised_heads(norm: nn.Module, x: Any, s: Any, parts: int, heads: int) -> list[list[tuple[Any, Any]]]:
    """Split multivectors or vectors ``x`` and scalars ``s`` into ``result[part][head]``, and apply ``norm`` to each.

    The parts are some of queries, keys and values. The channels come in the order (part, channel, head).
    """

    def channels(y: Any, part: int, head: int) -> Any:
        if y is None:
            return None
        start, stop = part * len(y) // parts, (part + 1) * len(y) // parts
        return y[start + head : stop : heads]

    def heads_of(part: int) -> list[tuple[Any, Any]]:
        return [trace(norm, channels(x, part, head), channels(s, part, head)) for head in range(heads)]

    return [heads_of(part) for part in range(parts)]


def attend(q: Heads, k: Heads, values: Heads, scope: Opaque | None) -> Heads:
    """For each head, the values' mean over particles, weighted by the softmax of the query times the keys."""
    tracer = current()
    sources = tuple(map(tracer.tensor, (q, k, values)))
    step = (
        Apply(Builtin.ATTENTION, sources, (None,))
        if scope is None
        else Apply(Builtin.ATTENTION, (*sources, scope.position))
    )
    return q.layout.read(tracer.symbols.applied(step, q.layout.argument, tracer.symbols[sources[0]].rows))


class Attending(Block, Attends):
    """A block with attention. The options come as keywords, or as a mapping for each of ``SCOPE`` or ``SCOPES``."""

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        given = with_options(type(self).__name__, self.layouts, inputs, named)
        if self.is_checkpointed and self.training and torch.is_grad_enabled():
            return checkpoint(super().forward, *given, use_reentrant=False)
        return super().forward(*given)
