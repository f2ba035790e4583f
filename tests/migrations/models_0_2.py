"""Small models of every kind that release 0.2.0 added, beside those of 0.1.0.

With that release installed, ``python -m tests.migrations.models_0_2`` wrote ``0.2.0.pickle.xz``. It is never written
again.
"""

import lzma
import pickle
import re
from functools import partial
from pathlib import Path

import torch
from torch import nn

import equifuse
from equifuse import lorentz, o3, pipeline
from tests.migrations import models
from tests.migrations.models import PAIR, A, B, X

FILE = Path(__file__).with_name("0.2.0.pickle.xz")
RECIPES = Path(__file__).parents[2] / "examples" / "recipes"

# Three nodes, with one edge to itself and a pair of edges between the other two.
SPECIES, BATCH = torch.tensor([0, 1, 0]), torch.tensor([0, 1, 1])
EDGES, REVERSE = torch.tensor([[0, 1, 2], [0, 2, 1]]), torch.tensor([0, 2, 1])


def narrowed(name):
    """A shipped recipe with an eighth of its channels and degrees up to 2, so that its weights are small."""
    from ruamel.yaml import YAML

    text = re.sub(r"\b(\d+)x(\d[eo])", lambda m: f"{int(m[1]) // 8}x{m[2]}", (RECIPES / name).read_text("utf-8"))
    text = re.sub(r"\+\d+x[34][eo]", "", text).replace("lmax: 4", "lmax: 2")
    text = text.replace("16x0e", "14x0e").replace("19x0e", "16x0e") if "deeph" in name else text  # Fewer gates.
    text = re.sub(r"(width|count): 64", r"\1: 2", text).replace("2s2p1d", "1s1p")
    recipe = YAML(typ="safe").load(text)
    stages = recipe["stages"] + [x for block in recipe.get("blocks", {}).values() for x in block["stages"]]
    for stage in stages:
        if stage["transform"] == "radial_scale":
            stage["options"] = {"hidden": 2}
        if stage["transform"] == "equivariant_glu":
            stage["options"] = stage.get("options", {}) | {"hidden": 2}
    return pipeline.load(recipe)


def radial():
    return nn.Sequential(o3.PolynomialCutoff(3.0), o3.BesselBasis(2, 3.0, trainable=True))


MODELS = models.MODELS | {
    "pre-norm": (partial(o3.E3MLP, A, B, B, variant="gate", layers=3, pre_norm=True), X),
    "copy norm": (partial(o3.E3MLP, A, B, B, variant="normact", pre_norm="copy"), X),
    "graph norm": (partial(o3.GraphNorm, A), [(9,), BATCH]),
    "ir_mul": (lambda: o3.IrMul(o3.RMSNorm(A)), X),
    "harmonics": (partial(o3.SphericalHarmonics, [0, 1, 2], True), [(3,)]),
    "radial": (radial, [(1,)]),
    "species linear": (partial(o3.SpeciesLinear, A, B, 2), [(9,), SPECIES]),
    "contraction": (partial(o3.SymmetricContraction, "2x0e+2x1o", "2x0e", 2, 2), [(8,), SPECIES]),
    "convolution": (partial(o3.Convolution, B, "0e+1o", "0e+1o", [2, 3]), [(5,), (4,), (2,), EDGES]),
    "so2": (partial(o3.SO2Convolution, A, B, 2), [(9,), (3,), (2,)]),
    "factored": (partial(o3.FactoredTensorProduct, A, "0e+1o", B), [(9,), (4,)]),
    "on-site head": (partial(o3.OrbitalHead, f"{A}+1x1e+1x2e", ["1s1p", "1s"], onsite=True), [(17,), SPECIES]),
    "head": (partial(o3.OrbitalHead, f"{A}+1x1e+1x2e", ["1s1p", "1s"]), [(17,), SPECIES, EDGES, REVERSE]),
    "deeph_e3.yaml": (partial(narrowed, "deeph_e3.yaml"), [SPECIES, EDGES, (3,), REVERSE, BATCH]),
    "node_edge_update.yaml": (partial(narrowed, "node_edge_update.yaml"), [(15,), (18,), (15,)]),
    "own lgatr": (partial(lorentz.LGATr, 1, 2, 1, 2, 3, 1, 2, attention={"num_heads": 1}, mlp={}), PAIR),
    "own slim": (partial(lorentz.LGATrSlim, 1, 2, 1, 2, 3, 1, 2, num_heads=1), [(2, 4), (3,)]),
}

if __name__ == "__main__":
    from tests.migrations.models_0_2 import MODELS  # So that no pickle names `__main__`.

    assert equifuse.__version__ == "0.2.0"
    torch.manual_seed(0)
    with equifuse.backend("torch"):
        FILE.write_bytes(lzma.compress(pickle.dumps({name: models.record(*model) for name, model in MODELS.items()})))
