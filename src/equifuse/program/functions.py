"""Elementwise functions: the primitives that every back end implements, and their derivatives."""

from __future__ import annotations

import math
from collections.abc import Callable

from equifuse.program.ops import Fill, Map
from equifuse.program.value import Value, broadcast, dot, fill, node

Function = Callable[[Value], Value]

# Cotangent of x from the cotangent g of y = f(x). Products start from g, which is small where a derivative is huge.
DERIVATIVES: dict[str, Callable[[Value, Value, Value], Value]] = {}


def _primitive(name: str, derivative: Callable[[Value, Value, Value], Value], at_zero: float | None) -> Function:
    DERIVATIVES[name] = derivative

    def function(x: Value) -> Value:
        if x.is_zero and at_zero is not None:
            return fill(at_zero, *x.shape)
        return node(Map(name), (x,), *x.shape)

    return function


def where(condition: Value, positive: Value | float, otherwise: Value | float) -> Value:
    """``otherwise`` where ``condition <= 0``, else ``positive``. A NaN condition picks ``positive``."""
    test, a, b = broadcast(condition, positive, otherwise)
    if isinstance(test.op, Fill):
        return b if test.op.number <= 0 else a
    return a if a is b else node(Map("where"), (test, a, b), *a.shape)


exp: Function = _primitive("exp", lambda g, x, y: g * y, 1.0)
log: Function = _primitive("log", lambda g, x, y: g * reciprocal(x), None)
sigmoid: Function = _primitive("sigmoid", lambda g, x, y: g * (y * (1 - y)), 0.5)
tanh: Function = _primitive("tanh", lambda g, x, y: g * (1 - y * y), 0.0)
softplus: Function = _primitive("softplus", lambda g, x, y: g * sigmoid(x), math.log(2))
asinh: Function = _primitive("asinh", lambda g, x, y: g * rsqrt(1 + x * x), 0.0)
atan: Function = _primitive("atan", lambda g, x, y: g * reciprocal(1 + x * x), 0.0)
erf: Function = _primitive("erf", lambda g, x, y: g * exp(-(x * x)) * (2 / math.sqrt(math.pi)), 0.0)
sin: Function = _primitive("sin", lambda g, x, y: g * cos(x), 0.0)
cos: Function = _primitive("cos", lambda g, x, y: -(g * sin(x)), 1.0)
absolute: Function = _primitive("absolute", lambda g, x, y: where(x, g, 0) - where(-x, g, 0), 0.0)
reciprocal: Function = _primitive("reciprocal", lambda g, x, y: -(g * y * y), None)
sqrt: Function = _primitive("sqrt", lambda g, x, y: g * reciprocal(y) * 0.5, 0.0)
#: ``1 / x``, but 0 at 0, with derivatives of every order 0 there.
inverse: Function = _primitive("inverse", lambda g, x, y: -(g * y * y), 0.0)
#: ``sqrt(x)``, but 0 below :func:`root_floor`, with derivatives of every order 0 there.
root: Function = _primitive("root", lambda g, x, y: g * inverse(y) * 0.5, 0.0)


def root_floor(tiny: float, eps: float) -> float:
    """The square below which a norm counts as zero: it has lost digits to underflow, and ``1 / x`` nears overflow."""
    return tiny / eps


def rsqrt(x: Value) -> Value:
    return reciprocal(sqrt(x))


def atan2(y: Value, x: Value) -> Value:
    """The angle of the point ``(x, y)``, from −π to π. At the origin it is 0, and so are its derivatives."""
    is_steep = absolute(y) - absolute(x)
    angle = atan(where(is_steep, x, y) * inverse(where(is_steep, y, x)))
    half_turn = where(-y, -math.pi, math.pi)
    return where(is_steep, half_turn * 0.5 - angle, angle + where(-x, half_turn, 0))


def maximum(x: Value, floor: float) -> Value:
    return where(x - floor, x, floor)


def larger(a: Value, b: Value | float) -> Value:
    """The larger of the two, ``a`` where they are equal, and NaN where either is."""
    return where(b - a, where(a - b, a + b, b), a)


def detach(x: Value) -> Value:
    """The same numbers, with no derivative."""
    return x if isinstance(x.op, Fill) or x.op == Map("detach") else node(Map("detach"), (x,), *x.shape)


def norm(x: Value) -> Value:
    """Each copy's Euclidean norm, with no epsilon. It and all its derivatives are 0 at an all-zero copy."""
    return root(dot(x, x))
