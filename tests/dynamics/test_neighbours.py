import numpy as np
import pytest
from ase import Atoms
from ase.neighborlist import neighbor_list

from equifuse.dynamics.neighbours import Neighbours


def listed(receivers, senders, vectors):
    rows = np.column_stack([receivers, senders, vectors])
    return rows[np.lexsort(rows.round(6).T)]


def assert_as_ase(neighbours, atoms):
    pairs, shifts, cell = neighbours(atoms.positions, atoms.cell.array, atoms.pbc)
    vectors = atoms.positions[pairs[:, 1]] - atoms.positions[pairs[:, 0]] + shifts @ cell
    near = np.linalg.norm(vectors, axis=1) < neighbours.cutoff
    expected = listed(*neighbor_list("ijD", atoms, neighbours.cutoff))
    np.testing.assert_allclose(listed(*pairs[near].T, vectors[near]), expected, atol=1e-11)


@pytest.mark.parametrize("seed", range(4))
def test_any_history_gives_the_pairs_of_a_fresh_search(seed):
    random = np.random.default_rng(seed)
    cell = np.diag(random.uniform(2, 7, 3)) + random.normal(0, 0.4, (3, 3))
    atoms, neighbours = Atoms("H6", scaled_positions=random.random((6, 3)), cell=cell, pbc=True), Neighbours(3.0, 0.5)
    for _ in range(60):
        match random.integers(12):
            case 0:
                atoms.pbc = random.random(3) < 0.6
            case 1:
                atoms.positions[0] += 3 * atoms.cell[random.integers(3)]
            case 2:
                atoms = atoms[:-1] if len(atoms) > 5 else atoms + Atoms("H", [random.random(3)])
            case 3 | 4 | 5 | 6:
                atoms.set_cell(
                    atoms.cell @ (np.eye(3) + random.normal(0, 0.02, (3, 3))), scale_atoms=random.random() < 0.7
                )
            case _:
                atoms.positions += random.normal(0, 0.04, atoms.positions.shape)
        assert_as_ase(neighbours, atoms)
    assert neighbours.searches < 40


@pytest.mark.parametrize(("cell", "pbc"), [(None, False), ([3, 0, 0], [1, 0, 0]), ([3, 3, 0], [1, 1, 0])])
def test_axes_that_are_not_periodic_need_no_cell_vector(cell, pbc):
    assert_as_ase(Neighbours(4.0, 0.5), Atoms("H3", [[0, 0, 0], [0.5, 1, 2], [-2, 1, 9e7]], cell=cell, pbc=pbc))


@pytest.mark.parametrize(
    ("cell", "message"),
    [(np.diag([3.0, 3, 0]), "needs a cell vector"), (np.eye(3) / 100, "too small"), (np.ones((3, 3)), "flat")],
)
def test_a_cell_with_no_volume_is_refused(cell, message):
    with pytest.raises(ValueError, match=message):
        Neighbours(4.0, 0.5)(np.zeros((1, 3)), cell, np.ones(3, bool))
