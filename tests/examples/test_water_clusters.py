"""The network learns on small clusters, and what it learns carries over to large ones."""

import pytest
import torch
import water_clusters
from water_clusters import ORBITALS, FockModel, graph_of, load_clusters, matrix_error


def test_the_data_has_the_orbitals_that_the_example_says():
    """The overlap of an oxygen's p shell with a hydrogen's s points along their edge."""
    clusters, graph = load_clusters("test", 5), graph_of([5])
    _, overlaps = ORBITALS.split(clusters.overlap, graph["species"], graph["edges"])
    along = torch.cosine_similarity(overlaps[:, 0, 2:5, 0], clusters.vectors[:, 0])
    assert along.tolist() == pytest.approx([1] * 50, abs=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("with_glus", [True, False])
def test_a_short_training_transfers(with_glus):
    torch.manual_seed(0)
    training = {size: load_clusters("train", size) for size in water_clusters.BATCH}
    model, test = FockModel(training[1], with_glus), [load_clusters("test", 6)]
    water_clusters.train(model, training, 500, "")
    assert matrix_error(model, test) < 3
