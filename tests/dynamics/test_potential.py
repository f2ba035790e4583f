"""Energies against a sum written in NumPy; forces and stress against differences of energies."""

import io

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import molecule
from ase.neighborlist import neighbor_list

import equifuse
from equifuse.dynamics.freezing.cutoff import check_cutoff
from tests.dynamics.potentials import CONSTANTS, ELEMENTS, Charged, Gated, Pairwise, built, rattled


@pytest.fixture(autouse=True)
def no_kernels():
    with equifuse.backend("torch"):
        yield


def energy_of(potential, atoms):
    return potential(potential.graph(atoms)).energy.item()


def test_energies_are_the_sum_over_pairs_plus_the_constants():
    potential, atoms = built(Pairwise), rattled()
    i, j, r = neighbor_list("ijd", atoms, 4.0)
    species = np.array([ELEMENTS.index(symbol) for symbol in atoms.symbols])
    expected = np.bincount(j, potential.formula(species[i], species[j], r)) + [CONSTANTS[x] for x in atoms.symbols]
    np.testing.assert_allclose(potential(potential.graph(atoms)).energies.detach(), expected, rtol=1e-14)


def test_forces_and_stress_are_the_slopes_of_the_energy_of_each_structure_in_a_batch():
    potential, atoms, step = built(Charged), rattled(), 1e-5
    potential.constants.zero_()
    atoms.info = {"charge": -1, "temperature": 0.7}
    batch = potential(potential.graph([molecule("H2O"), Atoms(), atoms]))
    assert batch.energy[2].item() == pytest.approx(energy_of(potential, atoms), rel=1e-12)
    assert not batch.stress[:2].any()

    random = np.random.default_rng(0)
    move, strain = random.normal(size=(8, 3)), random.normal(size=(3, 3))
    moved, strained = [atoms.copy(), atoms.copy()], [atoms.copy(), atoms.copy()]
    for side, sign in enumerate((1, -1)):
        moved[side].positions += sign * step * move
        strained[side].set_cell(atoms.cell @ (np.eye(3) + sign * step * strain), scale_atoms=True)
    slopes = [(energy_of(potential, a) - energy_of(potential, b)) / (2 * step) for a, b in (moved, strained)]
    assert -(batch.forces[3:].detach().numpy() * move).sum() == pytest.approx(slopes[0], rel=1e-6)
    assert (batch.stress[2].detach().numpy() * strain).sum() * atoms.cell.volume == pytest.approx(slopes[1], rel=1e-6)


def test_a_loss_on_forces_and_stress_has_the_right_gradient():
    potential = built(Pairwise)
    graph = potential.graph(rattled())

    def predicted(depths):
        return torch.func.functional_call(potential, {"depths": depths}, (graph,))[2:]

    assert torch.autograd.gradcheck(predicted, potential.depths.detach().requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_forces_need_no_gradient_mode(mode):
    potential = built(Pairwise)
    expected = potential(potential.graph(rattled()))
    with mode():
        found = potential(potential.graph(rattled()))
    torch.testing.assert_close(found, expected)
    assert not any(x.requires_grad for x in found)


def test_the_constants_keep_their_digits_in_float32_and_in_a_state_dict():
    saved, loaded, file = built(Pairwise).float(), Pairwise(), io.BytesIO()
    loaded.constants.zero_()
    torch.save(saved.state_dict(), file)
    file.seek(0)
    loaded.load_state_dict(torch.load(file))
    assert energy_of(loaded, Atoms("Ca")) == CONSTANTS["Ca"]


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({"charge": 3}, "charge must be one of -2, -1, 0, 1, 2, but got 3"),
        ({"charge": 0.5}, "but got 0.5"),
        ({"temperature": "hot"}, "temperature must be one finite number"),
    ],
)
def test_a_wrong_input_of_a_structure_is_named(info, message):
    with pytest.raises(ValueError, match=message):
        built(Charged).graph(Atoms("H", info=info))


