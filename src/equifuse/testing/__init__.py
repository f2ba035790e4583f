"""Measures how far a module or function is from equivariant, and whether it follows noise on perfect crystals."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from equifuse.testing.equivariance import assert_equivariant, equivariance_error

if TYPE_CHECKING:
    from equifuse.testing.crystals import crystal_error

__all__ = ["assert_equivariant", "crystal_error", "equivariance_error"]


def __getattr__(name: str) -> Any:
    """``crystal_error`` is imported on first use, since tests of Lorentz layers need no e3nn."""
    if name != "crystal_error":
        raise AttributeError(f"module 'equifuse.testing' has no attribute {name!r}")
    return import_module("equifuse.testing.crystals").crystal_error
