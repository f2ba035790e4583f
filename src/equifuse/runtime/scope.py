"""The options of an attention: who attends to whom, and how sharply."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from equifuse import modes
from equifuse.backends import groups
from equifuse.backends.groups import Groups
from equifuse.runtime.checks import in_order
from equifuse.runtime.masked import PaddedJets, sent
from equifuse.tracing.opaque import OpaqueInput

Both = Tensor | tuple[Tensor, Tensor]  # For queries and keys alike, or for each.


class Order(NamedTuple):
    """The rows of queries and of keys sorted by jet, the scope of the sorted rows, and the queries' way back."""

    queries: Tensor
    keys: Tensor
    scope: Scope
    back: Tensor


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
        if len([x for x in (attn_mask, offsets, batch) if x is not None]) > 1:
            raise ValueError("Attention takes one of attn_mask, offsets and batch, but got several.")
        if attn_mask is not None and not isinstance(attn_mask, Tensor):
            raise TypeError(f"Attention expects attn_mask to be a tensor, but got {type(attn_mask).__name__}.")
        self.attn_mask, self.is_causal, self.scale, self.dropout_p = attn_mask, is_causal, scale, dropout_p
        self.offsets, self.batch = _pair("offsets", offsets), _pair("batch", batch)
        self._known: dict[tuple[Any, ...], Any] = {}

    def _once(self, find: Callable[..., Any], *arguments: Any) -> Any:
        """``find(*arguments)``, computed once, since all the attentions of a network ask for it."""
        key = find.__name__, *arguments
        if key not in self._known:
            self._known[key] = find(*arguments)
        return self._known[key]

    def keywords(self) -> dict[str, Any]:
        """The options that were given."""
        given = {
            "attn_mask": self.attn_mask,
            "is_causal": self.is_causal or None,
            "scale": self.scale,
            "dropout_p": self.dropout_p or None,
            "offsets": self.offsets or None,
            "batch": self.batch or None,
        }
        return {name: x for name, x in given.items() if x is not None}

    def factor(self, width: int) -> float:
        """What multiplies the product of a query and a key of this width."""
        return 1 / math.sqrt(width) if self.scale is None else self.scale

    def torch_options(self, queries: int, keys: int) -> dict[str, Any]:
        """The keywords with which ``scaled_dot_product_attention`` does the same."""
        if torch.compiler.is_compiling() or not modes.is_quiet():
            mask = self._mask(queries, keys)
        else:
            mask = self._once(self._mask, queries, keys)
        is_causal = self.is_causal and len(self.offsets + self.batch) == 0  # With jets, the mask is causal itself.
        return {"attn_mask": mask, "is_causal": is_causal, "scale": self.scale, "dropout_p": self.dropout_p}

    def has_readable_jets(self) -> bool:
        """Whether there are ``offsets`` or a ``batch``, whose numbers can be read now."""
        given = self.offsets or self.batch
        if not given or modes.is_traced(given):
            return False
        return not any(x.is_meta or modes.is_wrapped(x) for x in given)

    def order(self, queries: int, keys: int, device: torch.device) -> Order | None:
        """How to sort the rows by jet, unless they are sorted. The jets must be readable."""
        return None if self._once(self._is_sorted, queries, keys) else self._once(self._order, device)

    def jets(self, leading: tuple[int, ...], queries: int, keys: int) -> Groups | None:
        """The groups of readable, sorted jets among the rows ``(*leading, queries)`` and ``(*leading, keys)``."""
        return self._once(self._jets, leading, queries, keys) if math.prod(leading) * queries * keys else None

    def groups(self, leading: tuple[int, ...], queries: int, keys: int) -> Groups | None:
        """The groups among those rows, if the scope says no more than that each attends within itself."""
        if self.is_causal or self.dropout_p or not math.prod(leading) * queries * keys:
            return None
        if self.offsets or self.batch:
            is_sorted = self.has_readable_jets() and self._once(self._is_sorted, queries, keys)
            return self.jets(leading, queries, keys) if is_sorted else None
        if self.attn_mask is None:
            return groups.whole(math.prod(leading), queries, keys)
        return self._once(self._mask_groups, leading, queries, keys)

    def padded(self, found: Groups, device: torch.device) -> PaddedJets:
        """The route of these groups through PyTorch's operators."""
        return self._once(PaddedJets, found, device, self.is_causal)

    def _arrays(self) -> list[np.ndarray]:
        """The offsets or the batch, of queries and of keys. Each tensor makes its device wait once."""
        own, other = self.offsets or self.batch
        first = _array(own)
        return [first, first if other is own else _array(other)]

    def _is_sorted(self, queries: int, keys: int) -> bool:
        if self.offsets:
            return True
        self._check_batch(queries, keys)
        return all((x[1:] >= x[:-1]).all() for x in self._once(self._arrays))

    def _order(self, device: torch.device) -> Order:
        arrays = self._once(self._arrays)
        orders = [x.argsort(kind="stable") for x in arrays]
        own, other = (sent(x[order], torch.device("cpu")) for x, order in zip(arrays, orders, strict=True))
        scope = Scope(None, self.is_causal, self.scale, self.dropout_p, batch=(own, other))
        own, other, back = (sent(x, device) for x in (*orders, orders[0].argsort()))
        return Order(own, other, scope, back)

    def _jets(self, leading: tuple[int, ...], queries: int, keys: int) -> Groups:
        arrays = self._once(self._arrays)
        if self.offsets:
            _check_offsets(arrays, queries, keys)
        else:
            names = np.union1d(*arrays)
            arrays = [np.append(x.searchsorted(names), len(x)) for x in arrays]
        return groups.from_offsets(math.prod(leading), *arrays)

    def _mask_groups(self, leading: tuple[int, ...], queries: int, keys: int) -> Groups | None:
        assert self.attn_mask is not None
        mask = _booleans(self.attn_mask, (*leading, 1, queries, keys))
        return None if mask is None else groups.from_mask(mask, leading, queries, keys)

    def _mask(self, queries: int, keys: int) -> Tensor | None:
        """Which keys each query sees, or ``None`` for all."""
        if self.attn_mask is not None:  # The caller may write to it before the backward pass.
            return self.attn_mask.clone() if torch.is_grad_enabled() else self.attn_mask
        if self.offsets:
            _check_offsets(self.offsets, queries, keys)
            rows = [torch.arange(length, device=self.offsets[0].device) for length in (queries, keys)]
            own, other = [(i[:, None] >= x).sum(1) for i, x in zip(rows, self.offsets, strict=True)]
        elif self.batch:
            self._check_batch(queries, keys)
            own, other = self.batch
        else:
            return None
        mask = own[:, None] == other
        return mask & (_place_in_jet(own)[:, None] >= _place_in_jet(other)) if self.is_causal else mask

    def _check_batch(self, queries: int, keys: int) -> None:
        if (self.batch[0].shape[0], self.batch[1].shape[0]) != (queries, keys):
            got = " and ".join(str(len(x)) for x in self.batch)
            raise ValueError(f"Attention expects batch to cover {queries} queries and {keys} keys, but got {got}.")


