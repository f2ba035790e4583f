"""A potential refuses the steps that would make its forces jump, and only those."""

from functools import partial

import pytest
import torch

import equifuse
from equifuse import o3, stored, trace

X = "2x0e+2x1o"
GRAPH = torch.tensor([0, 0]), torch.tensor([[1, 0, 0], [-1, 0, 0]]).double(), torch.tensor([[0, 1], [1, 0]])


class Around(equifuse.Potential):
    """A layer on each atom's features, or a function of those and the edges' vectors."""

    def __init__(self, layer):
        super().__init__(["H"], 3.0)
        self.harmonics, self.first, self.layer = o3.SphericalHarmonics([0, 1], True), o3.Linear("0e+1o", X), layer

    def trace(self, species, vectors, edges):
        x = trace(self.first, edges.target.sum(trace(self.harmonics, vectors)))
        if isinstance(self.layer, torch.nn.Module):
            return trace(self.layer, x).scalars().sum()
        return self.layer(x, vectors, edges).sum()


def nested():
    return equifuse.Sequential(o3.Linear(X, X), o3.GLUFeedForward(X))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (partial(o3.EquivariantGLU, X), r'layer \(EquivariantGLU\) takes the plain norm.*invariants="smooth"'),
        (nested, r"layer\.1\.up \(EquivariantGLU\)"),
        (partial(o3.E3MLP, X), r'activation \(FiLM\).*invariants="smooth"'),
        (partial(o3.E3MLP, X, variant="gate", pre_norm="copy"), "pre_norm=True"),
        (partial(o3.E3MLP, X, variant="normact", norm_activation="sigmoid"), "silu or tanh"),
        (partial(o3.NormActivation, X, torch.sigmoid), "silu or tanh"),
        (partial(o3.NormActivation, X, "silu", bias=True), "bias=False"),
        (lambda: lambda x, vectors, edges: x.norms(), "its own trace"),
        (lambda: lambda x, vectors, edges: edges.target.sum(vectors).norms(), "its own trace"),
    ],
)
def test_a_kink_is_refused_by_name(build, message):
    potential = Around(build())
    with equifuse.backend("torch"):
        with pytest.raises(ValueError, match=f"forces of Around would jump.*{message}"):
            potential(*GRAPH)
        potential.must_be_smooth = False  # As an imported model says.
        assert potential(*GRAPH).shape == (2, 1)


@pytest.mark.parametrize(
    "build",
    [
        partial(o3.EquivariantGLU, X, invariants="smooth"),
        partial(o3.E3MLP, X, variant="normact", pre_norm=True),
        partial(o3.NormActivation, X, "silu"),
        lambda: equifuse.Sequential(o3.Linear(X, "2x0e"), o3.EquivariantGLU("2x0e")),
        lambda: lambda x, vectors, edges: edges.target.sum(stored(vectors / 3).norms()),
    ],
)
def test_smooth_layers_and_lengths_pass(build):
    with equifuse.backend("torch"):
        assert Around(build())(*GRAPH).shape == (2, 1)
