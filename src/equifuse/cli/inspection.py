"""The report of ``equifuse check``, as plain data."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from equifuse.cli import crystals
from equifuse.cli.samples import random_indices
from equifuse.cli.waste import find_waste
from equifuse.pipeline.loader import load_with_lines
from equifuse.pipeline.module import Pipeline, Slots, gather, store
from equifuse.pipeline.specs import MultivectorSpec, Spec, describe, is_index, layouts_of
from equifuse.pipeline.wiring import Stage, Wiring
from equifuse.runtime.choice import backend
from equifuse.testing import equivariance_error
from equifuse.tracing.tape import Run
from equifuse.tracing.tracer import record

Report = dict[str, Any]

_ROWS = 8  # Of every input, so a graph has as many edges as nodes.


def check(path: Path, inputs: Mapping[str, Spec] | None, tolerance: float) -> Report:
    """Each stage's layouts, size, cost and equivariance error, with what is wrong or wasted."""
    with _exact():
        pipeline, potential, lines, unread = load_with_lines(path, inputs)
        programs = pipeline.programs
        stages: list[Report] = []
        errors: list[Report] = []
        optional = () if potential is None else ("batch", "reverse")  # A potential offers these unasked.
        warnings = [waste._asdict() for waste in find_waste(pipeline.eval()) if waste.slot not in optional]
        for position, stage in enumerate(pipeline.wiring.stages):
            module = pipeline.transforms[stage.id]
            program = next((i for i, names in enumerate(programs) if stage.id in names), None)
            cost = None if program is None else _multiply_adds(pipeline.eval(), position)
            error, problem = _measure(pipeline, position, tolerance)
            if problem:
                kind, message = problem
                found = warnings if kind == "not-measured" else errors
                found.append({"kind": kind, "stage": stage.id, "message": message})
            stages.append(
                {
                    "id": stage.id,
                    "transform": stage.transform,
                    "inputs": [_slot(pipeline, slot) for slot in stage.inputs],
                    "outputs": [_slot(pipeline, slot) for slot in stage.outputs],
                    "parameters": sum(x.numel() for x in module.parameters()),
                    "multiply_adds": cost,
                    "program": program,
                    "equivariance_error": error,
                }
            )
        crystal_error = None if errors else _on_crystals(pipeline, errors, warnings)
    for entry in (*errors, *warnings):
        entry |= {"file": str(path), "line": lines.get(entry["stage"])}
    warnings += [
        {"kind": "unread-option", "stage": x.stage, "message": x.cause, "file": x.file, "line": x.line} for x in unread
    ]
    measured = [stage["equivariance_error"] for stage in stages if stage["equivariance_error"] is not None]
    return {
        "ok": not errors,
        "file": str(path),
        "stages": stages,
        "outputs": pipeline.wiring.outputs,
        "programs": programs,
        "parameters": sum(x.numel() for x in pipeline.parameters()),
        "multiply_adds": sum(stage["multiply_adds"] or 0 for stage in stages),
        "equivariance_error": max(measured, default=None),
        "crystal_error": crystal_error,
        "tolerance": tolerance,
        "errors": errors,
        "warnings": warnings,
    }


def _on_crystals(pipeline: Pipeline, errors: list[Report], warnings: list[Report]) -> float | None:
    """The recipe's error on perfect crystals. What it finds is added to the two lists."""
    try:
        error, finding = crystals.measure(pipeline)
    except Exception as failure:  # A plugin may raise anything.
        message = f"It cannot be run on a perfect crystal. {type(failure).__name__}: {failure}"
        warnings.append({"kind": "not-measured", "stage": None, "message": message})
        return None
    if finding:
        entry = {"kind": "follows-noise", "stage": finding.stage, "message": finding.message}
        (warnings if finding.excused else errors).append(entry)
    return error if error is not None and math.isfinite(error) else None


