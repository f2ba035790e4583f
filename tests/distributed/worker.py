"""One of two processes. It takes half of a batch under each engine, and compares with the whole batch taken alone."""

import copy
import json
import os
import sys
from pathlib import Path

import lgatr
import torch
import torch.distributed as dist
from e3nn import nn as e3nn_nn
from e3nn import o3 as e3nn_o3
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import equifuse
from equifuse import lorentz, o3

ROWS = 12


class Stack(nn.Module):
    checkpointed = False

    def __init__(self, *blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, *inputs):
        for block in self.blocks:
            result = checkpoint(block, *inputs, use_reentrant=False) if self.checkpointed else block(*inputs)
            inputs = result if isinstance(result, tuple) else (result,)
        return sum(y.square().sum() for y in tree_leaves(result) if y is not None) / len(inputs[0])


class OnlyScalars(nn.Module):
    def forward(self, multivectors, scalars):
        return scalars


def models():
    group, irreps = lorentz.PrimitivesConfig(), "3x0e+2x1o"
    gate = e3nn_nn.Gate("2x0e", [torch.tanh], "2x0e", [torch.sigmoid], "2x1o")
    block = lgatr.layers.LGATrBlock(2, 0, {"num_heads": 2}, {"mlp_ratio": 1}, {"geometric_product": False})
    return {
        # In both multivector models, each norm has a weight for no scalars.
        "o3": (Stack(o3.EquivariantGLU(irreps, irreps), o3.Linear(irreps, "2x1o")), (9,)),
        "lorentz": (
            Stack(lorentz.EquiLayerNorm(2, 0, elementwise_affine=True), lorentz.EquivariantGLU(2, 2, group)),
            (2, 16),
        ),
        "unused output": (Stack(lorentz.EquiLinear(2, 2, group, 0, 3), OnlyScalars()), (2, 16)),
        "e3nn": (Stack(e3nn_o3.Linear(irreps, gate.irreps_in), gate, e3nn_o3.TensorSquare("2x0e+2x1o", "2e")), (9,)),
        "lgatr": (Stack(block), (3, 2, 16)),
    }


def distribute(model, engine):
    model.checkpointed = "checkpointed" in engine
    if "accelerated last" not in engine:
        equifuse.accelerate(model)
    if engine.startswith("ddp"):
        return nn.parallel.DistributedDataParallel(model)
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    equifuse.accelerate(model)
    return model


def gradients(model):
    """With zeros for those that are absent."""
    shards = [torch.zeros_like(x) if x.grad is None else x.grad for x in model.parameters() if x.numel()]
    return torch.cat([(g.full_tensor() if hasattr(g, "full_tensor") else g).flatten() for g in shards])


def main(folder, rank, *engines):
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    dist.init_process_group("gloo", Path(folder, "store").as_uri(), rank=int(rank), world_size=2)
    results = {}
    for name, (alone, shape) in models().items():
        x = torch.randn(ROWS, *shape)
        untouched = copy.deepcopy(alone)
        with equifuse.backend("torch"):
            alone(x).backward()
        expected = gradients(alone)
        for engine in engines:
            model = distribute(copy.deepcopy(untouched), engine)
            with equifuse.backend("cpu"):
                for _ in range(2):  # An engine notices a missing gradient only at its next step.
                    model.zero_grad()
                    model(x[int(rank) :: 2]).backward()
            with torch.no_grad():
                backends = [call.backend for call in equifuse.explain(model, x).programs]
            results[f"{name}, {engine}"] = {
                "error": ((gradients(model) - expected).abs().max() / expected.abs().max()).item(),
                "backends": backends,
                "empty parameters": sum(not weight.numel() for weight in model.parameters()),
            }
    Path(folder, f"{rank}.json").write_text(json.dumps(results))
    dist.barrier()  # Neither process leaves while the other still reads from it.
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
    # Gloo's threads outlive their group, and abort the process if they free a tensor while Python shuts down.
    os._exit(0)