def test_a_graph_of_another_model_is_refused():
    with pytest.raises(ValueError, match="graph's elements"):
        built(Gated)(equifuse.Graph.of(Atoms("H"), ["O", "H", "Mg", "Ca"], 4.0))
    with pytest.raises(ValueError, match="lacks the input heat"):
        built(Charged)(equifuse.Graph.of(Atoms("H", info={"charge": 1}), ELEMENTS, 4.0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cutoff": 3.0}, "a cutoff of 3.0 Å"),
        ({"cutoff": dict(zip(ELEMENTS, [1.0, 2.0, 2.0, 2.0], strict=True))}, "several cutoffs"),
        ({"cutoff": 4.0, "onsite": True}, "onsite edges"),
    ],
)
def test_a_graph_with_other_edges_is_refused_alone_and_in_a_batch(options, message):
    potential = Pairwise()
    right, wrong = equifuse.Graph.of(rattled(), ELEMENTS, 4), equifuse.Graph.of(rattled(), ELEMENTS, **options)
    assert potential(right).energy.item() == energy_of(potential, rattled())
    with pytest.raises(ValueError, match=f"within 4.0 Å, but this graph has {message}"):
        potential(wrong)
    with pytest.raises(ValueError, match="but this graph has"):
        potential(equifuse.Graph.join([right, wrong]))


def test_an_atom_that_is_listed_twice_is_refused():
    twice = Atoms("HOO", scaled_positions=[[0.5, 0.5, 0.5], [0, 0, 0], [1, 0, 0]], cell=[3.1, 3, 3], pbc=True)
    with pytest.raises(ValueError, match="Atoms 1 and 2 of structure 1 are at the same place"):
        Pairwise().graph([molecule("H2O"), twice])


def test_weights_for_another_order_of_the_elements_are_refused():
    kind = type("Empty", (equifuse.Potential,), {"trace": Pairwise.trace})
    with pytest.raises(ValueError, match=r"for the elements \['H', 'O'\].*has \['O', 'H'\]"):
        kind(["O", "H"], 3.0).load_state_dict(kind(["H", "O"], 3.0).state_dict())


class Attending(Pairwise):
    def trace(self, species, vectors, edges):
        envelope = equifuse.trace(self.envelope, vectors.norms())
        return edges.target.sum(edges.target.softmax(-vectors.norms(), envelope) * envelope)


def test_a_softmax_with_an_envelope_is_its_formula_and_passes_the_check_of_the_cutoff():
    potential, atoms = built(Attending), rattled()
    j, r = neighbor_list("jd", atoms, 4.0)
    envelope = (1 + np.cos(np.pi * r / 4)) / 2
    expected = np.bincount(j, np.exp(-r) * envelope**2) / np.bincount(j, np.exp(-r) * envelope)
    potential.constants.zero_()
    np.testing.assert_allclose(potential(potential.graph(atoms)).energies.detach(), expected, rtol=1e-12)
    check_cutoff(potential)


def test_a_softmax_does_not_magnify_the_rounding_of_an_envelope_near_its_cutoff():
    potential = Attending()
    potential.envelope = equifuse.o3.PolynomialCutoff(4.0)  # In float32 it scatters around 0 there.
    lengths = np.random.default_rng(0).uniform(3.99, 4, (300, 2))
    graph = potential.graph([Atoms("H3", [[0, 0, 0], [0, 0, a], [0, 0, -b]]) for a, b in lengths])
    rounded = potential(graph).forces
    assert (rounded - potential.double()(graph.to(torch.float64)).forces).abs().max() < 2e-3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda embedding, species: embedding(species), r"symbolic.*equifuse.trace\(child"),
        (equifuse.trace, "has 2 rows, but reads one of 4 species"),
    ],
)
def test_a_wrong_use_of_an_embedding_is_named(call, message):
    class Wrong(Pairwise):
        def trace(self, species, vectors, edges):
            return call(self.embedding, species)

    potential = Wrong()
    potential.embedding = torch.nn.Embedding(2, 1)
    with pytest.raises((TypeError, ValueError), match=message):
        energy_of(potential, molecule("H2"))


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        (lambda self, species, vectors, edges: vectors.norms(), "values on edges"),
        (lambda self, species, vectors, edges: edges.target.sum(vectors), "one scalar for each atom, but gave 1x1o"),
        (lambda self, species, vectors, edges, spin: None, "must take species, vectors, edges"),
        (lambda self, vectors, species, edges: None, "must take species, vectors, edges"),
    ],
)
def test_a_wrong_equation_is_named(equation, message):
    def use():
        potential = type("Wrong", (equifuse.Potential,), {"trace": equation})(["H"], 3.0)
        potential(potential.graph(molecule("H2")))

    with pytest.raises(TypeError, match=message):
        use()
