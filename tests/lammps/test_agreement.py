"""Every kind of model gives the calculator's numbers, on one, two and four ranks."""

import numpy as np
import pytest
from ase.build import bulk
from ase.neighborlist import neighbor_list

import equifuse
from tests.dynamics import hosts
from tests.dynamics.potentials import ELEMENTS, Charged, Gated, Pairwise, built, rattled

RANKS = [1, 2, 4]
# Fresh weights hold no crystal together, so the atoms are carried along: across the cell and from rank to rank.
CARRY = "fix carry all move linear 500 200 -300\n"


# Each family's fullest model. The plainer ones run only with --exhaustive.
PLAINER = ["mace", "mace-heads", "mace-attention", "sevenn", "nequip", "allegro", "allegro-splines"]
MODELS = [
    pytest.param(*case.values, marks=[*case.marks, pytest.mark.exhaustive]) if case.values[0] in PLAINER else case
    for case in hosts.cases(*hosts.BUILDERS)
]


@pytest.mark.parametrize("name", MODELS)
def test_other_libraries_models(run, compiled, name):
    atoms = rattled(repeat=(2, 2, 1))
    model = compiled(hosts.model(name), structure=atoms, head=hosts.head_of(name))
    for ranks in RANKS:
        run(run.start(atoms) + model.style() + CARRY, "run 5", ranks).check(model.calculator)
    if name == "fairchem-experts":
        assert "composition" in run.error(run.start(atoms[1:]) + model.style() + "run 0", ranks=2)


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


class Reversed(Pairwise):
    def trace(self, species, vectors, edges, reverse):
        radii = equifuse.Scalars.of(species.choose(equifuse.parameter(self, "radii")))
        x = edges.source.gather(radii) * equifuse.trace(self.envelope, vectors.norms())
        return edges.target.sum(x * x * reverse.gather(x))


def test_a_model_that_reads_reverse_edges_runs_on_one_rank(run, own):
    model = own(Reversed)
    for atoms in (two_atoms(), rattled(repeat=2)):
        run(run.start(atoms) + model.style() + CARRY, "run 3", threads=2).check(model.calculator)
    assert "one MPI rank only: it reads" in run.error(run.start(atoms) + model.style() + "run 0", ranks=2)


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
