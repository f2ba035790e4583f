"""Every kind of model gives the calculator's numbers, on one, two and four ranks."""

import numpy as np
import pytest
from ase.build import bulk

from tests.dynamics import hosts
from tests.dynamics.potentials import Charged, Gated, Pairwise, rattled

RANKS = [1, 2, 4]
# Fresh weights hold no crystal together, so the atoms are carried along: across the cell and from rank to rank.
CARRY = "fix carry all move linear 500 200 -300\n"


@pytest.mark.parametrize("name", hosts.cases(*hosts.BUILDERS))
def test_other_libraries_models(run, compiled, name):
    atoms = rattled(repeat=(2, 2, 1))
    model = compiled(hosts.model(name), structure=atoms, head=hosts.head_of(name))
    for ranks in RANKS:
        run(run.start(atoms) + model.style() + CARRY, "run 5", ranks).check(model.calculator)


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("kind", [Gated, Charged, Pairwise])
def test_a_users_potential(run, own, kind, ranks):
    run(run.start(rattled(repeat=(3, 2, 1))) + own(kind).style() + CARRY, "run 12", ranks).check(own(kind).calculator)


@pytest.mark.parametrize(("ranks", "threads"), [(1, 3), (2, 2), (4, 1)])
def test_float32_and_threads(run, own, ranks, threads):
    model = own(Gated, "float32")
    state = run(run.start(rattled(repeat=4)) + model.style() + CARRY, "run 2", ranks, threads=threads)
    state.check(model.calculator, tolerance=2e-5)


def with_vacuum():
    atoms = rattled()
    atoms.set_cell([60.0, *atoms.cell.lengths()[1:]])
    return atoms


def cluster():
    atoms = rattled(repeat=2)
    atoms.set_cell([20, 20, 20])
    atoms.center()
    atoms.pbc = False
    return atoms


def two_atoms():
    """Each rank's domain is far thinner than the cutoff, and an atom is its own neighbour."""
    atoms = bulk("MgO", "rocksalt", a=4.4)
    atoms.rattle(0.1, seed=0)
    return atoms


@pytest.mark.parametrize("structure", [with_vacuum, cluster, two_atoms])
def test_empty_ranks_open_boundaries_and_tiny_cells(run, own, structure):
    model = own(Charged)
    run(run.start(structure()) + model.style() + CARRY, "run 6", ranks=4).check(model.calculator)


def test_a_perfect_crystal(run, own):
    atoms, model = bulk("MgO", "rocksalt", a=4.2, cubic=True).repeat(2), own(Gated)
    state = run(run.start(atoms) + model.style(), ranks=4)
    assert np.abs(state.forces).max() < 1e-10
    np.testing.assert_allclose(state.stress, model.calculator.get_stress(atoms), atol=1e-10)


def test_a_close_pair_on_one_rank_takes_all_ranks_off_the_tables(run, own):
    atoms, model = rattled(repeat=(4, 1, 1)), own(Gated, "float32")
    atoms.positions[1] = atoms.positions[0] + 0.05
    state = run(run.start(atoms) + model.style(), ranks=2)
    state.check(model.calculator, tolerance=1e-4)


def test_info_comes_from_the_script(run, own):
    model, start = own(Charged), run.start(rattled(repeat=(2, 1, 1)))
    state = run(start + model.style("charge -2 heat 0.3"), ranks=2)
    state.check(model.calculator, info={"charge": -2, "temperature": 0.3})
    assert "charge cannot be 3" in run.error(start + model.style("charge 3") + "run 0")
    assert "got 'spin', but the model takes" in run.error(start + model.style("spin 1") + "run 0")


def test_each_atoms_virial_is_half_that_of_its_pairs(run, own):
    from ase.neighborlist import neighbor_list

    from tests.dynamics.potentials import ELEMENTS, built

    state = run(run.start(rattled(repeat=(2, 2, 1))) + own(Pairwise).style(), ranks=4)
    species = np.array([ELEMENTS.index(symbol) for symbol in state.atoms.symbols])
    i, j, r, vectors = neighbor_list("ijdD", state.atoms, 4.0)
    formula, h = built(Pairwise).formula, 1e-6
    slopes = (formula(species[i], species[j], r + h) - formula(species[i], species[j], r - h)) / (2 * h)
    halves = (slopes / r / 2)[:, None] * vectors[:, [0, 1, 2, 1, 0, 0]] * vectors[:, [0, 1, 2, 2, 2, 1]]
    expected = np.zeros_like(state.virials)
    np.add.at(expected, i, halves)
    np.add.at(expected, j, halves)
    np.testing.assert_allclose(state.virials, expected, atol=1e-6)
