"""Recipes for the tests."""

from pathlib import Path

import torch

from equifuse.pipeline import MultivectorSpec
from equifuse.pipeline.specs import global_irreps

FILES = sorted((Path(__file__).parents[2] / "examples" / "recipes").glob("*.yaml"))
GRAPH_EXAMPLES = {path.stem: path for path in FILES if "edge_index" in path.read_text(encoding="utf-8")}
POTENTIAL = FILES[0].with_name("potential.yaml")
EXAMPLES = [path for path in FILES if path.stem not in GRAPH_EXAMPLES and path != POTENTIAL]
LAYOUT = "3x0e+2x1o"
IRREPS = {"domain": "node", "irreps": LAYOUT}
MULTIVECTORS = {"domain": "particle", "mv_channels": 2, "s_channels": 3}
GRAPH = {
    "species": {"domain": "node", "representation": "species", "width": 2},
    "edges": {"domain": "edge", "representation": "edge_index"},
    "vectors": {"domain": "edge", "irreps": "1o"},
    "reverse": {"domain": "edge", "representation": "reverse"},
    "batch": {"domain": "node", "representation": "batch"},
}

CLEAN = """\
inputs:
  x: {domain: node, irreps: 4x0e+2x1o}
stages:
  - id: norm
    transform: rms_norm
    inputs: [x]
    outputs: [normed]
    options: {eps: 0.00001}
  - id: mlp
    transform: e3mlp
    inputs: [normed]
    outputs: [y]
    options:
      irreps_out: 4x0e+2x1o
      variant: normact
      biases: false
outputs: {features: y}
"""


def stage(name, transform, inputs, outputs=None, **options):
    slots = {"inputs": inputs.split(), "outputs": (outputs or name).split()}
    return {"id": name, "transform": transform, **slots, "options": options}


def recipe(*stages, outputs=None, **inputs):
    return {"inputs": inputs or {"x": IRREPS}, "stages": list(stages), "outputs": outputs}


def every_graph_stage():
    """Each transform, on nodes and on edges."""
    hidden, orbitals = "2x0e+2x1o+1x1e+1x2e", ["1s1p", [0]]
    stages = [
        stage("x", "embedding", "species", width=2),
        stage("pair", "embedding", "species edges", width=3),
        stage("harmonics", "spherical_harmonics", "vectors", lmax=1),
        stage("radial", "radial_basis", "vectors", cutoff=5, count=3),
        stage("ends", "gather", "x edges pair"),
        stage("product", "factored_product", "ends harmonics", irreps_out="4x0e+2x1o"),
        stage("gated", "gate", "product"),
        stage("scaled", "radial_scale", "gated radial", hidden=3, hidden_layers=1),
        stage("sum", "aggregate", "scaled edges species", divisor=2),
        stage("own", "species_linear", "sum species"),
        stage("normed", "graph_norm", "own batch"),
        stage("sources", "gather", "normed edges scaled", end="source"),
        stage("turned", "so2_convolution", "sources vectors radial", irreps_out=hidden),
        stage("twice", "so2_gated_convolution", "turned vectors radial", irreps_hidden="2x0e+1x1o+1x1e+1x2e"),
        stage("by_pair", "species_linear", "twice species edges"),
        stage("e", "graph_norm", "by_pair batch edges"),
        stage("last", "aggregate", "e edges x"),
        stage("onsite", "orbital_head", "last species", orbitals=orbitals),
        stage("offsite", "orbital_head", "e species edges reverse", orbitals=orbitals),
        stage("decay", "pair_envelope", "vectors species edges", radius=4),
        stage("decayed", "scale", "offsite decay"),
        stage("square", "tensor_square", "gated", irreps_out=hidden),
        stage("full", "full_product", "square harmonics"),
        stage("embedded", "species_product", "full species edges", width=3),
        stage("active", "norm_activation", "embedded"),
        stage("envelope", "envelope", "vectors", cutoff=5),
        stage("heard", "attention", "active x radial edges envelope", heads=2, width=4),
        stage("gaussian", "envelope", "vectors", shape="gaussian", sigma=2),
        stage("damped", "scale", "harmonics gaussian"),
        stage("by_copy", "scale", "radial pair"),
        stage("attended", "attention", "damped heard by_copy edges", heads=1, width=2),
        stage("own_product", "species_product", "attended species", width=2),
        stage("convolved", "convolution", "own_product harmonics radial edges", hidden=3, hidden_layers=1),
    ]
    return recipe(*stages, **GRAPH)


def sample(spec, rows=5):
    if isinstance(spec, MultivectorSpec):
        return torch.randn(rows, spec.mv_channels, 16), torch.randn(rows, spec.s_channels) if spec.s_channels else None
    return torch.randn(rows, global_irreps(spec).dim)
