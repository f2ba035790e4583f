"""A whole call as plain data: dense arrays, and the steps that fill them. A back end can run it in one launch."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from equifuse.program.program import Program


class Array(NamedTuple):
    """``(count, *shape)``, where the count of this kind of ``rows`` is known only at a call; with none, ``shape``."""

    rows: str | None
    shape: tuple[int, ...]
    is_index: bool = False
    extra_rows: int = 0  # Of an array of the caller's: offsets have one more than their count.

    def row_bytes(self, itemsize: int) -> int:
        return math.prod(self.shape) * (8 if self.is_index else itemsize)


class Step(NamedTuple):
    """A program, or one of the functions that a tape applies. Its arrays are given by their positions."""

    work: Program | str
    arguments: tuple[int, ...]
    results: tuple[int, ...]
    settings: tuple[int | str, ...] = ()  # A kind of rows stands for their count.


@dataclass
class Script:
    """The arrays ``outside`` are the caller's: inputs, weights and results. The others live only during the call."""

    arrays: list[Array] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    outside: list[int] = field(default_factory=list)

    @property
    def kinds(self) -> list[str]:
        """The kinds of rows, in the order in which a call gives their counts."""
        return list(dict.fromkeys(array.rows for array in self.arrays if array.rows is not None))

    def add(self, array: Array) -> int:
        self.arrays.append(array)
        return len(self.arrays) - 1

    def run(self, program: Program, arguments: tuple[int, ...]) -> tuple[int, ...]:
        """Add a program, and return its results."""
        rows: dict[int | None, str | None] = {None: self.arrays[arguments[program.first_row_argument]].rows}
        for index, counter in program.counters.items():
            rows[index] = self.arrays[arguments[counter]].rows
        results = tuple(self.add(Array(rows[y.index] if y.per_row else None, y.shape)) for y in program.results)
        self.steps.append(Step(program, arguments, results))
        return results

    def apply(self, function: str, arguments: tuple[int, ...], result: Array, settings: tuple[int, ...] = ()) -> int:
        self.steps.append(Step(function, arguments, (position := self.add(result),), settings))
        return position
