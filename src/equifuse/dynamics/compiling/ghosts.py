"""Adds to a script the exchanges that let it run on several ranks.

A rank computes only its own atoms. But an edge's source may be a *foreign* atom, which another rank owns. So an array
that is read or summed through the sources gets a row for each foreign atom, after those of the own atoms.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from equifuse.backends.script import Array, Script, ScriptStep
from equifuse.dynamics.compiling.routines.ranks import Exchange, SumOverRanks
from equifuse.program.builtin import Builtin
from equifuse.program.program import Program


class Ghosts:
    """``sources`` is the array of each edge's source.

    Attributes:
        widest_row: the bytes in a row of the widest array that passes between ranks, or 0 if none does.
        sums_structure: whether some array is summed over all atoms.
        obstacle: why the script cannot run on several ranks, if it cannot.
    """

    def __init__(self, script: Script, job: int, sources: int, itemsize: int) -> None:
        self.script, self.job, self.sources, self.itemsize = script, job, sources, itemsize
        self.widest_row = 0
        self.sums_structure = False
        self.obstacle: str | None = None
        self._wide: dict[int, int] = {}
        self._complete: set[int] = set()  # Wide arrays whose foreign rows are filled.

    def known(self, array: int) -> int:
        """The wide form of an input on atoms, which each rank can fill for its foreign rows too."""
        self._complete.add(wide := self._widened(array))
        return wide

    def with_exchanges(self, steps: Sequence[ScriptStep]) -> list[ScriptStep]:
        return [new for step in steps for new in self._exchanging(step)]

    def _widened(self, array: int) -> int:
        """An array with foreign rows, whose first rows are this array."""
        if array not in self._wide:
            narrow = self.script.arrays[array]
            self._wide[array] = self.script.add(narrow._replace(rows="rows"))
            self.script.arrays[array] = narrow._replace(within=self._wide[array])
        return self._wide[array]

    def _exchanging(self, step: ScriptStep) -> Iterator[ScriptStep]:
        arguments, results = list(step.arguments), list(step.results)
        after: list[ScriptStep] = []
        for position, is_used in self._read_through_sources(step):
            arguments[position] = wide = self._widened(arguments[position])
            if is_used and wide not in self._complete:
                self._complete.add(wide)
                yield from self._exchange(Exchange("forward"), wide)
        if isinstance(step.work, Program):
            for position, y in enumerate(step.work.results):
                if y.index is not None and step.arguments[y.index] == self.sources:
                    results[position] = self._widened(results[position])
                    after += self._exchange(Exchange("reverse"), results[position])
                elif y.index is not None and self.script.arrays[results[position]].rows == "graphs":
                    after.append(self._sum_over_ranks(results[position]))
        elif step.work == Builtin.LARGEST:
            self._check_softmax(step)
        yield step._replace(arguments=tuple(arguments), results=tuple(results))
        yield from after

    def _read_through_sources(self, step: ScriptStep) -> list[tuple[int, bool]]:
        """The positions of those arguments, and whether the step needs their numbers or only counts their rows."""
        if isinstance(program := step.work, Program):
            indexed = [(position, x.index) for position, x in enumerate(program.arguments) if x.index is not None]
            return [(i, i in program.used) for i, index in indexed if step.arguments[index] == self.sources]
        return [(0, True)] if step.work == Builtin.LOOKUP and step.arguments[1] == self.sources else []

    def _exchange(self, work: Exchange, wide: int) -> list[ScriptStep]:
        if not (row_bytes := self.script.arrays[wide].row_bytes(self.itemsize)):
            return []
        self.widest_row = max(self.widest_row, row_bytes)
        return [ScriptStep(work, (self.job, wide), (), (row_bytes,))]

    def _sum_over_ranks(self, array: int) -> ScriptStep:
        self.sums_structure = True
        count = self.script.arrays[array].row_bytes(1)
        room = self.script.add(Array(None, (count,), True))  # Of float64, which is as wide as an index.
        return ScriptStep(SumOverRanks(), (self.job, array), (room,), (count,))

    def _check_softmax(self, step: ScriptStep) -> None:
        if self.script.arrays[step.results[0]].rows == "graphs":
            self.sums_structure = True
            self.obstacle = "it takes a softmax over the whole structure"
        elif step.arguments[1] == self.sources:
            self.obstacle = "it takes a softmax over the edges that leave each atom"
