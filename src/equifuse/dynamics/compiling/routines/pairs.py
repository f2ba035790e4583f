"""From the candidate pairs to the network's edges: those within the cutoff, sorted by their target.

It is a counting sort. Each part counts the edges that its candidates give to each atom, the counts become places,
and each part goes through its candidates again to fill those places.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from ctypes import sizeof
from dataclasses import dataclass

from llvmlite import ir

from equifuse.backends.cpu.codegen.emit import I32, I64, Function, Int, Variable
from equifuse.backends.cpu.codegen.steps import StepFrame, is_below
from equifuse.dynamics.compiling.interface import ABSENT, ATOMIC_NUMBERS, Status
from equifuse.dynamics.compiling.routines.job import Note, Part, PartStep
from equifuse.dynamics.compiling.routines.values import (
    Double,
    Doubles,
    Int32s,
    Reals,
    all_of,
    dot,
    is_given,
    triple,
)
from equifuse.potential import CLOSEST

Visit = Callable[[Int, Int, list[Double], Double], None]  # Takes a target, its neighbour, their vector and its square.


def _for_each_edge(f: Function, part: Part, visit: Visit) -> None:
    """Visit those of the part's candidates that are within the cutoff."""
    step = part.step
    own, atoms = step.n_own, step.n_own + step.n_ghosts
    positions, numbers = Doubles(step.positions), Int32s(step.atomic_numbers)
    limit = part.model.cutoff * part.model.cutoff

    def candidate(target: Int, neighbour: Int, shift: list[Double] | None) -> None:
        exists = all_of(is_below(target, own), is_below(neighbour, atoms))
        part.refuse(~exists, Status.BAD_INDEX, -1)
        with f.when(exists):
            vector = [a - b for a, b in zip(triple(positions, target), triple(positions, neighbour), strict=True)]
            if shift is not None:
                vector = [x - moved for x, moved in zip(vector, shift, strict=True)]
            square = dot(vector, vector)
            are_present = all_of(numbers[target].compare("!=", ABSENT), numbers[neighbour].compare("!=", ABSENT))
            with f.when(all_of(square.compare("<", limit), are_present)):
                visit(target, neighbour, vector, square)

    pairs, shifts = step.pairs, Int32s(step.shifts)
    with f.when(is_given(step.shifts)):
        cell = [triple(Doubles(step.cell), axis) for axis in range(3)]
        for pair in part.share(step.n_pairs):
            images = [Double.of(f, shifts[pair * 3 + axis]) for axis in range(3)]
            candidate(pairs[pair * 2], pairs[pair * 2 + 1], [dot(images, column) for column in zip(*cell, strict=True)])
    with f.when(~is_given(step.shifts)):
        for pair in part.share(step.n_pairs):
            candidate(pairs[pair * 2], pairs[pair * 2 + 1], None)
    with f.when(is_given(step.neighbours)):
        kept_bits = step.flag_bits.binary("xor", -1).binary("and_", 2**32 - 1)
        for atom in part.share(own):
            listed = Int32s(step.neighbours[atom].pointer())
            for place in f.range(Int32s(step.n_neighbours)[atom]):
                candidate(atom, listed[place].binary("and_", kept_bits), None)


def _row_of(f: Function, part: Part, atom: Int) -> Int:
    row, ghost = Variable(atom), atom - part.step.n_own
    with f.when(ghost.compare(">=", 0)):
        row.set(Int32s(part.step.ghost_rows)[ghost])
    return row.get()


def _counts_of(part: Part, number: Int) -> Int32s:
    return Int32s(part.state.counts + number * part.step.n_own * 4)


