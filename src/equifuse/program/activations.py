"""Activation functions by name, with the parity that decides where symmetry allows them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from equifuse.program import functions as f
from equifuse.program.value import Value, sum_copies


@dataclass(frozen=True)
class Activation:
    """An elementwise function. ``parity`` is 1 if it is even, -1 if it is odd, and 0 if it is neither."""

    name: str
    function: f.Function
    parity: int = 0

    def __call__(self, x: Value) -> Value:
        return self.function(x)


def normalized(x: Value, eps: float) -> Value:
    """Zero mean and unit variance over the copies."""
    share = 1 / max(x.copies, 1)
    centred = x - sum_copies(x) * share
    return centred * f.rsqrt(sum_copies(centred * centred) * share + eps)


def leaky_relu(slope: float) -> Activation:
    return Activation("leakyrelu", lambda x: f.where(x, x, x * slope))


def _gelu_tanh(x: Value) -> Value:
    # (1 + tanh(z)) / 2 = sigmoid(2z), which does not cancel for negative z.
    return x * f.sigmoid(x * (1 + 0.044715 * (x * x)) * math.sqrt(8 / math.pi))


ACTIVATIONS = {
    activation.name: activation
    for activation in (
        Activation("silu", lambda x: x * f.sigmoid(x)),
        Activation("relu", lambda x: f.where(x, x, 0)),
        leaky_relu(0.01),
        Activation("gelu", lambda x: x * (1 + f.erf(x * math.sqrt(0.5))) * 0.5),
        Activation("gelu_tanh", _gelu_tanh),
        Activation("tanh", f.tanh, -1),
        Activation("sigmoid", f.sigmoid),
        Activation("softplus", f.softplus),
        Activation("softsign", lambda x: x * f.reciprocal(1 + f.absolute(x)), -1),
        Activation("asinh", f.asinh, -1),
        Activation("atan", f.atan, -1),
        Activation("sin", f.sin, -1),
        Activation("cos", f.cos, 1),
        Activation("abs", f.absolute, 1),
        Activation("square", lambda x: x * x, 1),
        Activation("exp", f.exp),
        Activation("log", f.log),
        Activation("sqrt", f.sqrt),
        Activation("identity", lambda x: x, -1),
    )
}

SHIFTED_SOFTPLUS = Activation("shifted softplus", lambda x: f.softplus(x) - math.log(2))


def activation(name: str | Activation) -> Activation:
    if isinstance(name, Activation):
        return name
    if name not in ACTIVATIONS:
        raise ValueError(f"Unknown activation {name!r}. The choices are {', '.join(ACTIVATIONS)}.")
    return ACTIVATIONS[name]
