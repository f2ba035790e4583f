"""The silicon data are what their page says, and a short training already gives the perfect crystal's bands."""

import pytest
import silicon
import torch

from equifuse import Graph, matrices
from tests.matrices.support import share_beyond_two_centres

KPOINTS = [[0, 0, 0], [0.5, 0, 0.5], [0.5, 0.5, 0.5]]


def test_the_perfect_crystal_is_silicon_and_is_in_no_split():
    gamma, x, _ = matrices.read(silicon.DATA / "perfect").bands(KPOINTS)
    assert (gamma[3] - gamma[0], gamma[3] - gamma[1], x[1] - x[0]) == pytest.approx((12.6, 0, 0), abs=0.05)
    for folder in silicon.DATA.glob("t*/*"):
        cell = matrices.read(folder)
        bonds = Graph.of(cell.atoms, ["Si"], 3.0).vectors.norm(dim=1)
        assert bonds.std() > 1e-3
        assert share_beyond_two_centres(cell.S) < 1e-5


@pytest.mark.exhaustive
def test_a_short_training_gives_the_valence_bands():
    torch.manual_seed(0)
    network, dft = silicon.trained(2000), matrices.read(silicon.DATA / "perfect")
    ours = silicon.predicted(network, Graph.of(dft.atoms, silicon.ELEMENTS, silicon.CUTOFF))
    assert abs(ours.bands(KPOINTS) - dft.bands(KPOINTS))[:, :4].mean() < 0.05
    assert silicon.errors_of(network, silicon.targets_of(*silicon.DATA.glob("test/*")))[0] < 1e-3
