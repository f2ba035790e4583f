"""What a block's equation works on: symbolic features, and the layouts that say how tensors hold them.

Each symmetry group subclasses both.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from equifuse.program import functions
from equifuse.program.activations import Activation
from equifuse.program.program import Argument
from equifuse.program.value import Value
from equifuse.program.view import View
from equifuse.tracing import autograd_modes
from equifuse.tracing.tape import Expected

if TYPE_CHECKING:
    from equifuse.tracing.scalars import Scalars

F = TypeVar("F", bound="Features")

#: The kind of rows that a ``Batch`` points into. Unless an input has these rows, the batch's entries count them.
GRAPHS = "graphs"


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

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"PyTorch's {getattr(function, '__name__', function)} takes tensors, but inside trace species and indices "
            "are symbolic. Use their own steps, such as .gather(x), and equifuse.trace(child, x) for a submodule."
        )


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
        """Detach features that an equation makes under ``torch.no_grad()``."""
        if autograd_modes.is_detaching():
            with torch.enable_grad():
                vars(self).update(vars(self.detach()))

    def map_blocks(self: F, function: Callable[[Value], Value]) -> F:
        """These features, with a function applied to each block. The function must keep the symmetry."""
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
        """These features as scalars, for a reader that knows no symmetry. Raises unless they are all invariant."""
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
        if (scalars := self.as_scalars()) is None:
            raise SymmetryError(f"@ reads invariants, but got {self.layout}. Mix copies with a Linear layer.")
        return scalars @ matrix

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


def refuse_array(operand: object) -> None:
    """Raise if an equation uses a tensor or a NumPy array where it needs a parameter or a Python number."""
    if isinstance(operand, Tensor):
        raise TypeError('Inside trace, a weight is read as equifuse.parameter(self, "name"), but got a tensor.')
    if isinstance(operand, np.generic | np.ndarray) and not isinstance(operand, float):
        raise TypeError(
            f"Inside trace, a constant is a Python number, but got NumPy's {type(operand).__name__}. Use float(x), or "
            "keep an array in a buffer and read it with equifuse.parameter."
        )
