"""What a block's equation works on: symbolic features, and the layouts that say how tensors hold them.

Each symmetry group subclasses both. The invariant numbers that every group shares are defined here.
"""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from equifuse.program import functions
from equifuse.program import value as v
from equifuse.program.activations import Activation, activation
from equifuse.program.program import Argument
from equifuse.program.value import Value
from equifuse.program.view import View
from equifuse.tracing.tape import Expected

F = TypeVar("F", bound="Features")


class SymmetryError(ValueError):
    """A step of an equation would break the symmetry. The message gives the rule."""


@dataclass(frozen=True)
class Layout(ABC):
    """The trailing axes of a tensor and their meaning. An ``optional`` input may be ``None``.

    ``rows`` says what the leading axes count, such as ``"edges"``. It matters only in a block with several kinds.
    """

    optional: bool = field(default=False, kw_only=True, compare=False)
    rows: str = field(default="nodes", kw_only=True, compare=False, repr=False)

    @property
    @abstractmethod
    def shape(self) -> tuple[int | None, ...]:
        """The trailing shape. ``None`` stands for an axis whose length the input decides."""

    @property
    @abstractmethod
    def argument(self) -> Argument:
        """How a program reads the tensor. Only for layouts with no open axis."""

    @abstractmethod
    def read(self, position: int) -> Any:
        """The symbolic features of the program argument at ``position``."""

    @abstractmethod
    def accept(self, features: Any) -> Any | None:
        """The features as this layout holds them, or ``None`` if they are of another kind."""

    def expected(self, name: str) -> Expected:
        """What a tape checks of a tensor in this layout."""
        return Expected(name, self.argument.shape, self.argument.per_row, str(self), self.rows)

    def closed(self, shape: tuple[int, ...]) -> Layout:
        """This layout with its open axes taken from ``shape``."""
        return self

    def loosened(self) -> Layout:
        """The same tensor, for a container that makes no promise of its own about the group."""
        return self

    def check_beside(self, other: Layout) -> None:
        """Refuse another input of the same block that contradicts this one."""
        return


@dataclass(frozen=True, eq=False)
class Indices:
    """A symbolic tensor of integers."""

    position: int
    layout: Layout


class Features(ABC):
    """One row of a tensor, as blocks of a program."""

    @property
    @abstractmethod
    def layout(self) -> Layout: ...

    @property
    @abstractmethod
    def values(self) -> tuple[Value, ...]:
        """The blocks, in the order and shapes of ``layout.argument.blocks``."""

    def __post_init__(self) -> None:
        if not torch.is_grad_enabled():  # Tracing enables it, so the equation itself has said `torch.no_grad()`.
            with torch.enable_grad():
                vars(self).update(vars(self.detach()))

    def map_blocks(self: F, function: Callable[[Value], Value]) -> F:
        """With a function of each block in its place. The caller vouches that the function keeps the symmetry."""
        mapped = copy.copy(self)
        for name, x in vars(self).items():
            if isinstance(x, Value):
                vars(mapped)[name] = function(x)
            elif type(x) is tuple and all(isinstance(block, Value) for block in x):
                vars(mapped)[name] = tuple(map(function, x))
        return mapped

    def detach(self: F) -> F:
        """The same numbers, with no gradient."""
        return self.map_blocks(functions.detach)

    def apply(self, function: str | Activation) -> Features:
        """An elementwise function, where the symmetry allows it."""
        raise SymmetryError(f"Elementwise functions apply to invariants only, not to {self.layout}.")

    def as_scalars(self) -> Scalars | None:
        """The same numbers as scalars, if they are all invariant."""
        return None

    def layout_after(self, module: nn.Module) -> Layout:
        """The layout to expect from a module that cannot be traced, when the equation does not say."""
        return self.layout

    def check_reader(self, module: nn.Module, position: int) -> None:
        """Refuse a module that cannot be traced, if it is known to break the symmetry of its input at ``position``."""
        if type(module).__module__ in _COMPONENTWISE and "forward" not in vars(module):
            self.invariants_for(module)

    def invariants_for(self, reader: nn.Module | str) -> Scalars:
        """The input of something that treats all components alike, such as one of PyTorch's own modules."""
        if (scalars := self.as_scalars()) is None:
            name = reader if isinstance(reader, str) else f"nn.{type(reader).__name__}"
            raise SymmetryError(f"{name} may only read invariants, but got {self.layout}.")
        return scalars

    def returned_to(self, inputs: Sequence[Any]) -> Features:
        """A child's result, as the caller that gave it these inputs sees it."""
        return self

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"PyTorch's {getattr(function, '__name__', function)} takes tensors, but inside trace features are "
            "symbolic. Use their own steps, such as .apply(name), and equifuse.trace(child, x) for a submodule."
        )

    def __matmul__(self, matrix: View) -> Scalars:
        refuse_tensor(matrix)
        if not isinstance(matrix, View):
            raise TypeError("@ takes a parameter on one side. For two sets of features, use (a * b).sum() or a.dot(b).")
        if (scalars := self.as_scalars()) is None:
            raise SymmetryError(f"@ reads invariants, but got {self.layout}. Mix copies with a Linear layer.")
        return Scalars(v.mix(matrix[:, None] if len(matrix.shape) == 1 else matrix, scalars.value))

    def _compare(self, other: object) -> NoReturn:
        raise TypeError("Features are symbolic inside trace, so they cannot be compared. Use a gate, such as sigmoid.")

    def __eq__(self, other: object) -> bool:
        return self._compare(other)

    __lt__ = __le__ = __gt__ = __ge__ = _compare
    __hash__ = object.__hash__
    __array_ufunc__ = None  # Else `np.sqrt(2) * x` would unpack the channels as a sequence.


