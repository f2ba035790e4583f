"""Turns a script into the table of calls that the launcher runs.

Sizes and addresses are not known yet, so each is a :class:`Word`: a linear function of one of the launcher's registers.
Each program gets the plan that its own kernel would choose.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from typing import Any

from equifuse.backends.cpu.codegen.attention import Attention, AttentionWord
from equifuse.backends.cpu.codegen.builtin import ROUTINES
from equifuse.backends.cpu.codegen.driver import Driver
from equifuse.backends.cpu.codegen.frames import frame_of
from equifuse.backends.cpu.codegen.launcher import FIRST_GIVEN, MOST_ROWS, TEAM, Word
from equifuse.backends.cpu.codegen.records import encode
from equifuse.backends.cpu.codegen.routines import Code
from equifuse.backends.cpu.codegen.steps import SmallStep
from equifuse.backends.cpu.memory import Block, Memory
from equifuse.backends.cpu.planning.costs import Costs, Lanes
from equifuse.backends.cpu.tables import Tables, tables_for
from equifuse.backends.cpu.target import Tile
from equifuse.backends.script import Script, ScriptStep
from equifuse.program.builtin import Builtin
from equifuse.program.program import Program

_ANY = range(MOST_ROWS + 1)

Symbol = Code | Tables  # Stands for its address.


class Assembly:
    """Builds the table, ``words``. It serves any numbers of rows, with the plans that suit the ranges in ``counts``.

    The caller's registers are the counts of ``script.kinds``, and then the addresses of ``script.outside``.
    """

    def __init__(self, script: Script, tile: Tile, counts: Mapping[str, range]) -> None:
        self.script, self.tile, self.counts = script, tile, counts
        self.team = Word(0, 1, TEAM)
        self.count = {kind: Word(0, 1, i) for i, kind in enumerate(script.kinds, FIRST_GIVEN)}
        first_address = FIRST_GIVEN + len(self.count)
        self.address: dict[int, Word | Block] = {x: Word(0, 1, i) for i, x in enumerate(script.outside, first_address)}
        self.first_buffer = first_address + len(script.outside)
        self.memory = Memory()
        self.held: dict[int, Block] = {}  # The memory of the arrays that a later step still uses.
        self.plans: dict[tuple[Program, Lanes], Tables] = {}
        self.choices: dict[tuple[Program, range], list[tuple[range, Tables]]] = {}
        self.calls: list[tuple[list[int | Symbol], Sequence[Word | Tables | Block]]] = []

        uses = [dict.fromkeys(map(script.whole, (*step.results, *step.arguments))) for step in script.steps]
        last_uses = {array: position for position, used in enumerate(uses) for array in used}
        for position, step in enumerate(script.steps):
            self._add(step)
            for array in uses[position]:
                if last_uses[array] == position and array in self.held:
                    self.memory.release(self.held.pop(array))
        self.words = self._table()

    def _table(self) -> list[int | Symbol]:
        """The words of all calls. A block in a frame stands for its address, whose register is known only now."""
        buffers = self.memory.buffers()
        sizes = list(buffers.values())
        registers = {name: self.first_buffer + i for i, name in enumerate(buffers)}
        longest_frame = max((len(frame) for _, frame in self.calls), default=0)
        words: list[int | Symbol] = [len(sizes), len(self.calls), self.first_buffer]
        words.append(self.first_buffer + len(sizes) + longest_frame)
        words += [number for size in sizes for number in size]
        for head, frame in self.calls:
            words += head
            for word in frame:
                if isinstance(word, Block):
                    words += Word(0, 1, registers[word.unit, word.start])
                elif isinstance(word, Word):
                    words += word
                else:  # A constant address.
                    words += (word, 0, 0)
        return words

    def _add(self, step: ScriptStep) -> None:
        """Give a step's results their memory, and add its calls."""
        for array in map(self.script.whole, step.results):
            if array not in self.address:
                self.held[array] = self.memory.take(self._bytes(array))
                self.address[array] = self.held[array]
        if isinstance(step.work, Program):
            self._run(step.work, (*step.arguments, *step.results))
        elif step.work == Builtin.ATTENTION:
            self._attend(step.arguments[0], (*step.arguments[1:], *step.results))
        else:
            code = ROUTINES[step.work] if isinstance(step.work, Builtin) else step.work
            assert isinstance(code, SmallStep)
            given = (*step.arguments, *step.results)
            arrays = [word for x in given for word in (self._of(x), self._rows(x))]
            settings = [self.count[x] if isinstance(x, str) else Word(x) for x in step.settings]
            self._call(code, [self.team, Word(0), Word(len(given)), *arrays, *settings])

    def _run(self, program: Program, arrays: Sequence[int]) -> None:
        """Add a call of the driver for each planner that the program may take. The number of rows picks one."""
        counted = arrays[program.first_row_argument]
        rows = self._rows(counted)
        counts = self.counts.get(str(self.script.arrays[counted].rows), _ANY)
        tensors = [(self._of(x), Word(self._row_bytes(x))) for x in arrays]
        targets = {index: self._rows(arrays[counter]) for index, counter in program.counters.items()}
        if (program, counts) not in self.choices:
            self.choices[program, counts] = list(self._choices(program, counts))
        for served, tables in self.choices[program, counts]:
            frame: list[Any] = frame_of(tables, rows, self.team, tensors, targets, program.indices)
            words = [Word(x) if isinstance(x, int) else x for x in frame]
            self._call(Driver(), words, rows.register, served)

    def _choices(self, program: Program, counts: range) -> Iterator[tuple[range, Tables]]:
        """Each range of counts that takes one planner, with that planner's tables."""
        costs = Costs(program, self.tile)
        examined = counts[: costs.settled_rows + 1]
        runs = [(lanes, next(run)) for lanes, run in groupby(examined, costs.cheaper)]
        # The first and the last planner also serve the counts outside the expected range.
        changes = [start for _, start in runs[1:]]
        bounds = pairwise([_ANY.start, *changes, _ANY.stop])
        for (lanes, _), (start, stop) in zip(runs, bounds, strict=True):
            if (program, lanes) not in self.plans:
                self.plans[program, lanes] = tables_for(program, self.tile, lanes)
            yield range(start, stop), self.plans[program, lanes]

    def _attend(self, groups: int, arrays: Sequence[int]) -> None:
        """Add the call of an attention, on one thread.

        The arrays are ``q, k, v, y``, or ``q, k, v, dy, dq, dk, dv`` where ``dk`` and ``dv`` hold zeros.
        """
        q, k, *_ = arrays
        heads, width = self.script.arrays[q].shape
        key_heads, _ = self.script.arrays[k].shape
        code = Attention(heads, width, shared_keys=key_heads != heads, backward=len(arrays) > 4)
        fixed = code.scratch_bytes(0, self.tile)
        per_key = code.scratch_bytes(1, self.tile) - fixed
        scratch = self.memory.take(_scaled(self._rows(k), per_key, fixed))
        head: dict[int, Word | Block] = {
            AttentionWord.GROUPS: self._of(groups),
            AttentionWord.COUNT: self._rows(groups),
            AttentionWord.SCALE: Word(encode(width**-0.5, self.tile)),
            AttentionWord.PARTS: Word(1),
            AttentionWord.WORKSPACE: scratch,
        }
        frame = [head.get(position, Word(0)) for position in range(AttentionWord.TENSORS)]
        self._call(code, [*frame, *map(self._of, arrays)])
        self.memory.release(scratch)

    def _call(
        self, code: Code, frame: Sequence[Word | Tables | Block], register: int = 0, served: range = _ANY
    ) -> None:
        """Add a call that runs only if the count in ``register`` lies in the range ``served``."""
        after_errors = isinstance(code, SmallStep) and code.runs_after_errors
        self.calls.append(([code, register, served.start, served.stop, int(after_errors), len(frame)], frame))

    def _of(self, array: int) -> Word | Block:
        """The address of an array. It is 0 for one that no step writes, which only counts rows."""
        return self.address.get(self.script.whole(array), Word(0))

    def _rows(self, array: int) -> Word:
        kind = self.script.arrays[array].rows
        return Word(1) if kind is None else self.count[kind]

    def _row_bytes(self, array: int) -> int:
        return self.script.arrays[array].row_bytes(self.tile.itemsize)

    def _bytes(self, array: int) -> Word:
        return _scaled(self._rows(array), self._row_bytes(array))


def _scaled(word: Word, factor: int, more: int = 0) -> Word:
    return Word(word.base * factor + more, word.factor * factor, word.register)
