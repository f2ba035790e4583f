"""Joins the moves of single numbers that lie side by side in a tensor's rows, so that one transpose does them all."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from equifuse.backends.cpu.planning.channels.schedule import Work
from equifuse.backends.cpu.planning.channels.tasks import Pick, is_in_tensor
from equifuse.backends.strips import Column, Strip
from equifuse.program.view import Choice, View

_FEWEST = 3  # Fewer numbers are quicker to move one by one.


@dataclass(eq=False)
class Singles:
    """Loads or stores adjacent numbers of each row, from ``first`` on. Each has a strip of one copy."""

    first: View | Column
    strips: list[Strip]
    store: bool


class _Single(NamedTuple):
    time: int  # Its position in the work.
    number: View | Column
    strip: Strip


class _Rows(NamedTuple):
    """Which rows the numbers lie in, and which way they move."""

    argument: int
    choice: Choice | None
    store: bool


def with_singles_joined(work: Sequence[Work], summed: Collection[int], lanes: int) -> list[Work | Singles]:
    """The work with each run of loads in the place of its first, and each run of stores in the place of its last."""
    joined: dict[int, Work | Singles] = dict(enumerate(work))
    for rows, columns in _singles(work, summed).items():
        for run in _runs(columns, lanes):
            if len(run) < _FEWEST:
                continue
            times = [single.time for single in run]
            for time in times:
                del joined[time]
            time = max(times) if rows.store else min(times)
            joined[time] = Singles(run[0].number, [single.strip for single in run], rows.store)
    return [joined[time] for time in sorted(joined)]


def _singles(work: Sequence[Work], summed: Collection[int]) -> dict[_Rows, dict[int, _Single]]:
    """The moves between a tensor and a strip of one copy, by their rows and then by their column."""
    found: dict[_Rows, dict[int, _Single]] = defaultdict(dict)
    for time, task in enumerate(work):
        if not isinstance(task, Pick) or task.target.copies != 1:
            continue
        source, target = task.source, task.target
        if isinstance(source, View):
            found[_Rows(source.argument, source.choice, False)][source.offset] = _Single(time, source, target)
        elif isinstance(source, Column):
            found[_Rows(source.argument, None, False)][source.start] = _Single(time, source, target)
        elif isinstance(column := target.op, Column) and column.argument not in summed and not is_in_tensor(source):
            found[_Rows(column.argument, None, True)][column.start] = _Single(time, column, source)
    return found


def _runs(columns: dict[int, _Single], longest: int) -> Iterator[list[_Single]]:
    """The singles in groups of adjacent columns."""
    run: list[_Single] = []
    for column in sorted(columns):
        if run and (column - 1 not in columns or len(run) == longest):
            yield run
            run = []
        run.append(columns[column])
    yield run
