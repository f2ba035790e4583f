"""SIESTA's files, through sisl."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch
from ase import Atoms

from equifuse.matrices.blocks import BlockMatrix, orbitals_of
from equifuse.matrices.errors import reading
from equifuse.matrices.hamiltonian import Hamiltonian

SUFFIXES = (".hsx", ".nc", ".fdf")


def read(path: Path) -> Hamiltonian:
    """sisl measures energies from the Fermi level, so that is 0."""
    import sisl

    with reading(path):
        if not path.stat().st_size:
            raise ValueError("It is empty.")
        if path.suffix.lower() == ".hsx":
            _check_records(path)
        try:
            source = sisl.get_sile(path).read_hamiltonian()
        except sisl.SislException as error:
            raise ValueError(str(error)) from error
        if source is None:
            raise ValueError("sisl finds no Hamiltonian for it.")
        return _converted(source)


def _check_records(path: Path) -> None:
    """A Fortran record stands between two copies of its length. sisl's reader may crash on a file that breaks this."""
    with path.open("rb") as file:
        while marker := file.read(4):
            length = abs(int.from_bytes(marker, "little", signed=True))
            file.seek(length, 1)
            if len(closing := file.read(4)) < 4 or abs(int.from_bytes(closing, "little", signed=True)) != length:
                raise ValueError("It ends in the middle of a record.")


def _converted(source: Any) -> Hamiltonian:
    geometry, spin = source.geometry, source.spin
    if spin.size(np.float64) > 8:
        raise ValueError("It holds a superconductor's Hamiltonian, which is not supported.")
    # A ghost atom, which has orbitals and no nucleus, becomes ASE's element X.
    atoms = Atoms(np.maximum(geometry.atoms.Z, 0), geometry.xyz, cell=geometry.cell, pbc=True)
    shells = [_degrees(atom) for atom in geometry.atoms.atom]
    shells = [shells[kind] for kind in geometry.atoms.species]

    if spin.is_unpolarized:
        parts = {(0, 0): source.tocsr(0)}
    elif spin.is_polarized:
        parts = {(0, 0): source.tocsr(0), (1, 1): source.tocsr(1)}
    else:
        whole = source.Hk(format="sc:csr", dtype=np.complex128)  # Each orbital's two spins are neighbours.
        parts = {(s, t): whole[s::2, t::2] for s in (0, 1) for t in (0, 1)}
    overlap = None if source.orthogonal else _matrix_of({(0, 0): source.tocsr(source.S_idx)}, geometry, atoms, shells)
    return Hamiltonian(_matrix_of(parts, geometry, atoms, shells), overlap, fermi_energy=0.0)


def _degrees(atom: Any) -> list[int]:
    if not all(hasattr(orbital, "m") for orbital in atom.orbitals):
        raise ValueError("It does not say which orbitals the atoms have. Open the calculation's .fdf file instead.")
    labels = [(int(orbital.l), int(orbital.m)) for orbital in atom.orbitals]
    degrees = [degree for degree, m in labels if m == -degree]
    if labels != [(degree, m) for degree in degrees for m in range(-degree, degree + 1)]:
        raise ValueError(f"The orbitals of {atom.symbol} are not whole shells in the order of m.")
    return degrees


def _matrix_of(parts: dict[tuple[int, int], Any], geometry: Any, atoms: Atoms, shells: list[list[int]]) -> BlockMatrix:
    """Convert sisl's matrices, one for each pair of spins, to blocks.

    Their columns run through one cell's orbitals after another's.
    """
    elements, orbitals = orbitals_of(atoms, shells, spin=len(parts) > 1)
    own = {number: orbitals.rows(kind) for kind, number in enumerate(elements)}
    atom_of = np.arange(len(atoms)).repeat(geometry.orbitals)
    row_of = np.concatenate(
        [own[number][:count] for number, count in zip(atoms.numbers, geometry.orbitals, strict=True)]
    )

    entries = {spins: part.tocoo() for spins, part in parts.items()}
    shape = geometry.n_s, len(atoms), len(atoms)
    pairs = {}
    for spins, part in entries.items():
        cells, columns = np.divmod(part.col, geometry.no)
        pairs[spins] = np.ravel_multi_index((cells, atom_of[part.row], atom_of[columns]), shape)
    onsite = np.ravel_multi_index((geometry.sc_index([0, 0, 0]), *np.diag_indices(len(atoms))), shape)
    listed = np.unique(np.concatenate([onsite, *pairs.values()]))

    blocks = np.zeros((len(listed), orbitals.size, orbitals.size), complex if orbitals.spin else float)
    for (s, t), part in entries.items():
        rows, columns = s * orbitals.dim + row_of[part.row], t * orbitals.dim + row_of[part.col % geometry.no]
        blocks[np.searchsorted(listed, pairs[s, t]), rows, columns] = part.data
    cells, *ends = np.unravel_index(listed, shape)
    edges, shifts = torch.from_numpy(np.stack(ends)), torch.from_numpy(geometry.sc_off[cells].astype(np.int64))
    matrix = BlockMatrix(atoms, elements, orbitals, edges, shifts, orbitals.convert(torch.from_numpy(blocks), "siesta"))
    matrix.check()
    return matrix
