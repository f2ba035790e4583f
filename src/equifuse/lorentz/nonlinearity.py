"""The nonlinearity in which each multivector gates itself."""

from __future__ import annotations

from equifuse.block import Block
from equifuse.lorentz.features import Multivectors
from equifuse.lorentz.pair import Pair, pair_layouts
from equifuse.program.activations import ACTIVATIONS, Activation
from equifuse.tracing.options import check_choice
from equifuse.tracing.scalars import Scalars

NAMES = {"relu": "relu", "sigmoid": "sigmoid", "tanh": "tanh", "gelu": "gelu_tanh", "silu": "silu"}


def named_activation(name: str) -> Activation:
    """The function that lgatr means by this name."""
    return ACTIVATIONS[NAMES[check_choice("nonlinearity", name, NAMES)]]


def scalar_gate(x: Multivectors, s: Scalars | None, function: str | Activation) -> Pair:
    """The equation of :class:`ScalarGatedNonlinearity`."""
    return x * x.scalar.apply(function), None if s is None else s.apply(function)


class ScalarGatedNonlinearity(Block):
    """``y_c = f(x_c[0]) x_c`` and ``s' = f(s)``, for any number of channels. ``"gelu"`` is the tanh form."""

    def __init__(self, nonlinearity: str = "gelu") -> None:
        super().__init__(**pair_layouts())
        named_activation(nonlinearity)
        self.nonlinearity = nonlinearity

    def trace(self, multivectors: Multivectors, scalars: Scalars | None) -> Pair:
        return scalar_gate(multivectors, scalars, named_activation(self.nonlinearity))

    def extra_repr(self) -> str:
        return repr(self.nonlinearity)
