"""Matrices in a basis of atomic orbitals, block by block."""

from equifuse.o3.orbitals.basis import Orbitals
from equifuse.o3.orbitals.edges import reverse_edges
from equifuse.o3.orbitals.head import OrbitalHead
from equifuse.o3.orbitals.matrix import MatrixLayout

__all__ = ["MatrixLayout", "OrbitalHead", "Orbitals", "reverse_edges"]
