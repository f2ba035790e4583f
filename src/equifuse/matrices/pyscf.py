"""A finished calculation of PySCF's, molecular or periodic."""

from __future__ import annotations

from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from ase import Atoms, units
from ase.data import atomic_numbers
from ase.geometry import minkowski_reduce

from equifuse.matrices.blocks import BlockMatrix, orbitals_of
from equifuse.matrices.hamiltonian import Hamiltonian
from equifuse.structures.search import full_cell

if TYPE_CHECKING:
    from pyscf.pbc.gto import Cell
    from pyscf.scf.hf import SCF

_STEP = 0.05  # Å, of the search for the distance at which orbitals no longer overlap.
_TIE = 1e-6  # Å. Periodic images that differ by less in distance are equally near.


def from_pyscf(calculation: SCF, *, tolerance: float = 1e-5) -> Hamiltonian:
    """Read the Fock matrix and the overlap from a converged PySCF calculation.

    Unrestricted and generalised calculations give blocks with spin.

    A crystal's blocks are Fourier transforms over a mesh of k-points. A mesh that is too coarse would add distant
    blocks to near ones, so the Fock matrix of the converged density is then computed again, on a finer mesh.

    Args:
        tolerance: for a crystal, the overlap of two orbitals below which their atoms count as out of reach.
    """
    if not hasattr(calculation, "get_fock"):
        raise TypeError(
            f"from_pyscf takes a calculation such as dft.RKS(mol).run(), not a {type(calculation).__name__}."
        )
    if not calculation.converged:
        raise ValueError("The calculation has not converged. Run its kernel() to the end first.")
    if not 0 < tolerance < 1:
        raise ValueError(f"tolerance is an overlap between 0 and 1, but got {tolerance}.")
    system = calculation.mol
    if system.cart:
        raise ValueError("Cartesian d and f orbitals do not turn as irreps. Build the system with cart=False.")
    # A ghost atom, which has orbitals and no nucleus, becomes ASE's element X.
    numbers = [atomic_numbers.get(system.atom_pure_symbol(atom), 0) for atom in range(system.natm)]
    atoms = Atoms(numbers, system.atom_coords(unit="Angstrom"))
    mesh = np.ones(3, int)
    if hasattr(system, "lattice_vectors"):
        from pyscf.data.nist import BOHR

        atoms.cell, atoms.pbc = system.lattice_vectors() * BOHR, np.arange(3) < system.dimension
        if hasattr(calculation.kpts, "kpts_ibz"):  # It kept only the k-points that symmetry does not repeat.
            calculation = calculation.to_khf()
        mesh, fock = _on_a_fine_mesh(calculation, atoms, _reach(system, tolerance))
        overlap = system.pbc_intor("int1e_ovlp", hermi=1, kpts=_kpoints(system, mesh))
    else:
        fock, overlap = calculation.get_fock(), system.intor("int1e_ovlp")

    shells: list[list[int]] = [[] for _ in atoms]
    for shell in range(system.nbas):
        shells[system.bas_atom(shell)] += [int(system.bas_angular(shell))] * system.bas_nctr(shell)
    fock = _atom_by_atom(np.asarray(fock), system, mesh.prod()) * units.Hartree
    hamiltonian = _in_real_space(fock, mesh, atoms, shells)
    overlap = _in_real_space(np.asarray(overlap), mesh, atoms, shells)
    return Hamiltonian(hamiltonian, overlap, _fermi_energy(calculation))


def _reach(cell: Cell, tolerance: float) -> float:
    """The distance in Å beyond which no two orbitals overlap by more than the tolerance."""
    from pyscf import gto

    kinds = {cell.atom_symbol(atom) for atom in range(cell.natm)}
    here = gto.M(atom=[(kind, (0, 0, 0)) for kind in kinds], basis=cell._basis, spin=None, verbose=0)
    distance = 2 * cell.rcut  # In bohr, so more than enough.
    while distance > _STEP:
        there = here.set_geom_(np.tile([0, 0, distance - _STEP], (len(kinds), 1)), "Angstrom", inplace=False)
        if abs(gto.intor_cross("int1e_ovlp", here, there)).max() > tolerance:
            break
        distance -= max(_STEP, distance / 100)
    return distance


