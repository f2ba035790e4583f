"""Turns the stages of a traced call into the steps of a tape, and lays out the tensors between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from equifuse.program import registry
from equifuse.program import value as v
from equifuse.program.builtin import Builtin
from equifuse.program.ops import Mix, Read, Shared
from equifuse.program.program import Argument, Program, Rows, in_order, source, view_of
from equifuse.program.value import Value
from equifuse.program.view import View
from equifuse.tracing.constants import History
from equifuse.tracing.stages import Stage, programs_among, staged
from equifuse.tracing.symbols import Gathered, Returned, Symbols, Written
from equifuse.tracing.tape import Apply, CallChild, Parameter, Run, StridedPart


def cut(symbols: Symbols, given: Sequence[int], results: Sequence[int], history: History | None) -> Steps:
    """The steps that compute these results. The last program takes whatever is ``given`` and otherwise unread."""
    stages = staged(symbols, results)
    programs = programs_among(symbols, stages)
    steps = Steps(symbols, programs, _fed_results(symbols, stages, results), history)
    for stage in stages:
        origin = symbols[stage[0]].origin
        if isinstance(origin, Returned):
            steps.add_call(stage[0], origin.step)
        else:
            steps.add_program(stage, given if stage is programs[-1] else ())
    return steps


def _fed_results(symbols: Symbols, stages: Sequence[Stage], results: Sequence[int]) -> dict[int, set[int]]:
    """For each symbol, the results that depend on it."""
    fed = defaultdict(set, {result: {result} for result in results})
    for position in (position for stage in reversed(stages[1:]) for position in stage):
        origin = symbols[position].origin
        own = fed[position]
        if isinstance(origin, Returned) and isinstance(origin.step, CallChild):
            own = own.union(*(fed[position + i] for i in range(len(origin.step.results))))
        for need in symbols.reads(origin.values) if isinstance(origin, Written) else symbols[position].needs:
            gathered = symbols[need].origin
            fed[gathered.source if isinstance(gathered, Gathered) else need] |= own
    return fed


@dataclass(frozen=True)
class _Place:
    """Where a symbol lies: from column ``start`` of a tensor."""

    tensor: int | Parameter
    argument: Argument
    start: int = 0


class Steps(list[Run | CallChild | Apply]):
    """The steps so far, and where they have put each symbol."""

    def __init__(
        self, symbols: Symbols, programs: Sequence[Stage], fed: dict[int, set[int]], history: History | None
    ) -> None:
        super().__init__()
        self.symbols, self.fed, self.history = symbols, fed, history
        self.places = {
            position: _Place(symbol.origin, symbol.argument)
            for position, symbol in enumerate(symbols)
            if isinstance(symbol.origin, int | Parameter)
        }
        self.slots = sum(isinstance(symbol.origin, int) for symbol in symbols)
        self.taken: set[int | Parameter] = set()
        self.readers: dict[int, set[tuple[int, int | None]]] = defaultdict(set)
        for stage in programs if len(programs) > 1 else ():
            for read in symbols.reads([x for position in stage for x in symbols.written(position).values]):
                position, index = self._access(read)
                self.readers[position].add((stage[0], index))

    def slot(self, position: int) -> Any:
        return self.places[position].tensor

    def add_call(self, first: int, step: Apply | CallChild) -> None:
        def moved(x: Any) -> Any:
            if isinstance(x, StridedPart):
                return x._replace(whole=self.slot(x.whole))  # type: ignore[arg-type]
            return None if x is None else self.slot(x)

        step = step._replace(sources=tuple(map(moved, step.sources)))
        if isinstance(step, CallChild):
            step = step._replace(counters=tuple(x and (self.slot(x[0]), x[1]) for x in step.counters))
        self.append(step)
        for position in range(first, first + (len(step.results) if isinstance(step, CallChild) else 1)):
            self.places[position] = _Place(self.slots, self.symbols[position].argument)
            self.slots += 1

    def add_program(self, stage: Stage, given: Sequence[int]) -> None:
        origins = [self.symbols.written(position) for position in stage]
        values = in_order(x for origin in origins for x in origin.values)
        accesses = self._accesses(origins, values, given)
        tensors = {(self.slot(position), index): self.places[position].argument for position, index in accesses}
        number: dict[Any, Any] = {access: i for i, access in enumerate(tensors)}

        def renumbered(position: int | None) -> Any:
            if position is None:
                return None
            position, index = self._access(position)
            return number[self.slot(position), index]

        new: dict[Value, Value] = {}
        for x in values:
            op = x.op
            if isinstance(op, Read):
                op = Read(renumbered(op.argument), self.places[self._access(op.argument)[0]].start + op.start)
            elif (view := view_of(x)) is not None:
                choice = view.choice and view.choice._replace(argument=renumbered(view.choice.argument))
                view = View(renumbered(view.argument), view.shape, view.strides, view.offset, choice)
                op = Mix(view) if isinstance(op, Mix) else Shared(view)
            new[x] = v.node(op, [new[arg] for arg in x.args], *x.shape)

        groups = self._packed(stage)
        outputs = []
        for group in groups:
            blocks = tuple(new[x] for position in group for x in self.symbols.written(position).values)
            shape = self.symbols[group[0]].argument.shape
            if len(group) > 1:
                shape = (sum(x.copies * x.dim for x in blocks),)
            outputs.append(Rows(shape, blocks, renumbered(self.symbols.written(group[0]).index)))
        arguments = tuple(replace(argument, index=renumbered(index)) for (_, index), argument in tensors.items())
        self._run(Program(arguments, tuple(outputs)), tuple(tensor for tensor, _ in tensors), groups)

    def _run(self, program: Program, sources: tuple[int | Parameter, ...], groups: list[list[int]]) -> None:
        self.taken.update(sources)
        if self.history is not None:
            program, numbers = self.history.generalised(groups[0][0], program)
            if numbers:
                self.append(Apply(Builtin.NUMBERS, sources[:1], numbers))
                sources += (self.slots,)
                self.slots += 1
        self.append(Run(registry.register(program), sources))
        for group, result in zip(groups, program.results, strict=True):
            start = 0
            for position in group:
                self.places[position] = _Place(self.slots, result, start)
                start += self.symbols[position].argument.size
            self.slots += 1

    def _accesses(
        self, origins: Sequence[Written], values: Sequence[Value], given: Sequence[int]
    ) -> list[tuple[int, int | None]]:
        """The symbols that a program takes, each with the index that it is read through. Indices come last."""
        symbols, rows = self.symbols, origins[0].rows
        views = [view for x in values if (view := view_of(x)) is not None]
        read = {source(x) for x in values} | {view.choice.argument for view in views if view.choice}
        read |= {p for p in given if self.slot(p) not in self.taken and symbols[p].rows in (None, rows)}
        accesses = {self._access(position) for position in read if position is not None}
        for index in {origin.index for origin in origins} - {index for _, index in accesses} - {None}:
            accesses.add((symbols.counters[symbols.targets[index]], index))  # type: ignore[index]
        accesses |= {(index, None) for _, index in accesses if index is not None}
        if not any(symbols[position].argument.per_row for position, _ in accesses):
            accesses.add((symbols.counters[rows], None))
        return sorted(accesses, key=lambda x: (symbols[x[0]].argument.is_index, x[0], x[1] or 0))

    def _access(self, position: int) -> tuple[int, int | None]:
        origin = self.symbols[position].origin
        return (origin.source, origin.index) if isinstance(origin, Gathered) else (position, None)

    def _packed(self, stage: Stage) -> list[list[int]]:
        """The symbols of each output. Those that are always read together share one, so no gradient is padded.

        They must also feed the same results. Else what feeds only an unused one would get zeros in place of ``None``.
        """
        groups = defaultdict(list)
        for position in stage:
            origin = self.symbols.written(position)
            use = origin.index, frozenset(self.readers[position]), frozenset(self.fed[position])
            groups[use if origin.loose else position].append(position)
        return list(groups.values())
