"""The blocks that join slots. An operand is one tensor of irreps, or multivectors followed by their scalars."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

from equifuse.block import Block
from equifuse.tracing.features import Layout


class _Join(Block):
    def __init__(self, operands: Sequence[Sequence[Layout]]) -> None:
        names = "xs"
        super().__init__(**{f"{names[k]}{i}": x for i, operand in enumerate(operands) for k, x in enumerate(operand)})
        self.parts = len(operands[0])

    def join(self, features: list[Any]) -> Any:
        raise NotImplementedError

    def trace(self, *inputs: Any) -> Any:
        first = self.join(list(inputs[:: self.parts]))
        if self.parts == 1:
            return first
        scalars = [s for s in inputs[1::2] if s]
        return first, self.join(scalars) if scalars else None


class Add(_Join):
    """``y = x₀ + x₁ + ...``."""

    def join(self, features: list[Any]) -> Any:
        return reduce(operator.add, features)


class Concat(_Join):
    """``y = (x₀, x₁, ...)``: all terms or channels, one operand after another."""

    def join(self, features: list[Any]) -> Any:
        return features[0].concat(features)


class Bypass(_Join):
    """``y = x₀``: a stage that is switched off."""

    def join(self, features: list[Any]) -> Any:
        return features[0]
