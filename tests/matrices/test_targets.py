"""From a DFT code's blocks to a loss, and from predictions back to a matrix."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.utils.data import DataLoader

import equifuse
from equifuse import Graph, o3
from equifuse.matrices import BlockMatrix, Hamiltonian, Targets, write
from tests.matrices.support import BASIS, KPOINTS, Plain, crystal

ELEMENTS, RADII = ["H", "Mo", "S"], {"H": 1.0, "Mo": 2.4, "S": 1.7}


def data(spin=False):
    """The second structure lacks d shells and the third p shells, so their own blocks are smaller."""
    plains = [Plain.drawn(crystal(symbols, i), spin) for i, symbols in enumerate(["SMoSH", "HS", "H"])]
    return plains, [x.hamiltonian().H for x in plains], o3.Orbitals([BASIS[x] for x in ELEMENTS], spin=spin)


@pytest.mark.parametrize(("spin", "onsite"), [(False, False), (True, True)])
def test_each_edge_of_a_batch_gets_its_block(spin, onsite):
    plains, given, orbitals = data(spin)
    graph = Graph.of([x.atoms for x in plains], ELEMENTS, RADII, onsite=onsite)
    targets, starts, used, absent = Targets.of(given, graph, orbitals), [0, 4, 6], set(), 0
    keys = torch.cat([graph.shifts, graph.edges.T], 1).tolist() + [[0, 0, 0, i, i] for i in range(7)]
    blocks, masks = torch.cat([targets.on_edges, targets.on_atoms]), torch.cat([targets.edge_mask, targets.atom_mask])
    for (*cell, i, j), block, mask in zip(keys, blocks.numpy(), masks.numpy(), strict=True):
        structure = int(graph.batch[i])
        key = (*cell, i - starts[structure], j - starts[structure])
        own = np.ix_(*[orbitals.rows(int(graph.species[atom])) for atom in (i, j)])
        assert_allclose(block[own], plains[structure].H.get(key, 0))
        assert mask[own].all()
        assert mask.sum() == block[own].size
        assert not block[~mask].any()
        used.add((structure, key))
        absent += key not in plains[structure].H
    beyond = [abs(x).max() for i, plain in enumerate(plains) for key, x in plain.H.items() if (i, key) not in used]
    assert absent
    assert targets.left_out == max(beyond)

    alone = [Targets.of(x, Graph.of(x.atoms, ELEMENTS, RADII, onsite=onsite), orbitals) for x in given]
    joined = next(iter(DataLoader(alone, 3, collate_fn=Targets.join)))
    assert not joined.errors(targets.on_atoms, targets.on_edges).any()
    assert joined.to(torch.float32).on_edges.dtype == (torch.complex64 if spin else torch.float32)
    errors = targets.errors(targets.on_atoms + 1, targets.on_edges + 1)
    assert errors.shape == (masks.sum(),)


@pytest.mark.parametrize(("spin", "onsite"), [(False, True), (True, False)])
def test_perfect_predictions_give_the_matrix_back(spin, onsite):
    plains, given, orbitals = data(spin)
    graph = Graph.of([x.atoms for x in plains], ELEMENTS, 4.2, onsite=onsite)
    targets = Targets.of(given, graph, orbitals)
    as_a_head_gives = torch.view_as_real if spin else torch.clone
    predicted = None if onsite else as_a_head_gives(targets.on_atoms), as_a_head_gives(targets.on_edges)
    assert targets.left_out == 0
    for i, plain in enumerate(plains):
        matrix = BlockMatrix.of(graph, orbitals, *predicted, structure=i)
        assert_allclose(matrix.at(KPOINTS[2]).toarray(), plain.at(KPOINTS[2])[0], atol=1e-12)


def test_fitted_heads_start_at_the_size_of_the_data_and_are_saved():
    _, given, orbitals = data()
    graph = Graph.of([x.atoms for x in given], ELEMENTS, 4.0)
    targets = Targets.of(given, graph, orbitals)

    def heads():
        return nn.ModuleList(o3.OrbitalHead(orbitals.irreps, orbitals, onsite=onsite) for onsite in (True, False))

    targets.fit_heads(fitted := heads())
    (loaded := heads()).load_state_dict(fitted.state_dict())
    with equifuse.backend("torch"):
        own = loaded[0](torch.zeros(7, 100), graph.species)
    hydrogens = graph.species == 0
    assert_allclose(own[hydrogens, 0, 0].detach(), targets.on_atoms[hydrogens, 0, 0].mean())
    between = targets.on_edges[hydrogens[graph.edges].all(0), 0, 0]
    assert_allclose(loaded[1].scale[0, 0], between.square().mean().sqrt())
    with pytest.raises(ValueError, match="several matrices"):
        targets.fit_heads(fitted + loaded)


def test_wrong_input_is_refused():
    _, (matrix, *_), orbitals = data()
    graph, moved = Graph.of(matrix.atoms, ELEMENTS, 3.0), matrix.atoms.copy()
    moved.wrap()
    targets = Targets.of(matrix, graph, orbitals)
    for attempt, message in [
        (lambda: Targets.of(matrix, Graph.of(moved, ELEMENTS, 3.0), orbitals), "other atoms, positions or cell"),
        (lambda: Targets.of([matrix] * 2, graph, orbitals), "1 structures, but got 2"),
        (lambda: Targets.of(matrix, graph, ["s", "2s1p1d", "2s1p"]), r"shells \(1, 0\) on S"),
        (lambda: Targets.of(matrix, graph, ["s", "s"]), "each of the elements"),
        (lambda: Targets.of(matrix, graph, data(True)[2]), "spin=False"),
        (lambda: targets.errors(None, targets.on_edges[:1]), "on_edges needs the shape"),
        (lambda: BlockMatrix.of(graph, orbitals, None, targets.on_edges), "own blocks are missing"),
        (lambda: BlockMatrix.of(graph, orbitals, targets.on_atoms, targets.on_edges[1:]), "blocks in on_edges"),
        (lambda: BlockMatrix.of(Graph.join([graph] * 2), orbitals, None, targets.on_edges), "one structure"),
    ]:
        with pytest.raises(ValueError, match=message):
            attempt()


def test_a_basis_by_symbol_is_put_in_the_order_of_the_graphs_elements():
    plains, given, orbitals = data()
    graph = Graph.of(plains[0].atoms, ELEMENTS, RADII)
    assert list(given[0].basis) != ELEMENTS
    targets = Targets.of(given[0], graph, given[0].basis)
    assert targets.orbitals == orbitals
    assert BlockMatrix.of(graph, BASIS, targets.on_atoms, targets.on_edges).orbitals == orbitals
    with pytest.raises(ValueError, match=r"no shells for \['Mo'\]"):
        Targets.of(given[0], graph, given[1].basis)
    with pytest.raises(TypeError, match="but got a Atoms"):
        Targets.of(given[0], plains[0].atoms, BASIS)


@pytest.mark.parametrize("move", [lambda atoms: atoms.wrap(), lambda atoms: atoms.rotate(30, "z", rotate_cell=True)])
def test_atoms_that_were_moved_away_from_their_blocks_are_refused(move, tmp_path):
    dft = Plain.drawn(crystal()).hamiltonian()
    move(dft.atoms)
    for use in (
        lambda: Targets.of(dft.H, Graph.of(dft.atoms, ELEMENTS, RADII), BASIS),
        lambda: dft.H.within(3.0),
        lambda: Hamiltonian(dft.H, dft.S),
        lambda: write(tmp_path, dft),
    ):
        with pytest.raises(ValueError, match="changed in place"):
            use()
