"""DeepH's folders, written and read here with h5py alone."""

import json
import re

import ase.io
import h5py
import numpy as np
import pytest
from ase.build import molecule
from numpy.testing import assert_allclose

from equifuse import matrices
from tests.matrices.support import BASIS, KPOINTS, Plain, crystal, size_of

OPENMX = [[0], [1, -1, 0], [0, 2, -2, 1, -1]]


def write_present(folder, plain):
    ase.io.write(folder / "POSCAR", plain.atoms)
    info = {"atoms_quantity": len(plain.atoms), "orthogonal_basis": False, "spinful": plain.spin}
    (folder / "info.json").write_text(json.dumps(info | {"fermi_energy_eV": -4.2, "elements_orbital_map": BASIS}))
    for name, blocks in (("hamiltonian", plain.H), ("overlap", plain.S)):
        with h5py.File(folder / f"{name}.h5", "w") as file:
            file["atom_pairs"], file["chunk_shapes"] = list(blocks), [x.shape for x in blocks.values()]
            file["chunk_boundaries"] = np.cumsum([0] + [x.size for x in blocks.values()])
            file["entries"] = np.concatenate([x.ravel() for x in blocks.values()])


def write_older(folder, plain):
    atoms, spins = plain.atoms, 1 + plain.spin
    shells = [BASIS[symbol] for symbol in atoms.symbols]
    for name, table in {"element": atoms.numbers, "lat": atoms.cell.T, "site_positions": atoms.positions.T}.items():
        np.savetxt(folder / f"{name}.dat", table)
    (folder / "orbital_types.dat").write_text("".join(f"{'  '.join(map(str, own))}\n" for own in shells))
    (folder / "info.json").write_text(json.dumps({"isspinful": plain.spin, "fermi_level": -4.2}))

    def order(atom):
        own = shells[atom] * spins
        return [size_of(own[:i]) + degree + m for i, degree in enumerate(own) for m in OPENMX[degree]]

    overlap = {key: np.kron(np.eye(spins), x) for key, x in plain.S.items()}
    for name, blocks in (("hamiltonians", plain.H), ("overlaps", overlap)):
        with h5py.File(folder / f"{name}.h5", "w") as file:
            for (*cell, i, j), block in blocks.items():
                file[str([*cell, i + 1, j + 1])] = block[order(i)][:, order(j)]


@pytest.mark.parametrize("spin", [False, True])
@pytest.mark.parametrize("layout", [write_present, write_older])
def test_a_folder_is_read_and_written_in_the_present_layout(layout, spin, tmp_path):
    layout(tmp_path, plain := Plain.drawn(crystal(), spin))
    found = matrices.read(tmp_path)
    assert (found.fermi_energy, found.basis) == (-4.2, {symbol: tuple(own) for symbol, own in BASIS.items()})
    assert_allclose(found.atoms.positions, plain.atoms.positions)
    assert_allclose(found.atoms.cell, plain.atoms.cell)
    assert_allclose([x.toarray() for x in found.at(KPOINTS[2], "deeph")], plain.at(KPOINTS[2]), atol=1e-12)

    matrices.write(tmp_path / "again", found)
    assert list(ase.io.read(tmp_path / "again" / "POSCAR").symbols) == list(plain.atoms.symbols)
    info = json.loads((tmp_path / "again" / "info.json").read_text())
    assert (info["orbits_quantity"], info["spinful"], info["elements_orbital_map"]) == (19, spin, BASIS)
    for name, blocks in (("hamiltonian", plain.H), ("overlap", plain.S)):
        with h5py.File(tmp_path / "again" / f"{name}.h5") as file:
            keys, pieces = map(tuple, file["atom_pairs"]), np.split(file["entries"][()], file["chunk_boundaries"][1:-1])
            for key, shape, piece in zip(keys, file["chunk_shapes"][()], pieces, strict=True):
                assert_allclose(piece.reshape(shape), blocks[key], atol=1e-12)
            assert len(pieces) == len(blocks)


