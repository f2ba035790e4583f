"""Turns a tape into a script, for a back end that runs it in one launch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from equifuse.backends.script import Array, Script, Step
from equifuse.program import registry
from equifuse.program import value as v
from equifuse.program.program import Argument, Program, Rows
from equifuse.tracing.tape import Apply, Call, Parameter, Run, Tape


class NoScriptError(ValueError):
    """A step of the tape needs Python. The message names it."""


class Input(NamedTuple):
    """An input of the call, or one end of an edge index."""

    slot: int
    end: int | None = None


class Numbers(NamedTuple):
    values: tuple[float, ...]
    is_index: bool = False


class Jets(NamedTuple):
    """The groups of the scope in this slot, between these two kinds of rows."""

    scope: int | None
    queries: str
    keys: str


Source = Input | Parameter | Numbers | Jets


class Scripted:
    """``given`` says what the caller must put in each of its arrays, and ``results`` which of them it gets back."""

    def __init__(self, tape: Tape) -> None:
        self.tape, self.script = tape, Script()
        self.given: dict[Any, int] = {}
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
            if isinstance(step, Call):
                raise NoScriptError(f"its part {'.'.join(step.path)} is hooked or has no equation")
            if isinstance(step, Run):
                self.slots += self.script.run(
                    registry.find(step.program).program, tuple(map(self._array, step.sources))
                )
            else:
                self.slots.append(self._applied(step))
        slots = tape.result if isinstance(tape.result, tuple) else (tape.result,)
        self.results = [None if slot is None else self._array(slot) for slot in slots]

    def _given(self, source: Source, array: Array) -> int:
        if source not in self.given:
            self.given[source] = self.script.add(array)
        return self.given[source]

    def _array(self, source: int | Parameter) -> int:
        array = self.slots[source] if isinstance(source, int) else self._given(source, Array(None, source.shape))
        assert array is not None
        return array

    def _numbers(self, values: tuple[float, ...], is_index: bool = False) -> int:
        return self._given(Numbers(values, is_index), Array(None, (len(values),), is_index))

    def _rows(self, source: Any) -> str:
        return str(self.script.arrays[self._array(source)].rows)

    def _groups_of(self, queries: Any, keys: Any, jets: str) -> int:
        """The array of an attention's groups, from the slots of two batches."""
        batches = self._array(queries), self._array(keys)
        if batches not in self.groups:
            self.groups[batches] = self.script.apply("groups of batch", batches, Array(jets, (4,), True))
            self.jets.update(dict.fromkeys(batches, jets))
        return self.groups[batches]

    def _applied(self, step: Apply) -> int:
        script, sources, settings = self.script, step.sources, step.settings
        match step.function, sources:
            case "column", (int(slot),) if expected := self.tape.inputs[slot]:
                return self._given(Input(slot, *settings), Array(expected.rows, (), True))
            case "blank", (_, counted):
                return script.add(Array("graphs" if settings[0] else self._rows(counted), (0,)))
            case "numbers", _:
                return self._numbers(settings)
            case "piece", (keys, *table, spans, starts):
                arrays = tuple(map(self._array, (keys, spans, starts, *(table or [keys]))))
                lengths = tuple(script.arrays[x].shape[0] for x in arrays[1:3])
                return script.apply("piece", arrays, Array(self._rows(keys), (), True), (*lengths, len(table)))
            case "lookup" | "pair" | "reverse", (*_, index):
                result = Array(self._rows(index), (), True)
                return script.apply(step.function, tuple(map(self._array, sources)), result, settings)
            case "largest", (x, index, counter):
                shape = script.arrays[self._array(x)].shape
                return script.apply(
                    "largest", (self._array(x), self._array(index)), Array(self._rows(counter), shape), shape
                )
            case "scope", (queries, keys):
                return self._groups_of(queries, keys, *settings)
            case "numbering", (counter,):
                return script.apply("numbering", (), Array(self._rows(counter), (), True))
            case "token rows", (particles, jets):
                script.sums[settings[1]] = {self._rows(particles): 1, self._rows(jets): settings[0]}
                return script.add(Array(settings[1], (0,)))
            case "token batch" | "particle places" | "token places", (batch, jets):
                count, rows, *token = settings
                groups = self._groups_of(batch, batch, self._rows(jets))
                return script.apply(step.function, (groups,), Array(rows, (), True), (count, *token))
            case "attention", (q, k, values, *scope):
                if scope and isinstance(scope[0], int) and scope[0] >= len(self.tape.inputs):
                    groups = self._array(scope[0])
                else:
                    given = Jets(next(iter(scope), None), self._rows(q), self._rows(k))  # type: ignore[arg-type]
                    groups = self._given(given, Array(f"groups of {given}", (4,), True))
                arrays = groups, *map(self._array, (q, k, values))
                return script.apply("attention", arrays, script.arrays[arrays[1]])
            case "dropout", _:
                raise NoScriptError("it has a dropout in training mode")
        raise NoScriptError(f"its step {step.function!r} runs only in PyTorch")


