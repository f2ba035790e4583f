"""The equations of blocks and networks, on multivectors or on four-vectors, for any module with these children."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from equifuse.lorentz.pair import layouts_of, trace_like
from equifuse.tracing.options import check_flag
from equifuse.tracing.tracer import Like, trace, watch

AnyPair = tuple[Any, Any]


def block(layer: Any, x: Any, s: Any, *others: Any) -> AnyPair:
    """``h = x + attention(norm1(x))`` and ``y = h + mlp(norm2(h))``. The attention also gets the other inputs."""
    x, s = _residual(layer.attention, x, s, *trace(layer.norm1, x, s), *others)
    return _residual(layer.mlp, x, s, *trace(layer.norm2, x, s))


def conditional_block(
    layer: Any, attention: nn.Module, own: AnyPair, condition: AnyPair, others: Sequence[Any], cross_scope: Any
) -> AnyPair:
    """Self-attention, cross-attention to the condition, and the MLP. Each follows a norm, and is added to its input."""
    x, s = _residual(attention, *own, *trace(layer.norm1, *own), *others)
    y, t = trace(layer.norm2, x, s)
    other_x, other_s = condition
    x, s = _residual(layer.crossattention, x, s, y, other_x, t, other_s, cross_scope)
    return _residual(layer.mlp, x, s, *trace(layer.norm3, x, s))


def network(
    layer: Any, own: AnyPair, condition: AnyPair | None, others: Sequence[Any], hidden: Like, out: Like
) -> AnyPair:
    """``linear_in``, each of ``blocks``, and ``linear_out``. The first gives ``hidden``, and the last ``out``."""
    x, s = trace_like(layer.linear_in, hidden, *own)
    watch(layer.blocks)
    for member in layer.blocks:
        inputs = (x, s) if condition is None else (x, condition[0], s, condition[1])
        x, s = trace_like(member, layouts_of(x, s), *inputs, *others)
    return trace_like(layer.linear_out, out, x, s)


def set_checkpoints(blocks: Sequence[Any], checkpoint_blocks: bool) -> None:
    """Say whether each block is called under a checkpoint in training, and not fused with its neighbours."""
    for member in blocks:
        member.is_checkpointed = check_flag("checkpoint_blocks", checkpoint_blocks)


def _residual(child: nn.Module, x: Any, s: Any, *inputs: Any) -> AnyPair:
    """``(x, s) + child(*inputs)``, where scalars that are ``None`` count as zero."""
    y, t = trace_like(child, layouts_of(x, s), *inputs)
    if s is None:
        return x + y, t
    return x + y, s if t is None else s + t
