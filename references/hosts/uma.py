"""fairchem's eSEN and UMA with fresh weights, as a model for training and as a checkpoint for inference."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

_HOME = "fairchem.core.models.uma."
TASKS = "omat", "omol"

UMA_S = {
    "sphere_channels": 128,
    "hidden_channels": 128,
    "edge_channels": 128,
    "num_distance_basis": 64,
    "num_layers": 4,
    "lmax": 2,
    "mmax": 2,
    "cutoff": 6.0,
    "ff_type": "spectral",
    "chg_spin_emb_type": "rand_emb",
    "num_experts": 32,
    "use_composition_embedding": True,
}
TINY = UMA_S | {
    "sphere_channels": 8,
    "hidden_channels": 6,
    "edge_channels": 4,
    "num_distance_basis": 8,
    "num_layers": 2,
    "cutoff": 4.0,
    "num_experts": 3,
}


def configuration(shape: dict, wrapper: str = "DatasetSpecificSingleHeadWrapper", **options: Any) -> dict:
    backbone = {
        "model": _HOME + "escn_moe.eSCNMDMoeBackbone",
        "dataset_mapping": {task: task for task in TASKS},
        "direct_forces": False,
        "regress_stress": True,
        "otf_graph": True,
        "always_use_pbc": False,
        "cs_emb_grad": True,
        "dataset_emb_grad": True,
    }
    head = {
        "module": _HOME + "escn_moe." + wrapper,
        "head_cls": _HOME + "escn_md.MLP_EFS_Head",
        "head_kwargs": {"wrap_property": False},
        "dataset_names": list(TASKS),
    }
    parts = {"backbone": backbone | shape, "heads": {"efs": head}}
    return parts | {"pass_through_head_outputs": True, "model_id": "fresh"} | options


def model(config: dict) -> torch.nn.Module:
    """Every weight is moved off its initial value, and the tiny embeddings are scaled up, so that each one matters."""
    from fairchem.core.models.base import HydraModel

    torch.manual_seed(0)
    network = HydraModel(**copy.deepcopy(config))
    with torch.no_grad():
        for name, weight in network.named_parameters():
            if name.endswith(("source_embedding.weight", "target_embedding.weight")):
                weight.normal_()
            elif weight.ndim == 1 or "affine" in name:
                weight.add_(0.2 * torch.randn_like(weight))
            elif "embedding." not in name:
                weight.mul_(2)
    return network


def batch(structures: Sequence[Any], tasks: Sequence[str], dtype: torch.dtype = torch.float32) -> Any:
    from fairchem.core.datasets.atomic_data import AtomicData, atomicdata_list_to_batch

    options = {"r_data_keys": ["charge", "spin"], "target_dtype": dtype}
    pairs = zip(structures, tasks, strict=True)
    return atomicdata_list_to_batch([AtomicData.from_ase(atoms, task_name=task, **options) for atoms, task in pairs])


def task(name: str, quantity: str, scale: float, mean: float = 0.0, references: list | None = None) -> dict:
    """The entry of a checkpoint's ``tasks_config``."""
    unit, normalization = "fairchem.core.units.mlip_unit.mlip_unit.", "fairchem.core.modules.normalization."
    entry = {
        "_target_": unit + "Task",
        "name": f"{name}_{quantity}",
        "level": "atom" if quantity == "forces" else "system",
        "property": quantity,
        "out_spec": {"_target_": unit + "OutputSpec", "dim": [1], "dtype": "float32"},
        "normalizer": {"_target_": normalization + "normalizer.Normalizer", "mean": mean, "rmsd": scale},
        "datasets": [name],
    }
    if references is not None:
        entry["element_references"] = {
            "_target_": normalization + "element_references.ElementReferences",
            "element_references": {"_target_": "torch.DoubleTensor", "_args_": [references]},
        }
    return entry


def save_checkpoint(path: Path, config: dict, mean: float = 0.0) -> Path:
    """Only the averaged weights, which inference uses, are the model's. Each task has its own scale and references."""
    from fairchem.core.units.mlip_unit.api.inference import MLIPInferenceCheckpoint

    network, tasks = model(config), []
    for number, name in enumerate(TASKS, start=1):
        references = [-10.0 * number * z for z in range(100)]
        tasks.append(task(name, "energy", 1.5 * number, mean, references))
        tasks += [task(name, quantity, 1.5 * number) for quantity in ("forces", "stress")]
    averaged = {f"module.{key}": x for key, x in network.state_dict().items()} | {"n_averaged": torch.tensor(1)}
    config = config | {"_target_": "fairchem.core.models.base.HydraModel"}
    torch.save(MLIPInferenceCheckpoint(config, {}, averaged, tasks), path)
    return path
