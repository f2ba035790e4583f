"""Sparse matrices, bands and levels, against the definitions."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from ase.build import bulk, graphene, molecule
from numpy.testing import assert_allclose

from equifuse import Graph, matrices
from equifuse.matrices import dissection, sparse
from tests.matrices.support import KPOINTS, Plain, crystal


@pytest.mark.parametrize("chunk", [1, 2**18])
@pytest.mark.parametrize(("symbols", "spin"), [("SMoSH", False), ("SMoSH", True), ("H3", False), ("S", True)])
def test_matrices_and_bands_at_any_k(symbols, spin, chunk, monkeypatch):
    monkeypatch.setattr(sparse, "_CHUNK", chunk)
    plain = Plain.drawn(crystal(symbols), spin)
    hamiltonian = plain.hamiltonian()
    for k in KPOINTS:
        assert_allclose([x.toarray() for x in hamiltonian.at(k)], plain.at(k), atol=1e-12)
    assert_allclose(hamiltonian.bands(KPOINTS), plain.bands(KPOINTS), atol=1e-10)
    assert hamiltonian.bands(KPOINTS[2]).shape == (hamiltonian.size,)
    for (*cell, first, second), block in list(plain.H.items())[::9]:
        assert_allclose(hamiltonian.H.block(first, second, cell), block)
    assert not hamiltonian.H.block(0, 0, (9, 0, 0)).any()


def test_float32_blocks_give_single_precision_and_real_matrices_where_they_can():
    matrix = Plain.drawn(crystal()).hamiltonian().H
    matrix = replace(matrix, blocks=matrix.blocks.float())
    assert [matrix.at(k).dtype for k in KPOINTS] == [np.float32, np.float32, np.complex64]


def hopping(atoms, cutoff, onsite, between):
    """One s orbital on each atom, with one value for its own block and another for those to its neighbours."""
    graph = Graph.of(atoms, set(atoms.numbers), cutoff)
    blocks = [torch.full((len(rows), 1, 1), x) for rows, x in ((graph.species, onsite), (graph.vectors, between))]
    return matrices.BlockMatrix.of(graph, ["s"], *blocks)


@pytest.mark.parametrize(("energy", "k"), [(0.0, [0, 0, 0]), (2.7, [0, 0, 0]), (-8.2, [0.3, 0.1, 0])])
def test_levels_of_graphene_with_every_degenerate_one(energy, k, monkeypatch):
    """0 and 2.7 eV are levels, and 0 is also one of most parts of the sheet."""
    monkeypatch.setattr(dissection, "_LEAF", 25)
    sheet = matrices.Hamiltonian(hopping(graphene(vacuum=5) * (18, 18, 1), 1.6, 0.0, -2.7), None)
    a, b = np.exp(2j * np.pi * (np.indices((18, 18)).reshape(2, -1).T + k[:2]) / 18).T
    exact = np.concatenate([sign * 2.7 * abs(1 + a + b.conj()) for sign in (1, -1)])
    assert_allclose(np.sort(abs(sheet.levels(energy, 16, k) - energy)), np.sort(abs(exact - energy))[:16], atol=1e-8)


@pytest.mark.parametrize(
    ("pbc", "spin", "k"),
    [pytest.param(True, False, KPOINTS[2], marks=pytest.mark.exhaustive), (False, True, KPOINTS[0])],
)
def test_states_with_an_overlap_are_those_of_the_dense_matrix(pbc, spin, k, monkeypatch):
    monkeypatch.setattr(dissection, "_LEAF", 60)
    atoms = crystal() * ((8, 2, 2) if pbc else (8, 2, 1))
    atoms.pbc = pbc
    atoms.positions[-4:] += 0 if pbc else 50  # A part that touches no other.
    plain = Plain.drawn(atoms, spin, cutoff=2.8)
    (levels, states), (exact,) = plain.hamiltonian().states(0.3, 5, k), plain.bands([k])
    hamiltonian, overlap = plain.at(k)
    assert len(overlap) > 600
    assert_allclose(levels, np.sort(exact[np.argsort(abs(exact - 0.3))[:5]]), atol=1e-9)
    assert_allclose(hamiltonian @ states, overlap @ states * levels, atol=1e-5)
    assert_allclose(states.conj().T @ overlap @ states, np.eye(5), atol=1e-9)


def test_a_molecules_levels_are_huckels():
    ring = matrices.Hamiltonian(hopping(molecule("C6H6")[:6], 1.6, 0.0, -1.0), None)
    assert_allclose(ring.bands(), [-2, -1, -1, 1, 1, 2], atol=1e-12)
    assert_allclose(ring.levels(0.8, 3), [1, 1, 2])


def test_wrong_input_is_refused():
    one, other = (Plain.drawn(crystal(seed=seed)).hamiltonian() for seed in (0, 1))
    with pytest.raises(ValueError, match="same atoms"):
        matrices.Hamiltonian(one.H, other.S)
    reordered = type(one.S.orbitals)([sorted(own) for own in one.S.orbitals.species])
    with pytest.raises(ValueError, match="same shells in the same order"):
        matrices.Hamiltonian(one.H, replace(one.S, orbitals=reordered))
    with pytest.raises(ValueError, match="three fractions"):
        one.bands([[0, 0]])
    with pytest.raises(ValueError, match="There are 19 levels"):
        one.levels(0, 20)
    iron = bulk("Fe")
    with pytest.raises(ValueError, match="not positive definite"):
        matrices.Hamiltonian(hopping(iron, 2.6, 0.0, 1.0), hopping(iron, 2.6, 1.0, -0.2)).bands()


def test_bands_take_a_path_and_a_block_names_a_wrong_atom():
    plain = Plain.drawn(bulk("Mo"))
    path, hamiltonian = plain.atoms.cell.bandpath("GH", npoints=3), plain.hamiltonian()
    assert_allclose(hamiltonian.bands(path), plain.bands(path.kpts), atol=1e-10)
    with pytest.raises(IndexError, match="counted from 0, but got 0 and 1"):
        hamiltonian.H.block(0, 1)


@pytest.mark.parametrize("name", ["H", "S"])
@pytest.mark.parametrize(("change", "words"), [(1.0, "is not Hermitian"), (np.nan, "has entries that are not finite")])
def test_a_faulty_matrix_gives_no_levels_and_replaces_no_file(name, change, words, tmp_path):
    sound = Plain.drawn(crystal()).hamiltonian()
    matrices.write(tmp_path, sound)
    matrix = getattr(sound, name)
    blocks = matrix.blocks.clone()
    blocks[matrix.edges[0] < matrix.edges[1], 0, 0] += change
    faulty = replace(sound, **{name: replace(matrix, blocks=blocks)})
    for use in (faulty.bands, lambda: faulty.levels(0, 2), lambda: matrices.write(tmp_path, faulty, overwrite=True)):
        with pytest.raises(ValueError, match=f"{name} {words}"):
            use()
    assert_allclose(matrices.read(tmp_path).bands(), sound.bands(), atol=1e-10)
