"""The tensors that a traced call needs, before it is known which program will write or read each of them.

An equation's values read *symbols* as a program's values read arguments: by position. A symbol depends only on
earlier ones.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from equifuse.program import value as v
from equifuse.program.builtin import Builtin
from equifuse.program.ops import Project, Read, Take
from equifuse.program.program import INDEX, Argument, view_of
from equifuse.program.sharing import by_component
from equifuse.program.value import Value
from equifuse.tracing.tape import Apply, CallChild, Parameter


@dataclass(frozen=True)
class Written:
    """A symbol that a program on ``rows`` writes. It adds each row to the one that ``index`` names, if any.

    A ``loose`` symbol is read by programs only, so it may share a tensor with others.
    """

    values: tuple[Value, ...]
    rows: str
    index: int | None = None
    loose: bool = True


@dataclass(frozen=True)
class Gathered:
    """Another symbol, read through an index."""

    source: int
    index: int


@dataclass(frozen=True)
class Returned:
    """A result of a step that is no program. So far, the step names its sources by the positions of symbols."""

    step: Apply | CallChild
    first: int  # The position of the step's first result.


@dataclass(frozen=True)
class Symbol:
    """One tensor of a call."""

    argument: Argument
    rows: str | None  # None if all rows share it.
    origin: int | Parameter | Written | Gathered | Returned  # A number is the slot of an input.
    needs: frozenset[int] = frozenset()  # The symbols that must exist before it.


class Symbols(list[Symbol]):
    """All symbols of a call. ``owner`` is the name that errors give the traced module."""

    def __init__(self, owner: str) -> None:
        super().__init__()
        self.owner = owner
        self.effects: list[int] = []  # Calls and random draws, which all happen, and in this order.
        self.counters: dict[str, int] = {}  # For each kind of rows, a symbol that has them.
        self.targets: dict[int, str] = {}  # For each index that points to rows, their kind.
        self.kept: dict[int, tuple[Value, Value]] = {}  # For each stored value, itself and how it is read back.
        self.buffers: set[int] = set()  # The parameters that are not learnt.
        self._known: dict[object, int] = {}
        self._reads: dict[Value, frozenset[int]] = {}

    def add(
        self,
        argument: Argument,
        rows: str | None,
        origin: int | Parameter | Written | Gathered | Returned,
        needs: Iterable[int] = (),
    ) -> int:
        self.append(Symbol(argument, rows, origin, frozenset(needs)))
        return len(self) - 1

    def once(self, key: object, make: Callable[[], int]) -> int:
        """The symbol that ``make`` added at the first request with this key."""
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def applied(self, step: Apply, argument: Argument, rows: str | None) -> int:
        """The result of a step that has no effect of its own."""
        needs = [x for x in step.sources if isinstance(x, int)]
        return self.once(step, lambda: self.add(argument, rows, Returned(step, len(self)), needs))

    def integers(self, function: Builtin, sources: tuple[int, ...], rows: str, *settings: object) -> int:
        """The symbol of an index that a function computes."""
        return self.applied(Apply(function, sources, settings), INDEX, rows)

    def written(self, position: int) -> Written:
        origin = self[position].origin
        assert isinstance(origin, Written)
        return origin

    # What values read

    def reads(self, values: Sequence[Value]) -> frozenset[int]:
        """The symbols with rows that these values depend on."""
        known, pending = self._reads, list(values)
        while pending:
            x = pending.pop()
            if x in known:
                continue
            if missing := [arg for arg in x.args if arg not in known]:
                pending += [x, *missing]
                continue
            known[x] = _own_reads(x).union(*(known[arg] for arg in x.args))
        return frozenset().union(*(known[x] for x in values))

    def rows_of(self, values: Sequence[Value]) -> str | None:
        """The one kind of rows that these values belong to, or ``None`` if they are the same in every row."""
        kinds = sorted({str(self[position].rows) for position in self.reads(values)})
        if len(kinds) > 1:
            raise ValueError(
                f"{self.owner} combines values on {' with values on '.join(kinds)}. Move one of them with an index "
                "first, as in batch.gather(x), edges.source.gather(x), edges.target.sum(x) or tokens.join(x, ...)."
            )
        return kinds[0] if kinds else None

    # Moving values through memory

    def write(self, argument: Argument, origin: Written) -> int:
        """Add a symbol that a program writes."""
        reads = self.reads(origin.values)
        needs = {*reads, *self.effects[-1:]}
        rows = origin.rows
        if origin.index is not None:
            rows = self.targets[origin.index]
            needs |= {origin.index, self.counters[rows]}
        elif not reads:
            needs.add(self.counters[rows])
        return self.add(argument, rows, origin, needs)

    def store(self, x: Value, rows: str, index: int | None = None) -> Value:
        """The value as read back from memory, where it lies component by component; with an index, its sums."""
        if x.is_zero or (index is None and self._is_stored(x)):
            return x
        position = self.once((x, rows, index), lambda: self.keep(x, rows, index))
        _, read_back = self.kept[position]
        return read_back

    def keep(self, x: Value, rows: str, index: int | None = None) -> int:
        """Add a symbol that holds this value, or with an index its sums."""
        parts = by_component(x)
        argument = Argument((x.copies * x.dim,), tuple(part.shape for part in parts))
        position = self.write(argument, Written(parts, rows, index))
        self.kept[position] = x, v.stack(argument.read(position))
        return position

    def gather(self, x: Value, index: int) -> Value:
        """In each row of the index, the value in the row that it names."""

        def through(x: Value) -> Value:
            op = x.op
            if isinstance(op, Read):
                op = replace(op, argument=self._gathered(op.argument, index))
            return v.node(op, [through(arg) for arg in x.args], *x.shape)

        return through(self.store(x, self.targets[index]))

    def _gathered(self, source: int, index: int) -> int:
        origin = Gathered(source, index)
        return self.once(origin, lambda: self.add(self[source].argument, self[index].rows, origin, (source, index)))

    def tensor(self, argument: Argument, values: tuple[Value, ...], rows: str) -> int:
        """A tensor of its own with these blocks, for the caller or for a step that is no program."""
        return self.write(argument, self._as_sums(values) or Written(values, rows, loose=False))

    def _as_sums(self, values: tuple[Value, ...]) -> Written | None:
        """How to sum straight into these blocks, if all are sums through one index. That saves copying them."""
        summands, sums = [], set()
        for x in values:
            if not isinstance(x.op, Read):
                if not x.is_zero:
                    return None
                summands.append(x)
                continue
            origin, start = self[x.op.argument].origin, x.op.start
            if not isinstance(origin, Written) or origin.index is None:
                return None
            summands.append(origin.values[start // x.copies])
            sums.add((origin.rows, origin.index))
        if len(sums) != 1:
            return None
        rows, index = sums.pop()
        return Written(tuple(summands), rows, index, loose=False)

    def _is_stored(self, x: Value) -> bool:
        """Whether the value only selects from memory that lies component by component."""
        if isinstance(x.op, Read):
            return _is_flat(x) and not isinstance(self[x.op.argument].origin, Gathered)
        selects = isinstance(x.op, Take) or (isinstance(x.op, Project) and len(x.op.table) <= x.dim)
        return selects and all(map(self._is_stored, x.args))


def _own_reads(x: Value) -> frozenset[int]:
    """The symbol with rows that a value's own operation reads: features, or an index that chooses weights."""
    if isinstance(x.op, Read):
        return frozenset([x.op.argument])
    view = view_of(x)
    return frozenset([view.choice.argument] if view and view.choice else [])


def _is_flat(x: Value) -> bool:
    """Whether the value has one copy or one component, so that both orders in memory are the same."""
    return 1 in x.shape
