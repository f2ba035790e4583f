"""What users compose: a ``Sequential``, a recipe and a block of their own, each beside the same on e3nn or lgatr."""

from functools import partial

import pytest
import torch
from torch import nn

import equifuse
from equifuse import lorentz, o3, parameter, trace
from references import on_e3nn
from references.on_e3nn import Terms
from tests.catalog.case import Case

A, B = "2x1o+1x0o", "1x0e+1x1o"


def sequence(container, home):
    """The norm's bias has no elements, and in training a mask is drawn before the program."""
    return container(home.Dropout(A, 0.2), home.RMSNorm(A), home.Linear(A, B))


class Deflect(equifuse.Block):
    """``y = x − gain ⊙ tanh(x·k) k``, with ``k = key(x)``."""

    def __init__(self):
        super().__init__(x=o3.Layout(A))
        self.key, self.gain = o3.Linear(A, A), nn.Parameter(torch.ones(3))

    def trace(self, x):
        k = trace(self.key, x)
        return x - k * (x.dot(k).apply("tanh") * parameter(self, "gain", shape=(3,)))


class DeflectOnE3nn(Terms):
    def __init__(self):
        super().__init__(A)
        self.key, self.gain = on_e3nn.Linear(A, A), nn.Parameter(torch.ones(3))

    def forward(self, x):
        k = self.key(x)
        overlap = torch.cat([term.sum(-1) for term in self.split(x * k)], -1)
        return x - self.scale_copies(k, overlap.tanh() * self.gain)


def load(recipe):
    """The rest of the suite runs without the libraries that recipes need."""
    return pytest.importorskip("equifuse.pipeline").load(recipe)


def stage(name, transform, inputs, **options):
    return {"id": name, "transform": transform, "inputs": inputs, "outputs": [name], "options": options}


TWO_SLOTS = {
    "inputs": {"a": {"domain": "node", "irreps": A}, "b": {"domain": "node", "irreps": B}},
    "stages": [
        stage("both", "concat", ["a", "b"]),
        stage("mixed", "irrep_linear", ["both"], irreps_out=B),
        stage("sum", "add", ["b", "mixed"]),
    ],
    "outputs": ["sum", "both"],
}
MULTIVECTORS = {
    "inputs": {"jet": {"domain": "particle", "mv_channels": 2}},
    "stages": [stage("mixed", "equi_linear", ["jet"], out_mv_channels=1, out_s_channels=2)],
}


class TwoSlotsOnE3nn(nn.Module):
    def __init__(self):
        super().__init__()
        self.transforms = nn.ModuleDict({"mixed": on_e3nn.Linear(f"{A}+{B}", B)})

    def forward(self, a, b):
        both = torch.cat([a, b], -1)
        return b + self.transforms.mixed(both), both


class MultivectorsOnLgatr(nn.Module):
    def __init__(self):
        import lgatr

        super().__init__()
        self.transforms = nn.ModuleDict({"mixed": lgatr.layers.EquiLinear(2, 1, lgatr.PrimitivesConfig(), 0, 2)})

    def forward(self, jet):
        return self.transforms.mixed(jet)


CASES = [
    Case(
        "Sequential",
        partial(sequence, equifuse.Sequential, o3),
        partial(sequence, nn.Sequential, on_e3nn),
        ((7,),),
    ),
    Case("Block", Deflect, DeflectOnE3nn, ((7,),)),
    Case(
        "Pipeline-two-slots",
        partial(load, TWO_SLOTS),
        TwoSlotsOnE3nn,
        ((7,), (4,)),
        layouts={"'a'": o3.Layout(A), "'b'": o3.Layout(B)},
        outputs=(B, f"{A}+{B}"),
    ),
    Case(
        "Pipeline-multivectors",
        partial(load, MULTIVECTORS),
        MultivectorsOnLgatr,
        ((2, 16),),
        layouts={"the multivectors of 'jet'": lorentz.Layout(2)},
    ),
]