@dataclass(frozen=True)
class Count(PartStep):
    """Checks the atoms and finds their species. Counts each part's edges into each atom."""

    def emit_part(self, f: Function, part: Part, frame: StepFrame) -> None:
        part.mine.start.clear(f.integer(sizeof(Note)))
        for atom in part.share(part.step.n_own + part.step.n_ghosts):
            self._read_atom(f, part, atom)
        counts = _counts_of(part, part.number)
        counts.start.clear(part.step.n_own * 4)
        least, imbalance = Variable(Double.of(f, math.inf)), Variable(f.integer(0))

        def visit(target: Int, neighbour: Int, vector: list[Double], square: Double) -> None:
            counts[target] += 1
            imbalance.set(imbalance.get() + (target - neighbour) + dot(vector, _CHECKSUM_AXIS).truncated())
            with f.when(square.compare("<", least.get())):
                least.set(square)
                part.refuse(square.compare("<", CLOSEST**2), Status.COINCIDENT_ATOMS, target)

        _for_each_edge(f, part, visit)
        part.mine.least, part.mine.imbalance = least.get(), imbalance.get()

    def _read_atom(self, f: Function, part: Part, atom: Int) -> None:
        number, row = Int32s(part.step.atomic_numbers)[atom], _row_of(f, part, atom)
        is_absent, has_row = number.compare("==", ABSENT), is_below(row, part.state.rows)
        # An absent atom still has a row, in which the network computes a lone atom of some element that it has.
        species = Variable(is_absent.select(part.model.any_species, -1, atom))
        with f.when(is_below(number, f.integer(ATOMIC_NUMBERS))):
            species.set(part.model.species[number])
        position = triple(Doubles(part.step.positions), atom)
        part.refuse(~has_row, Status.BAD_INDEX, atom)
        part.refuse(all_of(is_absent, part.model.sums_structure.compare("!=", 0)), Status.BAD_ARGUMENT, atom)
        part.refuse(species.get().compare("<", 0), Status.UNKNOWN_ELEMENT, atom)
        part.refuse(~all_of(*(x.is_finite() for x in position)), Status.INPUT_NOT_FINITE, atom)
        is_foreign = all_of(has_row, row.compare(">=", part.step.n_own), ~is_absent)
        with f.when(is_foreign | atom.compare("<", part.step.n_own)):
            part.state.species[row] = species.get()


_CHECKSUM_AXIS = [2.0**20 * math.sqrt(prime) for prime in (2, 3, 5)]  # No lattice vector is at right angles to it.


@dataclass(frozen=True)
class Place(PartStep):
    """Turns each part's counts into those of the parts before it. Leaves each atom's total in ``starts[atom + 1]``."""

    def emit_part(self, f: Function, part: Part, frame: StepFrame) -> None:
        own, totals = part.step.n_own, part.state.starts + 8
        for atom in part.share(own):
            totals[atom] = 0
        for other in f.range(part.state.parts):
            counts = _counts_of(part, other)
            for atom in part.share(own):
                count, earlier = counts[atom], totals[atom]
                counts[atom], totals[atom] = earlier, earlier + count


@dataclass(frozen=True)
class Fill(PartStep):
    """Takes the job, and writes each edge's source, target and vector."""

    def emit_part(self, f: Function, part: Part, frame: StepFrame) -> None:
        sources, targets, vectors = frame.address(1), frame.address(2), Reals(frame.address(3))
        counts, starts = _counts_of(part, part.number), part.state.starts

        def visit(target: Int, neighbour: Int, vector: list[Double], square: Double) -> None:
            edge = starts[target] + counts[target]
            counts[target] += 1
            sources[edge], targets[edge] = _row_of(f, part, neighbour), target
            for axis in range(3):
                vectors[edge * 3 + axis] = vector[axis]

        _for_each_edge(f, part, visit)


_RUN_BITS, _LENGTH_BITS, _SPECIES_BITS = 9, 15, 7  # Of a key, from its lowest bits up.
_RUN = 1 << _RUN_BITS


