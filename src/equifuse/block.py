"""The base class of every fused layer."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from itertools import combinations
from types import FunctionType
from typing import Any

from torch import nn

from equifuse.runtime.call import call
from equifuse.runtime.checks import in_order
from equifuse.tracing import torch_rules  # noqa: F401  (registers the equations of torch.nn)
from equifuse.tracing.features import Layout, SharedLayout
from equifuse.tracing.rules import Traceable


class Block(Traceable):
    """A point-wise layer given by its equation. Its fused kernels and all their derivatives follow from that.

    Pass each input's layout to ``__init__`` under the input's name, and write ``trace``. It receives symbolic
    features, one row of each input, and returns features or a tuple of them. Inside it,
    :func:`equifuse.trace` applies a submodule and :func:`equifuse.parameter` reads a parameter.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        """Show ``forward`` with the inputs that ``trace`` names, for ``help`` and for ``torch.export``."""
        super().__init_subclass__(**options)
        if "trace" in vars(cls) and getattr(cls.forward, "__code__", None) is Block.forward.__code__:
            forward: Any = FunctionType(Block.forward.__code__, globals())
            forward.__signature__ = _signature(cls.trace)
            cls.forward = forward  # type: ignore[method-assign]

    def __init__(self, /, **layouts: Layout) -> None:
        super().__init__()
        for name, layout in layouts.items():
            if not isinstance(layout, Layout):
                raise TypeError(
                    f"{type(self).__name__} needs a layout for {name}, but got {type(layout).__name__}. "
                    "Use o3.Layout(irreps), lorentz.Layout(channels), lorentz.VectorLayout(channels) or "
                    "equifuse.ScalarLayout(channels)."
                )
        if all(isinstance(layout, SharedLayout) for layout in layouts.values()):
            raise TypeError(f"{type(self).__name__} needs an input with rows: call super().__init__(x=layout).")
        for first, second in combinations(layouts.values(), 2):
            first.check_beside(second)
        self._check_names(list(layouts))
        self.layouts = layouts

    def _check_names(self, declared: list[str]) -> None:
        """Raise if ``trace`` lists the inputs in another order. It gets them by position, so they would be mixed up."""
        taken = list(inspect.signature(self.trace).parameters)
        if taken[: len(declared)] == declared:
            return
        if any(name in declared and name != given for name, given in zip(taken, declared, strict=False)):
            raise TypeError(
                f"{type(self).__name__} declares its inputs as {', '.join(declared)}, but its trace takes "
                f"{', '.join(taken)}. List them in the same order."
            )
        vars(type(self).forward).pop("__signature__", None)  # A call takes the declared names, not those.

    def trace(self, *inputs: Any, **named: Any) -> Any:
        """The layer's equation, on one row of each input."""
        raise NotImplementedError(f"{type(self).__name__} must define its equation in a trace method.")

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        missing = len(self.layouts) - len(inputs)
        if named or missing < 0:
            return call(self, in_order(type(self).__name__, self.layouts, inputs, named))
        return call(self, inputs + (None,) * missing)


def _signature(trace: Callable[..., Any]) -> inspect.Signature:
    """The signature that ``forward`` shows: that of ``trace`` without its annotations, which are of symbolic features.

    Each input after the first has a default, since only the layouts say which may be left out.
    """
    shown = []
    for position, given in enumerate(inspect.signature(trace).parameters.values()):
        has_default = position > 1 and given.kind not in (given.VAR_POSITIONAL, given.VAR_KEYWORD)
        shown.append(inspect.Parameter(given.name, given.kind, default=None if has_default else given.empty))
    return inspect.Signature(shown)


def freeze_empty(module: nn.Module) -> None:
    """Freeze the parameters that have no elements, whose gradients FSDP2 cannot reduce. A constructor ends with it."""
    for weight in module.parameters():
        if not weight.numel():
            weight.requires_grad_(False)
