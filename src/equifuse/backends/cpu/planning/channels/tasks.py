"""What must be written to memory, as tasks. The terms of a sum are separate tasks, so that none waits for another."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from equifuse.backends.strips import Accumulation, Column, Lowered, Mixes, Polynomial, Strip
from equifuse.program.ops import Map, Positions, Put, Shared, Take, is_partition, progression
from equifuse.program.view import View

Terms = list[tuple[float, Strip]]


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
    """A sum of elementwise expressions, to consecutive copies or summed into one."""

    terms: Terms

    @property
    def reach(self) -> Positions:
        return self.positions[:1] if self.positions[0] == self.positions[-1] else self.positions


@dataclass(eq=False)
class Multiply(Write):
    """``c · matrixᵀ x``, to consecutive copies."""

    coefficient: float
    matrix: View
    x: Strip


@dataclass(eq=False)
class Pick(Write):
    """The copies ``picked`` of a strip, number by number. A ``View`` or ``Column`` is read from its tensor."""

    source: Strip | View | Column
    picked: Positions


@dataclass(eq=False)
class Block:
    """The components of a block that a tensor holds copy after copy. A component may be unused, or zero."""

    first: Column
    copies: int
    store: bool
    components: dict[int, Strip] = field(default_factory=dict)


Task = Assign | Multiply | Pick | Block | Accumulation


def is_alias(strip: Strip) -> bool:
    """Whether the strip is a slice of another, or one of its copies repeated, and so needs no memory of its own."""
    if not isinstance(strip.op, Take) or strip.copies == 1:
        return False
    run = progression(strip.op.positions)
    return run is not None and run[1] in (0, 1)


def is_broadcast(strip: Strip) -> bool:
    return is_alias(strip) and isinstance(strip.op, Take) and strip.op.positions[0] == strip.op.positions[1]


def is_in_tensor(strip: Strip) -> bool:
    """Whether the strip is used where it lies. Rows of one number are gathered into the lanes first."""
    if isinstance(strip.op, Shared):
        return not strip.op.vector.choice if strip.copies == 1 else strip.op.vector.strides == (1,)
    return isinstance(strip.op, Column) and strip.op.step == 1 and strip.copies > 1


def owner(strip: Strip) -> Strip:
    """The strip whose memory holds this one."""
    while is_alias(strip):
        strip = strip.args[0]
    return strip


class Tasks:
    """``stored`` holds the elementwise strips that have memory. The others are computed by the loops that need them."""

    def __init__(self, lowered: Lowered, summed: Sequence[int]) -> None:
        self.summed = summed
        self.results: list[Task] = []  # Those that write outputs, in order.
        self.writers: dict[Strip, list[Task]] = defaultdict(list)
        self.zeroing: dict[Strip, Assign] = {}  # For targets that their writers do not cover evenly.
        self.stored: set[Strip] = set()
        self._absorbed: set[Strip] = set()
        self._blocks: dict[tuple[Column, int], Block] = {}
        pairs = [x for each in lowered.accumulations for _, *pair in each.terms for x in pair]
        operands = [arg for strip in lowered.strips for arg in strip.args]
        self._uses = Counter([*(x for _, x in lowered.writes), *pairs, *operands])

        for column, x in lowered.writes:
            self._output(column, x)
        for each in lowered.accumulations:
            terms = tuple((c, self._dense(a), self._dense(b)) for c, a, b in each.terms)
            self.results.append(Accumulation(each.matrix, terms))
        for strip in reversed(lowered.strips):
            if strip not in self._absorbed and (strip in self.stored or not self.is_inline(strip)):
                self._define(strip)
        for target, writers in self.writers.items():
            reaches = tuple({writer.reach for writer in writers if isinstance(writer, Write)})
            is_summed = isinstance(target.op, Column) and target.op.argument in summed
            if reaches and not is_summed and not is_partition(reaches, target.copies):
                self.zeroing[target] = Assign(target, tuple(range(target.copies)), [])

    def is_inline(self, strip: Strip) -> bool:
        """Whether each loop that needs the strip may compute it."""
        return isinstance(strip.op, Polynomial | Map) and strip not in self.stored

    def _output(self, column: Column, x: Strip) -> None:
        target, everything = Strip(column, (), x.copies, x.origin), tuple(range(x.copies))
        if column.argument in self.summed and column.step == 1 and x.op == Polynomial(()):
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

    def _block(self, column: Column, x: Strip, store: bool) -> Block:
        first = Column(column.argument, column.start - column.component, column.step)
        block = self._blocks.setdefault((first, x.copies), Block(first, x.copies, store))
        block.components[column.component] = x
        return block

    def _in_memory(self, x: Strip) -> Strip:
        self.stored.add(x)
        return x

    def _dense(self, x: Strip) -> Strip:
        """The strip with its copies side by side in memory."""
        return self._new(Polynomial(((1.0, (0,)),)), x) if is_broadcast(x) else self._in_memory(x)

    def _new(self, op: Polynomial, x: Strip) -> Strip:
        strip = self._in_memory(Strip(op, (x,), x.copies, x.origin))
        self._uses[x] += 1  # So that it is not absorbed.
        self._define(strip)
        return strip

    def _define(self, strip: Strip) -> None:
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
        return self._uses[x] <= 1 and x not in self.stored

    def _write(self, target: Strip, positions: Positions, coefficient: float, source: Strip) -> None:
        """``target[positions] += coefficient · source``, taking apart whatever nothing else reads."""
        pending = [(positions, coefficient, source)]
        while pending:
            positions, c, x = pending.pop(0)
            run = progression(positions)
            step = None if run is None or (x.copies == 1 and target.copies > 1) else run[1]
            if step not in (0, 1):
                x = self._in_memory(x) if c == 1 else self._new(Polynomial(((c, (0,)),)), x)
                self._add(Pick(target, positions, x, tuple(range(x.copies))))
            elif self._is_sole(x) and isinstance(x.op, Mixes) and step == 1:
                self._absorbed.add(x)
                for (d, matrix), arg in zip(x.op.terms, x.args, strict=False):
                    self._add(Multiply(target, positions, c * d, matrix, self._in_memory(arg)))
                pending += [(positions, c, addend) for addend in x.args[len(x.op.terms) :]]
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
        """The terms of a plain sum, if several are work of their own."""
        if not self._is_sole(x) or not isinstance(x.op, Polynomial) or x.copies == 1:
            return []
        if any(len(factors) != 1 for _, factors in x.op.terms):
            return []
        terms = [(c, x.args[factors[0]]) for c, factors in x.op.terms]
        apart = [term for _, term in terms if self._is_sole(term) and term.args and not isinstance(term.op, Take)]
        return terms if len(apart) >= min(len(terms), 2) else []
