"""Activations as users give them, by name, function or module, and as programs need them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from equifuse.program.activations import ACTIVATIONS, Activation
from equifuse.program.value import Value
from equifuse.tracing.options import check_choice
from equifuse.tracing.rules import RULES, Equation, is_fusable
from equifuse.tracing.scalars import ScalarLayout, Scalars
from equifuse.tracing.torch_rules import activation_of
from equifuse.tracing.tracer import trace, watch

ActivationLike = str | Callable[[Tensor], Tensor]

NAMED: dict[str, type[nn.Module]] = {
    "silu": nn.SiLU,
    "relu": nn.ReLU,
    "leakyrelu": nn.LeakyReLU,
    "gelu": nn.GELU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "softplus": nn.Softplus,
    "softsign": nn.Softsign,
}

# PyTorch's functions that have a module with the same keywords, and those that have none.
_MODULES: list[tuple[object, type[nn.Module]]] = [
    *((getattr(functional, name.replace("leaky", "leaky_")), module) for name, module in NAMED.items()),
    *((getattr(home, name), NAMED[name]) for home in (torch, Tensor) for name in ("relu", "tanh", "sigmoid")),
]
_FUNCTIONS: list[tuple[object, str]] = [
    (abs, "abs"),
    *((getattr(home, name), name) for home in (torch, Tensor) for name in ("abs", "square", "asinh", "exp")),
]


class Elementwise(nn.Module):
    """A function of tensors as a module. It is fused if it is known, and otherwise called."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)

    def extra_repr(self) -> str:
        return getattr(self.function, "__name__", repr(self.function))


def _equation(module: Elementwise) -> Equation | None:
    known = identify(module)
    return Equation(lambda x: x.apply(known)) if known else None


RULES[Elementwise] = _equation


def as_module(given: ActivationLike) -> nn.Module:
    """The module that computes an activation, which is given by name, as a function or as a module."""
    if isinstance(given, nn.Module):
        return given
    if isinstance(given, str):
        check_choice("activation", given, [*NAMED, "abs"])
        return Elementwise(torch.abs) if given == "abs" else NAMED[given]()
    if not callable(given) or isinstance(given, type):
        raise TypeError(f"An activation is a name, a function or a module instance, but got {given!r}.")
    function, keywords = given, {}
    if isinstance(given, partial) and not given.args:
        function, keywords = given.func, given.keywords
    for known, module in _MODULES:
        if known is function:
            return module(**keywords)
    return Elementwise(given)


def identify(given: Any) -> Activation | None:
    """The program of an activation such as ``"silu"``, ``torch.tanh`` or ``nn.GELU()``, or ``None`` if it is unknown.

    It does not look at hooks.
    """
    if isinstance(given, Activation):
        return given
    if isinstance(given, str):
        return ACTIVATIONS.get(given)
    if not callable(given) or isinstance(given, type):
        return None
    module = as_module(given)
    if type(module) is Elementwise:
        return next((ACTIVATIONS[name] for known, name in _FUNCTIONS if known is module.function), None)
    return ACTIVATIONS["identity"] if type(module) is nn.Identity else activation_of(module)


def traced(module: nn.Module, parity: int = 0) -> Activation:
    """An activation module while its parent is traced. If it is unknown it is called, and has the given parity."""
    known = identify(module)
    if known is not None and is_fusable(module):
        watch(module)
        return known

    def call(x: Value) -> Value:
        return trace(module, Scalars(x), like=ScalarLayout(x.copies)).value

    return Activation(type(module).__name__, call, parity if known is None else known.parity)
