"""Describes the outputs to which several threads add, and writes the commands that zero and merge their sums.

:mod:`equifuse.backends.cpu.codegen.sums` says how the sums are kept apart.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from equifuse.backends.cpu.codegen.frames import NONE, PAGE, Sum
from equifuse.backends.cpu.codegen.sums import (
    Carry,
    ClearCarry,
    ClearSlots,
    Lines,
    MergeCarries,
    MergeSlots,
    OneSum,
    Zero,
    Zeroing,
)
from equifuse.backends.cpu.planning.plan import Command, Plan
from equifuse.program.program import Program, Total
from equifuse.program.view import View


def plan_sums(plan: Plan, program: Program, summed: Sequence[int], key: int | None) -> None:
    """Add the sums of the outputs ``summed`` to the plan.

    ``key`` is the index that chooses matrices and by which the rows are sorted, if there is one.
    """
    itemsize = plan.tile.itemsize
    for number, tensor in enumerate(summed):
        output = program.outputs[tensor - len(program.arguments)]
        size = output.argument.size * itemsize
        about = Sum(tensor, through=NONE, has_rows=0, size=size, options=1)
        lines = _pages(size, itemsize)
        if not isinstance(output, Total):
            about = about._replace(through=program.indices.index(output.index), has_rows=1)
            plan.before.append(Command(ClearSlots(), OneSum(number)))
            plan.merge.append(Command(MergeSlots(), OneSum(number)))
        elif key is not None and (chosen := _chosen_lines(output, key, itemsize)):
            about = about._replace(through=program.indices.index(key), options=program.options[key])
            lines = chosen
        plan.sums.append(about)
        plan.prepare.append(Command(Zero(), Zeroing(tensor, size, about.through if about.has_rows else NONE)))
        plan.before.append(Command(ClearCarry(), Carry(number, lines)))
        plan.merge.append(Command(MergeCarries(), Carry(number, lines)))


def _pages(size: int, itemsize: int) -> list[Lines]:
    """Adjacent bytes, as lines that are long enough to add at full speed."""
    pages, rest = divmod(size, PAGE)
    whole = Lines(0, pages, PAGE, PAGE // itemsize, itemsize, size)
    last = Lines(pages * PAGE, 1, 0, rest // itemsize, itemsize, size)
    return [lines for lines in (whole, last) if lines.height and lines.width]


def _chosen_lines(output: Total, key: int, itemsize: int) -> list[Lines]:
    """The part of a gradient that one value of the key adds to. Empty, unless no two values share a number."""
    views = dict.fromkeys(_dense_last(term.matrix) for term in output.terms if term.matrix.size)
    lines = []
    for view in views:
        if view.choice is None or view.choice.argument != key:
            return []
        offset, down, across, stride = (x * itemsize for x in (view.offset, *view.strides, view.choice.stride))
        lines.append(Lines(offset, view.shape[0], down, view.shape[1], across, stride))
    return lines if are_disjoint(views, output.argument.size) else []


def _dense_last(view: View) -> View:
    """The matrix or its transpose, whichever has the nearer numbers in its rows."""
    height, width = view.shape
    is_better = width == 1 or (height > 1 and view.strides[0] < view.strides[1])
    return view.T if is_better else view


def are_disjoint(views: Collection[View], size: int) -> bool:
    """Whether no number of a tensor of this size lies in two of its views, in two choices of one, or twice in one."""
    is_covered = np.zeros(size, bool)
    expected = 0
    for view in views:
        options, stride = (view.choice.options, view.choice.stride) if view.choice else (1, 0)
        shape, strides = (options, *view.shape), (stride, *view.strides)
        np.ndarray(shape, bool, buffer=is_covered, offset=view.offset, strides=strides).fill(True)
        expected += options * view.size
    return np.count_nonzero(is_covered) == expected
