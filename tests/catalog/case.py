"""One entry of the catalogue that the shared suite runs over."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Case:
    """``build()`` makes our module and ``reference()`` its oracle, with the same keys if ``exchanges``.

    ``shapes`` are the inputs' trailing shapes, ``None`` for an absent one. Those at the positions ``shared`` have no
    row axes.
    """

    name: str
    build: Callable[[], nn.Module]
    reference: Callable[[], nn.Module]
    shapes: tuple[tuple[int, ...] | None, ...]
    shared: tuple[int, ...] = ()
    exchanges: bool = True
