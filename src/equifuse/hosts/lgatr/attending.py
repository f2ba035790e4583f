"""Calls of lgatr's modules that hold an attention. Its options become the last inputs of their equations."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from equifuse.hosts.adapter import Adapter
from equifuse.hosts.calls import attempt
from equifuse.runtime.scope import ForeignScope, Scope
from equifuse.tracing.opaque import OpaqueLayout

Options = Mapping[str, Any]


class Attending(Adapter):
    """Besides the host's keywords, it takes ``offsets`` and ``batch``."""

    keys: int | None = None  # In an attention itself, the input that has the keys' rows.

    def attending(self, stock: Callable[..., Any], inputs: Sequence[Any], options: Options) -> Any:
        scope = _scope(options)
        if (result := self._attempt(inputs, scope)) is not None:
            return result
        if self.keys is not None and isinstance(scope, Scope) and (scope.offsets or scope.batch):
            options = scope.torch_options(inputs[0].shape[-3], inputs[self.keys].shape[-3])
        return stock(*inputs, **options)

    def example(self, random: Callable[..., Tensor]) -> tuple[Any, ...]:
        layouts = [x for x in (self.equation().layouts or {}).values() if not isinstance(x, OpaqueLayout)]
        return tuple(None if x.optional else random(1, 3, *x.shape) for x in layouts)

    def _attempt(self, inputs: Sequence[Any], *scopes: Scope | ForeignScope) -> Any:
        if vars(self).get("_checkpoint_blocks") and torch.is_grad_enabled():
            return None
        # The host broadcasts the jets of queries against those of keys.
        jets = [x.shape[: -rank - 1] for x, rank in zip(inputs, self.ranks, strict=False) if isinstance(x, Tensor)]
        return attempt(self, *inputs, *scopes) if jets[1:] == jets[:-1] else None


class Conditional(Attending):
    ranks = (2, 2, 1, 1, 0, 0)

    def conditioned(self, stock: Callable[..., Any], inputs: Sequence[Any], *options: Options | None) -> Any:
        result = self._attempt(inputs, *[_scope(given or {}) for given in options])
        return stock(*inputs, *options) if result is None else result


def _scope(options: Options) -> Scope | ForeignScope:
    if all(name in Scope.OPTIONS for name in options):
        return Scope(**options)
    from lgatr.primitives.attention import scaled_dot_product_attention

    return ForeignScope(scaled_dot_product_attention, options)
