"""Hamiltonians in a basis of atomic orbitals: from a DFT code's files to a loss, and from predictions to bands.

It needs ``pip install equifuse[matrices]``.
"""

from equifuse.matrices.blocks import BlockMatrix
from equifuse.matrices.deeph import write
from equifuse.matrices.files import read, read_matrix
from equifuse.matrices.hamiltonian import Hamiltonian
from equifuse.matrices.pyscf import from_pyscf
from equifuse.matrices.targets import Targets

__all__ = ["BlockMatrix", "Hamiltonian", "Targets", "from_pyscf", "read", "read_matrix", "write"]
