"""Softmax attention as a step of a tape: by the route whose cost follows the jets, and differentiable to any order.

Queries, keys and values are ``(..., particles, heads, width)``, as programs write them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from equifuse import modes
from equifuse.backends import Kernel
from equifuse.backends.groups import Groups, buckets
from equifuse.runtime import choice
from equifuse.runtime.scope import ForeignScope, Scope

Attend = Callable[..., Tensor]  # Like ``scaled_dot_product_attention``, on ``(..., heads, particles, width)``.


def attention(q: Tensor, k: Tensor, v: Tensor, scope: Scope | ForeignScope | None) -> Tensor:
    """``softmax(scale q kᵀ) v`` for each head. ``k`` and ``v`` may have one head."""
    if q.ndim < 3 or k.ndim < 3:
        raise ValueError("Attention needs an axis of particles before the channels, but an input has none.")
    if k.shape[:-3] != q.shape[:-3]:
        k, v = _broadcast(k, q), _broadcast(v, q)
    scope = Scope() if scope is None else scope
    if isinstance(scope, ForeignScope):
        return _by_head(scope.attend, q, k, v)
    sizes = q.shape[-3], k.shape[-3]
    if torch.compiler.is_compiling():
        return _by_head(scaled_dot_product_attention, q, k, v, **scope.torch_options(*sizes))
    if not modes.is_plain([q, k, v]):
        return _by_head(_plain, q, k, v, **scope.torch_options(*sizes))

    scale = scope.factor(q.shape[-1])
    # Reading a mask would make a GPU wait, and padding costs it little.
    groups = scope.groups(q.shape[:-3], *sizes) if q.is_cpu or scope.offsets or scope.batch else None
    if groups is None:
        options = scope.torch_options(*sizes)
        if scope.dropout_p or (scope.attn_mask is not None and scope.attn_mask.requires_grad):
            return _by_head(scaled_dot_product_attention, q, k, v, **options)
        route: Callable[..., Tensor] = partial(_by_head, **options)
    else:
        route = partial(_by_group, groups=groups, scale=scale)
    kernel_for = getattr(choice.load(choice.choose([q, k, v])[0]), "attention_for", None)
    is_differentiated = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    if groups and kernel_for and (kernel := kernel_for(groups, scale, q.dtype)):
        return _Native.apply(kernel, route, q, k, v) if is_differentiated else kernel([q, k, v])[0]
    y = route(scaled_dot_product_attention, q, k, v)
    return _HigherOrders.apply(y, route, q, k, v) if is_differentiated else y


def _broadcast(x: Tensor, q: Tensor) -> Tensor:
    own, wanted = x.shape[:-3], q.shape[:-3]
    if len(own) > len(wanted) or any(n not in (1, m) for n, m in zip(own[::-1], wanted[::-1], strict=False)):
        raise ValueError(f"Attention expects keys whose jets broadcast to {tuple(wanted)}, but got {tuple(own)}.")
    return x.expand(*wanted, *x.shape[-3:])


def _by_head(attend: Attend, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    # PyTorch's fast kernels want exactly one axis of jets, and keys for every head.
    inputs = [x.expand(*x.shape[:-2], *q.shape[-2:]).transpose(-3, -2) for x in (q, k, v)]
    if q.ndim == 3:
        return attend(*[x[None] for x in inputs], **options)[0].transpose(-3, -2)
    return attend(*inputs, **options).transpose(-3, -2)


def _by_group(attend: Attend, q: Tensor, k: Tensor, v: Tensor, groups: Groups, scale: float) -> Tensor:
    """Groups of about one size are padded to one batch."""
    if len(groups.bounds) == math.prod(q.shape[:-3]) and groups.pairs == groups.queries * k.shape[-3]:
        return _by_head(attend, q, k, v, scale=scale)
    shape = q.shape
    q, k, v = (x.flatten(0, -3) for x in (q, k, v))
    targets, results = [q.new_zeros(0, dtype=torch.int64)], [q[:0]]
    for bounds in buckets(groups):
        (queries, is_query), (keys, is_key) = _padded(bounds[:, :2], q.device), _padded(bounds[:, 2:], q.device)
        y = _by_head(attend, q[queries], k[keys], v[keys], attn_mask=is_key[:, None, None], scale=scale)
        targets.append(queries[is_query])
        results.append(y[is_query])
    return q.new_zeros(q.shape).index_copy(0, torch.cat(targets), torch.cat(results)).view(shape)


def _padded(runs: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
    """The rows of each run, with its last one repeated up to the longest, and which of them are its own."""
    start, stop = runs[:, :1], runs[:, 1:]
    rows = start + np.arange((stop - start).max())
    return torch.as_tensor(np.minimum(rows, stop - 1), device=device), torch.as_tensor(rows < stop, device=device)


def _plain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """From operators that every transform knows. PyTorch's fast kernels have one derivative, in reverse mode only."""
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
