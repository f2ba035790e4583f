"""Turns a tape into a script, for a back end that runs it in one launch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from equifuse.backends.script import Array, Script
from equifuse.program import registry
from equifuse.program.builtin import Builtin
from equifuse.tracing.tape import Apply, CallChild, Parameter, Run, Tape


class NoScriptError(ValueError):
    """A step of the tape needs Python. The message names it."""


class Input(NamedTuple):
    """An input of the call, or one end of an edge index."""

    slot: int
    end: int | None = None


class Numbers(NamedTuple):
    """A constant vector."""

    values: tuple[float, ...]


class Jets(NamedTuple):
    """The groups of the scope in this slot, between these two kinds of rows."""

    scope: int | None
    queries: str
    keys: str


Given = Input | Parameter | Numbers | Jets  # What a caller must put in an array.


class Scripted:
    """A tape as a ``script``. ``given`` says what the caller must put in which arrays, and ``results`` what it gets."""

    def __init__(self, tape: Tape) -> None:
        self.tape, self.script = tape, Script()
        self.given: dict[Given, int] = {}
        self.slots: list[int | None] = []
        self.groups: dict[tuple[int, int], int] = {}  # For the batches of queries and keys, which must be sorted.
        self.jets: dict[int, str] = {}  # For each of those batches, the kind of rows that it names.
        for slot, expected in enumerate(tape.inputs):
            if expected is None or expected.is_opaque or expected.ends:
                self.slots.append(None)
            else:
                array = Array(expected.rows if expected.per_row else None, expected.shape, expected.into is not None)
                self.slots.append(self._given(Input(slot), array))
        for step in tape.steps:
            if isinstance(step, CallChild):
                raise NoScriptError(f"its part {'.'.join(step.path)} is hooked or has no equation")
            if isinstance(step, Run):
                program = registry.find(step.program).program
                self.slots += self.script.run(program, self._arrays(step.sources))
            else:
                self.slots.append(self._applied(step))
        slots = tape.result if isinstance(tape.result, tuple) else (tape.result,)
        self.results = [None if slot is None else self._array(slot) for slot in slots]

    def _given(self, source: Given, array: Array) -> int:
        if source not in self.given:
            self.given[source] = self.script.add(array)
        return self.given[source]

    def _array(self, source: int | Parameter) -> int:
        array = self.slots[source] if isinstance(source, int) else self._given(source, Array(None, source.shape))
        assert array is not None
        return array

    def _arrays(self, sources: Sequence[int | Parameter]) -> tuple[int, ...]:
        return tuple(map(self._array, sources))

    def _rows(self, source: int | Parameter) -> str:
        return str(self.script.arrays[self._array(source)].rows)

    def _groups_of(self, queries: int | Parameter, keys: int | Parameter, jets: str) -> int:
        """The array of an attention's groups, from the slots of two batches."""
        batches = self._array(queries), self._array(keys)
        if batches not in self.groups:
            self.groups[batches] = self.script.apply(Builtin.GROUPS_OF_BATCH, batches, Array(jets, (4,), True))
            self.jets.update(dict.fromkeys(batches, jets))
        return self.groups[batches]

    def _applied(self, step: Apply) -> int:
        """The array of a built-in function's result. It adds the step that fills the array, if one is needed."""
        script, sources, settings = self.script, step.sources, step.settings
        match step.function, sources:
            case Builtin.COLUMN, (int(slot),) if expected := self.tape.inputs[slot]:
                return self._given(Input(slot, *settings), Array(expected.rows, (), True))
            case Builtin.BLANK, (_, counted):
                (counts_graphs,) = settings
                return script.add(Array("graphs" if counts_graphs else self._rows(counted), (0,)))
            case Builtin.NUMBERS, _:
                return self._given(Numbers(settings), Array(None, (len(settings),)))
            case Builtin.SPLINE_PIECE, (keys, *table, spans, starts):
                arrays = self._arrays((keys, spans, starts, *(table or [keys])))  # Without a table, the last is unread.
                lengths = tuple(script.arrays[x].shape[0] for x in arrays[1:3])
                return script.apply(
                    Builtin.SPLINE_PIECE, arrays, Array(self._rows(keys), (), True), (*lengths, len(table))
                )
            case Builtin.LOOKUP | Builtin.PAIR | Builtin.REVERSE, (*_, index):
                result = Array(self._rows(index), (), True)
                return script.apply(step.function, self._arrays(sources), result, settings)
            case Builtin.LARGEST, (x, index, counter):
                shape = script.arrays[self._array(x)].shape
                result = Array(self._rows(counter), shape)
                return script.apply(step.function, self._arrays((x, index)), result, shape)
            case Builtin.SCOPE, (queries, keys):
                return self._groups_of(queries, keys, *settings)
            case Builtin.NUMBERING, (counter,):
                return script.apply(Builtin.NUMBERING, (), Array(self._rows(counter), (), True))
            case Builtin.TOKEN_ROWS, (particles, jets):
                count, rows = settings
                script.sums[rows] = {self._rows(particles): 1, self._rows(jets): count}
                return script.add(Array(rows, (0,)))
            case Builtin.TOKEN_BATCH | Builtin.PARTICLE_PLACES | Builtin.TOKEN_PLACES, (batch, jets):
                count, rows, *token = settings
                groups = self._groups_of(batch, batch, self._rows(jets))
                return script.apply(step.function, (groups,), Array(rows, (), True), (count, *token))
            case Builtin.ATTENTION, (_, _, _):
                return self._attention(sources, None)
            case Builtin.ATTENTION, (*qkv, int(scope)):
                return self._attention(qkv, scope)
            case Builtin.DROPOUT, _:
                raise NoScriptError("it has a dropout in training mode")
        raise NoScriptError(f"its step {step.function} runs only in PyTorch")

    def _attention(self, qkv: Sequence[int | Parameter], scope: int | None) -> int:
        """The array of an attention's result. An earlier step has made its groups, or else the caller gives them."""
        q, k, _ = qkv
        if scope is not None and scope >= len(self.tape.inputs):
            groups = self._array(scope)
        else:
            jets = Jets(scope, self._rows(q), self._rows(k))
            groups = self._given(jets, Array(f"groups of {jets}", (4,), True))
        result = self.script.arrays[self._array(q)]
        return self.script.apply(Builtin.ATTENTION, (groups, *self._arrays(qkv)), result)
