"""e3nn's ``Irreps``, and questions about layouts. This is the only file that imports e3nn."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from numbers import Number
from typing import TypeAlias

from torch.serialization import get_safe_globals, safe_globals

# e3nn 0.4.4 unpickles slices when it is imported. Leaving the context withdraws what it allowed.
with safe_globals([] if slice in get_safe_globals() else [slice]):
    from e3nn.o3 import Irrep, Irreps

__all__ = ["EVEN", "ODD", "Irrep", "Irreps", "IrrepsLike", "Selection", "as_irreps", "chooser", "distinct", "selected"]

#: One term of a layout: ``(mul, irrep)``, or an irrep alone. An irrep may be text, or ``(l, parity)``.
Term: TypeAlias = tuple[int, Irrep | str | tuple[int, int]] | Irrep | str
#: An ``Irreps``, or what its constructor takes: text such as ``"8x0e+4x1o"``, one irrep, or a list of terms.
IrrepsLike: TypeAlias = Irreps | Irrep | str | Iterable[Term]
#: Some irreps, as text such as ``"0e+1o"``, as a list, or as a test of one irrep.
Selection: TypeAlias = str | Iterable[Irrep | str] | Callable[[Irrep], bool]

EVEN, ODD = Irrep("0e"), Irrep("0o")


def as_irreps(given: IrrepsLike) -> Irreps:
    """Convert a layout that a user gave. A number is refused: it is likely a width, or ``hidden`` one place early."""
    if isinstance(given, Number):
        raise TypeError(f"A layout is an Irreps or text such as '{given}x0e', but got the number {given}.")
    return Irreps(given)


def chooser(selection: Selection) -> Callable[[Irrep], bool]:
    """A function that tells whether an irrep is in the selection."""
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
