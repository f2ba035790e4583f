"""From tasks to a plan.

Alike tasks of one level become one call, whatever their sizes. The layout of each table is given in ``steps``.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from equifuse.backends.triton import scratch, tasks, tuning
from equifuse.backends.triton.divide import divide
from equifuse.backends.triton.fusion import Formula
from equifuse.backends.triton.packing import Packing
from equifuse.backends.triton.plan import Call, Kernel, MatrixGradient, MatrixProduct, Plan, Span, Stage
from equifuse.backends.triton.reduction import Reduction
from equifuse.backends.triton.tables import Table, padded, round_up
from equifuse.backends.triton.tasks import Lines
from equifuse.program.program import Program


def plan(program: Program) -> Plan:
    _check_reach(*(x.size for x in program.arguments + program.results))
    work = scratch.allocate(divide(program))
    planner = _Planner(work)
    for _, level in groupby(sorted(work.tasks, key=lambda task: task.level), lambda task: task.level):
        planner.add_level(list(level))
    integers, numbers = planner.integers, planner.numbers
    pack, reduce = planner.packing.finish(integers, numbers), planner.reduction.finish(program, integers)
    _check_reach(work.lines * tuning.ROWS, integers.size, numbers.size, reduce.library_sums + reduce.block_sums)
    return Plan(work.lines, integers.array(), numbers.array(), planner.literals, pack, planner.stages, reduce)


def _check_reach(*sizes: int) -> None:
    if max(sizes) >= 2**31:
        raise ValueError(
            "The triton back end indexes a row, a weight and its own tables with 32 bits, but this block needs "
            f"{max(sizes):,} numbers in one. Split the block, or choose the torch back end."
        )


class _Planner:
    def __init__(self, work: tasks.Work) -> None:
        self.integers, self.numbers = Table(np.int32), Table(np.float64)
        self.literals = _literals(work.tasks)
        self.packing = Packing(work.constants)
        self.reduction = Reduction(sum(x.matrix.size for x in work.tasks if isinstance(x, tasks.LibraryOuter)))
        self.stages: list[Stage] = []

    def add_level(self, level: list[tasks.Task]) -> None:
        alike: dict[object, list[Any]] = defaultdict(list)
        for task in level:
            alike[task.formula if isinstance(task, tasks.Apply) else type(task)].append(task)
        library = [stage for task in alike.pop(tasks.LibraryMix, ()) for stage in self.library_mix(task)]
        library += map(self.library_outer, alike.pop(tasks.LibraryOuter, ()))
        calls = [self.transpose("load", task, task.writes) for task in alike.pop(tasks.Load, ())]
        calls += [self.transpose("store", task, task.reads) for task in alike.pop(tasks.Store, ())]
        methods: dict[object, Callable[[Any], Call]] = {
            tasks.Sum: self.sum,
            tasks.Mix: self.mix,
            tasks.Outer: self.outer,
        }
        calls += [methods.get(kind, self.apply)(group) for kind, group in alike.items()]
        stages = self.stages
        if not stages or (calls and not isinstance(stages[-1], Kernel)):
            stages.append(Kernel([]))
        if calls and isinstance(stages[-1], Kernel):
            stages[-1].levels.append(calls)
        stages += library

    def call(self, step: str | Formula, length: int, width: int = 0, position: int = 0) -> Call:
        """A call whose tables are those added next."""
        return Call(step, self.integers.size, self.numbers.size, length, width, position)

    def transpose(self, step: str, task: tasks.Load | tasks.Store, lines: Lines) -> Call:
        call = self.call(step, len(lines), position=task.position)
        self.integers.add(padded(lines, tuning.COLUMNS))
        return call

    def apply(self, group: list[tasks.Apply]) -> Call:
        formula = group[0].formula
        lines = np.concatenate([np.concatenate([task.reads, task.writes]) for task in group], 1)
        varying = [literal is None for literal in self.literals[formula]]
        numbers = [np.array(task.coefficients)[varying, None].repeat(task.reads.shape[1], 1) for task in group]
        # A thread holds width / WARPS numbers of each line, and half its registers are for them.
        room = tuning.WARPS * tuning.REGISTERS // 2 // (len(lines) + sum(varying))
        width = min(max(1 << room.bit_length() >> 1, tuning.WARPS), 8 * tuning.WARPS)
        call = self.call(formula, math.ceil(lines.shape[1] / width), width)
        for table, array in ((self.integers, lines), (self.numbers, np.concatenate(numbers, 1))):
            table.add(padded(array, 1, width).reshape(len(array), call.length, width).swapaxes(0, 1))
        return call

    def sum(self, group: list[tasks.Sum]) -> Call:
        group = sorted(group, key=lambda task: -len(task.coefficients))
        length, width = round_up(len(group[0].coefficients), tuning.SUM_TERMS), tuning.SUM_LINES
        counts = [len(task.writes) for task in group]
        lengths = np.repeat([len(task.coefficients) for task in group], counts)
        targets = padded(np.concatenate([task.writes for task in group]), width)
        factors = padded(np.concatenate([padded(task.reads, 1, length, 1) for task in group], 2), 1, 1, width)
        numbers = np.repeat([padded(np.array(task.coefficients), length) for task in group], counts, 0)
        numbers = padded(numbers.T, 1, width)
        call = self.call("sums", len(targets) // width)
        for start in range(0, len(targets), width):
            terms, chosen = round_up(lengths[start], tuning.SUM_TERMS), slice(start, start + width)
            self.integers.add(terms, targets[chosen], factors[:, :terms, chosen].swapaxes(0, 1))
            self.numbers.add(numbers[:terms, chosen])
        return call

    def mix(self, group: list[tasks.Mix]) -> Call:
        depth = tuning.DEPTH

        def rounds(task: tasks.Mix) -> int:
            return math.ceil((len(task.reads) - len(task.writes)) / depth)

        def cost(side: int) -> int:
            jobs = [rounds(task) for task in group for _ in range(0, len(task.writes), side)]
            return _turns(jobs) * (tuning.LATENCY + depth * side)

        side = min(tuning.SIDES, key=cost)
        jobs = []
        for task in group:
            copies = len(task.writes)
            sources = padded(task.reads[:-copies], depth)
            tiles = (padded(lines, side).reshape(-1, side) for lines in (task.writes, task.reads[-copies:]))
            offset = self.packing.tiles(task.terms, side)
            for i, (targets, addends) in enumerate(zip(*tiles, strict=True)):
                jobs.append((rounds(task), (offset + i * side * len(sources)) // depth, targets, addends, sources))
        batches = list(_batches(jobs))
        call = self.call("mix", len(batches), side)
        for lengths, offsets, targets, addends, sources in batches:
            self.integers.add(lengths[0], *map(_for_warps, (lengths, offsets, targets, addends)))
            by_warp = _for_warps([padded(x, len(sources[0])) for x in sources])
            self.integers.add(by_warp.reshape(tuning.WARPS, -1, depth).swapaxes(0, 1))
        return call

    def outer(self, group: list[tasks.Outer]) -> Call:
        def corners(task: tasks.Outer, side: int) -> list[tuple[int, int]]:
            height, width = task.matrix.shape
            return [(u, v) for u in range(0, height, side) for v in range(0, width, side)]

        def cost(side: int) -> int:
            jobs = [len(task.coefficients) for task in group for _ in corners(task, side)]
            return _turns(jobs) * (tuning.LATENCY + side * side)

        side = min(tuning.SIDES, key=cost)
        jobs = []
        for task in group:
            a, b = np.split(task.reads, [task.matrix.shape[0]])
            for u, v in corners(task, side):
                lines = np.stack([padded(x, side, 1).T for x in (a[u : u + side], b[v : v + side])], 1)
                jobs.append((len(lines), lines, np.array(task.coefficients), task.matrix[u : u + side, v : v + side]))
        call = self.call("outer", len(jobs), side, self.reduction.block_sums)
        for lengths, lines, coefficients, views in _batches(jobs):
            self.integers.add(
                lengths[0], _for_warps([padded(x, lengths[0], 1, 1) for x in lines]).transpose(1, 2, 0, 3)
            )
            self.numbers.add(_for_warps([padded(x, lengths[0]) for x in coefficients]).T)
            for view in views:
                self.reduction.tile(view, side)
        return call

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


def _literals(work: Sequence[tasks.Task]) -> dict[Formula, list[float | None]]:
    uses: dict[Formula, set[tuple[float, ...]]] = defaultdict(set)
    for task in work:
        if isinstance(task, tasks.Apply):
            uses[task.formula].add(task.coefficients)
    return {
        formula: [c[0] if len(set(c)) == 1 and math.isfinite(c[0]) else None for c in zip(*lists, strict=True)]
        for formula, lists in uses.items()
    }


def _for_warps(jobs: Sequence[Any]) -> NDArray[Any]:
    array = np.array(jobs)
    return padded(array, tuning.WARPS, *[1] * (array.ndim - 1))


def _batches(jobs: Sequence[tuple[Any, ...]]) -> Iterator[tuple[Any, ...]]:
    """One job for each warp, field by field. A job starts with its length, and the longest come first."""
    jobs = sorted(jobs, key=lambda job: -job[0])
    return (tuple(zip(*jobs[i : i + tuning.WARPS], strict=True)) for i in range(0, len(jobs), tuning.WARPS))


def _turns(lengths: list[int]) -> int:
    """The rounds that a block takes for jobs of these lengths, with one more for the results of each batch."""
    return sum(length + 1 for length in sorted(lengths, reverse=True)[:: tuning.WARPS])
