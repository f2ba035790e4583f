"""Orbital blocks, and the other layers of a Hamiltonian network beyond their cases in the catalogue."""

import pytest
import torch

import equifuse
from equifuse import o3
from tests.o3 import hamiltonian_references as references
from tests.o3.support import rows
from tests.suite.support import assert_close

SHELLS = [[1, 0, 2, 0], [0], [1, 1]]
SPECIES = torch.tensor([2, 0, 1, 0])
EDGES = (~torch.eye(4, dtype=torch.bool)).nonzero().T


def test_shells_are_padded_to_one_block():
    orbitals = o3.Orbitals(["2s 1p d", [1, 1]])
    assert (orbitals.shells, orbitals.dim, str(orbitals.shell_irreps)) == ((0, 0, 1, 1, 2), 13, "2x0e+2x1o+1x2e")
    assert orbitals.irreps.dim == 169


def test_irreps_and_blocks_are_orthogonal_inverses():
    orbitals, x = o3.Orbitals(SHELLS), torch.randn(3, 169)
    assert_close(orbitals.to_irreps(orbitals.to_blocks(x)), x)
    assert_close(orbitals.to_blocks(x).square().sum(), x.square().sum())
    scalar, *others = o3.Orbitals(["p"]).to_irreps(torch.eye(3)).tolist()
    assert (scalar, others) == (pytest.approx(3**0.5), pytest.approx([0] * 8))


def test_a_matrix_is_split_and_assembled_in_each_species_own_order():
    orbitals, matrix = o3.Orbitals(SHELLS), torch.randn(27, 27)
    onsite, offsite = orbitals.split(matrix, SPECIES, EDGES)
    assert torch.equal(orbitals.assemble(onsite, offsite, SPECIES, EDGES), matrix)
    assert torch.equal(onsite[1, 2:5, 0], matrix[6:9, 9])  # The second atom lists its p shell before its first s.
    assert torch.equal(offsite[0, 5:8, 1], matrix[3:6, 15])


def test_the_assembled_matrix_is_exactly_hermitian_and_fills_its_blocks():
    orbitals, irreps = o3.Orbitals(SHELLS), "0e+1o+1e+2o+2e+3o+3e+4e"
    on_nodes, on_edges = o3.OrbitalHead(irreps, orbitals, onsite=True), o3.OrbitalHead(irreps, orbitals)
    with equifuse.backend("torch"):
        blocks = on_nodes(rows(irreps, 4), SPECIES), on_edges(rows(irreps, 12), SPECIES, EDGES, o3.reverse_edges(EDGES))
    matrix = orbitals.assemble(*blocks, SPECIES, EDGES)
    assert torch.equal(matrix, matrix.T)
    assert matrix.all()
    assert_close(orbitals.split(matrix, SPECIES, EDGES), blocks, 0)


def test_blocks_on_atoms_equal_the_equation_on_e3nn():
    ours, theirs = (home.OrbitalHead("2x0e+1o+2e", [[1, 0], [0]], onsite=True) for home in (o3, references))
    ours.bias.data.normal_()
    theirs.load_state_dict(ours.state_dict())
    x, species = torch.randn(3, 10), torch.tensor([1, 0, 0])
    assert_close(ours(x, species), theirs(x, species))


def test_reverse_edges_of_a_crystal():
    edges, shifts = torch.tensor([[0, 0, 1, 0, 0], [0, 1, 0, 0, 0]]), torch.zeros(5, 3)
    shifts[:, 0] = torch.tensor([1, 2, -2, 0, -1])
    assert o3.reverse_edges(edges, shifts).tolist() == [4, 2, 1, 3, 0]
    assert o3.reverse_edges(edges[:, :0]).tolist() == []
    with pytest.raises(ValueError, match="pass shifts"):
        o3.reverse_edges(edges)
    with pytest.raises(ValueError, match="edge 1 has no reverse"):
        o3.reverse_edges(edges[:, [0, 1, 4]], shifts[[0, 1, 4]])


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: o3.Orbitals(["2s1x"]), "counts and letters"),
        (lambda: o3.Orbitals([[]]), "at least one"),
        (lambda: o3.Orbitals(["s"]).to_blocks(torch.ones(2)), "end in the shape"),
        (lambda: o3.OrbitalHead("0e+1o+2e", ["sp"]), "hold 1e"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


def test_a_factored_product_of_many_copies_equals_the_weights_multiplied_out():
    layouts = "2x1o+3x0e", "2x0e+0x1e+3x1o", "2x0e+1x1e+4x1o"
    ours, theirs = (home.FactoredTensorProduct(*layouts) for home in (o3, references))
    theirs.load_state_dict(ours.state_dict())
    x, y = rows(layouts[0]), rows(layouts[1])
    assert_close(ours(x, y), theirs(x, y))
    assert ours.weight1.numel() + ours.weight2.numel() < theirs.product.weight_numel
