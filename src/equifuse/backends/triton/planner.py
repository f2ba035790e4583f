"""From tasks to a plan.

Alike tasks of one level become one step, whatever their sizes. The layout of each table is given in ``routines``.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from equifuse.backends.triton import scratch, tasks, tuning
from equifuse.backends.triton.divide import divide
from equifuse.backends.triton.fusion import Formula
from equifuse.backends.triton.packing import Packing
from equifuse.backends.triton.plan import Kernel, LaunchPlan, MatrixGradient, MatrixProduct, RoutineCall, Span, Stage
from equifuse.backends.triton.reduction import Reduction
from equifuse.backends.triton.tables import ArrayBuilder, padded, round_up
from equifuse.backends.triton.tasks import Lines
from equifuse.program.program import Program
from equifuse.program.view import View


def plan(program: Program) -> LaunchPlan:
    """The launches that run a program without indices."""
    _check_reach(*(x.size for x in program.arguments + program.results))
    work = scratch.allocate(divide(program))
    planner = _Planner(work)
    for _, level in groupby(sorted(work.tasks, key=lambda task: task.level), lambda task: task.level):
        planner.add_level(list(level))
    integers, numbers = planner.integers, planner.numbers
    pack, reduce = planner.packing.finish(integers, numbers), planner.reduction.finish(program, integers)
    _check_reach(work.lines * tuning.ROWS, integers.size, numbers.size, reduce.library_sums + reduce.block_sums)
    return LaunchPlan(work.lines, integers.array(), numbers.array(), planner.literals, pack, planner.stages, reduce)


def _check_reach(*sizes: int) -> None:
    if max(sizes) >= 2**31:
        raise ValueError(
            "The triton back end indexes a row, a weight and its own tables with 32 bits, but this block needs "
            f"{max(sizes):,} numbers in one. Split the block, or choose the torch back end."
        )


class _MixJob(NamedTuple):
    """What one warp does: ``length`` rounds of sources, with the weights packed from ``offset``."""

    length: int
    offset: int
    targets: Lines
    addends: Lines
    sources: Lines


class _OuterJob(NamedTuple):
    """What one warp does: ``length`` pairs of factors, summed into a square of a gradient."""

    length: int
    factors: Lines
    coefficients: NDArray[np.float64]
    square: View


Job = TypeVar("Job", _MixJob, _OuterJob)


class _Planner:
    def __init__(self, work: tasks.Work) -> None:
        self.integers, self.numbers = ArrayBuilder(np.int32), ArrayBuilder(np.float64)
        self.literals = _literals(work.tasks)
        self.packing = Packing(work.constants)
        self.reduction = Reduction(sum(x.matrix.size for x in work.tasks if isinstance(x, tasks.LibraryOuter)))
        self.stages: list[Stage] = []

    def add_level(self, level: list[tasks.LineTask]) -> None:
        alike: dict[object, list[Any]] = defaultdict(list)
        for task in level:
            alike[task.formula if isinstance(task, tasks.Apply) else type(task)].append(task)
        library = [stage for task in alike.pop(tasks.LibraryMix, ()) for stage in self.library_mix(task)]
        library += map(self.library_outer, alike.pop(tasks.LibraryOuter, ()))
        steps = [self.transpose("load", task, task.writes) for task in alike.pop(tasks.Load, ())]
        steps += [self.transpose("store", task, task.reads) for task in alike.pop(tasks.Store, ())]
        methods: dict[object, Callable[[Any], RoutineCall]] = {
            tasks.Sum: self.sum,
            tasks.Mix: self.mix,
            tasks.Outer: self.outer,
        }
        steps += [methods.get(kind, self.apply)(group) for kind, group in alike.items()]
        if self.stages and isinstance(self.stages[-1], Kernel) and steps:
            self.stages[-1].levels.append(steps)
        elif steps or not self.stages:  # The first kernel also fills the constant lines.
            self.stages.append(Kernel([steps] if steps else []))
        self.stages += library

    def step(self, routine: str | Formula, length: int, width: int = 0, position: int = 0) -> RoutineCall:
        """A step whose tables are those added next."""
        return RoutineCall(routine, self.integers.size, self.numbers.size, length, width, position)

    def transpose(self, routine: str, task: tasks.Load | tasks.Store, lines: Lines) -> RoutineCall:
        step = self.step(routine, len(lines), position=task.position)
        self.integers.add(padded(lines, tuning.COLUMNS))
        return step

    def apply(self, group: list[tasks.Apply]) -> RoutineCall:
        formula = group[0].formula
        lines = np.concatenate([np.concatenate([task.reads, task.writes]) for task in group], 1)
        varying = [literal is None for literal in self.literals[formula]]
        numbers = [np.array(task.coefficients)[varying, None].repeat(task.reads.shape[1], 1) for task in group]
        # A thread holds width / WARPS numbers of each line, and half its registers are for them.
        room = tuning.WARPS * tuning.REGISTERS // 2 // (len(lines) + sum(varying))
        width = max((tuning.WARPS * n for n in (2, 4, 8) if tuning.WARPS * n <= room), default=tuning.WARPS)
        step = self.step(formula, math.ceil(lines.shape[1] / width), width)
        for table, array in ((self.integers, lines), (self.numbers, np.concatenate(numbers, 1))):
            table.add(padded(array, 1, width).reshape(len(array), step.length, width).swapaxes(0, 1))
        return step

    def sum(self, group: list[tasks.Sum]) -> RoutineCall:
        group = sorted(group, key=lambda task: -len(task.coefficients))
        length, width = round_up(len(group[0].coefficients), tuning.SUM_TERMS), tuning.SUM_LINES
        counts = [len(task.writes) for task in group]
        lengths = np.repeat([len(task.coefficients) for task in group], counts)
        targets = padded(np.concatenate([task.writes for task in group]), width)
        factors = padded(np.concatenate([padded(task.reads, 1, length, 1) for task in group], 2), 1, 1, width)
        numbers = np.repeat([padded(np.array(task.coefficients), length) for task in group], counts, 0)
        numbers = padded(numbers.T, 1, width)
        step = self.step("sums", len(targets) // width)
        for start in range(0, len(targets), width):
            terms, chosen = round_up(lengths[start], tuning.SUM_TERMS), slice(start, start + width)
            self.integers.add(terms, targets[chosen], factors[:, :terms, chosen].swapaxes(0, 1))
            self.numbers.add(numbers[:terms, chosen])
        return step

    def mix(self, group: list[tasks.Mix]) -> RoutineCall:
        depth = tuning.DEPTH

        def rounds(task: tasks.Mix) -> int:
            return math.ceil((len(task.reads) - len(task.writes)) / depth)

        def cost(side: int) -> int:
            jobs = [rounds(task) for task in group for _ in range(0, len(task.writes), side)]
            return _total_rounds(jobs) * (tuning.LATENCY + depth * side)

        side = min(tuning.SIDES, key=cost)
        jobs = []
        for task in group:
            copies = len(task.writes)
            sources = padded(task.reads[:-copies], depth)
            targets = padded(task.writes, side).reshape(-1, side)
            addends = padded(task.reads[-copies:], side).reshape(-1, side)
            start = self.packing.tiles(task.terms, side)
            for i in range(len(targets)):
                offset = (start + i * side * len(sources)) // depth
                jobs.append(_MixJob(rounds(task), offset, targets[i], addends[i], sources))
        batches = _batches(jobs)
        step = self.step("mix", len(batches), side)
        for batch in batches:
            self.integers.add(
                batch[0].length,
                _for_warps([job.length for job in batch]),
                _for_warps([job.offset for job in batch]),
                _for_warps([job.targets for job in batch]),
                _for_warps([job.addends for job in batch]),
            )
            by_warp = _for_warps([padded(job.sources, len(batch[0].sources)) for job in batch])
            self.integers.add(by_warp.reshape(tuning.WARPS, -1, depth).swapaxes(0, 1))
        return step

    def outer(self, group: list[tasks.Outer]) -> RoutineCall:
        def corners(task: tasks.Outer, side: int) -> list[tuple[int, int]]:
            height, width = task.matrix.shape
            return [(u, v) for u in range(0, height, side) for v in range(0, width, side)]

        def cost(side: int) -> int:
            jobs = [len(task.coefficients) for task in group for _ in corners(task, side)]
            return _total_rounds(jobs) * (tuning.LATENCY + side * side)

        side = min(tuning.SIDES, key=cost)
        jobs = []
        for task in group:
            a, b = np.split(task.reads, [task.matrix.shape[0]])
            for u, v in corners(task, side):
                factors = np.stack([padded(x, side, 1).T for x in (a[u : u + side], b[v : v + side])], 1)
                square = task.matrix[u : u + side, v : v + side]
                jobs.append(_OuterJob(len(factors), factors, np.array(task.coefficients), square))
        step = self.step("outer", len(jobs), side, self.reduction.block_sums)
        for batch in _batches(jobs):
            longest = batch[0].length
            by_warp = _for_warps([padded(job.factors, longest, 1, 1) for job in batch])
            self.integers.add(longest, by_warp.transpose(1, 2, 0, 3))
            self.numbers.add(_for_warps([padded(job.coefficients, longest) for job in batch]).T)
            for job in batch:
                self.reduction.tile(job.square, side)
        return step

    def span(self, lines: Lines) -> Span:
        if (np.diff(lines) == 1).all():
            return Span(int(lines[0]), len(lines), False)
        return Span(self.integers.add(lines), len(lines), True)

    def library_mix(self, task: tasks.LibraryMix) -> Iterator[Stage]:
        result = self.span(task.writes.ravel())
        for i, ((c, matrix), lines) in enumerate(zip(task.terms, tasks.library_operands(task), strict=True)):
            height, width = matrix.T.shape
            yield MatrixProduct(result, self.span(lines), self.packing.matrix(c, matrix.T), (height, width), i > 0)

    def library_outer(self, task: tasks.LibraryOuter) -> MatrixGradient:
        (a, b), (height, width) = map(self.span, tasks.library_operands(task)), task.matrix.shape
        return MatrixGradient(a, b, self.reduction.library_matrix(task.matrix), (height, width), task.coefficient)


def _literals(work: Sequence[tasks.LineTask]) -> dict[Formula, list[float | None]]:
    """For each formula, its coefficients that are the same in all its uses, and ``None`` for the others."""
    uses: dict[Formula, set[tuple[float, ...]]] = defaultdict(set)
    for task in work:
        if isinstance(task, tasks.Apply):
            uses[task.formula].add(task.coefficients)
    return {
        formula: [c[0] if len(set(c)) == 1 and math.isfinite(c[0]) else None for c in zip(*lists, strict=True)]
        for formula, lists in uses.items()
    }


def _for_warps(jobs: Sequence[Any]) -> NDArray[Any]:
    """One entry for each job, as an array that is padded to one for each warp."""
    array = np.array(jobs)
    return padded(array, tuning.WARPS, *[1] * (array.ndim - 1))


def _batches(jobs: Sequence[Job]) -> list[list[Job]]:
    """One job for each warp, the longest first."""
    ordered = sorted(jobs, key=lambda job: -job.length)
    return [ordered[i : i + tuning.WARPS] for i in range(0, len(ordered), tuning.WARPS)]


def _total_rounds(lengths: list[int]) -> int:
    """The rounds that a block takes for jobs of these lengths, with one more for the results of each batch."""
    return sum(length + 1 for length in sorted(lengths, reverse=True)[:: tuning.WARPS])
