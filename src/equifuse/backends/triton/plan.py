"""From tasks to a plan: the calls that each kernel makes, and the tables that they read.

Alike tasks of one level become one call, whatever their sizes. The layout of each table is given in ``steps``.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from equifuse.backends.triton import scratch, tasks, tuning
from equifuse.backends.triton.fusion import Formula
from equifuse.backends.triton.tasks import ZERO, Lines
from equifuse.program.program import Program, Total
from equifuse.program.view import View


class Call(NamedTuple):
    """A step, where its tables start, and its own arguments. ``width`` is fixed when the step is compiled."""

    step: str | Formula
    integers: int
    numbers: int
    length: int
    width: int = 0
    position: int = 0  # The tensor of a load or store; the first partial sum of a weight gradient.


_NO_CALL = Call("", 0, 0, 0)


class Kernel(NamedTuple):
    """The calls of each level. A barrier separates levels."""

    levels: list[list[Call]]


class Span(NamedTuple):
    """``length`` lines: consecutive from ``start``, or if ``listed``, those in the integer table from ``start``."""

    start: int
    length: int
    listed: bool


class MatrixProduct(NamedTuple):
    """``result (+)= weights @ operand``, with the weights packed from ``offset``."""

    result: Span
    operand: Span
    offset: int
    shape: tuple[int, int]
    adds: bool


class MatrixGradient(NamedTuple):
    """``sums[offset:] += coefficient a @ bᵀ``."""

    a: Span
    b: Span
    offset: int
    shape: tuple[int, int]
    coefficient: float


class Table:
    """A flat array under construction."""

    def __init__(self, dtype: type) -> None:
        self.parts: list[NDArray[Any]] = [np.zeros(0, dtype)]
        self.size = 0

    def add(self, *arrays: ArrayLike) -> int:
        """Append the arrays, and give the start of the first."""
        start = self.size
        for array in arrays:
            self.parts.append(np.asarray(array, self.parts[0].dtype).ravel())
            self.size += self.parts[-1].size
        return start

    def array(self) -> NDArray[Any]:
        return np.concatenate(self.parts)


@dataclass
class Plan:
    """Sizes count numbers. A call packs the weights, runs the stages in turn, and reduces the partial sums."""

    lines: int = 0
    integers: Table = field(default_factory=lambda: Table(np.int32))
    numbers: Table = field(default_factory=lambda: Table(np.float64))
    #: The coefficients of each formula. ``None`` stands for one that differs among its uses, and is in the table.
    literals: dict[Formula, list[float | None]] = field(default_factory=dict)
    shared: list[int] = field(default_factory=list)  # The positions of the arguments to pack.
    pack: Call = _NO_CALL
    fill: Call = _NO_CALL
    stages: list[Kernel | MatrixProduct | MatrixGradient] = field(default_factory=list)
    library_sums: int = 0
    block_sums: int = 0
    reduce: Call = _NO_CALL

    @property
    def resident(self) -> bool:
        """Whether a tile stays with one block from start to end, so that each block can reuse its own scratch."""
        return all(isinstance(stage, Kernel) for stage in self.stages)


def plan(program: Program) -> Plan:
    return _Planner(program).plan


class _Planner:
    def __init__(self, program: Program) -> None:
        work = scratch.allocate(tasks.divide(program))
        self.plan = Plan(work.lines, literals=_literals(work.tasks))
        self.integers, self.numbers = self.plan.integers, self.plan.numbers
        # Each packed number is a scale times an element of an argument, or the scale itself for argument -1.
        self.arguments, self.elements, self.scales = Table(np.int32), Table(np.int64), Table(np.float64)
        self.packed: dict[object, int] = {}
        self.gradients: list[tuple[View, Lines]] = []  # Which partial sum feeds each element of a view.
        self.plan.library_sums = sum(x.matrix.size for x in work.tasks if isinstance(x, tasks.LibraryOuter))
        self.library_sums = 0
        self.constants(work.constants)
        for _, level in groupby(sorted(work.tasks, key=lambda task: task.level), lambda task: task.level):
            self.add_level(list(level))
        self.finish_packing()
        self.finish_reduction(program)
        if max(work.lines * tuning.ROWS, self.integers.size, self.plan.library_sums + self.plan.block_sums) >= 2**31:
            raise ValueError(
                "The triton back end indexes its tables with 32 bits, and this block is too wide for them."
            )

    def constants(self, constants: dict[float | View, Lines]) -> None:
        """The first packed numbers fill the first lines."""
        for source in constants:
            if isinstance(source, View):
                self.pack(source.argument, _elements(source), 1.0)
            else:
                self.pack(-1, [0], source)
        self.plan.fill = Call("fill", 0, 0, self.scales.size)

    def pack(self, argument: ArrayLike, elements: ArrayLike, scale: ArrayLike) -> int:
        argument, elements, scale = np.broadcast_arrays(argument, elements, scale)
        self.arguments.add(argument)
        self.elements.add(elements)
        return self.scales.add(scale)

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
        stages = self.plan.stages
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
        self.integers.add(_padded(lines, tuning.COLUMNS))
        return call

    def apply(self, group: list[tasks.Apply]) -> Call:
        formula = group[0].formula
        lines = np.concatenate([np.concatenate([task.reads, task.writes]) for task in group], 1)
        varying = [literal is None for literal in self.plan.literals[formula]]
        numbers = [np.array(task.coefficients)[varying, None].repeat(task.reads.shape[1], 1) for task in group]
        # A thread holds width / WARPS numbers of each line, and half its registers are for them.
        room = tuning.WARPS * tuning.REGISTERS // 2 // (len(lines) + sum(varying))
        width = min(max(1 << room.bit_length() >> 1, tuning.WARPS), 8 * tuning.WARPS)
        call = self.call(formula, math.ceil(lines.shape[1] / width), width)
        for table, array in ((self.integers, lines), (self.numbers, np.concatenate(numbers, 1))):
            table.add(_padded(array, 1, width).reshape(len(array), call.length, width).swapaxes(0, 1))
        return call

    def sum(self, group: list[tasks.Sum]) -> Call:
        group = sorted(group, key=lambda task: -len(task.coefficients))
        length, width = _round_up(len(group[0].coefficients), tuning.SUM_TERMS), tuning.SUM_LINES
        counts = [len(task.writes) for task in group]
        lengths = np.repeat([len(task.coefficients) for task in group], counts)
        targets = _padded(np.concatenate([task.writes for task in group]), width)
        factors = _padded(np.concatenate([_padded(task.reads, 1, length, 1) for task in group], 2), 1, 1, width)
        numbers = np.repeat([_padded(np.array(task.coefficients), length) for task in group], counts, 0)
        numbers = _padded(numbers.T, 1, width)
        call = self.call("sums", len(targets) // width)
        for start in range(0, len(targets), width):
            terms, chosen = _round_up(lengths[start], tuning.SUM_TERMS), slice(start, start + width)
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
            sources = _padded(task.reads[:-copies], depth)
            tiles = (_padded(lines, side).reshape(-1, side) for lines in (task.writes, task.reads[-copies:]))
            offset = self.pack_tiles(task.terms, side)
            for i, (targets, addends) in enumerate(zip(*tiles, strict=True)):
                jobs.append((rounds(task), (offset + i * side * len(sources)) // depth, targets, addends, sources))
        batches = list(_batches(jobs))
        call = self.call("mix", len(batches), side)
        for lengths, offsets, targets, addends, sources in batches:
            self.integers.add(lengths[0], *map(_for_warps, (lengths, offsets, targets, addends)))
            self.integers.add(
                _for_warps([_padded(x, len(sources[0])) for x in sources])
                .reshape(tuning.WARPS, -1, depth)
                .swapaxes(0, 1)
            )
        return call

    def pack_tiles(self, terms: tuple[tuple[float, View], ...], side: int) -> int:
        """The stacked and scaled matrices, cut into padded columns of this width, each stored row after row."""
        if (terms, side) not in self.packed:
            parts = [np.broadcast_arrays(matrix.argument + 1, _elements(matrix), c) for c, matrix in terms]
            stacked = (_padded(np.concatenate(arrays), tuning.DEPTH, side) for arrays in zip(*parts, strict=True))
            argument, elements, scale = (x.reshape(len(x), -1, side).swapaxes(0, 1) for x in stacked)
            self.align()
            self.packed[terms, side] = self.pack(argument - 1, elements, scale)
        return self.packed[terms, side]

    def align(self) -> None:
        self.pack(-1, np.zeros(-self.scales.size % tuning.DEPTH), 0.0)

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
                lines = np.stack([_padded(x, side, 1).T for x in (a[u : u + side], b[v : v + side])], 1)
                jobs.append((len(lines), lines, np.array(task.coefficients), task.matrix[u : u + side, v : v + side]))
        call = self.call("outer", len(jobs), side, self.plan.block_sums)
        for lengths, lines, coefficients, views in _batches(jobs):
            self.integers.add(
                lengths[0], _for_warps([_padded(x, lengths[0], 1, 1) for x in lines]).transpose(1, 2, 0, 3)
            )
            self.numbers.add(_for_warps([_padded(x, lengths[0]) for x in coefficients]).T)
            for view in views:
                start = self.plan.library_sums + self.plan.block_sums
                self.gradients.append((view, _elements(View(0, view.shape, (side, 1), start))))
                self.plan.block_sums += side * side
        return call

    def span(self, lines: Lines) -> Span:
        if (np.diff(lines) == 1).all():
            return Span(int(lines[0]), len(lines), False)
        return Span(self.integers.add(lines), len(lines), True)

    def library_mix(self, task: tasks.LibraryMix) -> Iterator[MatrixProduct | MatrixGradient]:
        result = self.span(task.writes.ravel())
        for i, ((c, matrix), lines) in enumerate(zip(task.terms, scratch.library_operands(task), strict=True)):
            if (c, matrix) not in self.packed:
                self.align()
                self.packed[c, matrix] = self.pack(matrix.argument, _elements(matrix.T), c)
            shape = matrix.shape[1], matrix.shape[0]
            yield MatrixProduct(result, self.span(lines), self.packed[c, matrix], shape, i > 0)

    def library_outer(self, task: tasks.LibraryOuter) -> MatrixGradient:
        offset, (height, width) = self.library_sums, task.matrix.shape
        self.library_sums += task.matrix.size
        self.gradients.append((task.matrix, _elements(View(0, (height, width), (width, 1), offset))))
        a, b = map(self.span, scratch.library_operands(task))
        return MatrixGradient(a, b, offset, (height, width), task.coefficient)

    def finish_packing(self) -> None:
        arguments = self.arguments.array()
        positions, numbered = np.unique(arguments, return_inverse=True)
        self.plan.shared = positions[1:].tolist()
        self.plan.pack = self.call("pack", len(arguments))
        self.integers.add(numbered - 1, self.elements.array())
        self.numbers.add(self.scales.array())

    def finish_reduction(self, program: Program) -> None:
        """Each block of a shared output lists, for each element, the partial sums that feed it."""
        feeds: dict[int, list[tuple[View, Lines]]] = defaultdict(list)
        for view, sums in self.gradients:
            feeds[view.argument].append((view, sums))
        outputs = enumerate(program.outputs, start=len(program.arguments))
        totals = [(i, x.argument.size) for i, x in outputs if isinstance(x, Total) and x.argument.size]
        heads = []
        for number, (position, size) in enumerate(totals):
            targets = np.concatenate([tasks.NOTHING, *(_elements(view).ravel() for view, _ in feeds[position])])
            sources = np.concatenate([tasks.NOTHING, *(sums.ravel() for _, sums in feeds[position])])
            table = tasks.by_target(targets, sources, _round_up(size, tuning.BLOCK), -1)
            for start in range(0, size, tuning.BLOCK):
                block = table[:, start : start + tuning.BLOCK]
                block = block[(block >= 0).any(1)]
                heads.append((number, start, size, len(block), self.integers.add(block)))
        self.plan.reduce = self.call("reduce", len(heads))
        self.integers.add(heads)


def _literals(work: Sequence[tasks.Task]) -> dict[Formula, list[float | None]]:
    uses: dict[Formula, set[tuple[float, ...]]] = defaultdict(set)
    for task in work:
        if isinstance(task, tasks.Apply):
            uses[task.formula].add(task.coefficients)
    return {
        formula: [c[0] if len(set(c)) == 1 and math.isfinite(c[0]) else None for c in zip(*lists, strict=True)]
        for formula, lists in uses.items()
    }


def _elements(view: View) -> Lines:
    """Where each element of a view lies in its tensor."""
    axes = np.ix_(*(np.arange(count) * stride for count, stride in zip(view.shape, view.strides, strict=True)))
    return np.asarray(sum(axes, view.offset))


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _padded(array: NDArray[Any], *multiples: int) -> NDArray[Any]:
    """The array with zeros added, up to a multiple of the given length on each axis."""
    padded = np.full([_round_up(*pair) for pair in zip(array.shape, multiples, strict=True)], ZERO, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def _for_warps(jobs: Sequence[Any]) -> NDArray[Any]:
    array = np.array(jobs)
    return _padded(array, tuning.WARPS, *[1] * (array.ndim - 1))


def _batches(jobs: Sequence[tuple[Any, ...]]) -> Iterator[tuple[Any, ...]]:
    """One job for each warp, field by field. A job starts with its length, and the longest come first."""
    jobs = sorted(jobs, key=lambda job: -job[0])
    return (tuple(zip(*jobs[i : i + tuning.WARPS], strict=True)) for i in range(0, len(jobs), tuning.WARPS))


def _turns(lengths: list[int]) -> int:
    """The rounds that a block takes for jobs of these lengths, with one more for the results of each batch."""
    return sum(length + 1 for length in sorted(lengths, reverse=True)[:: tuning.WARPS])
