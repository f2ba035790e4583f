"""What the calculator gains on a user's own potential, and what its tables cost in screening."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.build import bulk
from ase.calculators import calculator

from benchmarks.dynamics.steps import race
from benchmarks.report import Report, duration, times
from equifuse import Potential
from equifuse.ase import Calculator
from references.hosts import mace
from references.pages import ROOT, table
from references.timing import timed

_COMPOSITIONS, _STEPS = 50, 20


class ThroughAutograd(calculator.Calculator):
    """The calculator that a user would write around ``potential(graph)``. It runs on fused kernels too."""

    implemented_properties = ("energy", "forces")

    def __init__(self, potential: Potential) -> None:
        super().__init__()
        self.potential = potential.requires_grad_(False)

    def calculate(self, atoms: Any = None, *changes: Any) -> None:
        super().calculate(atoms)
        with torch.no_grad():
            predicted = self.potential(self.potential.graph(atoms))
        self.results = {"energy": predicted.energy.item(), "forces": predicted.forces.numpy()}


def potential(report: Report) -> None:
    sys.path.append(str(ROOT / "examples"))
    from train_potential import SaltPotential

    rows = []
    for width, cutoff in (32, 5.0), (32, 6.0), (64, 6.0):
        torch.manual_seed(0)
        model = SaltPotential({"Na": 0.0, "Cl": 0.0}, width, cutoff)
        calculators = {"Calculator": Calculator(model), "Through autograd": ThroughAutograd(model)}
        for repeat in (3, 5):
            atoms = bulk("NaCl", "rocksalt", a=5.64, cubic=True).repeat(repeat)
            atoms.rattle(0.1, seed=0)
            seconds = race(atoms, calculators)
            row = {"Channels": width, "Cutoff": f"{cutoff:g} Å", "Atoms": f"{len(atoms):,}"}
            row |= {name: duration(step / len(atoms)) for name, step in seconds.items()}
            rows.append(row | {"Speed-up": times(seconds["Through autograd"] / seconds["Calculator"])})
    legend = """\
Times are per atom of rattled NaCl, in float32. The model is that of `examples/train_potential.py`, two convolutions and
two GLUs, with fresh weights. *Through autograd* builds a graph at each step and calls `potential(graph)`."""
    report.publish(legend, table(rows))


def _screen(calculator: Calculator, atoms: Atoms) -> None:
    for step in range(_STEPS):
        atoms.rattle(0.01, seed=step)
        calculator.get_forces(atoms)


def screening(report: Report) -> None:
    numbers, random = list(range(8, 48)), np.random.default_rng(0)
    model = mace.model(numbers=numbers, distance_transform="Agnesi", pair_repulsion=True)
    calculators = {"Default": Calculator(model), "`tolerance=0`": Calculator(model, tolerance=0)}
    seconds = dict.fromkeys(calculators, 0.0)
    for number in range(1 + _COMPOSITIONS):
        atoms = bulk("Cu", a=4.2, cubic=True).repeat((2, 1, 1))[: random.integers(4, 9)]
        if len(atoms) == 4:
            atoms.cell[0] /= 2
        atoms.numbers = random.choice(random.choice(numbers, random.integers(2, 5), replace=False), len(atoms))
        for name, each in calculators.items():
            _, took = timed(partial(_screen, each, atoms.copy()))
            if number > 0:  # The first builds the kernels.
                seconds[name] += took
    row = {name: duration(total) for name, total in seconds.items()}
    row["Ratio"] = times(seconds["Default"] / seconds["`tolerance=0`"])
    legend = f"""\
The time for {_COMPOSITIONS} random compositions of 4 to 8 atoms and up to four elements, with {_STEPS} steps each. The
model is MACE medium for 40 elements with the Agnesi transform and ZBL, so each pair of elements has its own table."""
    report.publish(legend, table([row]))