_COMPONENTWISE = {
    f"torch.nn.modules.{name}"
    for name in ("activation", "batchnorm", "conv", "dropout", "instancenorm", "linear", "normalization")
}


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


@dataclass(frozen=True)
class SharedLayout(Layout):
    """A tensor of exactly this shape that all rows share, such as external weights. It is read as a ``View``."""

    size: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size

    @property
    def argument(self) -> Argument:
        return Argument(self.size)

    def read(self, position: int) -> View:
        return View.whole(position, self.size)

    def accept(self, features: Any) -> View | None:
        return features if isinstance(features, View) and features.shape == self.size else None

    def __str__(self) -> str:
        return "weights that all rows share"


def refuse_tensor(operand: object) -> None:
    if isinstance(operand, Tensor):
        raise TypeError('Inside trace, a weight is read as equifuse.parameter(self, "name"), but got a tensor.')


def _check_channels(dim: int) -> None:
    if dim != -1:
        raise ValueError(
            f"Inside trace, the only axis is -1, the channels, but got {dim!r}. To combine rows, use an index, as in "
            "batch.sum(s)."
        )


def _operand(x: Scalars | View | float) -> Value | float:
    refuse_tensor(x)
    return x if isinstance(x, int | float) else Scalars.of(x).value


def _arithmetic(operation: Callable[[Value, Any], Value]) -> Callable[[Scalars, Scalars | View | float], Scalars]:
    def method(self: Scalars, other: Scalars | View | float) -> Scalars:
        refuse_tensor(other)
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
        return [Scalars(part) for part in v.split(self.value, sizes)]

    def apply(self, function: str | Activation) -> Scalars:
        return Scalars(activation(function)(self.value))

    def as_scalars(self) -> Scalars:
        return self

    def sum(self, dim: int = -1, keepdim: bool = True) -> Scalars:
        _check_channels(dim)
        return Scalars(v.sum_copies(self.value))

    def mean(self, dim: int = -1, keepdim: bool = True) -> Scalars:
        return self.sum(dim) * (1 / max(len(self), 1))

    def max(self, dim: int = -1, keepdim: bool = True) -> Scalars:
        _check_channels(dim)
        if not len(self):
            raise ValueError("The largest of no channels is undefined.")
        x = self
        while len(x) > 1:  # The halves of an odd number overlap.
            half = (len(x) + 1) // 2
            x = Scalars(functions.larger(x[:half].value, x[-half:].value))
        return x

    def softmax(self, dim: int = -1) -> Scalars:
        weights = (self - self.max(dim).detach()).apply("exp") if len(self) else self
        return weights / weights.sum()

    def clamp(self, min: Scalars | View | float | None = None, max: Scalars | View | float | None = None) -> Scalars:
        x = self.value
        if min is not None:
            x = functions.larger(x, _operand(min))
        if max is not None:
            x = -functions.larger(-x, -_operand(max))
        return Scalars(x)

    def normalized(self, eps: float) -> Scalars:
        """Zero mean and unit variance over the channels: a layer norm with no gain."""
        centred = self - self.mean()
        return Scalars(centred.value * functions.rsqrt((centred * centred).mean().value + eps))

    def layout_after(self, module: nn.Module) -> ScalarLayout:
        members = list(module) if isinstance(module, nn.Sequential) else [module]
        widths = [member.out_features for member in members if hasattr(member, "out_features")]
        return ScalarLayout(widths[-1]) if widths and isinstance(widths[-1], int) else self.layout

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
