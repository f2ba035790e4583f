"""e3nn's ``Irreps``, and questions about layouts. This is the only file that imports e3nn."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from numbers import Number
from typing import Any

from torch.serialization import get_safe_globals, safe_globals

# e3nn 0.4.4 unpickles slices when it is imported. Leaving the context withdraws what it allowed.
with safe_globals([] if slice in get_safe_globals() else [slice]):
    from e3nn.o3 import Irrep, Irreps

__all__ = ["EVEN", "ODD", "Irrep", "Irreps", "IrrepsLike", "Selection", "as_irreps", "chooser", "distinct", "selected"]

IrrepsLike = Any  # An Irreps, or whatever its constructor takes.
Selection = str | Iterable[Any] | Callable[[Any], bool]  # Such as "0e+1o", or a test of an Irrep.

EVEN, ODD = Irrep("0e"), Irrep("0o")


def as_irreps(given: IrrepsLike) -> Irreps:
    """A layout that a user gave. A number is the likely slip: a width, or ``hidden`` in the place of ``irreps_out``."""
    if isinstance(given, Number):
        raise TypeError(f"A layout is an Irreps or text such as '{given}x0e', but got the number {given}.")
    return Irreps(given)


def chooser(selection: Selection) -> Callable[[Irrep], bool]:
    if callable(selection):
        return selection
    return {ir for _, ir in as_irreps(selection)}.__contains__


def selected(irreps: Irreps, selection: Selection) -> Irreps:
    """The terms whose irrep is in the selection."""
    chosen = chooser(selection)
    return Irreps([(mul, ir) for mul, ir in irreps if chosen(ir)])


def distinct(irreps: Irreps) -> list[Irrep]:
    """The irreps that have a copy, each once, sorted."""
    return sorted({ir for mul, ir in irreps if mul})
