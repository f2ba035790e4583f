import numpy as np
import pytest


def test_the_potential_example_learns_the_forces_of_its_teacher():
    pytest.importorskip("sevenn")
    import train_potential

    from equifuse.ase import Calculator
    from references.hosts import sevennet

    *labelled, held_out = train_potential.snapshots(Calculator(sevennet.checkpoint()), 6.4, 2000, count=12, repeat=1)
    found = Calculator(train_potential.train(labelled, steps=200)).get_forces(held_out)
    assert np.abs(found - held_out.get_forces()).mean() < 0.4 * np.abs(held_out.get_forces()).mean()
