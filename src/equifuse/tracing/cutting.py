"""Turns the stages of a traced call into the steps of a tape, and lays out the tensors between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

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
from equifuse.tracing.tape import Apply, CallChild, Parameter, Run, StridedPart, TapeStep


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
    last_first = [position for stage in reversed(stages[1:]) for position in stage]
    for position in last_first:
        origin = symbols[position].origin
        own = fed[position]
        if isinstance(origin, Returned) and isinstance(origin.step, CallChild):  # One stage stands for all its results.
            own = own.union(*(fed[position + i] for i in range(len(origin.step.results))))
        needs = symbols.reads(origin.values) if isinstance(origin, Written) else symbols[position].needs
        for need in needs:
            fed[_access(symbols, need).symbol] |= own
    return fed


@dataclass(frozen=True)
class _Place:
    """Where a symbol lies: from column ``start`` of a tensor."""

    tensor: int | Parameter
    argument: Argument
    start: int = 0


class _Access(NamedTuple):
    """A symbol that a program takes, and the symbol of the index that it is read through."""

    symbol: int
    through: int | None = None


def _access(symbols: Symbols, position: int) -> _Access:
    origin = symbols[position].origin
    return _Access(origin.source, origin.index) if isinstance(origin, Gathered) else _Access(position)


class Steps(list[TapeStep]):
    """The steps so far, and where they have put each symbol. ``fed`` has the results that depend on each."""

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
        self.slots = sum(isinstance(symbol.origin, int) for symbol in symbols)  # How many are filled so far.
        self.taken: set[int | Parameter] = set()  # The tensors that some program takes.
        # For each symbol, the programs that read it, each named by its first symbol, with the index that it uses.
        self.readers: dict[int, set[tuple[int, int | None]]] = defaultdict(set)
        if len(programs) > 1:
            for stage in programs:
                values = [x for position in stage for x in symbols.written(position).values]
                for read in symbols.reads(values):
                    position, index = _access(symbols, read)
                    self.readers[position].add((stage[0], index))

    def slot(self, position: int) -> Any:
        """The slot that holds a symbol, or the :class:`Parameter` that it is."""
        return self.places[position].tensor

    def add_call(self, first: int, step: Apply | CallChild) -> None:
        """Add a step that is no program, whose results are the symbols from ``first`` on."""

        def moved(x: Any) -> Any:
            if isinstance(x, StridedPart):
                return x._replace(whole=self.slot(x.whole))  # type: ignore[arg-type]
            return None if x is None else self.slot(x)

        step = step._replace(sources=tuple(map(moved, step.sources)))
        results = 1
        if isinstance(step, CallChild):
            counters = tuple(None if x is None else (self.slot(x[0]), x[1]) for x in step.counters)
            step = step._replace(counters=counters)
            results = len(step.results)
        self.append(step)
        for position in range(first, first + results):
            self.places[position] = _Place(self.slots, self.symbols[position].argument)
            self.slots += 1

    def add_program(self, stage: Stage, given: Sequence[int]) -> None:
        """Add the program that writes a stage's symbols. It also takes those of ``given`` that no program has."""
        origins = [self.symbols.written(position) for position in stage]
        values = in_order(x for origin in origins for x in origin.values)
        # Symbols that share a tensor, and are read through the same index, are one argument.
        accesses = self._accesses(origins, values, given)
        tensors = {(self.slot(position), index): self.places[position].argument for position, index in accesses}
        numbers = {key: number for number, key in enumerate(tensors)}

        def argument_of(position: int) -> int:
            symbol, index = _access(self.symbols, position)
            return numbers[self.slot(symbol), index]

        def index_of(position: int | None) -> int | None:
            return None if position is None else argument_of(position)

        new = self._on_arguments(values, argument_of)
        groups = self._packed(stage)
        outputs = []
        for group in groups:
            blocks = tuple(new[x] for position in group for x in self.symbols.written(position).values)
            shape = self.symbols[group[0]].argument.shape
            if len(group) > 1:
                shape = (sum(x.copies * x.dim for x in blocks),)
            outputs.append(Rows(shape, blocks, index_of(self.symbols.written(group[0]).index)))
        arguments = tuple(replace(argument, index=index_of(index)) for (_, index), argument in tensors.items())
        sources = tuple(tensor for tensor, _ in tensors)
        self._run(Program(arguments, tuple(outputs)), sources, groups)

    def _on_arguments(self, values: Sequence[Value], argument_of: Callable[[int], int]) -> dict[Value, Value]:
        """Each value, rebuilt to read a program's arguments in place of symbols."""
        new: dict[Value, Value] = {}
        for x in values:
            op = x.op
            if isinstance(op, Read):
                place = self.places[_access(self.symbols, op.argument).symbol]
                op = Read(argument_of(op.argument), place.start + op.start)
            elif (view := view_of(x)) is not None:
                choice = view.choice and view.choice._replace(argument=argument_of(view.choice.argument))
                view = View(argument_of(view.argument), view.shape, view.strides, view.offset, choice)
                op = Mix(view) if isinstance(op, Mix) else Shared(view)
            new[x] = v.node(op, [new[arg] for arg in x.args], *x.shape)
        return new

    def _run(self, program: Program, sources: tuple[int | Parameter, ...], groups: list[list[int]]) -> None:
        """Append the step that runs a program, whose outputs hold these groups of symbols."""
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

    def _accesses(self, origins: Sequence[Written], values: Sequence[Value], given: Sequence[int]) -> list[_Access]:
        """The symbols that a program takes, each with the index that it is read through. Indices come last."""
        symbols, rows = self.symbols, origins[0].rows
        views = [view for x in values if (view := view_of(x)) is not None]
        read = {source(x) for x in values}
        read.update(view.choice.argument for view in views if view.choice)
        unread = [position for position in given if self.slot(position) not in self.taken]
        read.update(position for position in unread if symbols[position].rows in (None, rows))
        accesses = {_access(symbols, position) for position in read if position is not None}

        # A sum through an index needs an argument that is read through it, which says how many rows the sum has.
        summing = {origin.index for origin in origins if origin.index is not None}
        gathering = {access.through for access in accesses if access.through is not None}
        accesses.update(_Access(symbols.counters[symbols.targets[index]], index) for index in summing - gathering)
        accesses.update(_Access(index) for index in summing | gathering)
        if not any(symbols[access.symbol].argument.per_row for access in accesses):  # Nothing counts its own rows.
            accesses.add(_Access(symbols.counters[rows]))

        def order(access: _Access) -> tuple[bool, int, int]:
            return symbols[access.symbol].argument.is_index, access.symbol, access.through or 0

        return sorted(accesses, key=order)

    def _packed(self, stage: Stage) -> list[list[int]]:
        """The symbols of each output. Those that are always read together share one, so no gradient is padded.

        They must also feed the same results. Else what feeds only an unused one would get zeros in place of ``None``.
        """
        groups = defaultdict(list)
        for position in stage:
            origin = self.symbols.written(position)
            use = origin.index, frozenset(self.readers[position]), frozenset(self.fed[position])
            groups[use if origin.loose else position].append(position)  # Only loose symbols may share.
        return list(groups.values())
