"""DeepH's folders. The present layout has a ``POSCAR``; the older one has ``.dat`` files and OpenMX's orbitals."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import ase.io
import h5py
import numpy as np
import torch
from ase import Atoms
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import DTypeLike

from equifuse.matrices.blocks import BlockMatrix, orbitals_of
from equifuse.matrices.errors import reading
from equifuse.matrices.hamiltonian import Hamiltonian
from equifuse.o3.orbitals import Orbitals
from equifuse.o3.orbitals.edges import find_edges
from equifuse.structures.elements import species_of
from equifuse.structures.search import full_cell

_VACUUM = 100.0  # Å, along an axis that is not periodic and has no cell vector. A POSCAR needs one.
_NO_FERMI_ENERGY = "fermi_energy_is_unknown"  # Our own key in info.json, beside the 0 that stands in for that number.


class Description(NamedTuple):
    """What a folder's text files say."""

    atoms: Atoms
    elements: tuple[int, ...]
    orbitals: Orbitals  # With spin if the Hamiltonian has it.
    is_orthogonal: bool
    fermi_energy: float | None
    is_older: bool


class _Stored(NamedTuple):
    """A file's blocks, one after another. A row of ``pairs`` is a cell's three offsets and two atoms."""

    pairs: np.ndarray
    shapes: np.ndarray
    entries: np.ndarray


def read(folder: Path) -> Hamiltonian:
    description = read_description(folder)
    plural = "s" if description.is_older else ""
    path = folder / f"hamiltonian{plural}.h5"
    hamiltonian = read_matrix(path, description)
    if hamiltonian.orbitals != description.orbitals:
        raise ValueError(f"{path} has blocks without spin, but the info.json beside it says that they have spin.")
    path = folder / f"overlap{plural}.h5"
    overlap = None if description.is_orthogonal else read_matrix(path, description)
    with reading(folder if overlap is None else path):
        return Hamiltonian(hamiltonian, overlap, description.fermi_energy)


def read_description(folder: Path) -> Description:
    has_older_files = any((folder / name).exists() for name in ("hamiltonians.h5", "overlaps.h5", "orbital_types.dat"))
    if has_older_files and not any((folder / name).exists() for name in ("hamiltonian.h5", "overlap.h5")):
        return _read_older_description(folder)
    with reading(folder / "POSCAR") as path:
        atoms = ase.io.read(path, format="vasp")
        _check_ending(path)
    with reading(folder / "info.json") as path:
        info = json.loads(path.read_text(encoding="utf-8"))
        shells = [info["elements_orbital_map"][symbol] for symbol in atoms.symbols]
        elements, orbitals = orbitals_of(atoms, shells, info.get("spinful", False))
        if info.get("atoms_quantity", len(atoms)) != len(atoms):
            raise ValueError(f"It counts {info['atoms_quantity']} atoms, and the POSCAR {len(atoms)}.")
        is_orthogonal, fermi_energy = info.get("orthogonal_basis", False), info.get("fermi_energy_eV")
        if fermi_energy == 0 and info.get(_NO_FERMI_ENERGY):
            fermi_energy = None
    return Description(atoms, elements, orbitals, is_orthogonal, fermi_energy, is_older=False)


def _read_older_description(folder: Path) -> Description:
    with reading(folder / "element.dat") as path:
        atoms = Atoms(_read_table(path).astype(int), pbc=True)
    with reading(folder / "lat.dat") as path:
        atoms.cell = _read_table(path).reshape(3, 3).T
    with reading(folder / "site_positions.dat") as path:
        positions = _read_table(path).reshape(3, -1).T
        if len(positions) != len(atoms):
            raise ValueError(f"It places {len(positions)} atoms, but {folder / 'element.dat'} lists {len(atoms)}.")
        atoms.positions = positions
    with reading(folder / "info.json") as path:
        info = json.loads(path.read_text(encoding="utf-8"))
        spin, is_orthogonal, fermi_energy = info["isspinful"], info.get("isorthogonal", False), info.get("fermi_level")
    with reading(folder / "orbital_types.dat") as path:
        shells = [list(map(int, line.split())) for line in path.read_text(encoding="utf-8").strip().splitlines()]
        elements, orbitals = orbitals_of(atoms, shells, spin)
    return Description(atoms, elements, orbitals, is_orthogonal, fermi_energy, is_older=True)


def _read_table(path: Path) -> np.ndarray:
    _check_ending(path)
    return np.loadtxt(path, ndmin=1)


def _check_ending(path: Path) -> None:
    """Refuse a text that may be cut within its last number. It would parse, and give another position or element."""
    ending = path.read_bytes()[-1:]
    if not ending:
        raise ValueError("It is empty.")
    if ending in b"0123456789.":
        raise ValueError("Its last number may be cut short, since no line break follows. If it is whole, add one.")


