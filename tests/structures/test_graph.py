import pickle

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, molecule
from ase.calculators.lj import LennardJones
from ase.calculators.singlepoint import SinglePointCalculator
from ase.neighborlist import neighbor_list
from torch.utils.data import DataLoader

from equifuse import Graph


def drawn(seed):
    """A skewed cell that is periodic along some axes, with atoms inside and outside it."""
    random = np.random.default_rng(seed)
    cell = np.diag(random.uniform(2, 6, 3)) + random.normal(0, 0.4, (3, 3))
    numbers, pbc = random.choice([1, 8], 1 + seed % 6), random.random(3) < 0.7
    return Atoms(numbers, scaled_positions=random.uniform(-1, 2, (len(numbers), 3)), cell=cell, pbc=pbc)


def assert_reversed(graph):
    assert torch.equal(graph.edges[:, graph.reverse], graph.edges.flip(0))
    assert torch.equal(graph.shifts[graph.reverse], -graph.shifts)
    assert torch.equal(graph.vectors[graph.reverse], -graph.vectors)


@pytest.mark.parametrize("onsite", [False, True])
@pytest.mark.parametrize(
    ("cutoff", "pairs"),
    [
        (3.5, 3.5),
        ({"H": 1.0, 8: 2.5}, {(1, 1): 2.0, (1, 8): 3.5, (8, 8): 5.0}),
        ({("H", "H"): 4.0, ("O", "H"): 2.0, ("O", "O"): 3.0}, {(1, 1): 4.0, (1, 8): 2.0, (8, 8): 3.0}),
    ],
)
def test_the_edges_are_those_that_ase_finds(cutoff, pairs, onsite):
    for seed in range(18):
        atoms = drawn(seed)
        graph = Graph.of(atoms, ["O", "H"], cutoff, onsite=onsite, dtype=torch.float64)
        found = neighbor_list("ijSD", atoms, pairs, self_interaction=onsite)
        expected = {(i, j, *shift): vector for i, j, shift, vector in zip(*found, strict=True)}
        names = [tuple(row) for row in torch.cat([graph.edges.T, graph.shifts], 1).tolist()]
        assert sorted(names) == sorted(expected)
        np.testing.assert_allclose(graph.vectors, np.reshape([expected[name] for name in names], (-1, 3)), atol=1e-12)
        assert graph.species.tolist() == [int(number == 1) for number in atoms.numbers]
        assert (graph.edges[0].diff() >= 0).all()
        assert_reversed(graph)


def test_a_batch_holds_each_structure_as_it_is_alone():
    structures = [drawn(3), Atoms("H"), Atoms(), molecule("H2O"), drawn(4)]
    alone = [Graph.of(atoms, ["H", "O"], 3.0) for atoms in structures]
    loaded = next(iter(DataLoader([Graph.join(alone[:2]), *alone[2:]], 4, collate_fn=Graph.join)))
    for graph in [Graph.of(structures, [1, 8], 3.0), pickle.loads(pickle.dumps(loaded))]:
        assert len(graph) == 5
        assert_reversed(graph)
        torch.testing.assert_close(graph.vectors_at(graph.positions), graph.vectors)
        for k, atoms in enumerate(structures):
            assert graph.atoms(k) == atoms
            assert torch.equal(graph.vectors[graph.batch[graph.edges[1]] == k], alone[k].vectors)


def test_gradients_in_the_positions_and_the_strain_are_forces_and_stress():
    structures = [bulk("Ar", "fcc", 1.6) * (2, 1, 1), bulk("Ar", "bcc", 1.3, cubic=True)]
    for atoms in structures:
        atoms.rattle(0.05)
        atoms.calc = LennardJones(rc=3.0)
    graph = Graph.of(structures, ["Ar"], 3.0).to(torch.float64)
    positions, strain = graph.positions.clone().requires_grad_(), torch.zeros(2, 3, 3).double().requires_grad_()
    lengths = graph.vectors_at(positions, strain).norm(dim=1)
    slopes, virials = torch.autograd.grad(2 * (lengths**-12 - lengths**-6).sum(), [positions, strain])
    np.testing.assert_allclose(-slopes, np.concatenate([atoms.get_forces() for atoms in structures]), atol=1e-9)
    for atoms, virial in zip(structures, virials, strict=True):
        np.testing.assert_allclose(virial / atoms.get_volume(), atoms.get_stress(voigt=False), atol=1e-9)


def test_float32_vectors_lose_nothing_far_from_the_origin():
    atoms = molecule("H2O")
    near = Graph.of(atoms, [1, 8], 2.0, dtype=torch.float32)
    atoms.translate([1e5, 0, 1e5])
    far = Graph.of(atoms, [1, 8], 2.0, dtype=torch.float64).to("cpu", torch.float32)
    assert far.positions.dtype == torch.float64
    torch.testing.assert_close(far.vectors, near.vectors, atol=2e-7, rtol=0)


def test_a_wire_in_wide_vacuum_has_its_two_neighbours():
    graph = Graph.of(Atoms("Cu", cell=[2500, 2500, 2.5], pbc=True), ["Cu"], 3.0)
    assert sorted(graph.vectors.tolist()) == [[0, 0, -2.5], [0, 0, 2.5]]


def test_values_come_from_info_arrays_and_results():
    ion, water = Atoms("O", info={"charge": -2}), molecule("H2O")
    ion.calc = SinglePointCalculator(ion, energy=-2000.000001, forces=np.zeros((1, 3)))
    water.info["energy"], water.arrays["forces"] = 1, np.ones((3, 3))
    graph = Graph.of([ion, water], [1, 8], 2.0, info={"charge": 0, "energy": None}, arrays=["forces"]).to(torch.float32)
    assert graph.info["charge"].tolist() == [-2, 0]
    assert graph.info["energy"].tolist() == [-2000.000001, 1]
    assert graph.arrays["forces"].sum(1).tolist() == [0, 3, 3, 3]
    ion.translate([1, 0, 0])
    with pytest.raises(KeyError, match=r"O has no 'energy'.*other positions"):
        Graph.of(ion, [8], 2.0, info=["energy"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda water: Graph.of(water, ["H"], 2.0), r"holds \['O'\]"),
        (lambda water: Graph.of(water, "HO", 2.0), "a list such as"),
        (lambda water: Graph.of(water, ["H", "O", 1], 2.0), "each named once"),
        (lambda water: Graph.of(water, ["H", "Oo"], 2.0), "'Oo'"),
        (lambda water: Graph.of(water, [1, 8], 0), "positive"),
        (lambda water: Graph.of(water, [1, 8], {"H": 1.0}), r"no radius for \['O'\]"),
        (lambda water: Graph.of(water, [1, 8], {(1, 1): 1.0, (8, 8): 1.0}), "no distance for the pair"),
        (lambda water: Graph.of(water, [1, 8], {(1, 8): 1.0, (8, 1): 2.0}), "share a cutoff"),
        (lambda water: Graph.of([water, Atoms("H", info={"s": [1]})], [1, 8], 2.0, info={"s": 0}), "'s' needs one"),
        (lambda water: Graph.of([], [1, 8], 2.0), "at least one"),
        (lambda water: Graph.of(["water.xyz"], [1, 8], 2.0), "got a str"),
        (lambda water: Graph.of(Atoms("H2", [[0, 0, 0], [0, 0, np.nan]]), [1], 2.0), "finite"),
        (lambda water: Graph.join([Graph.of(water, [1, 8], 2.0), Graph.of(water, [8, 1], 2.0)]), "species alike"),
    ],
)
def test_wrong_input_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(molecule("H2O"))