def _on_a_fine_mesh(calculation: SCF, atoms: Atoms, reach: float) -> tuple[np.ndarray, np.ndarray]:
    """A mesh whose supercell holds all the neighbours within reach of an atom, and the Fock matrices on it."""
    cell, own = calculation.cell, np.reshape(calculation.kpts, (-1, 3))
    own_mesh = np.array([len(np.unique(axis.round(6) % 1)) for axis in cell.get_scaled_kpts(own).T])
    mesh = own_mesh.copy()
    while atoms.pbc.any():
        vectors, steps = minkowski_reduce(full_cell(atoms.cell.array, atoms.pbc) * mesh[:, None], atoms.pbc)
        lengths = np.where(atoms.pbc, np.linalg.norm(vectors, axis=1), np.inf)
        if lengths.min() >= 2 * reach:
            break
        # Of the axes that make up the supercell's shortest vector, lengthen the shortest.
        mesh[np.where(steps[lengths.argmin()], mesh * atoms.cell.lengths(), np.inf).argmin()] += 1
    kpoints = _kpoints(cell, mesh)
    if own.shape == kpoints.shape:
        offsets = cell.get_scaled_kpts(kpoints[:, None] - own)
        is_same = (abs(offsets - offsets.round()) < 1e-6).all(-1)
        if is_same.any(1).all():
            fock = np.asarray(calculation.get_fock())
            return mesh, fock.reshape(-1, len(own), *fock.shape[-2:])[:, is_same.argmax(1)]
    if not hasattr(calculation, "xc") or calculation._numint.libxc.is_hybrid_xc(calculation.xc):
        raise ValueError(
            f"The orbitals reach {reach:.1f} Å, so the blocks need the k-points cell.make_kpts({mesh.tolist()}), and "
            "exact exchange cannot be carried to another mesh. Run the calculation on that one, or raise tolerance."
        )
    potential = calculation.get_veff(cell, calculation.make_rdm1(), kpts_band=kpoints)
    return mesh, np.asarray(calculation.get_hcore(cell, kpoints)) + np.asarray(potential)


def _kpoints(cell: Cell, mesh: np.ndarray) -> np.ndarray:
    """The k-points of a mesh, in the order of a Fourier transform."""
    return cell.get_abs_kpts(np.array(list(np.ndindex(*mesh))) / mesh)


def _atom_by_atom(fock: np.ndarray, system: Any, kpoints: int) -> np.ndarray:
    """One matrix for each k-point. With spin, each atom has its orbitals for spin up, and then those for spin down."""
    size = system.nao
    fock = fock.reshape(-1, kpoints, *fock.shape[-2:])
    if fock.shape[0] == 1 and fock.shape[-1] == size:
        return fock[0]
    zeros = np.zeros_like(fock[0])
    whole = fock[0] if len(fock) == 1 else np.block([[fock[0], zeros], [zeros, fock[1]]])
    atom_of_row = np.arange(system.natm).repeat(np.diff(system.aoslice_by_atom()[:, 2:]).ravel())
    order = np.argsort(np.tile(atom_of_row, 2), kind="stable")
    return whole[:, order[:, None], order]


def _in_real_space(matrices: np.ndarray, mesh: np.ndarray, atoms: Atoms, shells: list[list[int]]) -> BlockMatrix:
    """Fourier transform the matrices at a mesh of k-points into blocks between atoms.

    Each block of the supercell goes to its two atoms' nearest images, in equal shares if there are several.
    """
    size = matrices.shape[-1]
    size_without_spin = sum(2 * degree + 1 for own in shells for degree in own)
    elements, orbitals = orbitals_of(atoms, shells, spin=size > size_without_spin)
    folded = np.fft.fftn(matrices.reshape(*mesh, size, size), axes=(0, 1, 2)).reshape(-1, size, size) / mesh.prod()
    if not orbitals.spin and abs(folded.imag).max() > 1e-4 * abs(folded).max():
        raise ValueError("The Fock matrix breaks time reversal, but has no spin.")
    species = torch.tensor([elements.index(number) for number in atoms.numbers])
    pairs = torch.cartesian_prod(*[torch.arange(len(atoms))] * 2).T
    _, blocks = orbitals.split(torch.from_numpy(folded if orbitals.spin else folded.real), species, pairs, "pyscf")

    cell, cells = full_cell(atoms.cell.array, atoms.pbc), np.array(list(np.ndindex(*mesh)))
    vectors = cells[:, None] @ cell + atoms.positions[pairs[1]] - atoms.positions[pairs[0]]
    supercell = minkowski_reduce(cell * mesh[:, None], atoms.pbc)[0]
    wraps = -(vectors @ np.linalg.inv(supercell)).round() * atoms.pbc
    offsets = [range(-2, 3) if is_periodic else range(1) for is_periodic in atoms.pbc]
    nearby = np.array(list(product(*offsets)))
    moves = (wraps[:, :, None] + nearby) @ supercell
    distances = np.linalg.norm(vectors[:, :, None] + moves, axis=-1)
    is_nearest = distances < distances.min(-1, keepdims=True) + _TIE
    in_cell, pair, image = is_nearest.nonzero()
    shifts = cells[in_cell] + (moves[in_cell, pair, image] @ np.linalg.inv(cell)).round().astype(np.int64)
    shares = torch.from_numpy(is_nearest.sum(-1))[in_cell, pair, None, None]
    return BlockMatrix(
        atoms, elements, orbitals, pairs[:, pair], torch.from_numpy(shifts), blocks[in_cell, pair] / shares
    )


def _fermi_energy(calculation: SCF) -> float:
    """Midway between the highest level that is at least half full and the lowest that is not."""
    levels, fillings = (_flat(x) for x in (calculation.mo_energy, calculation.mo_occ))
    is_full = fillings >= fillings.max() / 2
    highest = levels[is_full].max()
    return float((highest + (highest if is_full.all() else levels[~is_full].min())) / 2 * units.Hartree)


def _flat(x: Any) -> np.ndarray:
    return np.ravel(x) if isinstance(x, np.ndarray) else np.concatenate([_flat(part) for part in x])
