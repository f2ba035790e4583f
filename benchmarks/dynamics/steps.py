"""Steps of dynamics through ASE, with the neighbour list, beside other calculators."""

from __future__ import annotations

import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.md import VelocityVerlet
from ase.md.velocitydistribution import thermalize_momenta

from benchmarks.dynamics import models
from benchmarks.hosts.models import crystal
from benchmarks.hosts.models import sevennet as stock_sevennet
from benchmarks.report import Report, duration, table, times
from benchmarks.timing import MismatchError
from equifuse.ase import Calculator

_LAP = 12  # Steps. A lap moves every atom by more than half a skin of 0.5 Å, so each holds one search for neighbours.
_STRIDE = 0.022  # Å
_SECONDS = 2.0

METHOD = f"""\
A step sets new positions and gets the forces through ASE. The atoms move on straight lines, fast enough that a
neighbour list with a skin of 0.5 Å is built anew once in {_LAP} steps. The calculators take turns at such laps, and
a time is the mean step of the best lap."""


def _laps(atoms: Atoms, calculator: Any, steps: int) -> Iterator[float]:
    atoms = atoms.copy()
    atoms.calc = calculator
    moves = np.random.default_rng(0).normal(size=atoms.positions.shape) * [0.01, 0.1, 0.1] + [1, 0, 0]
    moves *= _STRIDE / np.linalg.norm(moves, axis=1, keepdims=True)
    atoms.get_forces()
    while True:
        start = time.perf_counter()
        for _ in range(steps):
            atoms.positions += moves
            atoms.get_forces()
        yield (time.perf_counter() - start) / steps
        moves *= [1, -1, -1]


def race(atoms: Atoms, calculators: Mapping[str, Any], steps: Mapping[str, int] = {}) -> dict[str, float]:
    """Each calculator's seconds for a step, once their forces are seen to agree."""
    first, *others = (calculator.get_forces(atoms) for calculator in calculators.values())
    if not all(_error(forces, first) < 1e-3 for forces in others):
        raise MismatchError(f"The forces of {', '.join(calculators)} differ.")
    laps = {name: _laps(atoms, calculator, steps.get(name, _LAP)) for name, calculator in calculators.items()}
    best, end = dict.fromkeys(laps, np.inf), time.perf_counter() + _SECONDS
    while time.perf_counter() < end:
        for name, lap in laps.items():
            best[name] = min(best[name], next(lap))
    return best


def _error(forces: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(forces - expected) / np.linalg.norm(expected))


def _extracted(model: Path, atoms: Atoms) -> str:
    output = model.with_suffix(".json")
    if not output.exists():
        command = [Path(sys.executable).with_name("symmetrix_extract_mace"), "--model", model, "--output", output]
        subprocess.run([*command, "--atomic-numbers", *map(str, sorted(set(atoms.numbers)))], check=True)
    return str(output)


def beside_symmetrix(name: str, dtype: str, repeats: Sequence[int] = (1, 2, 3, 5)) -> Iterator[dict[str, str]]:
    from symmetrix import Symmetrix

    build, model = (crystal if name == "medium" else models.alloy), models.saved(name)
    theirs = Symmetrix(_extracted(model, build(1)), dtype=dtype, execution_profile="speed")
    exact = Calculator(model, "float64").get_forces(build(2))
    their_error = _error(theirs.get_forces(build(2)), exact)
    ours, tolerance = Calculator(model), 1e-4
    while dtype == "float64":  # The coarsest table that is at least as exact as theirs.
        ours, tolerance = Calculator(model, dtype, tolerance=tolerance), tolerance / 3
        if _error(ours.get_forces(build(2)), exact) <= their_error:
            break
    errors = f"{_error(ours.get_forces(build(2)), exact):.0e}, {their_error:.0e}"
    for repeat in repeats:
        atoms = build(repeat)
        seconds = race(atoms, {"equifuse": ours, "Symmetrix-XL": theirs})
        row = {"Model": name, "Dtype": dtype, "Atoms": f"{len(atoms):,}"}
        row |= {name: duration(step / len(atoms)) for name, step in seconds.items()}
        yield (row | {"Speed-up": times(seconds["Symmetrix-XL"] / seconds["equifuse"]), "Errors": errors})


def symmetrix(report: Report) -> None:
    cases = ("medium", "float32"), ("medium", "float64"), ("density", "float32")
    rows = [row for case in cases for row in beside_symmetrix(*case)]
    legend = f"""\
Times are per atom, beside Symmetrix-XL {metadata.version("symmetrix-xl")} with its `speed` profile. *medium* is
MACE medium with fresh weights on rattled MgO. *density* adds the density blocks, the Agnesi transform and ZBL, on
(Mg,Ca)O. *Errors* are ours, then theirs: the relative root-mean-square error of the forces on 64 atoms, against
float64 with no tables."""
    report.publish("Steps of dynamics beside Symmetrix-XL", METHOD, legend, table(rows))


def sevennet(report: Report) -> None:
    atoms = crystal(3)
    calculators = {"equifuse": Calculator(models.sevennet_0()), "SevenNet": stock_sevennet()}
    for _ in range(2):  # TorchScript settles on its third call.
        calculators["SevenNet"].get_forces(crystal(1, "Si")), calculators["SevenNet"].get_forces(crystal(1))
    seconds = race(atoms, calculators, {"SevenNet": 3})
    row = {"Atoms": len(atoms)} | {name: duration(step / len(atoms)) for name, step in seconds.items()}
    row["Speed-up"] = times(seconds["SevenNet"] / seconds["equifuse"])
    legend = (
        "Times are per atom of rattled MgO, in float32. SevenNet's calculator keeps no list, and its laps are shorter."
    )
    report.publish("Steps of dynamics with SevenNet-0", METHOD, legend, table([row]))


def drift(report: Report) -> None:
    rows, steps = [], 2000
    for name, calculator in (("equifuse", Calculator(models.sevennet_0())), ("SevenNet", stock_sevennet())):
        atoms = crystal(1, "Si")
        atoms.calc = calculator
        thermalize_momenta(atoms, 600, rng=np.random.default_rng(0))
        energies = [atoms.get_total_energy() for _ in VelocityVerlet(atoms, units.fs).irun(steps)]
        slope, _ = np.polyfit(np.arange(len(energies)), energies, 1)
        found = {"Drift": slope * steps, "Spread": np.std(energies)}
        rows.append({"Calculator": name} | {key: f"{1e6 * x / len(atoms):.2f} µeV" for key, x in found.items()})
    legend = f"""\
{steps:,} steps of 1 fs from the same start: SevenNet-0 in float32 on 8 atoms of silicon, given velocities of 600 K.
*Drift* is the change along a line fitted to the total energy per atom, and *spread* is that energy's standard
deviation."""
    report.publish("Conservation of energy", legend, table(rows))
