"""One entry of the catalogue that the shared suite runs over."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import nn


@dataclass(frozen=True)
class Integers:
    """In the place of a shape: an index ``(*ends, rows)`` with entries below ``count``, by default the rows' number."""

    count: int | None = None
    ends: tuple[int, ...] = ()
    is_paired: bool = False  # Whether it is an edge index whose edges come both ways, or the reverse of one.


@dataclass(frozen=True)
class Case:
    """``build()`` makes our module and ``reference()`` its oracle, with the same keys.

    ``shapes`` are the inputs' trailing shapes, ``None`` for an absent one. Those at the positions ``shared`` have no
    row axes. A module that is no block also needs its ``layouts``, under the names that its errors give them,
    and the irreps of its ``outputs``.
    """

    name: str
    build: Callable[[], nn.Module]
    reference: Callable[[], nn.Module]
    shapes: tuple[tuple[int, ...] | Integers | None, ...]
    shared: tuple[int, ...] = ()
    layouts: dict | None = field(default=None, compare=False)
    outputs: tuple[str, ...] = ()

    @property
    def is_graph(self):
        """Whether it takes an index. Then it has one leading axis, and its rows may depend on one another."""
        return any(isinstance(shape, Integers) for shape in self.shapes)

    def layouts_of(self, module):
        return self.layouts or module.equation().layouts


class Function(nn.Module):
    """A function of tensors as a module. The function may be another module."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)
