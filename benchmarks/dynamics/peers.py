"""Steps of MACE beside Symmetrix-XL: on this machine's cores, and projected to a whole node."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from ase import Atoms

from benchmarks.dynamics import models
from benchmarks.dynamics.steps import LAP, METHOD, check_agreement, force_error, lap_of, race
from benchmarks.report import Report, command, duration, times
from benchmarks.threads.projection import times_of
from equifuse.ase import Calculator
from references.pages import machine, renew_section, table
from references.structures import alloy
from references.timing import best_time

_WAYS = {"default": {}, "speed": {"execution_profile": "speed"}, "staged": {"execution_pipeline": "staged"}}
_REPEATS = {16: 5, 64: (8, 9, 9)}  # Of the crystal's cell, for so many threads.

_CASE = """\
The model is MACE medium in float32 with fresh weights, density blocks, the Agnesi transform and ZBL. The structure is
rattled (Mg,Ca)O. Times are per atom. Symmetrix-XL {version} can run in three ways: its default, the `speed` profile
and the `staged` pipeline. Each is tried on a few steps of each structure, and the quickest is raced."""

_NODE = f"""\
These are projections, which know nothing of memory bandwidth or sockets: a time is the processor time of the
busiest thread. A step sets new positions and gets the forces through ASE. A time is the mean of {LAP} steps, of which
one builds the neighbour list anew."""


def _extracted(model: Path, atoms: Atoms) -> str:
    output = model.with_suffix(".json")
    if not output.exists():
        command = [Path(sys.executable).with_name("symmetrix_extract_mace"), "--model", model, "--output", output]
        subprocess.run([*command, "--atomic-numbers", *map(str, sorted(set(atoms.numbers)))], check=True)
    return str(output)


def _ways(model: Path) -> dict[str, Any]:
    from symmetrix import Symmetrix

    extracted = _extracted(model, alloy(1))
    return {name: Symmetrix(extracted, dtype="float32", **options) for name, options in _WAYS.items()}


def _quickest(ways: dict[str, Any], atoms: Atoms, seconds_of: Callable[[Callable[[], None]], float]) -> str:
    """The name of the way that takes the least time for one step."""
    return min(ways, key=lambda name: seconds_of(lap_of(atoms, ways[name], 1)))


def _row(atoms: Atoms, way: str, seconds: dict[str, float]) -> dict[str, str]:
    row = {"Atoms": f"{len(atoms):,}"} | {name: duration(step / len(atoms)) for name, step in seconds.items()}
    return row | {"Its way": way, "Speed-up": times(seconds["Symmetrix-XL"] / seconds["equifuse"])}


def _races(model: Path, ours: Calculator, repeats: Sequence[int]) -> Iterator[dict[str, str]]:
    ways, exact = _ways(model), Calculator(model, "float64").get_forces(sample := alloy(2))
    for atoms in map(alloy, repeats):
        way = _quickest(ways, atoms, partial(best_time, calls=2))
        calculators = {"equifuse": ours, "Symmetrix-XL": ways[way]}
        row = _row(atoms, way, race(atoms, calculators))
        errors = [force_error(calculator.get_forces(sample), exact) for calculator in calculators.values()]
        yield row | {"Errors": ", ".join(f"{error:.0e}" for error in errors)}


def symmetrix(report: Report) -> None:
    model = models.saved("density")
    rows = list(_races(model, Calculator(model, tolerance=5e-7), (1, 2, 3, 5)))
    errors = """\
*Errors* are ours, then theirs: the relative root-mean-square error of the forces on 64 atoms, against float64 with no
tables."""
    case = _CASE.format(version=metadata.version("symmetrix-xl"))
    report.publish(METHOD, case, table(rows), errors)


def node(report: Report) -> None:
    """Renews the section for this process's number of threads, since Symmetrix-XL cannot change it."""
    threads, model = torch.get_num_threads(), models.saved("density")
    if threads not in _REPEATS:
        raise SystemExit(f"Give --threads {' or '.join(map(str, _REPEATS))}.")

    def busiest(run: Callable[[], None]) -> float:
        return max(times_of(run))

    atoms, ways = alloy(_REPEATS[threads]), _ways(model)
    way = _quickest(ways, atoms, busiest)
    ways = {way: ways[way]}  # The others hold gigabytes.
    calculators = {"equifuse": Calculator(model, tolerance=5e-7), "Symmetrix-XL": ways[way]}
    check_agreement(atoms, calculators)
    row = _row(atoms, way, {name: busiest(lap_of(atoms, each)) / LAP for name, each in calculators.items()})

    case = _CASE.format(version=metadata.version("symmetrix-xl"))
    origin = f"Projected by `{command()}` on {machine(report.device)}."
    renew_section(report.page, [*report.headings, "Method"], _NODE, case)
    renew_section(report.page, [*report.headings, f"Projected to {threads} threads"], table([row]), origin)
    print(table([row]))