def read_matrix(path: Path, description: Description) -> BlockMatrix:
    with reading(path), h5py.File(path, "r") as file:
        stored = _read_older_blocks(file) if description.is_older else _read_blocks(file)
        matrix = _matrix_of(stored, description)
        matrix.check()
        return _without_spin(matrix) if path.name.startswith("overlap") and matrix.orbitals.spin else matrix


def _read_blocks(file: h5py.File) -> _Stored:
    names = "atom_pairs", "chunk_shapes", "chunk_boundaries"
    pairs, shapes, boundaries = (file[name][()].astype(np.int64) for name in names)
    entries = file["entries"][()]
    if pairs.shape[1:] != (5,) or shapes.shape != (len(pairs), 2):
        raise ValueError(f"atom_pairs has the shape {pairs.shape}, and chunk_shapes {shapes.shape}.")
    if not np.array_equal(boundaries, _boundaries(shapes)):
        raise ValueError("chunk_boundaries does not agree with chunk_shapes.")
    if entries.shape != (boundaries[-1],):
        raise ValueError(f"Its blocks need {boundaries[-1]} entries, but it holds {entries.size}.")
    return _Stored(pairs, shapes, entries)


def _read_older_blocks(file: h5py.File) -> _Stored:
    """Read DeepH's older layout. Each block is a dataset named after its pair, in which atoms count from 1."""
    pairs = np.array([json.loads(name) for name in file], np.int64).reshape(len(file), 5) - [0, 0, 0, 1, 1]
    blocks = [dataset[()] for dataset in file.values()]
    shapes = np.array([block.shape for block in blocks]).reshape(len(blocks), 2)
    return _Stored(pairs, shapes, np.concatenate([block.ravel() for block in blocks]))


def _matrix_of(stored: _Stored, description: Description) -> BlockMatrix:
    pairs, shapes, entries = stored
    atoms, elements, orbitals = description.atoms, description.elements, description.orbitals
    if not len(pairs) or pairs[:, 3:].min() < 0 or pairs[:, 3:].max() >= len(atoms):
        raise ValueError(f"Its blocks are not between the structure's {len(atoms)} atoms.")
    kinds = species_of(atoms.numbers, elements)[pairs[:, 3:]]
    spinless = Orbitals(orbitals.species)
    if np.array_equal(shapes, _shapes(spinless, kinds)):
        orbitals = spinless
    expected = _shapes(orbitals, kinds)
    wrong = np.flatnonzero((shapes != expected).any(1))
    if len(wrong):
        raise ValueError(f"A block has the shape {shapes[wrong[0]]}, where the basis gives {expected[wrong[0]]}.")
    if not orbitals.spin and entries.imag.any():
        raise ValueError("Its entries are complex, but it has no spin.")

    entries = entries if orbitals.spin else entries.real
    blocks = np.zeros((len(pairs), orbitals.size, orbitals.size), complex if orbitals.spin else float)
    starts = _boundaries(shapes)
    for chosen, rows, columns in _by_species(orbitals, kinds):
        own = sliding_window_view(entries, len(rows) * len(columns))[starts[chosen]]
        blocks[np.ix_(chosen, rows, columns)] = own.reshape(-1, len(rows), len(columns))
    ours = orbitals.convert(torch.from_numpy(blocks), source="openmx" if description.is_older else "deeph")
    edges, shifts = torch.from_numpy(pairs[:, 3:].T.copy()), torch.from_numpy(pairs[:, :3].copy())
    return BlockMatrix(atoms, elements, orbitals, edges, shifts, ours)


def _without_spin(overlap: BlockMatrix) -> BlockMatrix:
    """Keep one spin's part of an overlap, which the older layout stores once for each spin."""
    dim = overlap.orbitals.dim
    up = overlap.blocks[:, :dim, :dim].real.contiguous()
    if not torch.allclose(torch.kron(torch.eye(2)[None], up).to(overlap.blocks), overlap.blocks, atol=1e-6):
        raise ValueError("An overlap must be real, and the same for both spins.")
    return replace(overlap, orbitals=Orbitals(overlap.orbitals.species), blocks=up)