class ForeignScope(OpaqueInput):
    """Another library's function on dense ``(..., heads, particles, width)`` tensors, with its options."""

    def __init__(self, function: Callable[..., Tensor], options: Mapping[str, Any]) -> None:
        self.function, self.options = function, options

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self.function(q.contiguous(), k.contiguous(), v.contiguous(), **self.options)


def with_options(owner: str, names: Collection[str], inputs: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    """One input for each name. The last are scopes, which come as mappings, and the first of them also as keywords."""
    options = {name: x for name, x in named.items() if name in Scope.OPTIONS and name not in names}
    named = {name: x for name, x in named.items() if name not in options}
    if unknown := [name for name in named if name not in names]:
        raise TypeError(f"{owner} takes no keyword {unknown[0]!r}. It takes {', '.join([*names, *Scope.OPTIONS])}.")
    given = list(in_order(owner, names, inputs, named))
    first = list(names).index("attn_kwargs")
    if options and given[first] is not None:
        raise TypeError(f"{owner} takes attn_kwargs or the keywords in it, but got both.")
    given[first] = options or given[first]
    scopes = [x if isinstance(x, OpaqueInput) else Scope(**(x or {})) for x in given[first:]]
    return given[:first] + scopes


def _array(x: Tensor) -> np.ndarray:
    """A copy of a tensor of integers, which a transform may not see."""
    with modes.unwatched() if modes.is_transformed() else nullcontext():
        return x.numpy(force=True).astype(np.int64)


def _place_in_jet(batch: Tensor) -> Tensor:
    """For each particle, how many of its jet come no later."""
    return (batch[:, None] == batch).tril().sum(1)


def _pair(name: str, given: Both | None) -> tuple[Tensor, ...]:
    """The option of this name for the queries and for the keys, or nothing if it is not given."""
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
    """Raise unless both offsets rise from 0 to their number of rows. Tensors may be transformed or traced."""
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
            if x.is_meta:
                continue
            rises = torch.func.debug_unwrap(rises).all()
        if not rises:
            raise ValueError(f"Attention expects offsets that rise from 0 to {length} particles, but got {x}.")


def _booleans(mask: Tensor, shape: tuple[int, ...]) -> np.ndarray | None:
    """A mask as booleans with no axis of heads, if it broadcasts to ``shape`` and only shows or hides keys."""
    axes = zip(reversed(mask.shape), reversed(shape), strict=False)
    if not 2 <= mask.ndim <= len(shape) or any(own not in (1, length) for own, length in axes):
        return None
    if mask.dtype is not torch.bool:
        shown = mask == 0
        if mask.requires_grad or not mask.is_floating_point() or not (shown | mask.isneginf()).all():
            return None
        mask = shown
    return (mask if mask.ndim == 2 else mask.squeeze(-3)).numpy(force=True)
