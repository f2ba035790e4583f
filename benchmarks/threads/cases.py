"""The training steps to project. Each imports its library when it is built, since no environment has them all."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

import equifuse
from benchmarks import modes
from references import pages

Training = Callable[[], Any]


class Case(NamedTuple):
    title: str
    build: Callable[[], Training]


def glu() -> Training:
    from benchmarks.cases import named

    case = named("glu@reference")
    module, inputs = case.build(), case.inputs(65_536)
    return modes.step("training", module, inputs, modes.random_cotangents(module, inputs))


def tagger(is_slim: bool) -> Training:
    import lgatr

    if is_slim:
        model = lgatr.LGATrSlim(4, 1, 1, 32, 8, 1, 96, num_heads=8)
    else:
        model = lgatr.LGATr(4, 1, 1, 16, 8, 1, 32, {"num_heads": 8, "attn_ratio": 2}, {"mlp_ratio": 2})
    equifuse.accelerate(model)
    inputs = torch.randn(128, 50, 1, 4 if is_slim else 16), torch.randn(128, 50, 8)
    weights = [x for x in modes.parameters(model) if x.requires_grad]
    return lambda: torch.autograd.grad(model(*inputs)[1].square().sum(), weights, materialize_grads=True)


def deeph() -> Training:
    from benchmarks.hamiltonians.races import filled, silicon, training
    from equifuse.pipeline import load

    pipeline = load(pages.ROOT / "examples" / "recipes" / "deeph_e3.yaml")
    return training(partial(pipeline, **silicon(self_edges=True)), filled(pipeline))


def mace() -> Training:
    from references.hosts import fields
    from references.structures import crystal

    field = fields.mace(torch.float32)
    equifuse.accelerate(field.model.train())
    return partial(fields.training_step, field, field.model, field.graph(crystal(3)))


CASES = {
    "glu": Case("GLU, 65,536 rows", glu),
    "lgatr": Case("L-GATr, 4 blocks of 16 multivectors and 32 scalars, 128 jets of 50", partial(tagger, False)),
    "slim": Case("L-GATr-slim, the same with 32 vectors and 96 scalars", partial(tagger, True)),
    "deeph": Case("DeepH-E3's recipe, 64 atoms", deeph),
    "mace": Case("MACE medium on forces and stress, 216 atoms", mace),
}
TAKE_MACE = ["mace"]  # These run in the environment that has MACE.
