"""Measures how far a module or function is from equivariant, and whether it follows noise on perfect crystals."""

from equifuse.testing.crystals import crystal_error
from equifuse.testing.equivariance import assert_equivariant, equivariance_error

__all__ = ["assert_equivariant", "crystal_error", "equivariance_error"]
