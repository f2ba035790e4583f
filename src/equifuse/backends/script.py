"""A whole call as plain data: dense arrays, and the steps that fill them. A back end can run it in one launch."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from equifuse.backends.groups import Groups
from equifuse.program.builtin import Builtin
from equifuse.program.program import Program


class Array(NamedTuple):
    """``(count, *shape)``, where the count of this kind of ``rows`` is known only at a call; with none, ``shape``."""

    rows: str | None
    shape: tuple[int, ...]
    is_index: bool = False
    extra_rows: int = 0  # Of an array of the caller's: offsets have one more than their count.
    within: int | None = None  # Another array, with at least as many rows, whose first rows are this one.

    def row_bytes(self, itemsize: int) -> int:
        return math.prod(self.shape) * (8 if self.is_index else itemsize)


class ScriptStep(NamedTuple):
    """A program, a built-in function, or a back end's own routine. Its arrays are given by position."""

    work: Program | Builtin | Hashable
    arguments: tuple[int, ...]
    results: tuple[int, ...]
    settings: tuple[int | str, ...] = ()  # A kind of rows stands for their count.


@dataclass
class Script:
    """The arrays ``outside`` are the caller's: inputs, weights and results. The others live only during the call."""

    arrays: list[Array] = field(default_factory=list)
    steps: list[ScriptStep] = field(default_factory=list)
    outside: list[int] = field(default_factory=list)
    first_kinds: tuple[str, ...] = ()  # Kinds of rows that a call counts first, whether or not an array has them.
    #: The kinds of rows whose count is a sum of others' counts, each times a factor.
    sums: dict[str, dict[str, int]] = field(default_factory=dict)

    @property
    def kinds(self) -> list[str]:
        """The kinds of rows, in the order in which a call gives their counts."""
        used = [array.rows for array in self.arrays if array.rows is not None]
        return list(dict.fromkeys([*self.first_kinds, *used]))

    def whole(self, array: int) -> int:
        """The array whose memory holds this one."""
        within = self.arrays[array].within
        return array if within is None else within

    @property
    def counted(self) -> list[str]:
        """The kinds of rows that only the user can count."""
        return [kind for kind in self.kinds if kind not in self.sums]

    def counts(self, given: Mapping[str, Any]) -> list[Any]:
        """The count of each of ``kinds``, from those of ``counted``. They are numbers, or registers."""
        known = dict(given)
        for kind, factors in self.sums.items():
            first, *others = (known[part] * factor for part, factor in factors.items())
            known[kind] = sum(others, start=first)
        return [known[kind] for kind in self.kinds]

    def add(self, array: Array) -> int:
        """Add an array, and return its position."""
        self.arrays.append(array)
        return len(self.arrays) - 1

    def run(self, program: Program, arguments: tuple[int, ...]) -> tuple[int, ...]:
        """Add a program, and return its results."""
        rows: dict[int | None, str | None] = {None: self.arrays[arguments[program.first_row_argument]].rows}
        for index, counter in program.counters.items():
            rows[index] = self.arrays[arguments[counter]].rows
        results = tuple(self.add(Array(rows[y.index] if y.per_row else None, y.shape)) for y in program.results)
        self.steps.append(ScriptStep(program, arguments, results))
        return results

    def apply(
        self, function: Builtin, arguments: tuple[int, ...], result: Array, settings: tuple[int, ...] = ()
    ) -> int:
        """Add a built-in function, and return its result."""
        position = self.add(result)
        self.steps.append(ScriptStep(function, arguments, (position,), settings))
        return position


class Launch(Protocol):
    """A script on one back end, in one dtype. ``counts`` has the number of rows of each of ``Script.kinds``."""

    def suits(self, counts: tuple[int, ...]) -> bool:
        """Whether one launch is the quicker way to run a call of this size."""

    def __call__(self, counts: tuple[int, ...], tensors: Sequence[Tensor], groups: Iterable[Groups]) -> bool:
        """Run a call that it suits, and return whether the results are written.

        ``Script.outside`` lists the tensors, and then the groups. As for a kernel, the runtime has checked their
        shapes, dtypes and device. Strides, and the range of the entries of an index, are the back end's concern.
        """
