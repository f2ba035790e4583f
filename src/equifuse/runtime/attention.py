"""Softmax attention as a step of a tape: by the route whose cost follows the jets, and differentiable to any order.

Queries, keys and values are ``(..., particles, heads, width)``, as programs write them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from equifuse import modes
from equifuse.backends import Kernel
from equifuse.backends.groups import Groups
from equifuse.runtime import choice
from equifuse.runtime.masked import by_head, by_mask
from equifuse.runtime.scope import ForeignScope, Scope

#: Each is told of every attention that runs eagerly: its queries, and the pairs of a query and a key that it computes.
LISTENERS: list[Callable[[Tensor, int], None]] = []


def attention(q: Tensor, k: Tensor, v: Tensor, scope: Scope | ForeignScope | None) -> Tensor:
    """``softmax(scale q kᵀ) v`` for each head. ``k`` and ``v`` may have one head."""
    if q.ndim < 3 or k.ndim < 3:
        raise ValueError("Attention needs an axis of particles before the channels, but an input has none.")
    if k.shape[:-3] != q.shape[:-3]:
        k, v = _broadcast(k, q), _broadcast(v, q)
    scope = Scope() if scope is None else scope
    if isinstance(scope, ForeignScope):
        _tell(q, k)
        return by_head(scope.attend, q, k, v)
    leading, sizes = q.shape[:-3], (q.shape[-3], k.shape[-3])
    if torch.compiler.is_compiling():
        return by_mask(scaled_dot_product_attention, q, k, v, **scope.torch_options(*sizes))

    is_plain = modes.is_plain([q, k, v])
    if scope.has_readable_jets() and not modes.is_traced([q, k, v]):
        if order := scope.order(*sizes, q.device):
            q, k, v = q.index_select(-3, order.queries), k.index_select(-3, order.keys), v.index_select(-3, order.keys)
            return attention(q, k, v, order.scope).index_select(-3, order.back)
        groups = scope.jets(leading, *sizes)
    elif is_plain and q.is_cpu:  # Reading a mask would make a GPU wait, and all pairs cost it little.
        groups = scope.groups(leading, *sizes)
    else:
        groups = None

    _tell(q, k, groups)
    scale = scope.factor(q.shape[-1])
    route: Callable[..., Tensor]
    if groups is None:
        route = partial(by_mask, **scope.torch_options(*sizes))
    else:
        route = partial(scope.padded(groups, q.device), scale=scale, dropout_p=scope.dropout_p)
    if not is_plain:
        return route(_plain, q, k, v)
    if scope.dropout_p or (scope.attn_mask is not None and scope.attn_mask.requires_grad):
        return route(scaled_dot_product_attention, q, k, v)

    backend, _ = choice.choose([q, k, v])
    kernel_for = getattr(choice.load(backend), "attention_for", None)
    is_differentiated = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    if groups and kernel_for and not scope.is_causal and (kernel := kernel_for(groups, scale, q.dtype)):
        return _Native.apply(kernel, route, q, k, v) if is_differentiated else kernel([q, k, v])[0]
    y = route(scaled_dot_product_attention, q, k, v)
    return _HigherOrders.apply(y, route, q, k, v) if is_differentiated else y


def _tell(q: Tensor, k: Tensor, groups: Groups | None = None) -> None:
    """Report an attention to the listeners."""
    if torch.compiler.is_compiling():
        return
    for listener in LISTENERS:
        listener(q, math.prod(q.shape[:-2]) * k.shape[-3] if groups is None else groups.pairs)


def _broadcast(x: Tensor, q: Tensor) -> Tensor:
    """Keys or values, expanded to the jets of the queries."""
    own, wanted = x.shape[:-3], q.shape[:-3]
    if len(own) > len(wanted) or any(n not in (1, m) for n, m in zip(own[::-1], wanted[::-1], strict=False)):
        raise ValueError(f"Attention expects keys whose jets broadcast to {tuple(wanted)}, but got {tuple(own)}.")
    return x.expand(*wanted, *x.shape[-3:])


def _plain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """Attention by operators that every transform knows. PyTorch's fast kernels have only one derivative."""
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype is torch.bool else scores + attn_mask
    blind = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(blind, 0.0).softmax(-1).masked_fill(blind, 0.0)
    return torch.nn.functional.dropout(weights, dropout_p) @ v


def _needs_plain(cotangent: Tensor) -> bool:
    """Whether a backward pass is itself differentiated, or batched."""
    return torch.is_grad_enabled() or modes.has_hidden_axis(cotangent) or not modes.is_plain([cotangent])


def _plain_gradients(ctx: Any, cotangent: Tensor) -> tuple[Tensor, ...]:
    return torch.func.vjp(partial(ctx.route, _plain), *ctx.saved_tensors)[1](cotangent)


class _Native(torch.autograd.Function):
    """Runs a back end's attention, and its gradient too unless that needs plain operators."""

    @staticmethod
    def forward(ctx: Any, kernel: Kernel, route: Callable[..., Tensor], *qkv: Tensor) -> Tensor:
        ctx.kernel, ctx.route = kernel, route
        ctx.save_for_backward(*qkv)
        return kernel(qkv)[0]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        if _needs_plain(cotangent):
            return None, None, *_plain_gradients(ctx, cotangent)
        return None, None, *ctx.kernel([*ctx.saved_tensors, cotangent])


class _HigherOrders(torch.autograd.Function):
    """Passes on the result of PyTorch's kernel, and its gradient too unless that needs plain operators."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, route: Callable[..., Tensor], *qkv: Tensor) -> Tensor:
        ctx.route = route
        ctx.save_for_backward(*qkv)
        return y.view_as(y)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        if _needs_plain(cotangent):
            return None, None, *_plain_gradients(ctx, cotangent)
        return cotangent, None, None, None, None