@contextmanager
def _exact() -> Iterator[None]:
    """Work in float64, from a fixed seed, on the ``torch`` back end.

    So plugins build their constants exactly, every run draws the same weights, and no kernel need be compiled.
    """
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with backend("torch"), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        torch.set_default_dtype(default)


def _slot(pipeline: Pipeline, slot: str) -> dict[str, str]:
    return {"slot": slot, "domain": pipeline.specs[slot].domain, "layout": describe(pipeline.specs[slot])}


def _multiply_adds(pipeline: Pipeline, position: int) -> int:
    equation = pipeline.transforms.equation(position)
    assert equation is not None
    _, tape = record(pipeline, equation, dict(equation.layouts or {}))
    return sum(step.program.program.multiply_adds for step in tape.steps if isinstance(step, Run))


def _measure(pipeline: Pipeline, position: int, tolerance: float) -> tuple[float | None, tuple[str, str] | None]:
    """Measure a stage's equivariance error, and give the kind and message of its problem if it has one.

    The stage runs alone on fresh inputs, so that no other stage can hide its error.
    """
    stage = pipeline.wiring.stages[position]
    reads, specs = pipeline.wiring.reads((position,)), pipeline.specs
    for slot in (*reads, *stage.outputs):
        if _kinds(specs[slot]) is None:
            return None, ("not-measured", f"Its equivariance is not measured: {slot!r} holds {describe(specs[slot])}.")
    if not reads:
        return None, ("not-measured", "Its equivariance is not measured: it has no input.")
    moving = [slot for slot in reads if not is_index(specs[slot])]
    if not moving:  # No rotation changes an index.
        return None, None

    def kinds(slots: Sequence[str]) -> list[Any]:
        return [kind for slot in slots for kind in _kinds(specs[slot]) or ()]

    inputs, outputs = kinds(moving), kinds(stage.outputs)
    subgroup = any(getattr(specs[slot], "subgroup", False) for slot in (*reads, *stage.outputs))
    alone = _Alone(stage, reads, pipeline)
    try:
        error = max(
            equivariance_error(alone.train(mode), inputs, outputs, subgroup=subgroup, perturb=True, rows=_ROWS)
            for mode in (True, False)
        )
    except Exception as failure:  # A plugin may raise anything.
        return None, ("fails", f"It fails on random float64 inputs. {type(failure).__name__}: {failure}")
    if not math.isfinite(error):
        return None, ("not-equivariant", "Its outputs on random inputs are not finite, or vanish in one frame only.")
    if error > tolerance:
        return error, ("not-equivariant", f"Not equivariant: its relative error is {error:.1e}, over {tolerance:g}.")
    return error, None


def _kinds(spec: Spec) -> list[Any] | None:
    """A slot's tensors as :mod:`equifuse.testing` describes them."""
    if isinstance(spec, MultivectorSpec):
        return [(spec.mv_channels, 16), spec.s_channels or None]
    if spec.representation == "scalar" and spec.irreps is None and spec.width:
        return [f"{spec.width}x0e"]
    return list(layouts_of(spec) or ()) or None


class _Alone(nn.Module):
    """One stage as a function of flat tensors, on a fixed graph if it needs one, with the checks of a pipeline."""

    def __init__(self, stage: Stage, reads: tuple[str, ...], whole: Pipeline) -> None:
        super().__init__()
        specs = {slot: whole.specs[slot] for slot in (*reads, *stage.outputs)}
        self.pipeline = Pipeline(Wiring(reads, [stage], {}, specs), {stage.id: whole.transforms[stage.id]})
        self.indices = random_indices(specs, _ROWS, _ROWS)

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        wiring = self.pipeline.wiring
        slots: Slots = {slot: (index,) for slot, index in self.indices.items()}
        store(wiring, slots, [slot for slot in wiring.inputs if slot not in slots], inputs)
        self.pipeline.call_stage(wiring.stages[0], slots)
        return gather(slots, wiring.stages[0].outputs)
