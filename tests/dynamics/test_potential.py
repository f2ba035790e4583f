"""Energies against a sum written in NumPy; forces and stress against differences of energies."""

import io

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import molecule
from ase.neighborlist import neighbor_list

import equifuse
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
