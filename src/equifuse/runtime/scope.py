"""The options of an attention: who attends to whom, and how sharply."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equifuse import modes
from equifuse.backends import groups
from equifuse.backends.groups import Groups
from equifuse.tracing.opaque import OpaqueInput

Both = Tensor | tuple[Tensor, Tensor]  # For queries and keys alike, or for each.


class Scope(OpaqueInput):
    """One call's options, which all its attentions share. The first four are ``scaled_dot_product_attention``'s.

    For jets that lie end to end, ``offsets`` holds 0 and then where each stops, or ``batch`` holds each particle's jet.
    """

    OPTIONS = ("attn_mask", "is_causal", "scale", "dropout_p", "offsets", "batch")

    def __init__(
        self,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
        scale: float | None = None,
        dropout_p: float = 0.0,
        offsets: Both | None = None,
        batch: Both | None = None,
    ) -> None:
        if (attn_mask is not None) + (offsets is not None) + (batch is not None) > 1:
            raise ValueError("Attention takes one of attn_mask, offsets and batch, but got several.")
        if attn_mask is not None and not isinstance(attn_mask, Tensor):
            raise TypeError(f"Attention expects attn_mask to be a tensor, but got {type(attn_mask).__name__}.")
        self.attn_mask, self.is_causal, self.scale, self.dropout_p = attn_mask, is_causal, scale, dropout_p
        self.offsets, self.batch = _pair("offsets", offsets), _pair("batch", batch)
        self._groups: dict[tuple[Any, ...], Groups | None] = {}

    def factor(self, width: int) -> float:
        return 1 / math.sqrt(width) if self.scale is None else self.scale

    def torch_options(self, queries: int, keys: int) -> dict[str, Any]:
        """The keywords with which ``scaled_dot_product_attention`` does the same."""
        mask, is_causal = self.attn_mask, self.is_causal
        if jets := self._jets(queries, keys):
            mask = jets[0][:, None] == jets[1]
            if is_causal:
                mask, is_causal = mask.tril(), False
        return {"attn_mask": mask, "is_causal": is_causal, "scale": self.scale, "dropout_p": self.dropout_p}

    def groups(self, leading: tuple[int, ...], queries: int, keys: int) -> Groups | None:
        """The groups among the rows ``(*leading, queries)`` and ``(*leading, keys)``, if that says it all."""
        key = leading, queries, keys
        if key not in self._groups:
            is_plain = not (self.is_causal or self.dropout_p) and math.prod(leading) * queries * keys
            self._groups[key] = self._find_groups(*key) if is_plain else None
        return self._groups[key]

    def _find_groups(self, leading: tuple[int, ...], queries: int, keys: int) -> Groups | None:
        repeats = math.prod(leading)
        if self.offsets:
            arrays = [x.numpy(force=True).astype(np.int64) for x in self.offsets]
            _check_offsets(arrays, queries, keys)
            return groups.from_offsets(repeats, *arrays)
        if jets := self._jets(queries, keys):
            own, other = (x.numpy(force=True) for x in jets)
            if (own[1:] < own[:-1]).any() or (other[1:] < other[:-1]).any():
                return None
            names = np.union1d(own, other)
            return groups.from_offsets(repeats, *(np.append(x.searchsorted(names), len(x)) for x in (own, other)))
        if self.attn_mask is None:
            return groups.whole(repeats, queries, keys)
        mask = _booleans(self.attn_mask, (*leading, 1, queries, keys))
        return None if mask is None else groups.from_mask(mask, leading, queries, keys)

    def _jets(self, queries: int, keys: int) -> list[Tensor]:
        """The jet of each query, and of each key."""
        if self.offsets:
            _check_offsets(self.offsets, queries, keys)
            rows = [torch.arange(length, device=self.offsets[0].device) for length in (queries, keys)]
            return [(i[:, None] >= x).sum(1) for i, x in zip(rows, self.offsets, strict=True)]
        if self.batch and (self.batch[0].shape[0], self.batch[1].shape[0]) != (queries, keys):
            got = " and ".join(str(len(x)) for x in self.batch)
            raise ValueError(f"Attention expects batch to cover {queries} queries and {keys} keys, but got {got}.")
        return list(self.batch)


class ForeignScope(OpaqueInput):
    """Another library's function on dense ``(..., heads, particles, width)`` tensors, with its options."""

    def __init__(self, function: Callable[..., Tensor], options: Mapping[str, Any]) -> None:
        self.function, self.options = function, options

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self.function(q.contiguous(), k.contiguous(), v.contiguous(), **self.options)


def _pair(name: str, given: Both | None) -> tuple[Tensor, ...]:
    if given is None:
        return ()
    pair = tuple(given) if isinstance(given, tuple | list) else (given, given)
    if len(pair) != 2 or not all(
        isinstance(x, Tensor) and x.ndim == 1 and x.dtype in (torch.int32, torch.int64) for x in pair
    ):
        raise TypeError(
            f"Attention expects {name} to be an int32 or int64 tensor with one axis, or a pair of those for queries "
            f"and keys, but got {given!r}."
        )
    return pair


def _check_offsets(offsets: Sequence[Any], queries: int, keys: int) -> None:
    """Of two arrays, or of two tensors, which may be transformed or traced."""
    if offsets[0].shape != offsets[1].shape:
        got = " and ".join(str(len(x) - 1) for x in offsets)
        raise ValueError(f"Attention expects offsets of as many jets for queries as for keys, but got {got}.")
    for x, length in zip(offsets, (queries, keys), strict=True):
        if not x.shape[0]:
            raise ValueError(f"Attention expects offsets that rise from 0 to {length} particles, but got none.")
        rises = (x[0] == 0) & (x[-1] == length) & (x[1:] >= x[:-1]).all()
        if isinstance(x, Tensor):
            if modes.is_traced([x]):
                modes.assert_when_run(rises, "Attention expects offsets that rise from 0 to the number of particles.")
                continue
            rises = torch.func.debug_unwrap(rises).all()
        if not rises:
            raise ValueError(f"Attention expects offsets that rise from 0 to {length} particles, but got {x}.")


def _booleans(mask: Tensor, shape: tuple[int, ...]) -> np.ndarray | None:
    """Without the axis of heads, if the mask broadcasts to ``shape`` and only shows or hides keys."""
    axes = zip(reversed(mask.shape), reversed(shape), strict=False)
    if not 2 <= mask.ndim <= len(shape) or any(own not in (1, length) for own, length in axes):
        return None
    if mask.dtype is not torch.bool:
        shown = mask == 0
        if mask.requires_grad or not mask.is_floating_point() or not (shown | mask.isneginf()).all():
            return None
        mask = shown
    return (mask if mask.ndim == 2 else mask.squeeze(-3)).numpy(force=True)
