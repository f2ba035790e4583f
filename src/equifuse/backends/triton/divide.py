"""From strips to tasks.

A strip is a list of lines, so gathering, concatenating and padding only rearrange line numbers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from equifuse.backends import strips
from equifuse.backends.strips import Column, Mixes, Polynomial, Strip
from equifuse.backends.triton import fusion, tuning
from equifuse.backends.triton.fusion import Formula
from equifuse.backends.triton.tables import NOTHING, by_target
from equifuse.backends.triton.tasks import (
    ONE,
    ZERO,
    Apply,
    LibraryMix,
    LibraryOuter,
    Lines,
    LineTask,
    Load,
    Mix,
    Outer,
    Store,
    Sum,
    Work,
)
from equifuse.program.ops import Put, Shared, Take
from equifuse.program.program import Program
from equifuse.program.view import View


def divide(program: Program) -> Work:
    """The tasks of a program, on lines that are numbered but have no place in memory yet."""
    lowered = strips.lower(program)
    divider = _Divider(program, fusion.fuse(lowered))
    for strip in lowered.strips:
        divider.add(strip)
    divider.store(lowered.writes)
    for accumulation in lowered.accumulations:
        divider.accumulate(accumulation)
    divider.finish_groups()
    divider.finish_products()
    return Work([*divider.loads.values(), *divider.tasks, *divider.library_mixes()], divider.constants, divider.count)


def _is_large(matrix: View) -> bool:
    """Whether products with this matrix should go to cuBLAS."""
    return matrix.size >= tuning.LIBRARY_INTENSITY * sum(matrix.shape)


@dataclass(eq=False)
class _Group:
    """The strips of one formula, and those among them that it stores."""

    members: list[Strip]
    results: list[Strip]


class _Divider:
    """Gives each strip its lines, and the level from which those can be read, and collects the tasks."""

    def __init__(self, program: Program, clusters: dict[Strip, list[Strip]]) -> None:
        self.widths = [x.size for x in program.arguments + program.results]
        self.clusters = clusters
        self.count = 2
        self.constants: dict[float | View, Lines] = {0.0: np.array([ZERO]), 1.0: np.array([ONE])}
        self.lines: dict[Strip, Lines] = {}
        self.level: dict[Strip, int] = {}
        self.loads: dict[int, Load] = {}
        self.tasks: list[LineTask] = []
        self.groups: dict[Strip, _Group] = {}
        self.products: dict[tuple[int, int, int], dict[Strip, Sum]] = defaultdict(dict)
        self.large: dict[tuple[int, Mixes], list[tuple[Lines, Lines]]] = defaultdict(list)

    def add(self, strip: Strip) -> None:
        match strip.op:
            case Column():
                self.lines[strip], self.level[strip] = self.column(strip.op, strip.copies), 0
            case Shared(vector):
                self.lines[strip], self.level[strip] = self.constant(vector, strip.copies), 0
            case Polynomial(terms) if not strip.args:
                self.lines[strip] = self.constant(float(sum(c for c, _ in terms)), 1).repeat(strip.copies)
                self.level[strip] = 0
            case Take(index):
                self.lines[strip], self.level[strip] = self.lines[strip.args[0]][list(index)], self.latest(strip.args)
            case Put(indices):
                self.lines[strip], self.level[strip] = self.put(strip, np.concatenate(indices))
            case Mixes():
                self.lines[strip], self.level[strip] = self.mix(strip, strip.op)
            case Polynomial() if fusion.is_long(strip):
                self.lines[strip], self.level[strip] = self.long_polynomial(strip)
            case _ if strip in self.clusters:
                self.lines[strip], self.level[strip] = self.new(strip.copies), self.group(self.clusters[strip])

    def new(self, count: int) -> Lines:
        """Lines that nothing uses yet."""
        self.count += count
        return np.arange(self.count - count, self.count)

    def latest(self, operands: Sequence[Strip]) -> int:
        return max(self.level[x] for x in operands)

    def constant(self, source: float | View, count: int) -> Lines:
        if source not in self.constants:
            self.constants[source] = self.new(count)
        return self.constants[source]

    def column(self, column: Column, copies: int) -> Lines:
        position = column.argument
        if position not in self.loads:
            self.loads[position] = Load(0, NOTHING, np.full(self.widths[position], ZERO), position)
        lines = self.loads[position].writes[column.start :: column.step][:copies]
        lines[lines == ZERO] = self.new(int(np.sum(lines == ZERO)))
        return lines.copy()

    def group(self, members: list[Strip]) -> int:
        """Put a cluster of strips into a formula, and return its level.

        If its latest inputs all come from one other formula, and there is room, it continues that formula.
        """
        inputs = fusion.inputs(members)
        level = self.latest(inputs)
        joined, *others = {self.groups.get(x) for x in inputs if self.level[x] == level}
        if joined is None or others or not fusion.fits(joined.members + members):
            joined, level = _Group([], []), level + 1
        joined.members += members
        joined.results.append(members[-1])
        self.groups[members[-1]] = joined
        return level

    def apply(self, members: Sequence[Strip], results: Sequence[Strip]) -> None:
        formula, inputs, coefficients = fusion.formula(members, results)
        reads, writes = (np.stack([self.lines[x] for x in group]) for group in (inputs, results))
        self.tasks.append(Apply(self.level[results[0]], reads, writes, formula, coefficients))

    def put(self, strip: Strip, targets: Lines) -> tuple[Lines, int]:
        terms = by_target(targets, np.concatenate([self.lines[x] for x in strip.args]), strip.copies, ZERO)
        lines, level = terms[0].copy(), self.latest(strip.args)
        summed = np.flatnonzero(np.bincount(targets) > 1)  # The copies that several parts write.
        if len(summed):
            lines[summed], level = self.add_up(terms[:, summed], level + 1)
        return lines, level

    def add_up(self, terms: Lines, level: int) -> tuple[Lines, int]:
        return self.sum(np.stack([terms, np.full_like(terms, ONE)]), [1.0] * len(terms), level)

    def sum(self, factors: Lines, coefficients: Sequence[float], level: int) -> tuple[Lines, int]:
        """Add the tasks of a sum of products, and return its lines and their level.

        A long sum becomes a tree, since a block works through the terms of one sum in turn.
        """
        parts = []
        for start in range(0, len(coefficients), tuning.SUM_LENGTH):
            chosen = slice(start, start + tuning.SUM_LENGTH)
            parts.append(self.new(factors.shape[2]))
            self.tasks.append(Sum(level, factors[:, chosen], parts[-1], coefficients[chosen]))
        return (parts[0], level) if len(parts) == 1 else self.add_up(np.stack(parts), level + 1)

    def terms(self, strip: Strip) -> tuple[Lines, list[float]]:
        """The two factors and the coefficient of each term of a polynomial."""
        assert isinstance(strip.op, Polynomial)
        operands = np.stack([*(self.lines[x] for x in strip.args), np.full(strip.copies, ONE)])
        pairs = np.array([(*factors, -1, -1)[:2] for _, factors in strip.op.terms])
        return operands[pairs.T], [c for c, _ in strip.op.terms]

    def long_polynomial(self, strip: Strip) -> tuple[Lines, int]:
        factors, coefficients = self.terms(strip)
        level = self.latest(strip.args) + 1
        if len(coefficients) > tuning.SUM_LENGTH:
            return self.sum(factors, coefficients, level)
        task = Sum(level, factors, self.new(strip.copies), coefficients)
        self.products[level, strip.origin, strip.copies][strip] = task
        return task.writes, level

    def finish_groups(self) -> None:
        """Make a task of each formula. It stores only those of its results that some task reads."""
        groups = dict.fromkeys(self.groups.values())
        operands = [self.lines[x] for group in groups for x in fusion.inputs(group.members)]
        operands += [task.reads.ravel() for task in (*self.tasks, *self.library_mixes())]
        operands += [task.reads.ravel() for product in self.products.values() for task in product.values()]
        read = np.zeros(self.count, bool)
        read[np.concatenate([NOTHING, *operands])] = True
        alike: dict[tuple[int, Formula], list[_Group]] = defaultdict(list)
        for group in groups:
            group.results = [x for x in group.results if read[self.lines[x]].any()]
            if group.results:
                alike[self.level[group.results[0]], fusion.formula(group.members, group.results)[0]].append(group)
        for (level, formula), batch in alike.items():
            # A lone polynomial on a few lines joins the looped sums of its level, which saves a call.
            is_polynomial = len(formula.operations) == 1 and formula.operations[0].function is None
            looped = is_polynomial and sum(group.members[0].copies for group in batch) < 2 * tuning.SUM_LINES
            for group in batch:
                if looped:
                    factors, coefficients = self.terms(group.members[0])
                    self.tasks.append(Sum(level, factors, self.lines[group.members[0]], coefficients))
                else:
                    self.apply(group.members, group.results)

    def finish_products(self) -> None:
        """Unroll the products whose components share operands, and leave the other polynomials as looped sums."""
        unrolled = fusion.worth_unrolling([list(group) for group in self.products.values()])
        for group in self.products.values():
            if next(iter(group)) in unrolled:
                self.apply(list(group), list(group))
            else:
                self.tasks += group.values()

    def mix(self, strip: Strip, op: Mixes) -> tuple[Lines, int]:
        level, lines = self.latest(strip.args) + 1, self.new(strip.copies)
        operands = [self.lines[x] for x in strip.args]
        addend = operands[len(op.terms) :]
        if any(_is_large(matrix) for _, matrix in op.terms):
            self.large[level, op].append((np.concatenate(operands[: len(op.terms)]), lines))
            return self.add_up(np.stack([lines, *addend]), level + 1) if addend else (lines, level)
        padding = [] if addend else [np.full(strip.copies, ZERO)]
        self.tasks.append(Mix(level, np.concatenate(operands + padding), lines, op.terms))
        return lines, level

    def library_mixes(self) -> list[LineTask]:
        return [
            LibraryMix(level, np.stack([x for x, _ in pairs], 1), np.stack([y for _, y in pairs], 1), op.terms)
            for (level, op), pairs in self.large.items()
        ]

    def store(self, writes: Sequence[tuple[Column, Strip]]) -> None:
        stores: dict[int, Store] = {}
        for column, strip in writes:
            position = column.argument
            if position not in stores:
                stores[position] = Store(0, np.full(self.widths[position], ZERO), NOTHING, position)
            stores[position].reads[column.start :: column.step][: strip.copies] = self.lines[strip]
            stores[position].level = max(stores[position].level, self.level[strip] + 1)
        self.tasks += stores.values()

    def accumulate(self, accumulation: strips.Accumulation) -> None:
        matrix, terms = accumulation.matrix, accumulation.terms
        level = self.latest(accumulation.operands) + 1
        reads = np.stack([np.concatenate([self.lines[a], self.lines[b]]) for _, a, b in terms], 1)
        coefficients = [c for c, _, _ in terms]
        if not _is_large(matrix):
            self.tasks.append(Outer(level, reads, NOTHING, matrix, coefficients))
            return
        for c in dict.fromkeys(coefficients):
            self.tasks.append(LibraryOuter(level, reads[:, np.equal(coefficients, c)], NOTHING, matrix, c))
