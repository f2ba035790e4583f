"""From the gradient in each edge's vector to forces and virials, summed in float64 and in a fixed order."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

from equifuse.backends.cpu.codegen.emit import Function, Int, Variable
from equifuse.backends.cpu.codegen.steps import StepFrame
from equifuse.dynamics.compiling.interface import ABSENT, Status
from equifuse.dynamics.compiling.routines.job import Part, PartStep
from equifuse.dynamics.compiling.routines.values import (
    Double,
    Doubles,
    Int32s,
    Reals,
    all_of,
    is_given,
    triple,
)

FORCE, VIRIAL = 3, 9  # Their numbers in one row of sums.


def _sums_of(part: Part, frame: StepFrame, array: int, number: Int) -> Doubles:
    """One part's own sums, of shape ``(rows, width)``."""
    return Doubles(frame.address(array) + number * part.state.rows * part.state.width * 8)


@dataclass(frozen=True)
class Scatter(PartStep):
    """Takes the job, and each edge's source, vector and gradient. Each part adds its atoms' edges to its own sums."""

    def emit_part(self, f: Function, part: Part, frame: StepFrame) -> None:
        sources, vectors, gradients = frame.address(1), Reals(frame.address(2)), Reals(frame.address(3))
        sums, width, starts = _sums_of(part, frame, 4, part.number), part.state.width, part.state.starts
        sums.start.clear(part.state.rows * width * 8)
        total = Doubles(part.mine.virial)
        for atom in part.share(part.step.n_own):
            own = [Variable(Double.of(f, 0.0)) for _ in range(FORCE + VIRIAL)]
            for edge in f.range(starts[atom + 1], start=starts[atom]):
                gradient, source = triple(gradients, edge), sources[edge] * width
                terms = [*gradient, *(x * slope for x, slope in product(triple(vectors, edge), gradient))]
                for variable, term in zip(own, terms, strict=True):
                    variable.set(variable.get() - term)
                for k in range(FORCE):
                    sums[source + k] += terms[k]
                with f.when(width.compare(">", FORCE)):
                    for k in range(FORCE, FORCE + VIRIAL):
                        sums[source + k] -= terms[k] * 0.5
            for k in range(FORCE):
                sums[atom * width + k] += own[k].get()
            for k in range(VIRIAL):
                total[k] += own[FORCE + k].get()
            with f.when(width.compare(">", FORCE)):
                for k in range(FORCE, FORCE + VIRIAL):
                    sums[atom * width + k] += own[k].get() * 0.5


@dataclass(frozen=True)
class Collect(PartStep):
    """Takes the job, the network's energies and all parts' sums, and writes the step's results."""

    def emit_part(self, f: Function, part: Part, frame: StepFrame) -> None:
        self._energies(f, part, Reals(frame.address(1)))
        step, width, sums = part.step, part.state.width, _sums_of(part, frame, 2, f.integer(0))
        for other in f.range(part.state.parts, start=1):
            more = _sums_of(part, frame, 2, other)
            for row in part.share(part.state.rows):
                for place in f.range((row + 1) * width, start=row * width):
                    sums[place] += more[place]
        for row in part.share(part.state.rows):
            force = [sums[row * width + k] for k in range(FORCE)]
            culprit = row.compare("<", step.n_own).select(row, -1, row)
            part.refuse(~all_of(*(x.is_finite() for x in force)), Status.RESULT_NOT_FINITE, culprit)
            with f.when(is_given(step.forces)):
                for k in range(FORCE):
                    Doubles(step.forces)[row * FORCE + k] = force[k]
            with f.when(is_given(step.virials)):
                for k in range(VIRIAL):
                    Doubles(step.virials)[row * VIRIAL + k] = sums[row * width + (FORCE + k)]

    def _energies(self, f: Function, part: Part, learned: Reals) -> None:
        step = part.step
        for atom in part.share(step.n_own):
            energy = learned[atom] + Doubles(part.model.constants)[part.state.species[atom]]
            energy = Int32s(step.atomic_numbers)[atom].compare("==", ABSENT).select(0.0, energy, energy)
            part.refuse(~energy.is_finite(), Status.RESULT_NOT_FINITE, atom)
            part.mine.energy += energy
            with f.when(is_given(step.energies)):
                Doubles(step.energies)[atom] = energy
