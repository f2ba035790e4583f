"""MACE medium and its variants, with fresh weights that are scaled so that every one of them shows in the forces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from references.precision import host_dtype
from references.structures import crystal

MEDIUM = {
    "r_max": 6.0,
    "num_bessel": 10,
    "num_polynomial_cutoff": 5,
    "max_ell": 3,
    "num_interactions": 2,
    "hidden_irreps": "128x0e+128x1o",
    "MLP_irreps": "16x0e",
    "correlation": 3,
    "avg_num_neighbors": 62.0,
}
DENSITY = {"first": "Density", "later": "DensityResidual", "distance_transform": "Agnesi", "pair_repulsion": True}


def model(first: str = "", later: str = "Residual", numbers: Sequence[int] = range(1, 90), **options: Any) -> nn.Module:
    """In float64. ``first`` and ``later`` name its interaction blocks, and ``options`` replace those of medium."""
    from mace import modules  # isort: skip  (first, since it lets e3nn 0.4.4 load)
    from e3nn.o3 import Irreps

    heads = len(options.get("heads", [""]))
    options = {name: Irreps(x) if name.endswith("_irreps") else x for name, x in (MEDIUM | options).items()}
    torch.manual_seed(0)
    with host_dtype(torch.float64):
        built = modules.ScaleShiftMACE(
            interaction_cls_first=getattr(modules, f"RealAgnostic{first}InteractionBlock"),
            interaction_cls=getattr(modules, f"RealAgnostic{later}InteractionBlock"),
            num_elements=len(numbers),
            atomic_numbers=list(numbers),
            atomic_energies=np.zeros((heads, len(numbers))),
            atomic_inter_scale=[1.0] * heads,
            atomic_inter_shift=[0.0] * heads,
            gate=nn.functional.silu,
            **options,
        )
        _normalise(built)
    return built


def graph(model: Any, *systems: Any) -> dict[str, Tensor]:
    """The model's input for a batch of ASE atoms, in its dtype."""
    from mace import data, tools

    with host_dtype(model.r_max.dtype):
        table, cutoff = tools.AtomicNumberTable(model.atomic_numbers.tolist()), float(model.r_max)
        graphs = [data.AtomicData.from_config(data.config_from_atoms(atoms), table, cutoff) for atoms in systems]
        return tools.torch_geometric.Batch.from_data_list(graphs).to_dict()


@torch.no_grad()
def _normalise(model: Any) -> None:
    """Scale the layers in turn, so that each gives numbers of size 1 in a crystal, or 0.3 before a cubic."""
    sizes = {model.node_embedding.linear: 1.0}
    for block, product in zip(model.interactions, model.products, strict=True):
        if hasattr(block.conv_tp_weights, "layer0"):
            sizes[block.conv_tp_weights.layer0] = 0.5
            sizes[block.linear] = 0.3 * block.avg_num_neighbors
        if hasattr(getattr(block, "skip_tp", None), "irreps_in2"):
            block.skip_tp.weight.mul_(len(model.atomic_numbers) ** 0.5)
        sizes[product.linear] = 1.0

    def rescale(module: Any, inputs: Any, y: Tensor) -> Tensor:
        factor = sizes[module] / y.square().mean().sqrt()
        module.weight.mul_(factor)
        return y * factor

    hooks = [module.register_forward_hook(rescale) for module in sizes]
    with torch.jit.optimized_execution(False):
        model(graph(model, crystal(1)), compute_force=False)
    for hook in hooks:
        hook.remove()
