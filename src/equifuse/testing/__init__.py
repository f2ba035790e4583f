"""Measures how far a module or function is from equivariant, under O(3) or the Lorentz group."""

from equifuse.testing.equivariance import assert_equivariant, equivariance_error

__all__ = ["assert_equivariant", "equivariance_error"]
