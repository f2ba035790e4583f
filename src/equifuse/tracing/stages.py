"""Decides which program computes each symbol of a traced call, and what passes between the programs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from equifuse.program.ops import Read
from equifuse.program.phases import phases
from equifuse.program.program import in_order, source
from equifuse.program.sharing import rebuilt, worth_storing
from equifuse.program.value import Value
from equifuse.tracing.symbols import Gathered, Returned, Symbols, Written
from equifuse.tracing.tape import CallChild, Parameter

Stage = list[int]  # The symbols that one program writes, or that one other step returns.

_WEIGHTS = -1  # Stands for all that is learnt, among the positions of inputs.


def staged(symbols: Symbols, results: Sequence[int]) -> list[Stage]:
    """The stages that compute these results, in order.

    They start as few as the symbols allow. Costs then decide what is stored, and which programs are split.
    """
    fewest = list(_fewest(symbols, results))
    _share(symbols, programs_among(symbols, fewest))
    stages, causes = [], _Causes(symbols)
    for stage in fewest:
        if isinstance(symbols[stage[0]].origin, Written):
            for part in _by_cause(symbols, stage, causes):
                stages += _by_lanes(symbols, part)
        else:
            stages.append(stage)
    return stages


def programs_among(symbols: Symbols, stages: Sequence[Stage]) -> list[Stage]:
    return [stage for stage in stages if isinstance(symbols[stage[0]].origin, Written)]


def _fewest(symbols: Symbols, results: Sequence[int]) -> Iterator[Stage]:
    """Group the symbols into as few stages as their dependencies allow.

    Steps that are no programs run as soon as they can. Then a program writes all that is ready on one kind of rows: the
    kind that the longest chain of later programs waits for.
    """
    chain = _chain_lengths(symbols, results)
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
            most_urgent = max(ready, key=chain.__getitem__)
            rows = symbols.written(most_urgent).rows
            stage = [position for position in ready if symbols.written(position).rows == rows]
            for position in stage:
                del pending[position]
            yield stage


def _chain_lengths(symbols: Symbols, results: Sequence[int]) -> dict[int, int]:
    """For each symbol that the call needs, the most programs that must run after it, one after another."""
    chain = dict.fromkeys([*results, *symbols.effects], 0)
    for position in reversed(range(len(symbols))):
        if position in chain:
            is_written = isinstance(symbols[position].origin, Written)
            length = chain[position] + (1 if is_written else 0)
            for need in symbols[position].needs:
                chain[need] = max(chain.get(need, 0), length)
    return chain


def _share(symbols: Symbols, programs: Sequence[Stage]) -> None:
    """Let later programs read what earlier ones write anyway, and what is cheaper to store than to compute again."""
    if len(programs) < 2:
        return
    outputs = [[x for position in stage for x in symbols.written(position).values] for stage in programs]
    written = [_kept(symbols, stage) for stage in programs]
    first_writers: dict[Value, int] = {}
    for number, kept in enumerate(written):
        for x in kept:
            first_writers.setdefault(x, number)
    chosen = set(worth_storing(outputs, first_writers))
    stored: dict[Value, Value] = {}  # How to read back each value that an earlier program writes.
    computed: dict[Value, tuple[Stage, Value]] = {}  # For each chosen value, its first program and its form there.

    def earlier(x: Value) -> Value | None:
        """The value as read from an earlier program, which is given one more output if need be."""
        if x not in stored and x in computed:
            stage, y = computed[x]
            stage.append(symbols.keep(y, symbols.written(stage[0]).rows))
            _, stored[x] = symbols.kept[stage[-1]]
        return stored.get(x)

    for stage, roots, kept in zip(programs, outputs, written, strict=True):
        new = rebuilt(roots, earlier)
        for position in stage:
            origin = symbols.written(position)
            origin = replace(origin, values=tuple(new[x] for x in origin.values))
            symbols[position] = replace(symbols[position], origin=origin)
            if position in symbols.kept:
                x, read = symbols.kept[position]
                symbols.kept[position] = new.get(x, x), read
        stored.update(kept)
        for x in chosen.intersection(new):
            computed.setdefault(x, (stage, new[x]))


def _kept(symbols: Symbols, stage: Stage) -> dict[Value, Value]:
    """The values that a program writes row for row, each with how it is read back."""
    kept = {}
    for position in stage:
        origin = symbols.written(position)
        if origin.loose and origin.index is None:
            x, read_back = symbols.kept[position]
            if symbols.reads([x]):
                kept[x] = read_back
    return kept


class _Causes(dict[int, frozenset[int]]):
    """For each symbol, what could make it need a gradient: the inputs that it depends on, and ``_WEIGHTS``."""

    def __init__(self, symbols: Symbols) -> None:
        super().__init__()
        self.symbols = symbols

    def __missing__(self, position: int) -> frozenset[int]:
        pending = [position]  # A deep network would overflow a recursion.
        while pending:
            own, needs = self._direct(pending[-1])
            if missing := [need for need in needs if need not in self]:
                pending += missing
            else:
                self[pending.pop()] = frozenset(own).union(*(self[need] for need in needs))
        return self[position]

    def _direct(self, position: int) -> tuple[list[int], set[int]]:
        """A symbol's own causes, and the symbols whose causes it inherits."""
        symbol = self.symbols[position]
        if symbol.argument.is_index or not symbol.argument.size or position in self.symbols.buffers:
            return [], set()
        match symbol.origin:
            case int():
                return [position], set()
            case Parameter() | Returned(step=CallChild()):
                return [_WEIGHTS], set()
            case Written(values):
                return [], {read for x in in_order(values) if (read := source(x)) is not None}
        return [], set(symbol.needs)


def _by_cause(symbols: Symbols, stage: Stage, causes: _Causes) -> list[Stage]:
    """Give intermediates that depend on no weight, such as harmonics, programs of their own.

    To autograd, every output of a program depends on all its arguments. Later programs would else work out gradients
    for these too, even when only the weights need any.
    """
    if len(stage) == 1:
        return [stage]
    everything = frozenset().union(*(causes[position] for position in stage))
    groups: dict[frozenset[int], Stage] = defaultdict(list)
    for position in stage:
        is_apart = symbols.written(position).loose and _WEIGHTS not in causes[position]
        groups[causes[position] if is_apart else everything].append(position)
    parts = [groups[cause] for cause in sorted(groups, key=len)]
    _share(symbols, parts)
    return parts


def _by_lanes(symbols: Symbols, stage: Stage) -> list[Stage]:
    """A program as several, if its parts want different things in the vector lanes."""
    origins = [symbols.written(position) for position in stage]
    outputs = [origin.values for origin in origins]
    values = in_order(x for output in outputs for x in output)
    gathered = [x for x in values if isinstance(x.op, Read) and isinstance(symbols[x.op.argument].origin, Gathered)]
    summed = [x for origin in origins if origin.index is not None for x in origin.values]
    parts = []
    for phase in phases(outputs, {*gathered, *summed}):
        own = [stage[number] for number in phase.outputs]
        written = _kept(symbols, own)
        passed = [symbols.keep(x, origins[0].rows) for x in phase.passed if x not in written]
        parts.append(own + passed)
    _share(symbols, parts)
    return parts
