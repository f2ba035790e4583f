"""Turns a script into the launcher's table, with the plans that single kernels would choose on one thread."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from equifuse.backends.cpu.codegen.attention import Attention
from equifuse.backends.cpu.codegen.driver import Driver
from equifuse.backends.cpu.codegen.frames import frame_of
from equifuse.backends.cpu.codegen.launcher import Word
from equifuse.backends.cpu.codegen.records import encode
from equifuse.backends.cpu.codegen.routines import Code
from equifuse.backends.cpu.codegen.steps import STEPS
from equifuse.backends.cpu.codegen.team import Team
from equifuse.backends.cpu.planning.costs import Costs, Lanes
from equifuse.backends.cpu.tables import Tables, tables_for
from equifuse.backends.cpu.target import Tile
from equifuse.backends.script import Script, Step
from equifuse.program.program import Program

MOST_ROWS = 2**31 - 1  # Of one kind. No size in bytes can then overflow.
_ANY = range(MOST_ROWS + 1)
_SETTLED = 4096  # From this many rows on, a kernel keeps to one plan.

Symbol = Code | Tables  # Stands for its address.


class Assembly:
    """``words`` is the table. It serves the given ranges of ``counts``, or any count of a kind that has none.

    The caller fills the registers from 1 on: the counts of ``script.kinds``, then the addresses of ``script.outside``.
    """

    def __init__(self, script: Script, tile: Tile, counts: Mapping[str, range]) -> None:
        self.script, self.tile, self.counts = script, tile, counts
        self.count = {kind: Word(0, 1, i) for i, kind in enumerate(script.kinds, 1)}
        self.address = {array: Word(0, 1, i) for i, array in enumerate(script.outside, 1 + len(self.count))}
        self.first_buffer = 1 + len(self.count) + len(self.address)
        self.sizes = [Word(8 * len(Team))]  # The first buffer is the kernels' team.
        self.idle: dict[Word, list[int]] = defaultdict(list)
        self.held: dict[int, int] = {}
        self.plans: dict[tuple[Program, Lanes], Tables] = {}
        self.choices: dict[tuple[Program, range], list[tuple[range, Tables]]] = {}
        self.calls: list[list[int | Symbol]] = []
        self.longest_frame = 0

        last_uses = {array: step for step in script.steps for array in (*step.results, *step.arguments)}
        for step in script.steps:
            self._add(step)
            for array in dict.fromkeys((*step.arguments, *step.results)):
                if last_uses[array] is step and array in self.held:
                    self._release(self.held.pop(array))
        self.words: list[int | Symbol] = [len(self.sizes), len(self.calls), self.first_buffer]
        self.words += [word for part in (*self.sizes, *self.calls) for word in part]
        self.registers = self.first_buffer + 2 * len(self.sizes) + self.longest_frame

    def _add(self, step: Step) -> None:
        for array in step.results:
            if array not in self.address:
                self.held[array] = self._take(self._bytes(array))
                self.address[array] = self._start(self.held[array])
        if isinstance(step.work, Program):
            self._run(step.work, (*step.arguments, *step.results))
        elif step.work == "attention":
            self._attend(*step.arguments, *step.results)
        else:
            arrays = [word for x in (*step.arguments, *step.results) for word in (self._of(x), self._rows(x))]
            settings = [self.count[x] if isinstance(x, str) else Word(x) for x in step.settings]
            self._call(STEPS[step.work], [*arrays, *settings])

    def _run(self, program: Program, arrays: Sequence[int]) -> None:
        counted = arrays[program.first_row_argument]
        rows, counts = self._rows(counted), self.counts.get(str(self.script.arrays[counted].rows), _ANY)
        tensors = [(self._of(x), Word(self._row_bytes(x))) for x in arrays]
        targets = {index: self._rows(arrays[counter]) for index, counter in program.counters.items()}
        if (program, counts) not in self.choices:
            self.choices[program, counts] = list(self._choices(program, counts))
        for served, tables in self.choices[program, counts]:
            frame: list[Any] = frame_of(tables, rows, self._start(0), tensors, targets, program.indices)
            self._call(Driver(), [Word(x) if isinstance(x, int) else x for x in frame], rows.register, served)

    def _choices(self, program: Program, counts: range) -> Iterator[tuple[range, Tables]]:
        """Each range of counts that takes one planner, with that planner's tables."""
        cheaper = Costs(program, self.tile).cheaper
        starts = [(next(run), lanes) for lanes, run in groupby(counts[:_SETTLED], cheaper)]
        stops = [start for start, _ in starts[1:]] + [counts.stop]
        for (start, lanes), stop in zip(starts, stops, strict=True):
            if (program, lanes) not in self.plans:
                self.plans[program, lanes] = tables_for(program, self.tile, lanes)
            yield range(start, stop), self.plans[program, lanes]

    def _attend(self, q: int, k: int, v: int, groups: int, y: int) -> None:
        (heads, width), (key_heads, _) = (self.script.arrays[x].shape for x in (q, k))
        code = Attention(heads, width, shared_keys=key_heads != heads, backward=False)
        fixed = code.scratch_bytes(0, self.tile)
        scratch = self._take(_scaled(self._rows(k), code.scratch_bytes(1, self.tile) - fixed, fixed))
        frame = [self._of(groups), self._rows(groups), Word(encode(width**-0.5, self.tile)), Word(0), Word(1)]
        self._call(code, [*frame, self._start(scratch), Word(0), *map(self._of, (q, k, v, y))])
        self._release(scratch)

    def _call(self, code: Code, frame: Sequence[Word | Tables], register: int = 0, served: range = _ANY) -> None:
        words: list[int | Symbol] = [code, register, served.start, served.stop, len(frame)]
        for word in frame:
            words += word if isinstance(word, Word) else (word, 0, 0)
        self.calls.append(words)
        self.longest_frame = max(self.longest_frame, len(frame))

    def _of(self, array: int) -> Word:
        """An array that no step writes has no numbers, and only counts rows."""
        return self.address.get(array, Word(0))

    def _rows(self, array: int) -> Word:
        kind = self.script.arrays[array].rows
        return Word(1) if kind is None else self.count[kind]

    def _row_bytes(self, array: int) -> int:
        return self.script.arrays[array].row_bytes(self.tile.itemsize)

    def _bytes(self, array: int) -> Word:
        return _scaled(self._rows(array), self._row_bytes(array))

    def _take(self, size: Word) -> int:
        if self.idle[size]:
            return self.idle[size].pop()
        self.sizes.append(size)
        return len(self.sizes) - 1

    def _release(self, buffer: int) -> None:
        self.idle[self.sizes[buffer]].append(buffer)

    def _start(self, buffer: int) -> Word:
        return Word(0, 1, self.first_buffer + 2 * buffer + 1)


def _scaled(word: Word, factor: int, more: int = 0) -> Word:
    return Word(word.base * factor + more, word.factor * factor, word.register)
