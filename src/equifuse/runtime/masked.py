"""Attention by PyTorch's operators, in ways that keep a NaN of one jet out of the others.

A mask alone does not: it gives a hidden key the weight zero, and zero times NaN is NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from equifuse import modes
from equifuse.backends.groups import Groups, buckets

Attend = Callable[..., Tensor]  # Like ``scaled_dot_product_attention``, on ``(..., heads, particles, width)``.


def by_head(attend: Attend, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """Attention over all pairs, of tensors of shape ``(..., particles, heads, width)``."""
    # PyTorch's fast kernels want exactly one axis of jets, and keys for every head.
    inputs = [x.expand(*x.shape[:-2], *q.shape[-2:]).transpose(-3, -2) for x in (q, k, v)]
    if q.ndim == 3:
        return attend(*[x[None] for x in inputs], **options)[0].transpose(-3, -2)
    return attend(*inputs, **options).transpose(-3, -2)


def by_mask(attend: Attend, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """Attention with a mask. A particle that is not finite spoils only the queries that ``attn_mask`` lets see it."""
    mask = options["attn_mask"]
    if mask is None or mask.ndim < 2 or mask.shape[-2] == 1:  # All the queries of a sequence see the same keys.
        return by_head(attend, q, k, v, **options)

    def confined(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        (q, own_fault), (k, key_fault), (v, value_fault) = _finite_part(q), _finite_part(k), _finite_part(v)
        shown = mask if mask.dtype is torch.bool else mask != -math.inf
        if shown.ndim > 2:
            shown = shown.any(-3, keepdim=True)
        seen_fault = torch.where(shown, (key_fault + value_fault).mT, 0.0).sum(-1, keepdim=True)
        y = attend(q, k, v, **options)
        return _with_fault(y, (own_fault + seen_fault).to(y.dtype))

    return by_head(confined, q, k, v, **options)


def _finite_part(x: Tensor) -> tuple[Tensor, Tensor]:
    """``x`` with zeros for each particle that is not finite, and each particle's *fault*: 0, or not finite.

    A fault's derivative is zero, so in the backward pass it carries nothing but a NaN back to the particle.
    """
    total = x.sum((-3, -1), keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32))
    is_finite = total.isfinite()
    return torch.where(is_finite, x, 0.0), total - torch.where(is_finite, total, 0.0)


def _with_fault(y: Tensor, fault: Tensor) -> Tensor:
    """``y + fault``. The gradient goes on to ``y`` with zeros where it is not finite.

    A graph of standard operators cannot look at a gradient. There, it stops at each query that has a fault.
    """
    if torch.compiler.is_compiling():  # It takes no function that has a rule for a transform.
        if not (modes.is_exporting() or modes.is_transformed()):
            return _FiniteGradient.apply(y) + fault
    elif not (torch.jit.is_tracing() or modes.is_functionalized()):
        return _TransformableFiniteGradient.apply(y) + fault
    return torch.where(fault.isfinite(), y, fault.detach())


class _FiniteGradient(torch.autograd.Function):
    @staticmethod
    def forward(y: Tensor) -> Tensor:
        return y.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else torch.where(gradient.isfinite(), gradient, 0.0)


class _TransformableFiniteGradient(_FiniteGradient):
    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.set_materialize_grads(False)  # Zeros would run a backward kernel that has no derivative.

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return tangent


class _Lot(NamedTuple):
    """Jets of about one size: the rows of each one's queries and keys, with its last repeated up to the longest."""

    queries: Tensor
    keys: Tensor
    attn_mask: Tensor


class PaddedJets:
    """Attention in which each group has a sequence of its own. Its indices go to the device once."""

    def __init__(self, groups: Groups, device: torch.device, is_causal: bool) -> None:
        self.groups, self.device, self.is_causal = groups, device, is_causal

    def __call__(self, attend: Attend, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        groups = self.groups
        is_one_per_sequence = len(groups.bounds) == math.prod(q.shape[:-3])
        if is_one_per_sequence and groups.pairs == groups.queries * k.shape[-3]:  # Nothing needs padding.
            return by_head(attend, q, k, v, is_causal=self.is_causal, **options)
        lots, places = self._indices
        shape = q.shape
        q, k, v = (x.flatten(0, -3) for x in (q, k, v))
        results = []
        for lot in lots:
            y = by_head(attend, q[lot.queries], k[lot.keys], v[lot.keys], attn_mask=lot.attn_mask, **options)
            results.append(y.flatten(0, 1))
        nothing = q.new_zeros((1, *shape[-2:]))  # For the queries that see no key.
        return torch.cat([nothing, *results]).index_select(0, places).view(shape)

    @cached_property
    def _indices(self) -> tuple[list[_Lot], Tensor]:
        """The lots, and where each query's result lies among theirs, counted from 1."""
        lots, places, first = [], np.zeros(self.groups.queries, np.int64), 1
        for bounds in buckets(self.groups):
            (queries, is_query), (keys, is_key) = _padded(bounds[:, :2]), _padded(bounds[:, 2:])
            places[queries[is_query]] = first + np.flatnonzero(is_query)
            first += queries.size
            mask = is_key[:, None, None]
            if self.is_causal:
                mask = mask & np.tri(queries.shape[1], keys.shape[1], dtype=bool)
            lots.append(_Lot(*(sent(x, self.device) for x in (queries, keys, mask))))
        return lots, sent(places, self.device)


def _padded(runs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of each run, with its last one repeated up to the longest, and which of them are its own."""
    start, stop = runs[:, :1], runs[:, 1:]
    rows = start + np.arange((stop - start).max())
    return np.minimum(rows, stop - 1), rows < stop


def sent(array: np.ndarray, device: torch.device) -> Tensor:
    """An array as a tensor on a device, which outlives any transform that is active."""
    with modes.unwatched():
        return torch.from_numpy(array).to(device, non_blocking=True)
