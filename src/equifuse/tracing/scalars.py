"""The invariant numbers that every symmetry group shares."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from equifuse.program import functions
from equifuse.program import value as v
from equifuse.program.activations import Activation, activation, normalized
from equifuse.program.program import Argument
from equifuse.program.value import Value
from equifuse.program.view import View
from equifuse.tracing.features import Features, Layout, refuse_array


@dataclass(frozen=True)
class ScalarLayout(Layout):
    """``(..., channels)`` invariant numbers."""

    channels: int | None = None

    @property
    def shape(self) -> tuple[int | None]:
        return (self.channels,)

    @property
    def argument(self) -> Argument:
        assert self.channels is not None
        return Argument((self.channels,), ((self.channels, 1),))

    def read(self, position: int) -> Scalars:
        return Scalars(*self.argument.read(position))

    def accept(self, features: Any) -> Scalars | None:
        scalars = features.as_scalars() if isinstance(features, Features) else None
        return scalars if scalars is not None and self.channels in (None, len(scalars)) else None

    def closed(self, shape: tuple[int, ...]) -> ScalarLayout:
        return replace(self, channels=shape[0]) if self.channels is None else self

    def __str__(self) -> str:
        return "scalar channels" if self.channels is None else f"{self.channels} scalar channels"


def _check_channels(dim: int) -> None:
    if dim != -1:
        raise ValueError(
            f"Inside trace, the only axis is -1, the channels, but got {dim!r}. To combine rows, use an index, as in "
            "batch.sum(s)."
        )


def _operand(x: Scalars | View | float) -> Value | float:
    refuse_array(x)
    return x if isinstance(x, int | float) else Scalars.of(x).value


def _arithmetic(operation: Callable[[Value, Any], Value]) -> Callable[[Scalars, Scalars | View | float], Scalars]:
    def method(self: Scalars, other: Scalars | View | float) -> Scalars:
        refuse_array(other)
        if not isinstance(other, Scalars | View | int | float):
            return NotImplemented
        return Scalars(operation(self.value, _operand(other)))

    return method


@dataclass(frozen=True, eq=False)
class Scalars(Features):
    """Invariant numbers. Any function of them is allowed, and a single number broadcasts."""

    value: Value

    @classmethod
    def of(cls, x: Scalars | View) -> Scalars:
        """Scalars as they are, or a parameter with one axis or none as the same numbers in every row."""
        if not isinstance(x, View):
            return x
        if len(x.shape) > 1:
            raise ValueError(
                f"A parameter counts as invariants only with one axis or none, but has shape {x.shape}. Slice it, use "
                "s @ weight, or compute with it in a property and read that with equifuse.parameter."
            )
        return cls(v.shared(x if x.shape else x[None]))

    @classmethod
    def concat(cls, parts: Sequence[Scalars]) -> Scalars:
        """The channels of all parts, side by side."""
        return cls(v.concat([v.zeros(0, 1), *(part.value for part in parts)]))

    @property
    def layout(self) -> ScalarLayout:
        return ScalarLayout(len(self))

    @property
    def values(self) -> tuple[Value]:
        return (self.value,)

    def __len__(self) -> int:
        return self.value.copies

    def __getitem__(self, key: Any) -> Scalars:
        """Channels, by a number, a slice or a list."""
        channels = range(len(self))
        if isinstance(key, tuple):
            if len(key) != 2 or key[0] not in (..., slice(None)):
                raise TypeError(f"Inside trace, scalars are one row, so s[i] names a channel, but got {key!r}.")
            key = key[1]
        if isinstance(key, slice):
            return Scalars(v.take(self.value, channels[key]))
        return Scalars(v.take(self.value, [channels[i] for i in (key if isinstance(key, list) else [key])]))

    def split(self, sizes: Sequence[int]) -> list[Scalars]:
        """Consecutive runs of channels, of these sizes."""
        return [Scalars(part) for part in v.split(self.value, sizes)]

    def apply(self, function: str | Activation) -> Scalars:
        return Scalars(activation(function)(self.value))

    def as_scalars(self) -> Scalars:
        return self

    def sum(self, dim: int = -1, keepdim: bool = True) -> Scalars:
        """The sum of each row's channels, as one channel."""
        _check_channels(dim)
        return Scalars(v.sum_copies(self.value))

    def mean(self, dim: int = -1, keepdim: bool = True) -> Scalars:
        """The mean of each row's channels, as one channel."""
        return self.sum(dim) * (1 / max(len(self), 1))

    def max(self, dim: int = -1, keepdim: bool = True) -> Scalars:
        """The largest of each row's channels, as one channel."""
        _check_channels(dim)
        if not len(self):
            raise ValueError("The largest of no channels is undefined.")
        x = self
        while len(x) > 1:  # The halves of an odd number overlap.
            half = (len(x) + 1) // 2
            x = Scalars(functions.larger(x[:half].value, x[-half:].value))
        return x

    def softmax(self, dim: int = -1) -> Scalars:
        """The softmax over each row's channels."""
        weights = (self - self.max(dim).detach()).apply("exp") if len(self) else self
        return weights / weights.sum()

    def clamp(self, min: Scalars | View | float | None = None, max: Scalars | View | float | None = None) -> Scalars:
        """Each channel, held between these bounds."""
        x = self.value
        if min is not None:
            x = functions.larger(x, _operand(min))
        if max is not None:
            x = -functions.larger(-x, -_operand(max))
        return Scalars(x)

    def atan2(self, x: Scalars | View | float) -> Scalars:
        """The angle of the point ``(x, self)``, from −π to π. At the origin it is 0, with no derivative."""
        return Scalars(functions.atan2(*v.broadcast(self.value, _operand(x))))

    def hypot(self, other: Scalars | View | float) -> Scalars:
        """``√(self² + other²)``, with no derivative where it is 0."""
        a, b = v.broadcast(self.value, _operand(other))
        return Scalars(functions.root(a * a + b * b))

    def normalized(self, eps: float) -> Scalars:
        """Zero mean and unit variance over the channels: a layer norm with no gain."""
        return Scalars(normalized(self.value, eps))

    def layout_after(self, module: nn.Module) -> ScalarLayout:
        members = list(module) if isinstance(module, nn.Sequential) else [module]
        widths = [member.out_features for member in members if hasattr(member, "out_features")]
        return ScalarLayout(widths[-1]) if widths and isinstance(widths[-1], int) else self.layout

    def __matmul__(self, matrix: View) -> Scalars:
        refuse_array(matrix)
        if not isinstance(matrix, View):
            raise TypeError("@ takes a parameter on one side. For two sets of features, use (a * b).sum() or a.dot(b).")
        return Scalars(v.mix(matrix[:, None] if len(matrix.shape) == 1 else matrix, self.value))

    def __neg__(self) -> Scalars:
        return Scalars(-self.value)

    def __pow__(self, exponent: int) -> Scalars:
        if not isinstance(exponent, int) or exponent < 1:
            raise ValueError(f'A power is a whole number from 1, but got {exponent!r}. Use 1 / s or s.apply("sqrt").')
        return math.prod([self] * (exponent - 1), start=self)

    __add__ = __radd__ = _arithmetic(lambda a, b: a + b)
    __mul__ = __rmul__ = _arithmetic(lambda a, b: a * b)
    __sub__ = _arithmetic(lambda a, b: a - b)
    __rsub__ = _arithmetic(lambda a, b: b - a)
    __truediv__ = _arithmetic(lambda a, b: a * (functions.reciprocal(b) if isinstance(b, Value) else 1 / b))
    __rtruediv__ = _arithmetic(lambda a, b: functions.reciprocal(a) * b)
