"""The measurements of ``equifuse bench``, as plain data."""

from __future__ import annotations

import math
import time
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.benchmark import Timer

from equifuse.cli.samples import random_indices
from equifuse.explanation import explain
from equifuse.pipeline.module import Pipeline
from equifuse.pipeline.specs import describe

_EDGES_PER_NODE = 32


def bench(
    pipeline: Pipeline, rows: int, dtype: torch.dtype, device: torch.device, mode: str, seconds: float
) -> dict[str, object]:
    """The median time of one step on random inputs, which all have this many rows. In a graph those are the edges.

    ``forward`` takes no gradients, and ``training`` those of the inputs and parameters. ``forces`` takes those of the
    inputs with ``create_graph=True``, then the parameters' gradient of their square.
    """
    pipeline = pipeline.to(device, dtype).train(mode != "forward")
    specs = {slot: pipeline.specs[slot] for slot in pipeline.wiring.required}
    nodes = math.ceil(rows / _EDGES_PER_NODE) if pipeline.wiring.has_index(specs) else rows
    indices = {slot: index.to(device) for slot, index in random_indices(specs, nodes, rows).items()}
    inputs = {
        slot: _sample(pipeline, slot, nodes if spec.domain == "node" else rows, dtype, device)
        for slot, spec in specs.items()
        if slot not in indices
    }
    leaves = [x.requires_grad_(mode != "forward") for x in _tensors(inputs)]
    inputs |= indices
    weights = [x for x in pipeline.parameters() if x.requires_grad]
    seeds: dict[int, Tensor] = {}

    def step() -> None:
        with torch.set_grad_enabled(mode != "forward"):
            outputs = pipeline(**inputs)
        if mode == "forward":
            return
        results = [y for y in _tensors(outputs) if y.requires_grad]
        if not seeds:
            seeds.update(enumerate(map(torch.randn_like, results)))
        wanted = leaves if mode == "forces" else leaves + weights
        is_forces = mode == "forces"
        grads = torch.autograd.grad(results, wanted, [*seeds.values()], create_graph=is_forces, allow_unused=True)
        if is_forces:
            squares = [g.square().sum() for g in grads if g is not None and g.requires_grad]
            if squares:
                torch.autograd.grad(squares, weights or leaves, allow_unused=True)

    start = time.perf_counter()
    step()
    first = time.perf_counter() - start
    timer = Timer("step()", globals={"step": step}, num_threads=torch.get_num_threads())
    measurement = timer.blocked_autorange(min_run_time=seconds)
    return {
        "rows": rows,
        "seconds": measurement.median,
        "interquartile_seconds": measurement.iqr,
        "rows_per_second": rows / measurement.median,
        "first_call_seconds": first,
        "backends": sorted({program.backend for program in explain(pipeline, **inputs).programs}),
    }


def _sample(pipeline: Pipeline, slot: str, rows: int, dtype: torch.dtype, device: torch.device) -> Any:
    if slot not in pipeline.wiring.layouts:
        raise ValueError(f"Random inputs need a layout, but {slot!r} holds {describe(pipeline.specs[slot])}.")
    tensors = [
        None if layout.optional else torch.randn(rows, *layout.argument.shape, dtype=dtype, device=device)
        for layout in pipeline.wiring.layouts[slot]
    ]
    return tuple(tensors) if len(tensors) > 1 else tensors[0]


def _tensors(slots: dict[str, Any]) -> list[Tensor]:
    return [x for x in tree_leaves(slots) if isinstance(x, Tensor)]
