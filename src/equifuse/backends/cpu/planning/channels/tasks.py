"""Lists the *tasks* of a program: the writes to memory that it cannot do without.

The terms of a sum are separate tasks, so that none waits for another.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from equifuse.backends.strips import Accumulation, Column, Lowered, Mixes, Polynomial, Strip
from equifuse.program.ops import Map, Positions, Put, Shared, Take, is_partition, is_run, progression
from equifuse.program.view import View

Terms = list[tuple[float, Strip]]  # The sum of coefficient · strip.


@dataclass(eq=False)
class Write:
    """Sets, or adds to, the copies ``positions`` of a strip or an output."""

    target: Strip
    positions: Positions

    @property
    def reach(self) -> Positions:
        """The copies that it writes, once for each store."""
        return self.positions


@dataclass(eq=False)
class Assign(Write):
    """Writes a sum of elementwise expressions to consecutive copies, or adds up all its copies into one."""

    terms: Terms

    @property
    def reach(self) -> Positions:
        sums_into_one = self.positions[0] == self.positions[-1]
        return self.positions[:1] if sums_into_one else self.positions


@dataclass(eq=False)
class Multiply(Write):
    """Writes ``coefficient · matrixᵀ x`` to consecutive copies."""

    coefficient: float
    matrix: View
    x: Strip


@dataclass(eq=False)
class Pick(Write):
    """Writes the copies ``picked`` of a strip, number by number. A ``View`` or ``Column`` is read from its tensor."""

    source: Strip | View | Column
    picked: Positions


@dataclass(eq=False)
class Interleaved:
    """Loads or stores a block whose components are interleaved in its tensor, as in e3nn's layout.

    ``components`` has the strip of each. One that is missing is not needed.
    """

    first: Column
    copies: int
    store: bool
    components: dict[int, Strip] = field(default_factory=dict)


Task = Assign | Multiply | Pick | Interleaved | Accumulation


def is_alias(strip: Strip) -> bool:
    """Whether the strip is a slice of another, or one of its copies repeated, and so needs no memory of its own."""
    return isinstance(strip.op, Take) and strip.copies != 1 and is_run(strip.op.positions)


def is_broadcast(strip: Strip) -> bool:
    """Whether the strip is one copy of another, repeated."""
    return is_alias(strip) and isinstance(strip.op, Take) and strip.op.positions[0] == strip.op.positions[1]


def is_in_tensor(strip: Strip) -> bool:
    """Whether loops use the strip where it lies in its tensor, so that it needs no scratch memory.

    A strip of one copy that differs from row to row is not: it is gathered first, so that its rows fill the lanes.
    """
    if isinstance(strip.op, Shared):
        vector = strip.op.vector
        return not vector.choice if strip.copies == 1 else vector.strides == (1,)
    return isinstance(strip.op, Column) and strip.op.step == 1 and strip.copies > 1


def owner(strip: Strip) -> Strip:
    """The strip whose memory holds this one."""
    while is_alias(strip):
        strip = strip.args[0]
    return strip


class Tasks:
    """The tasks of a program, in no order yet. ``summed`` has the positions of the outputs that the tiles add to.

    ``writers`` has the tasks that fill each strip. ``stored`` holds the elementwise strips that have memory; the others
    are *inline*, and computed by the loops that need them.
    """

    def __init__(self, lowered: Lowered, summed: Sequence[int]) -> None:
        self.summed = summed
        self.results: list[Task] = []  # Those that write outputs, in order.
        self.writers: dict[Strip, list[Task]] = defaultdict(list)
        self.zeroing: dict[Strip, Assign] = {}  # For targets that their writers do not cover evenly.
        self.stored: set[Strip] = set()
        self._absorbed: set[Strip] = set()  # Taken apart by _write, so that they never exist as a whole.
        self._blocks: dict[tuple[Column, int], Interleaved] = {}
        self._uses = Counter(lowered.roots)
        self._uses.update(arg for strip in lowered.strips for arg in strip.args)

        for column, x in lowered.writes:
            self._output(column, x)
        for each in lowered.accumulations:
            terms = tuple((c, self._dense(a), self._dense(b)) for c, a, b in each.terms)
            self.results.append(Accumulation(each.matrix, terms))
        for strip in reversed(lowered.strips):
            if strip not in self._absorbed and not self.is_inline(strip):
                self._define(strip)
        self._add_zeroing()

    def _add_zeroing(self) -> None:
        """Start a target from zero, unless its writers divide its copies among them with no gap and no overlap."""
        for target, writers in self.writers.items():
            reaches = tuple({writer.reach for writer in writers if isinstance(writer, Write)})
            is_summed = isinstance(target.op, Column) and target.op.argument in self.summed
            if reaches and not is_summed and not is_partition(reaches, target.copies):
                self.zeroing[target] = Assign(target, tuple(range(target.copies)), [])

    def is_inline(self, strip: Strip) -> bool:
        """Whether each loop that needs the strip may compute it."""
        return isinstance(strip.op, Polynomial | Map) and strip not in self.stored

    def _output(self, column: Column, x: Strip) -> None:
        """Add the tasks that write a strip to a column of an output."""
        target = Strip(column, (), x.copies, x.origin)
        everything = tuple(range(x.copies))
        adds_zero = column.argument in self.summed and x.op == Polynomial(())
        if adds_zero and column.step == 1:
            return
        if x.copies == 1:
            self._add(Pick(target, everything, self._in_memory(x), everything))
        elif column.step == 1:
            self._write(target, everything, 1.0, x)
        else:
            block = self._block(column, self._dense(x), store=True)
            is_new = len(block.components) == 1
            if is_new:
                self.results.append(block)
        self.results += self.writers.get(target, ())

    def _block(self, column: Column, x: Strip, store: bool) -> Interleaved:
        """The task of the block that this column is a component of, which now loads or stores ``x`` too."""
        first = Column(column.argument, column.start - column.component, column.step)
        block = self._blocks.setdefault((first, x.copies), Interleaved(first, x.copies, store))
        block.components[column.component] = x
        return block

    def _in_memory(self, x: Strip) -> Strip:
        """Note that the strip needs memory, and return it."""
        self.stored.add(x)
        return x

    def _dense(self, x: Strip) -> Strip:
        """The strip with its copies side by side in memory."""
        return self._scaled(1.0, x) if is_broadcast(x) else self._in_memory(x)

    def _scaled(self, coefficient: float, x: Strip) -> Strip:
        """A new strip in memory that holds ``coefficient · x``."""
        op = Polynomial(((coefficient, (0,)),))
        strip = self._in_memory(Strip(op, (x,), x.copies, x.origin))
        self._uses[x] += 1  # So that it is not absorbed.
        self._define(strip)
        return strip

    def _define(self, strip: Strip) -> None:
        """Add the tasks that fill a strip's memory."""
        op, everything = strip.op, tuple(range(strip.copies))
        if isinstance(op, Take):
            self._in_memory(strip.args[0])
        if is_in_tensor(strip) or is_alias(strip):
            return
        if isinstance(op, Take):
            self._add(Pick(strip, everything, strip.args[0], op.positions))
        elif isinstance(op, Shared):
            self._add(Pick(strip, everything, op.vector, everything))
        elif isinstance(op, Column) and strip.copies == 1:
            self._add(Pick(strip, everything, op, everything))
        elif isinstance(op, Column):
            self.writers[strip].append(self._block(op, strip, store=False))
        else:
            self._write(strip, everything, 1.0, Strip(op, strip.args, strip.copies, strip.origin))

    def _add(self, task: Assign | Multiply | Pick) -> None:
        self.writers[task.target].append(task)

    def _is_sole(self, x: Strip) -> bool:
        """Whether the strip has one reader and needs no memory, so that its reader may take it apart."""
        return self._uses[x] <= 1 and x not in self.stored

    def _write(self, target: Strip, positions: Positions, coefficient: float, source: Strip) -> None:
        """``target[positions] += coefficient · source``, taking apart whatever nothing else reads."""
        pending = [(positions, coefficient, source)]
        while pending:
            positions, c, x = pending.pop(0)
            step = _vector_step(target, positions, x)
            if step is None:
                x = self._in_memory(x) if c == 1 else self._scaled(c, x)
                self._add(Pick(target, positions, x, tuple(range(x.copies))))
            elif self._is_sole(x) and isinstance(x.op, Mixes) and step == 1:
                self._absorbed.add(x)
                for (d, matrix), arg in zip(x.op.terms, x.args, strict=False):
                    self._add(Multiply(target, positions, c * d, matrix, self._in_memory(arg)))
                addends = x.args[len(x.op.terms) :]
                pending += [(positions, c, addend) for addend in addends]
            elif self._is_sole(x) and isinstance(x.op, Put) and step == 1 and x.args:
                self._absorbed.add(x)
                for targets, part in zip(x.op.targets, x.args, strict=True):
                    pending.append((tuple(positions[u] for u in targets), c, part))
            elif terms := self._summands(x):
                self._absorbed.add(x)
                pending += [(positions, c * d, term) for d, term in terms]
            else:
                self._add(Assign(target, positions, [(c, x)]))

    def _summands(self, x: Strip) -> Terms:
        """The terms of a linear combination that is worth writing term by term. Otherwise none."""
        if not self._is_sole(x) or not isinstance(x.op, Polynomial) or x.copies == 1:
            return []
        if any(len(factors) != 1 for _, factors in x.op.terms):
            return []
        terms = [(c, x.args[factors[0]]) for c, factors in x.op.terms]
        own_work = [term for _, term in terms if self._is_sole(term) and term.args and not isinstance(term.op, Take)]
        return terms if len(own_work) >= min(len(terms), 2) else []


def _vector_step(target: Strip, positions: Positions, x: Strip) -> int | None:
    """1 if ``x`` goes to consecutive copies, 0 if it is summed into one, and ``None`` if it needs single moves."""
    spacing = progression(positions)
    if spacing is None or (x.copies == 1 and target.copies > 1):
        return None
    _, step = spacing
    return step if step in (0, 1) else None
