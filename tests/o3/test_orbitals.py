"""Orbital blocks, and the other layers of a Hamiltonian network beyond their cases in the catalogue."""

import pytest
import torch
from e3nn.o3 import spherical_harmonics

import equifuse
from equifuse import o3
from references import on_e3nn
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
    ours, theirs = (home.OrbitalHead("2x0e+1o+2e", [[1, 0], [0]], onsite=True) for home in (o3, on_e3nn))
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


def test_reverse_edges_with_shifts_too_large_for_one_integer_key():
    shifts = torch.randint(-(10**9), 10**9, (6, 3))
    edges = torch.randint(10**9, (2, 6))
    found = o3.reverse_edges(torch.cat([edges, edges.flip(0)], 1), torch.cat([shifts, -shifts]))
    assert found.tolist() == [*range(6, 12), *range(6)]


def test_assembling_adds_periodic_images_and_has_a_gradient():
    orbitals, edges = o3.Orbitals(["s", "sp"]), torch.tensor([[0, 0, 0], [0, 0, 0]])
    blocks = torch.tensor([5.0, -1, -1])[:, None, None].repeat(1, 4, 4).requires_grad_()
    matrix = orbitals.assemble(None, blocks, torch.tensor([0]), edges)
    assert matrix.tolist() == [[3]]
    assert torch.autograd.grad(matrix.sum(), blocks)[0].nonzero().tolist() == [[i, 0, 0] for i in range(3)]


def real_harmonics(x, y, z):
    """The textbook's, by degree and m, each with a mean square of 1 on the unit sphere."""
    p = {-1: y, 0: z, 1: x}
    d = {-2: 2 * x * y, -1: 2 * y * z, 0: (3 * z**2 - 1) / 3**0.5, 1: 2 * x * z, 2: x**2 - y**2}
    f = {-3: y * (3 * x**2 - y**2), -2: 24**0.5 * x * y * z, -1: 0.6**0.5 * y * (5 * z**2 - 1)}
    f |= {0: 0.4**0.5 * z * (5 * z**2 - 3), 1: 0.6**0.5 * x * (5 * z**2 - 1), 2: 6**0.5 * z * (x**2 - y**2)}
    f |= {3: x * (x**2 - 3 * y**2)}
    return [{m: size**0.5 * value for m, value in shell.items()} for size, shell in [(3, p), (15 / 4, d), (35 / 8, f)]]


@pytest.mark.parametrize(
    ("convention", "orders"),
    [
        ("deeph", [range(-1, 2), range(-2, 3), range(-3, 4)]),
        ("openmx", [[1, -1, 0], [0, 2, -2, 1, -1], [0, 1, -1, 2, -2, 3, -3]]),
    ],
)
def test_a_conventions_orbitals_are_its_polynomials(convention, orders):
    """PySCF's and SIESTA's are checked against those codes' own orbitals, in tests/matrices."""
    direction = torch.nn.functional.normalize(torch.randn(3), dim=0)
    shells = real_harmonics(*direction.tolist())
    theirs = torch.tensor([1] + [shell[m] for shell, order in zip(shells, orders, strict=True) for m in order])
    ours = spherical_harmonics([0, 1, 2, 3], direction, True, "component")
    assert_close(o3.Orbitals(["spdf"]).convert(theirs.outer(theirs), convention), ours.outer(ours))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: o3.Orbitals(["2s1x"]), "counts and letters"),
        (lambda: o3.Orbitals(["1s 2s 2p"]), r"principal quantum numbers.*\[0, 0, 1\]"),
        (lambda: o3.Orbitals(["1s2s2p"]), "principal quantum numbers"),
        (lambda: o3.Orbitals(["3s 3p 3d"]), "principal quantum numbers"),
        (lambda: o3.Orbitals(["s"]).split(torch.ones(1, 1), SPECIES[1:2], 0 * EDGES[:, :2]), "periodic images"),
        (lambda: o3.Orbitals(["s"]).convert(torch.ones(1, 1), "vasp"), "conventions of orbitals are e3nn, deeph"),
        (lambda: o3.Orbitals(["g"]).convert(torch.ones(9, 9), "openmx"), "up to f shells"),
        (lambda: o3.reverse_edges(EDGES, torch.full((12, 3), 2.7)), "not integers"),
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
    ours, theirs = (home.FactoredTensorProduct(*layouts) for home in (o3, on_e3nn))
    theirs.load_state_dict(ours.state_dict())
    x, y = rows(layouts[0]), rows(layouts[1])
    assert_close(ours(x, y), theirs(x, y))
    assert ours.weight1.numel() + ours.weight2.numel() < theirs.product.weight_numel
