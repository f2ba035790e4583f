"""Calls of lgatr's modules that hold an attention. Its options become the last inputs of their equations."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from equifuse.hosts.adapter import Adapter
from equifuse.hosts.calls import attempt, runs_kernels
from equifuse.hosts.compiled import compiled_forward
from equifuse.runtime.checks import all_equal
from equifuse.runtime.scope import ForeignScope, Scope
from equifuse.tracing.jets import SCOPE, SCOPES, Attends, AttentionInputs
from equifuse.tracing.opaque import OpaqueLayout

Options = Mapping[str, Any]


class Attending(Adapter, Attends):
    """Besides the host's keywords, it takes ``offsets`` and ``batch``."""

    compiles_itself = True
    keys: int | None = None  # In an attention itself, the input that has the keys' rows.

    @classmethod
    def host_keywords(cls) -> Callable[..., Any] | None:
        if (keys := cls.keys) is None:
            return None

        def translate(module: Any, args: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...] | None:
            given = inspect.signature(module.forward).bind(*args, **named).arguments
            options, inputs = given.pop("attn_kwargs", {}), list(given.values())
            return (), {**given, **_for_host(options, inputs[0], inputs[keys])}

        return translate

    def attention_inputs(self) -> AttentionInputs:
        """These follow from the class, since ``equation`` refuses a module with a hooked or unknown part."""
        is_conditional = isinstance(self, Conditional)
        scopes = tuple(SCOPES if is_conditional else SCOPE)
        return AttentionInputs(len(self.ranks) - len(scopes), scopes, is_conditional or self.keys == 1)

    def attending(self, stock: Callable[..., Any], inputs: Sequence[Any], scope: Any, options: Options) -> Any:
        """``scope`` is given in the place of the ``options`` by a block that calls this module."""
        if scope is not None and (options or not isinstance(scope, Scope)):
            raise TypeError(f"{type(self).__name__} takes the options of its attention as keywords, but got {scope!r}.")
        if (result := self._attempt(inputs, _scope(options) if scope is None else scope)) is not None:
            return result
        options = options if scope is None else scope.keywords()
        if self.keys is not None:
            options = _for_host(options, inputs[0], inputs[self.keys])
        return self._unfused(stock, inputs[0])(*inputs, **options)

    def _unfused(self, stock: Callable[..., Any], x: Any) -> Callable[..., Any]:
        """The host's ``forward``. On a GPU, where no kernel of ours runs, one that the host has compiled stays so."""
        if is_dynamo_compiling() or not isinstance(x, Tensor) or x.is_cpu or runs_kernels(x):
            return stock
        return compiled_forward(self) or stock

    def example(self, random: Callable[..., Tensor]) -> tuple[Any, ...]:
        layouts = [x for x in (self.equation().layouts or {}).values() if not isinstance(x, OpaqueLayout)]
        return tuple(None if x.optional else random(1, 3, *x.shape) for x in layouts)

    def _attempt(self, inputs: Sequence[Any], *scopes: Scope | ForeignScope) -> Any:
        if vars(self).get("_checkpoint_blocks") and torch.is_grad_enabled():
            return None
        # The host broadcasts the jets of queries against those of keys.
        jets = [x.shape[: -rank - 1] for x, rank in zip(inputs, self.ranks, strict=False) if isinstance(x, Tensor)]
        return attempt(self, *inputs, *scopes, are_arguments=True) if all_equal(jets) else None


class Conditional(Attending):
    ranks = (2, 2, 1, 1, 0, 0)

    def conditioned(self, stock: Callable[..., Any], inputs: Sequence[Any], *given: Options | Scope | None) -> Any:
        scopes = [x if isinstance(x, Scope) else _scope(x or {}) for x in given]
        if (result := self._attempt(inputs, *scopes)) is not None:
            return result
        return self._unfused(stock, inputs[0])(*inputs, *[x.keywords() if isinstance(x, Scope) else x for x in given])


def _for_host(options: Options, queries: Tensor, keys: Tensor) -> Options:
    """An attention's options, with a mask in the place of ``offsets`` or ``batch``."""
    if "offsets" not in options and "batch" not in options:
        return options
    scope = _scope(options)
    return scope.torch_options(queries.shape[-3], keys.shape[-3]) if isinstance(scope, Scope) else options


def _scope(options: Options) -> Scope | ForeignScope:
    if all(name in Scope.OPTIONS for name in options):
        return Scope(**options)
    from lgatr.primitives.attention import scaled_dot_product_attention

    return ForeignScope(scaled_dot_product_attention, options)
