"""MACE medium's Hessian, beside the two ways in which MACE computes it."""

from __future__ import annotations

import time

import torch
from torch import Tensor

from benchmarks.dynamics import models
from benchmarks.report import Report, duration, times
from equifuse.ase import Calculator
from references.hosts import mace
from references.pages import table
from references.structures import crystal
from references.timing import MismatchError

_ROWS = {"MACE, row by row": 6, "MACE, batched": 16}  # MACE's own batches hold 16 rows.

METHOD = """\
MACE medium in float64 on 24 atoms of rattled MgO. MACE differentiates the forces row by row, or in batches under
`vmap`. All rows cost the same, so it is timed on 6 rows and on one batch of 16, and those times are scaled to all
72."""


def hessian(report: Report) -> None:
    atoms, path = crystal(1).repeat((3, 1, 1)), models.saved("medium")
    calculator = Calculator(path, "float64")
    calculator.get_hessian(crystal(1)[:2])
    start = time.perf_counter()
    ours = torch.from_numpy(calculator.get_hessian(atoms))
    seconds = {"equifuse": time.perf_counter() - start}

    model = torch.load(path, weights_only=False)
    graph = mace.graph(model, atoms)
    start = time.perf_counter()
    forces = model(graph, training=True)["forces"].flatten()
    first_pass = time.perf_counter() - start

    def row(direction: Tensor) -> Tensor:
        return torch.autograd.grad(forces, graph["positions"], -direction, retain_graph=True)[0].flatten()

    directions = torch.eye(len(forces), dtype=torch.float64)
    for direction in directions[:2]:  # TorchScript settles on its third call.
        row(direction)
    for name, count in _ROWS.items():
        start = time.perf_counter()
        rows = (
            torch.vmap(row)(directions[:count]) if "batched" in name else torch.stack([*map(row, directions[:count])])
        )
        seconds[name] = first_pass + (time.perf_counter() - start) * len(forces) / count
        print(name, duration(seconds[name]), seconds, flush=True)
        if not (rows - ours[:count]).abs().max() < 1e-9 * ours.abs().max():
            raise MismatchError(f"The Hessian of {name} differs from ours.")
    speed_up = min(seconds[name] for name in _ROWS) / seconds["equifuse"]
    line = {name: duration(x) for name, x in seconds.items()} | {"Speed-up": times(speed_up)}
    report.publish("A Hessian", METHOD, table([line]))
