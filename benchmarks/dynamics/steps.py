"""Steps of dynamics through ASE, with the neighbour list, beside other calculators."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.md import VelocityVerlet
from ase.md.velocitydistribution import thermalize_momenta

from benchmarks.dynamics import models
from benchmarks.report import Report, duration, times
from equifuse.ase import Calculator
from references.hosts import sevennet as sevennet_host
from references.pages import table
from references.structures import crystal, perovskite
from references.timing import MismatchError, in_turns

LAP = 12  # Steps. A lap moves every atom by more than half a skin of 0.5 Å, so each holds one search for neighbours.
_STRIDE = 0.022  # Å
_SECONDS = 2.0

METHOD = f"""\
A step sets new positions and gets the forces through ASE. The atoms move on straight lines, fast enough that a
neighbour list with a skin of 0.5 Å is built anew once in {LAP} steps. The calculators take turns at such laps, and
a time is the mean step of the best lap."""


def lap_of(atoms: Atoms, calculator: Any, steps: int = LAP) -> Callable[[], None]:
    """A function that runs the next lap."""
    atoms = atoms.copy()
    atoms.calc = calculator
    moves = np.random.default_rng(0).normal(size=atoms.positions.shape) * [0.01, 0.1, 0.1] + [1, 0, 0]
    moves *= _STRIDE / np.linalg.norm(moves, axis=1, keepdims=True)
    atoms.get_forces()

    def run() -> None:
        for _ in range(steps):
            atoms.positions += moves
            atoms.get_forces()
        moves[:, 1:] *= -1

    return run


def check_agreement(atoms: Atoms, calculators: Mapping[str, Any]) -> None:
    first, *others = (calculator.get_forces(atoms) for calculator in calculators.values())
    if not all(force_error(forces, first) < 1e-3 for forces in others):
        raise MismatchError(f"The forces of {', '.join(calculators)} differ.")


def race(atoms: Atoms, calculators: Mapping[str, Any], steps: Mapping[str, int] = {}) -> dict[str, float]:
    """Each calculator's seconds for a step, once their forces are seen to agree."""
    check_agreement(atoms, calculators)
    laps = {name: lap_of(atoms, calculator, steps.get(name, LAP)) for name, calculator in calculators.items()}
    timings = in_turns(laps, rounds=2, seconds=_SECONDS)
    return {name: timing.best / steps.get(name, LAP) for name, timing in timings.items()}


def force_error(forces: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(forces - expected) / np.linalg.norm(expected))


def small(report: Report) -> None:
    """How much of a small cell's step is overhead."""
    cell = perovskite()
    calculator, rows, per_atom = Calculator(models.saved("density"), tolerance=5e-7), [], []
    for atoms in (cell.copy(), cell.repeat((2, 4, 5))):
        atoms.rattle(0.05, seed=0)
        per_atom.append(race(atoms, {"equifuse": calculator})["equifuse"] / len(atoms))
        rows.append({"Atoms": len(atoms), "Time": duration(per_atom[-1])})
    legend = f"""\
Times are per atom of rattled SrTiO₃, for MACE medium with density blocks, in float32 with its tables. An atom of the
small cell takes **{times(per_atom[0] / per_atom[1])}** as long as one of the large cell."""
    report.publish(legend, table(rows))


def sevennet(report: Report) -> None:
    atoms = crystal(3)
    calculators = {"equifuse": Calculator(sevennet_host.checkpoint()), "SevenNet": sevennet_host.calculator()}
    for _ in range(2):  # TorchScript settles on its third call.
        calculators["SevenNet"].get_forces(crystal(1, "Si")), calculators["SevenNet"].get_forces(crystal(1))
    seconds = race(atoms, calculators, {"SevenNet": 3})
    row = {"Atoms": len(atoms)} | {name: duration(step / len(atoms)) for name, step in seconds.items()}
    row["Speed-up"] = times(seconds["SevenNet"] / seconds["equifuse"])
    legend = (
        "Times are per atom of rattled MgO, in float32. SevenNet's calculator keeps no list, and its laps are shorter."
    )
    report.publish(legend, table([row]))


def drift(report: Report) -> None:
    rows, steps = [], 2000
    for name, calculator in (
        ("equifuse", Calculator(sevennet_host.checkpoint())),
        ("SevenNet", sevennet_host.calculator()),
    ):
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
    report.publish(legend, table(rows))
