"""Places lines in scratch memory, reusing each place once nothing reads it, so that the scratch stays in cache."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from equifuse.backends.triton.tasks import LibraryMix, LibraryOuter, Lines, Work, library_operands


def allocate(work: Work) -> Work:
    """The same work, with places as line numbers. No level writes a place that it also reads."""
    place = np.full(work.lines, -1)
    size = 0
    for lines in (*work.constants.values(), *_matrices(work)):  # These keep consecutive places of their own.
        if (place[lines] < 0).all() and len(np.unique(lines)) == len(lines):
            place[lines] = size + np.arange(len(lines))
            size += len(lines)
    birth, death = np.full(work.lines, -1), np.full(work.lines, -1)
    for task in sorted(work.tasks, key=lambda task: task.level):
        birth[task.writes] = death[task.writes] = death[task.reads] = task.level
    birth[place >= 0] = death[place >= 0] = -1
    free = np.zeros(0, np.int64)
    for level in range(death.max() + 1):
        born = np.flatnonzero(birth == level)
        added = max(len(born) - len(free), 0)
        free = np.concatenate([free, size + np.arange(added)])
        place[born], size = free[: len(born)], size + added
        free = np.concatenate([place[death == level], free[len(born) :]])
    tasks = [replace(task, reads=place[task.reads], writes=place[task.writes]) for task in work.tasks]
    return Work(tasks, {source: place[lines] for source, lines in work.constants.items()}, size)


def _matrices(work: Work) -> Iterator[Lines]:
    """The lines of the matrices that cuBLAS uses. Results come first, since only they must be consecutive."""
    yield from (task.writes.ravel() for task in work.tasks if isinstance(task, LibraryMix))
    for task in work.tasks:
        if isinstance(task, LibraryMix | LibraryOuter):
            yield from library_operands(task)