@dataclass(frozen=True)
class Sort(PartStep):
    """Takes the job, the sources and the vectors, and orders each atom's edges by their source's species and length.

    Edges that follow each other then read neighbouring rows of a table. Nothing but speed depends on the order.
    """

    def emit_part(self, f: Function, part: Part, frame: StepFrame) -> None:
        for atom in part.share(part.step.n_own):
            stop = part.state.starts[atom + 1]
            for first in f.range(stop, start=part.state.starts[atom], step=_RUN):
                self._sort_run(f, part, frame, first, (stop - first).min(_RUN))

    def _sort_run(self, f: Function, part: Part, frame: StepFrame, first: Int, count: Int) -> None:
        sources, vectors = frame.address(1) + first * 8, Reals(frame.address(2) + first * (3 * f.tile.itemsize))
        lanes = f.tile.target.vector_bytes // 4
        keys, old_sources, old_vectors = Int32s(f.words(_RUN // 2 + lanes)), f.words(_RUN), Reals(f.words(3 * _RUN))
        scale = Double.of(f, 2**_LENGTH_BITS - 2) / (part.model.cutoff * part.model.cutoff)
        for edge in f.range(count):
            old_sources[edge] = source = sources[edge]
            vector = triple(vectors, edge)
            for axis in range(3):
                old_vectors[edge * 3 + axis] = vector[axis]
            species = part.state.species[source].binary("and_", 2**_SPECIES_BITS - 1)
            keys[edge] = (species * 2**_LENGTH_BITS + (dot(vector, vector) * scale).truncated()) * _RUN + edge
        for lane in range(lanes):
            keys[count + lane] = f.integer(2**31 - 1)
        for edge in f.range(count):
            place = _rank(f, keys, count, edge, lanes)
            sources[place] = old_sources[edge]
            for axis, x in enumerate(triple(old_vectors, edge)):
                vectors[place * 3 + axis] = x


def _rank(f: Function, keys: Int32s, count: Int, which: Int, lanes: int) -> Int:
    """How many keys are less than this one. Comparing all with all is quick, since it has no branch to mispredict."""
    b, kind = f.builder, ir.VectorType(I32, lanes)
    zeros = ir.Constant(kind, None)
    key = b.shuffle_vector(b.insert_element(zeros, (keys.start + which * 4).read(I32), I32(0)), zeros, zeros)
    less = Variable(Int(f, zeros))
    for other in f.range(count, step=lanes):
        is_less = b.icmp_signed("<", (keys.start + other * 4).read(kind), key)
        less.set(less.get() + Int(f, b.zext(is_less, kind)))
    return Int(f, b.zext(f.call(f"llvm.vector.reduce.add.v{lanes}i32", I32, less.get()), I64))


_SAME_VECTOR = 1e-8  # Of the square of the cutoff: the squared distance within which two roundings of a vector lie.


@dataclass(frozen=True)
class Reverse(PartStep):
    """Takes the job, the sources and the vectors, and writes each edge's reverse edge. No row may be foreign."""

    def emit_part(self, f: Function, part: Part, frame: StepFrame) -> None:
        sources, vectors, reverse = frame.address(1), Reals(frame.address(2)), frame.address(3)
        starts, limit = part.state.starts, part.model.cutoff * part.model.cutoff
        for atom in part.share(part.step.n_own):
            for edge in f.range(starts[atom + 1], start=starts[atom]):
                source, vector, found = sources[edge], triple(vectors, edge), Variable(edge)
                for other in f.range(starts[source + 1], start=starts[source]):
                    with f.when(sources[other].compare("==", atom)):
                        gap = [a + b for a, b in zip(vector, triple(vectors, other), strict=True)]
                        found.set(dot(gap, gap).compare("<", limit * _SAME_VECTOR).select(other, found.get(), other))
                reverse[edge] = found.get()
                # With ghosts, rounding can put just one direction of a pair within the cutoff. It contributes nothing.
                is_inside = dot(vector, vector).compare("<", limit * (1 - 1e-5))
                part.refuse(all_of(found.get().compare("==", edge), is_inside), Status.HALF_LIST, atom)


@dataclass(frozen=True)
class Spread(PartStep):
    """Takes the job, and gives every row the info that the first setting numbers, or 0 if that is -1."""

    is_index: bool

    def emit_part(self, f: Function, part: Part, frame: StepFrame) -> None:
        value = Variable(Double.of(f, 0.0))
        with f.when(frame.setting(0).compare(">=", 0)):
            value.set(Doubles(part.state.info)[frame.setting(0)])
        for row in part.share(frame.rows(1)):
            if self.is_index:
                frame.address(1)[row] = value.get().truncated()
            else:
                Reals(frame.address(1))[row] = value.get()
