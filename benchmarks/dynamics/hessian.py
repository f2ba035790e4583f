"""MACE medium's Hessian, beside the two ways in which MACE computes it."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from benchmarks.dynamics import models
from benchmarks.report import Report, duration, times
from equifuse.ase import Calculator
from references.hosts import mace
from references.pages import table
from references.structures import crystal
from references.timing import MismatchError, timed

METHOD = """\
MACE medium in float64 on 24 atoms of rattled MgO. MACE differentiates the forces row by row, or in batches under
`vmap`. All rows cost the same, so it is timed on 6 rows and on one batch of 16, and those times are scaled to all
72."""


def hessian(report: Report) -> None:
    atoms, path = crystal(1).repeat((3, 1, 1)), models.saved("medium")
    calculator = Calculator(path, "float64")
    calculator.get_hessian(crystal(1)[:2])
    result, own_time = timed(partial(calculator.get_hessian, atoms))
    ours, seconds = torch.from_numpy(result), {"equifuse": own_time}

    model = torch.load(path, weights_only=False)
    graph = mace.graph(model, atoms)
    forces, first_pass = timed(lambda: model(graph, training=True)["forces"].flatten())

    def row(direction: Tensor) -> Tensor:
        return torch.autograd.grad(forces, graph["positions"], -direction, retain_graph=True)[0].flatten()

    def row_by_row(directions: Tensor) -> Tensor:
        return torch.stack([row(direction) for direction in directions])

    # How many rows each way is timed on. MACE's own batches hold 16.
    ways = {"MACE, row by row": (6, row_by_row), "MACE, batched": (16, torch.vmap(row))}
    directions = torch.eye(len(forces), dtype=torch.float64)
    row_by_row(directions[:2])  # TorchScript settles on its third call.
    for name, (count, rows_of) in ways.items():
        rows, rows_time = timed(partial(rows_of, directions[:count]))
        seconds[name] = first_pass + rows_time * len(forces) / count
        if not (rows - ours[:count]).abs().max() < 1e-9 * ours.abs().max():
            raise MismatchError(f"The Hessian of {name} differs from ours.")
    speed_up = min(seconds[name] for name in ways) / seconds["equifuse"]
    line = {name: duration(x) for name, x in seconds.items()} | {"Speed-up": times(speed_up)}
    report.publish(METHOD, table([line]))
