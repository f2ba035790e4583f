"""Recipes for the tests."""

from pathlib import Path

import torch

from equifuse.pipeline import MultivectorSpec
from equifuse.pipeline.specs import global_irreps

EXAMPLES = sorted((Path(__file__).parents[2] / "examples" / "recipes").glob("*.yaml"))
LAYOUT = "3x0e+2x1o"
IRREPS = {"domain": "node", "irreps": LAYOUT}
MULTIVECTORS = {"domain": "particle", "mv_channels": 2, "s_channels": 3}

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


def sample(spec, rows=5):
    if isinstance(spec, MultivectorSpec):
        return torch.randn(rows, spec.mv_channels, 16), torch.randn(rows, spec.s_channels) if spec.s_channels else None
    return torch.randn(rows, global_irreps(spec).dim)