def write(
    folder: str | os.PathLike[str], hamiltonian: Hamiltonian, *, dtype: DTypeLike = np.float64, overwrite: bool = False
) -> None:
    """Write a folder in DeepH's present layout. An orthonormal basis gets the identity as its overlap.

    An unknown Fermi energy is written as 0, with a mark by which :func:`~equifuse.matrices.read` gives ``None`` again.

    Args:
        dtype: the precision of the entries. ``numpy.float32`` halves the files.
        overwrite: whether to replace the files of a Hamiltonian that is already there.
    """
    if not isinstance(hamiltonian, Hamiltonian):
        raise TypeError(f"write takes a folder and then a Hamiltonian(H, S), but got a {type(hamiltonian).__name__}.")
    folder, matrix = Path(folder), hamiltonian.H
    overlap = hamiltonian.S or _identity(matrix)
    matrix.check_unmoved()
    hamiltonian.check_hermitian()
    paths = [folder / name for name in ("POSCAR", "info.json", "hamiltonian.h5", "overlap.h5")]
    poscar, info, *tables = paths
    if not overwrite and (present := [path for path in paths if path.exists()]):
        raise FileExistsError(f"{present[0]} exists. Choose another folder, or pass overwrite=True.")
    folder.mkdir(parents=True, exist_ok=True)
    ase.io.write(poscar, _in_a_box(matrix.atoms), format="vasp")
    description = {
        "atoms_quantity": len(matrix.atoms),
        "orbits_quantity": int(overlap.starts[-1]),
        "orthogonal_basis": hamiltonian.S is None,
        "spinful": matrix.orbitals.spin,
        "fermi_energy_eV": float(hamiltonian.fermi_energy or 0),
        "elements_orbital_map": matrix.basis,
    }
    if hamiltonian.fermi_energy is None:
        description[_NO_FERMI_ENERGY] = True
    info.write_text(json.dumps(description) + "\n", encoding="utf-8")
    # DeepH's tools expect both files to list the same pairs.
    only_overlap = find_edges(matrix.edges, matrix.shifts, overlap.edges, overlap.shifts) < 0
    edges = torch.cat([matrix.edges, overlap.edges[:, only_overlap]], 1)
    shifts = torch.cat([matrix.shifts, overlap.shifts[only_overlap]])
    for path, each in zip(tables, (matrix, overlap), strict=True):
        _write_blocks(path, replace(each, edges=edges, shifts=shifts, blocks=each.on(edges, shifts)), dtype)


def _write_blocks(path: Path, matrix: BlockMatrix, dtype: DTypeLike) -> None:
    orbitals, kinds = matrix.orbitals, matrix.species[matrix.edges.T].numpy()
    dtype = np.promote_types(dtype, np.complex64) if orbitals.spin else np.dtype(dtype)
    blocks = matrix.blocks.to(torch.promote_types(matrix.blocks.dtype, torch.float64))
    theirs = orbitals.convert(blocks, target="deeph").numpy()
    shapes = _shapes(orbitals, kinds)
    boundaries = _boundaries(shapes)
    entries = np.empty(boundaries[-1], dtype)
    for chosen, rows, columns in _by_species(orbitals, kinds):
        windows = sliding_window_view(entries, len(rows) * len(columns), writeable=True)
        windows[boundaries[chosen]] = theirs[np.ix_(chosen, rows, columns)].reshape(len(chosen), -1)
    pairs = torch.cat([matrix.shifts, matrix.edges.T], 1).numpy()
    with h5py.File(path, "w") as file:
        for name, table in {"atom_pairs": pairs, "chunk_shapes": shapes, "chunk_boundaries": boundaries}.items():
            file.create_dataset(name, data=table, dtype=np.int64, compression="gzip", shuffle=True)
        file["entries"] = entries


def _identity(like: BlockMatrix) -> BlockMatrix:
    count, orbitals = len(like.atoms), Orbitals(like.orbitals.species)
    edges, shifts = torch.arange(count).expand(2, -1), like.shifts.new_zeros(count, 3)
    return BlockMatrix(
        like.atoms, like.elements, orbitals, edges, shifts, torch.eye(orbitals.dim).expand(count, -1, -1)
    )


def _in_a_box(atoms: Atoms) -> Atoms:
    cell = atoms.cell.array.copy()
    is_given = cell.any(axis=1)
    cell[~is_given] = full_cell(cell, is_given)[~is_given] * (np.ptp(atoms.positions, axis=0).max() + _VACUUM)
    return Atoms(atoms.numbers, atoms.positions, cell=cell, pbc=True)


def _shapes(orbitals: Orbitals, kinds: np.ndarray) -> np.ndarray:
    """The shapes of the blocks between these pairs of species, without padding."""
    return np.array([len(orbitals.rows(kind)) for kind in range(len(orbitals.species))])[kinds]


def _boundaries(shapes: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], shapes.prod(1).cumsum()])


def _by_species(orbitals: Orbitals, kinds: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each pair of species, its blocks, and the rows and columns of those that are no padding."""
    count = len(orbitals.species)
    numbers = kinds @ [count, 1]
    for number in np.unique(numbers).tolist():
        rows, columns = (np.array(orbitals.rows(kind), int) for kind in divmod(number, count))
        yield np.flatnonzero(numbers == number), rows, columns
