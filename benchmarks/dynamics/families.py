"""UMA-S, MACE-OMOL and Nequix beside their own code."""

from __future__ import annotations

import logging
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ase import Atoms

from benchmarks.dynamics.steps import race
from benchmarks.floor import peak
from benchmarks.memory import reset_peak, resident_bytes
from benchmarks.report import Report, duration, times
from benchmarks.ways import accelerated
from equifuse.ase import Calculator
from references.hosts import mace
from references.hosts import nequix as nequix_host
from references.hosts import uma as uma_host
from references.pages import BUILD, table
from references.structures import crystal, hexadecane
from references.timing import best_time, compare

_TOLERANCE = 5e-7  # The default, but given, so that the tables are fitted before the first step.
_FEW_EXPERTS = uma_host.UMA_S | {"num_experts": 4}

OMOL = {
    "first": "ResidualNonLinear",
    "later": "ResidualNonLinear",
    "numbers": range(1, 84),
    "num_interactions": 3,
    "hidden_irreps": "1024x0e+1024x1o+1024x2e",
    "edge_irreps": "128x0e+128x1o+128x2e",
    "radial_MLP": [128, 128, 128],
    "num_bessel": 8,
    "correlation": 2,
    "apply_cutoff": False,
    "use_agnostic_product": True,
    "use_last_readout_only": True,
    "embedding_specs": {
        "total_spin": {"type": "categorical", "per": "graph", "emb_dim": 1024, "num_classes": 101},
        "total_charge": {"type": "categorical", "per": "graph", "emb_dim": 1024, "num_classes": 201, "offset": 100},
    },
}


def _file(name: str, save: Any) -> Path:
    if not (path := BUILD / "models" / name).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        save(path)
    return path


def _row(atoms: Atoms, seconds: dict[str, float], multiply_adds: float = 0) -> dict[str, Any]:
    """The first time is ours, and the second the peer's."""
    ours, theirs = seconds.values()
    row = {"Atoms": len(atoms)} | {name: duration(step) for name, step in seconds.items()}
    row["Speed-up"] = times(theirs / ours)
    if multiply_adds:
        floor = multiply_adds / peak("cpu", torch.float32, torch.get_num_threads())
        row |= {"Floor": duration(floor), "Over the floor": times(ours / floor)}
    return row


def uma(report: Report) -> None:
    from fairchem.core import FAIRChemCalculator
    from fairchem.core.units.mlip_unit import InferenceSettings, MLIPPredictUnit

    logging.disable(logging.WARNING)
    path = _file("uma-s.pt", lambda path: uma_host.save_checkpoint(path, uma_host.configuration(_FEW_EXPERTS)))
    settings = InferenceSettings(activation_checkpointing=False, merge_mole=True, execution_mode="umas_fast_pytorch")
    unit, atoms = MLIPPredictUnit(str(path), inference_settings=settings), crystal((4, 2, 2), "Si")
    ours = Calculator(path, head="omat", tolerance=_TOLERANCE)
    on_edges = _edge_multiply_adds(unit.model.module.backbone) * ours.runners[0].potential.graph(atoms).edges.shape[1]
    calculators = {"equifuse": ours, "fairchem": FAIRChemCalculator(unit, "omat")}
    seconds = race(atoms, calculators, {"equifuse": 2, "fairchem": 1})
    legend = f"""\
One step through ASE on rattled silicon, in float32, with fresh weights. The peer is fairchem
{metadata.version("fairchem-core")} with merged experts and `umas_fast_pytorch`: its fastest settings **without**
`torch.compile`. The floor is the time of the model's matrix products on edges, once forwards and once backwards, at the
processor's peak. equifuse does fewer: it has radial tables, and takes three real products for a complex one."""
    report.publish(legend, table([_row(atoms, seconds, 2 * on_edges)]))


def _edge_multiply_adds(backbone: Any) -> int:
    total = 0
    for name, layer in backbone.named_modules():
        if "edge_" in name and hasattr(layer, "in_features"):
            total += layer.in_features * layer.out_features * (2 if "so2_m_conv" in name else 1)
    return total


def uma_training(report: Report) -> None:
    stock = uma_host.model(uma_host.configuration(_FEW_EXPERTS))
    stock.backbone.log_MOLE_stats = lambda: None  # It opens a figure.
    ours = accelerated(stock)
    structures = [crystal((2, 2, 1), "Si"), crystal((2, 1, 1)), crystal((2, 1, 1), "Si")]
    small, batch = uma_host.batch([crystal(1, "Si")], ["omat"]), uma_host.batch(structures, ["omat"] * 3)

    def step(model: Any, data: Any) -> torch.Tensor:
        model.zero_grad(set_to_none=False)
        outputs = model(data.clone())
        forces = outputs["omat_forces"]["forces"]
        (outputs["omat_energy"]["energy"].square().mean() + forces.square().mean()).backward()
        return forces.detach()

    models = {"accelerated": ours, "stock": stock}
    compare({name: partial(step, model, small) for name, model in models.items()})
    seconds, memory, before = {}, {}, resident_bytes("VmRSS")
    for name, model in models.items():
        reset_peak()
        seconds[name] = best_time(partial(step, model, batch), 2)
        memory[name] = resident_bytes("VmHWM") - before
    row = _row(sum(structures, Atoms()), seconds) | {
        f"Memory, {name}": f"{x / 1e9:.2f} GB" for name, x in memory.items()
    }
    legend = """\
The better of two steps on a loss of energies and forces, for a batch of three crystals in float32, with fresh
weights and 4 experts. Memory is the rise of the peak resident memory over that after a step on 8 atoms."""
    report.publish(legend, table([row]))


def omol(report: Report) -> None:
    from mace.calculators import MACECalculator

    path, atoms = _file("omol.model", lambda path: torch.save(mace.model(**OMOL).float(), path)), hexadecane()
    stock = MACECalculator(model_paths=str(path), default_dtype="float32")
    for _ in range(2):  # TorchScript settles on its third call.
        stock.calculate(atoms)
    seconds = race(
        atoms, {"equifuse": Calculator(path, tolerance=_TOLERANCE), "MACE": stock}, {"equifuse": 3, "MACE": 1}
    )
    model = stock.models[0]
    layers = [*model.interactions.modules(), *model.products.modules()]
    maps = [layer for layer in layers if type(layer).__name__ == "Linear"]
    paths = [(path, x.irreps_in[path.i_in].ir) for x in maps for path in getattr(x, "instructions", ())]
    on_atoms = sum(np.prod(path.path_shape) * ir.dim for path, ir in paths) * len(atoms)
    legend = f"""\
One step through ASE on hexadecane, in float32, with fresh weights in the shape of MACE-OMOL, beside the calculator of
MACE {metadata.version("mace-torch")}. The floor is the time of the model's linear maps on atoms, once forwards and once
backwards, at the processor's peak."""
    report.publish(legend, table([_row(atoms, seconds, 2 * on_atoms)]))


def nequix(report: Report) -> None:
    path, atoms = _file("nequix.nqx", lambda path: nequix_host.save(path, nequix_host.MP_1)), crystal(3)
    seconds = race(atoms, {"equifuse": Calculator(path), "Nequix": nequix_host.calculator(path)}, {"Nequix": 2})
    legend = f"""\
One step through ASE on rattled MgO, in float32, with fresh weights in the shape of Nequix-MP-1, beside the JAX
calculator of Nequix {metadata.version("nequix")}, which uses every core."""
    report.publish(legend, table([_row(atoms, seconds)]))
