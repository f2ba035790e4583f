"""Cuts a traced call into as few programs as its symbols allow, and lays out the tensors between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from equifuse.program import registry
from equifuse.program import value as v
from equifuse.program.ops import Mix, Read, Shared
from equifuse.program.program import Argument, Program, Rows, in_order, source, view_of
from equifuse.program.sharing import rebuilt, worth_storing
from equifuse.program.value import Value
from equifuse.program.view import View
from equifuse.tracing.constants import History
from equifuse.tracing.symbols import Gathered, Returned, Symbols, Written
from equifuse.tracing.tape import Apply, Call, Parameter, Piece, Run

Stage = list[int]  # The symbols that one program writes, or that one other step returns.


def cut(symbols: Symbols, given: Sequence[int], results: Sequence[int], history: History | None) -> Steps:
    """The steps that compute these results. The last program takes whatever is ``given`` and otherwise unread."""
    stages = list(_stages(symbols, results))
    programs = [stage for stage in stages if isinstance(symbols[stage[0]].origin, Written)]
    if len(programs) > 1:
        _share(symbols, programs)
    steps = Steps(symbols, programs, _fed_results(symbols, stages, results), history)
    for stage in stages:
        origin = symbols[stage[0]].origin
        if isinstance(origin, Returned):
            steps.add_call(stage[0], origin.step)
        else:
            steps.add_program(stage, given if stage is programs[-1] else ())
    return steps


def _stages(symbols: Symbols, results: Sequence[int]) -> Iterator[Stage]:
    """Next come the rows that the longest chain of programs waits for, with all else on them that is ready."""
    chain = dict.fromkeys([*results, *symbols.effects], 0)
    for position in reversed(range(len(symbols))):
        if position in chain:
            length = chain[position] + isinstance(symbols[position].origin, Written)
            for need in symbols[position].needs:
                chain[need] = max(chain.get(need, 0), length)
    pending = dict.fromkeys(sorted(chain))
    while pending:
        ready = []
        for position in list(pending):
            origin = symbols[position].origin
            if any(need in pending for need in symbols[position].needs):
                continue
            if isinstance(origin, Written):
                ready.append(position)
                continue
            del pending[position]
            if isinstance(origin, Returned) and origin.first == position:
                yield [position]
        if ready:
            rows = _written(symbols, max(ready, key=chain.__getitem__)).rows
            stage = [position for position in ready if _written(symbols, position).rows == rows]
            for position in stage:
                del pending[position]
            yield stage


def _share(symbols: Symbols, programs: Sequence[Stage]) -> None:
    """Let later programs read what earlier ones write anyway, and what is cheaper to store than to compute again."""
    outputs = [[x for position in stage for x in _written(symbols, position).values] for stage in programs]
    written = [_kept(symbols, stage) for stage in programs]
    writers = {x: number for number, kept in reversed(list(enumerate(written))) for x in kept}
    chosen = set(worth_storing(outputs, writers))
    stored: dict[Value, Value] = {}
    computed: dict[Value, tuple[Stage, Value]] = {}

    def earlier(x: Value) -> Value | None:
        if x not in stored and x in computed:
            stage, y = computed[x]
            stage.append(symbols.keep(y, _written(symbols, stage[0]).rows))
            _, stored[x] = symbols.kept[stage[-1]]
        return stored.get(x)

    for stage, roots, kept in zip(programs, outputs, written, strict=True):
        new = rebuilt(roots, earlier)
        for position in stage:
            origin = _written(symbols, position)
            origin = replace(origin, values=tuple(new[x] for x in origin.values))
            symbols[position] = replace(symbols[position], origin=origin)
        stored.update(kept)
        for x in chosen.intersection(new):
            computed.setdefault(x, (stage, new[x]))


def _kept(symbols: Symbols, stage: Stage) -> dict[Value, Value]:
    """The values that a program writes row for row, each with how it is read back."""
    origins = {position: _written(symbols, position) for position in stage}
    pairs = [symbols.kept[position] for position, origin in origins.items() if origin.loose and origin.index is None]
    return {x: read for x, read in pairs if symbols.reads([x])}


def _fed_results(symbols: Symbols, stages: Sequence[Stage], results: Sequence[int]) -> dict[int, set[int]]:
    """For each symbol, the results that depend on it."""
    fed = defaultdict(set, {result: {result} for result in results})
    for position in (position for stage in reversed(stages[1:]) for position in stage):
        origin = symbols[position].origin
        own = fed[position]
        if isinstance(origin, Returned) and isinstance(origin.step, Call):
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


class Steps(list[Run | Call | Apply]):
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
            for read in symbols.reads([x for position in stage for x in _written(symbols, position).values]):
                position, index = self._access(read)
                self.readers[position].add((stage[0], index))

    def slot(self, position: int) -> Any:
        return self.places[position].tensor

    def add_call(self, first: int, step: Apply | Call) -> None:
        def moved(x: Any) -> Any:
            if isinstance(x, Piece):
                return x._replace(whole=self.slot(x.whole))  # type: ignore[arg-type]
            return None if x is None else self.slot(x)

        step = step._replace(sources=tuple(map(moved, step.sources)))
        if isinstance(step, Call):
            step = step._replace(counters=tuple(x and (self.slot(x[0]), x[1]) for x in step.counters))
        self.append(step)
        for position in range(first, first + (len(step.results) if isinstance(step, Call) else 1)):
            self.places[position] = _Place(self.slots, self.symbols[position].argument)
            self.slots += 1

    def add_program(self, stage: Stage, given: Sequence[int]) -> None:
        origins = [_written(self.symbols, position) for position in stage]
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
            blocks = tuple(new[x] for position in group for x in _written(self.symbols, position).values)
            shape = self.symbols[group[0]].argument.shape
            if len(group) > 1:
                shape = (sum(x.copies * x.dim for x in blocks),)
            outputs.append(Rows(shape, blocks, renumbered(_written(self.symbols, group[0]).index)))
        arguments = tuple(replace(argument, index=renumbered(index)) for (_, index), argument in tensors.items())
        self._run(Program(arguments, tuple(outputs)), tuple(tensor for tensor, _ in tensors), groups)

    def _run(self, program: Program, sources: tuple[int | Parameter, ...], groups: list[list[int]]) -> None:
        self.taken.update(sources)
        if self.history is not None:
            program, numbers = self.history.generalised(groups[0][0], program)
            if numbers:
                self.append(Apply("numbers", sources[:1], numbers))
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
            origin = _written(self.symbols, position)
            use = origin.index, frozenset(self.readers[position]), frozenset(self.fed[position])
            groups[use if origin.loose else position].append(position)
        return list(groups.values())


def _written(symbols: Symbols, position: int) -> Written:
    origin = symbols[position].origin
    assert isinstance(origin, Written)
    return origin