def test_a_molecule_in_an_orthonormal_basis_survives_in_float32(tmp_path):
    hamiltonian = matrices.Hamiltonian(Plain.drawn(molecule("SH2")).hamiltonian().H, None)
    matrices.write(tmp_path, hamiltonian, dtype=np.float32)
    assert_allclose(matrices.read(tmp_path).bands(), hamiltonian.bands(), atol=1e-5)
    assert_allclose(matrices.read_matrix(tmp_path / "overlap.h5").at().toarray(), np.eye(6), atol=1e-12)
    with pytest.raises(FileExistsError, match="overwrite"):
        matrices.write(tmp_path, hamiltonian)


def test_matrices_with_different_cutoffs_are_written_on_the_same_pairs(tmp_path):
    whole = Plain.drawn(crystal()).hamiltonian()
    matrices.write(tmp_path, short := matrices.Hamiltonian(whole.H.within(2.5), whole.S))
    found = matrices.read(tmp_path)
    assert len(short.H.blocks) < len(found.H.blocks) == len(found.S.blocks)
    assert_allclose(found.bands(KPOINTS), short.bands(KPOINTS), atol=1e-10)


@pytest.mark.filterwarnings("ignore:loadtxt")
@pytest.mark.parametrize("layout", [write_present, write_older])
def test_any_file_that_is_cut_short_or_missing_is_named(layout, tmp_path):
    layout(tmp_path, Plain.drawn(crystal()))
    for path in list(tmp_path.iterdir()):
        whole = path.read_bytes()
        for kept in (0, len(whole) // 2):
            path.write_bytes(whole[:kept])
            with pytest.raises(ValueError, match=re.escape(str(path))):
                matrices.read(tmp_path)
        path.unlink()
        with pytest.raises(FileNotFoundError, match=re.escape(str(path))):
            matrices.read(tmp_path)
        path.write_bytes(whole)


def changed(place, value):
    def change(table):
        table[place] = value
        return table

    return change


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("entries", lambda x: x[:-1], "entries, but it holds"),
        ("entries", changed(1, np.nan), "not finite"),
        ("entries", changed(1, 99), "not Hermitian"),
        ("entries", lambda x: x + 1j, "complex"),
        ("atom_pairs", changed((0, 3), 4), "4 atoms"),
        ("atom_pairs", lambda x: x[:, [0, 1, 2, 4, 3]], "where the basis gives"),
        ("atom_pairs", lambda x: x * [0, 0, 0, 1, 1], "two blocks"),
        ("atom_pairs", lambda x: x + np.array([7, 0, 0, 0, 0]), "no block of its own"),
        ("chunk_boundaries", changed(1, 0), "does not agree"),
    ],
)
def test_an_inconsistent_file_is_named(name, change, message, tmp_path):
    write_present(tmp_path, Plain.drawn(crystal()))
    with h5py.File(tmp_path / "hamiltonian.h5", "r+") as file:
        table = change(file.pop(name)[()])
        file[name] = table
    with pytest.raises(ValueError, match=f"hamiltonian.h5 .*{message}"):
        matrices.read(tmp_path)


@pytest.mark.parametrize("name", ["POSCAR", "element.dat", "lat.dat", "site_positions.dat"])
def test_a_text_that_is_cut_within_its_last_number_is_named(name, tmp_path):
    (write_present if name == "POSCAR" else write_older)(tmp_path, Plain.drawn(crystal()))
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes().rstrip()[:-6])
    with pytest.raises(ValueError, match=f"{name} .*cut short"):
        matrices.read(tmp_path)


@pytest.mark.parametrize("energy", [None, 0.0, -4.2])
def test_a_fermi_energy_comes_back_as_it_was_given(energy, tmp_path):
    matrices.write(tmp_path, matrices.Hamiltonian(Plain.drawn(crystal("H")).hamiltonian().H, None, energy))
    assert matrices.read(tmp_path).fermi_energy == energy


def test_a_file_given_for_a_folder_or_the_reverse_is_told_the_right_call(tmp_path):
    write_present(tmp_path, Plain.drawn(crystal("H")))
    with pytest.raises(ValueError, match="Pass its folder"):
        matrices.read(tmp_path / "hamiltonian.h5")
    with pytest.raises(ValueError, match="use read"):
        matrices.read_matrix(tmp_path)
    with pytest.raises(TypeError, match="but got a BlockMatrix"):
        matrices.write(tmp_path / "again", matrices.read(tmp_path).H)
