"""A Hamiltonian with its overlap, and its energy levels."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.linalg
import scipy.sparse
from ase import Atoms
from ase.dft.kpoints import BandPath
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from equifuse.matrices.blocks import BlockMatrix, is_same_structure
from equifuse.matrices.dissection import Sites
from equifuse.matrices.levels import nearest_states
from equifuse.structures.search import full_cell
from equifuse.tracing.options import check_count

_DENSE = 600  # Orbitals. Up to this many, it is quicker to find every level.
_INDEFINITE = "The overlap is not positive definite at k = {}. Is its cutoff too short, or its prediction too rough?"


@dataclass(frozen=True, eq=False, repr=False)
class Hamiltonian:
    """``H(R)`` in eV and the overlap ``S(R)`` of one structure.

    Attributes:
        S: ``None`` for an orthonormal basis. It has no spin, even if ``H`` has.
        fermi_energy: in eV, if it is known.
    """

    H: BlockMatrix
    S: BlockMatrix | None
    fermi_energy: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.H, BlockMatrix) or not isinstance(self.S, BlockMatrix | None):
            raise TypeError(f"H and S are of the class BlockMatrix, but got {type(self.H)} and {type(self.S)}.")
        self.H.check_unmoved()
        if self.S is None:
            return
        self.S.check_unmoved()
        if not is_same_structure(self.H.atoms, self.S.atoms):
            raise ValueError("H and S must belong to the same atoms, at the same positions and in the same cell.")
        if self.H.basis != self.S.basis:
            raise ValueError(
                f"H and S need the same shells in the same order, but got {self.H.basis} and {self.S.basis}."
            )
        if self.S.orbitals.spin:
            raise ValueError("The overlap is the same for both spins, so its orbitals have no spin.")

    @property
    def atoms(self) -> Atoms:
        """The structure. Do not change it in place: the blocks would not follow."""
        return self.H.atoms

    @property
    def basis(self) -> dict[str, tuple[int, ...]]:
        """The degrees of each element's shells."""
        return self.H.basis

    @property
    def size(self) -> int:
        """The number of orbitals in the cell, doubled if there is spin."""
        return int(self.H.starts[-1])

    def at(self, k: ArrayLike = (0, 0, 0), convention: str = "e3nn") -> tuple[csr_array, csr_array]:
        """``H(k)`` and ``S(k)`` as sparse matrices of one size. :meth:`BlockMatrix.at` says how they are laid out."""
        hamiltonian = self.H.at(k, convention)
        if self.S is None:
            return hamiltonian, csr_array(scipy.sparse.identity(self.size, hamiltonian.dtype))
        overlap = self.S.at(k, convention)
        if self.H.orbitals.spin:
            atom_of_row = np.arange(len(self.atoms)).repeat(np.diff(self.S.starts))
            by_atom = np.argsort(np.tile(atom_of_row, 2), kind="stable")
            overlap = csr_array(scipy.sparse.block_diag([overlap, overlap], "csr"))[by_atom][:, by_atom]
        return hamiltonian, overlap

    def bands(self, kpoints: ArrayLike | BandPath = (0, 0, 0)) -> np.ndarray:
        """Every level in eV, rising, at each k in fractions of the reciprocal cell: ``(..., 3)`` to ``(..., size)``."""
        kpoints = np.asarray(kpoints.kpts if isinstance(kpoints, BandPath) else kpoints, float)
        if kpoints.shape[-1:] != (3,):
            raise ValueError(f"kpoints must end in an axis of three fractions, but has the shape {kpoints.shape}.")
        self.check_hermitian()
        levels = [self._solve_dense(k, eigvals_only=True) for k in kpoints.reshape(-1, 3)]
        return np.reshape(levels, (*kpoints.shape[:-1], self.size))

    def levels(self, energy: float, count: int = 8, k: ArrayLike = (0, 0, 0)) -> np.ndarray:
        """The ``count`` levels nearest an energy in eV, rising. Use it for cells too large for :meth:`bands`."""
        return self.states(energy, count, k)[0]

    def states(self, energy: float, count: int = 8, k: ArrayLike = (0, 0, 0)) -> tuple[np.ndarray, np.ndarray]:
        """The ``count`` levels nearest an energy, and their states.

        The states are columns, with ``c† S c = 1``. Their rows are those of :meth:`at`.
        """
        if check_count("count", count) > self.size:
            raise ValueError(f"There are {self.size} levels, but {count} were asked for.")
        if energy is None or not np.isfinite(energy):
            raise ValueError(f"The energy must be a number in eV, but got {energy}.")
        self.check_hermitian()
        if self.size <= max(_DENSE, 30 * count):
            levels, states = self._solve_dense(k, eigvals_only=False)
            nearest = np.sort(np.argsort(abs(levels - energy))[:count])
            return levels[nearest], states[:, nearest]
        hamiltonian, overlap = self._hermitian_at(k)
        try:
            return nearest_states(hamiltonian, overlap, energy, count, self._sites())
        except np.linalg.LinAlgError as error:
            raise ValueError(_INDEFINITE.format(k)) from error

    def check_hermitian(self) -> None:
        """Raise ``ValueError`` unless ``H`` and ``S`` are finite and Hermitian, as the matrices in a file must be."""
        self.H.check_hermitian("H")
        if self.S is not None:
            self.S.check_hermitian("S")

    def _solve_dense(self, k: ArrayLike, eigvals_only: bool) -> np.ndarray:
        hamiltonian, overlap = (x.toarray(order="F") for x in self._hermitian_at(k))
        try:
            return scipy.linalg.eigh(
                hamiltonian, overlap, eigvals_only=eigvals_only, overwrite_a=True, overwrite_b=True
            )
        except np.linalg.LinAlgError as error:
            raise ValueError(_INDEFINITE.format(k)) from error

    def _hermitian_at(self, k: ArrayLike) -> list[csr_array]:
        """``H(k)`` and ``S(k)`` in double precision, without the slight asymmetry that a DFT code's files have."""
        return [((x + x.conj().T) / 2).astype(np.promote_types(x.dtype, float)) for x in self.at(k)]

    def _sites(self) -> Sites:
        atoms, matrices = self.atoms, [self.H] if self.S is None else [self.H, self.S]
        fractions = np.linalg.solve(full_cell(atoms.cell.array, atoms.pbc).T, atoms.positions.T).T
        fractions[:, atoms.pbc] %= 1
        return Sites.of(fractions, np.concatenate([x.edges.numpy() for x in matrices], 1), self.H.starts)

    def __repr__(self) -> str:
        spin = ", spin=True" if self.H.orbitals.spin else ""
        return f"Hamiltonian({self.atoms.get_chemical_formula()}, basis={self.basis}, size={self.size}{spin})"