def gradients(script: Script, output: int, inputs: Sequence[int], keep_on: str | None = None) -> list[int]:
    """Add the steps that give the gradients of the sum of an output. Returns their arrays.

    Programs on the rows ``keep_on`` store their costliest values, which their gradients would otherwise compute again.
    """
    active = set(inputs)
    for step in script.steps:
        if step.work != "largest" and not active.isdisjoint(step.arguments):
            active.update(y for y in step.results if not script.arrays[y].is_index)
    cotangents: dict[int, list[int]] = defaultdict(list)
    steps = list(script.steps)
    cotangents[output].append(_sum(script, output, [], 1.0))
    for position, step in reversed(list(enumerate(steps))):
        if any(y in active and y in cotangents for y in step.results):
            script.steps[position] = _pull_back(script, step, active, cotangents, keep_on)
    return [_sum(script, x, cotangents[x]) for x in inputs]


def _pull_back(
    script: Script, step: Step, active: set[int], cotangents: dict[int, list[int]], keep_on: str | None
) -> Step:
    """Add a step's gradient. Returns the step itself, with one more result if it is to keep values."""
    if step.work == "attention":
        _pull_back_attention(script, step, cotangents)
        return step
    if not isinstance(step.work, Program):
        raise NoScriptError(f"the gradient of its {step.work} runs only in PyTorch")
    key, wanted = registry.register(step.work), tuple(x in active for x in step.arguments)
    offered, rows = list(step.arguments), script.arrays[step.arguments[step.work.first_row_argument]].rows
    if rows == keep_on and (keeper := registry.keeper(key, wanted)) is not None:
        key, kept = keeper, script.add(Array(rows, keeper.program.results[-1].shape))
        step = step._replace(work=keeper.program, results=(*step.results, kept))
        offered.append(kept)
    if (derived := registry.backward(key, wanted, tuple(y in cotangents for y in step.results))) is None:
        return step
    offered += [_sum(script, y, cotangents[y]) for y in step.results if y in cotangents]
    results = script.run(derived.key.program, tuple(offered[i] for i in derived.taken))
    for position, gradient in zip(derived.results, results, strict=True):
        cotangents[step.arguments[position]].append(gradient)
    return step


def _pull_back_attention(script: Script, step: Step, cotangents: dict[int, list[int]]) -> None:
    (_, q, k, values), (y,) = step.arguments, step.results
    cotangent, (heads, width) = _sum(script, y, cotangents[y]), script.arrays[q].shape
    cotangents[q].append(dq := script.add(script.arrays[q]))
    by_head = script.arrays[k]._replace(shape=(heads, width))
    dk, dv = (script.apply("zeros", (), by_head, (heads * width,)) for _ in range(2))
    script.steps.append(Step("attention", (*step.arguments, cotangent), (dq, dk, dv)))
    for x, gradient in ((k, dk), (values, dv)):
        if script.arrays[x] != by_head:  # All heads share one key and one value.
            argument = Argument((heads, width), ((width, 1),) * heads)
            total = Rows((1, width), (v.add(*argument.read(0)),))
            (gradient,) = script.run(Program((argument,), (total,)), (gradient,))
        cotangents[x].append(gradient)


def _sum(script: Script, like: int, terms: Sequence[int], constant: float = 0.0) -> int:
    """An array shaped like another: the terms' sum, or without any, a constant."""
    if len(terms) == 1:
        return terms[0]
    array = script.arrays[like]
    size = Argument(array.shape).size
    argument = Argument(array.shape, ((size, 1),))
    total = v.add(v.fill(constant, size), *(argument.read(i)[0] for i in range(len(terms))))
    arguments = tuple(terms) or (like,)
    return script.run(Program((argument,) * len(arguments), (Rows(array.shape, (total,)),)), arguments)[0]
