"""The base class of every fused layer."""

from __future__ import annotations

from typing import Any

from equifuse.runtime import torch_rules  # noqa: F401  (registers the equations of torch.nn)
from equifuse.runtime.call import call
from equifuse.runtime.checks import bind
from equifuse.runtime.features import Layout, SharedLayout
from equifuse.runtime.rules import Traceable


class Block(Traceable):
    """A point-wise layer given by its equation. Its fused kernels and all their derivatives follow from that.

    Pass each input's layout to ``__init__`` under the input's name, and write ``trace``. It receives symbolic
    features, one row of each input, and returns features or a tuple of them. Inside it,
    :func:`equifuse.trace` applies a submodule and :func:`equifuse.parameter` reads a parameter.
    """

    def __init__(self, /, **layouts: Layout) -> None:
        super().__init__()
        for name, layout in layouts.items():
            if not isinstance(layout, Layout):
                raise TypeError(f"{type(self).__name__} needs a layout for {name}, but got {type(layout).__name__}.")
        if all(isinstance(layout, SharedLayout) for layout in layouts.values()):
            raise TypeError(f"{type(self).__name__} needs an input with rows: call super().__init__(x=layout).")
        self.layouts = layouts

    def trace(self, *inputs: Any, **named: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define its equation in a trace method.")

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        if named or len(inputs) != len(self.layouts):
            inputs = bind(type(self).__name__, self.layouts, inputs, named)
        return call(self, inputs)
