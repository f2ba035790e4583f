"""Runs any O(3) layer on features in cuEquivariance's order, ``ir_mul``."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import nn

from equifuse.block import Block
from equifuse.o3.features import Features, Layout
from equifuse.tracing.rules import equation_of
from equifuse.tracing.tracer import trace


class IrMul(Block):
    """``layer``, with each term of its inputs and outputs stored as ``(2l + 1, mul)``, not as ``(mul, 2l + 1)``.

    The terms are those that the layer declares. Its kernels read and write that order themselves: nothing is copied.
    """

    def __init__(self, layer: nn.Module) -> None:
        equation = equation_of(layer) if isinstance(layer, nn.Module) else None
        if equation is None or not equation.layouts:
            raise TypeError(f"IrMul takes a block or an equifuse.Sequential of blocks, but got {type(layer).__name__}.")
        if any(isinstance(layout, Layout) and layout.ir_mul for layout in equation.layouts.values()):
            raise ValueError(f"The inputs of this {type(layer).__name__} are in the order ir_mul already.")
        super().__init__(**{name: _ordered(layout, True) for name, layout in equation.layouts.items()})
        self.layer = layer

    def trace(self, *inputs: Any) -> Any:
        result = trace(self.layer, *(_ordered(x, False) for x in inputs))
        if isinstance(result, tuple):
            return tuple(_ordered(y, True) for y in result)
        if isinstance(result, Features):
            result = result.regroup(getattr(self.layer, "irreps_out", result.irreps))
        return _ordered(result, True)


def _ordered(x: Any, ir_mul: bool) -> Any:
    return replace(x, ir_mul=ir_mul) if isinstance(x, Features | Layout) else x
