"""Writes the command of an elementwise loop. Offsets go in the record, so that loops of one form share code."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterator, Sequence

from equifuse.backends.cpu.codegen.arithmetic import Instruction
from equifuse.backends.cpu.codegen.loops import Access, Loop, Looping
from equifuse.backends.cpu.codegen.matmul import blocks
from equifuse.backends.cpu.codegen.terms import LineProduct, SumOfProducts, Terms
from equifuse.backends.cpu.planning.plan import Command, Plan
from equifuse.backends.cpu.planning.rows.fusion import Fused
from equifuse.backends.cpu.planning.rows.schedule import needs_zeros, owner
from equifuse.backends.strips import Polynomial, Products, Strip
from equifuse.program.ops import Map, Positions, Shared, Take, progression


def overwrites(fused: Fused, strips: Sequence[Strip], dying: Container[Hashable]) -> Iterator[tuple[Strip, Strip]]:
    """Pair results of a loop with operands whose memory they can take, which saves fetching another buffer.

    ``dying`` holds the strips that nothing reads after this loop.
    """
    inside = set(strips)
    last_reader = {x: strip for strip in strips for x in strip.args if x not in inside}
    taken = {owner(x) for x in last_reader if isinstance(x.op, Take)}  # Other copies still read these.
    free = {x: reader for x, reader in last_reader.items() if x in dying and x not in taken}
    spent: list[Strip] = []  # The free operands that have been read for the last time.
    for strip in strips:
        spent += [x for x in dict.fromkeys(strip.args) if free.get(x) is strip]
        if spent and strip in fused.stored and strip not in fused.parts:
            yield strip, spent.pop()


def plan_loop(plan: Plan, fused: Fused, strips: Sequence[Strip]) -> None:
    """Write the command of the loop that computes these strips."""
    writer = _LoopWriter(plan, fused)
    for strip in strips:
        writer.add(strip)
    plan.each_tile.append(writer.command(strips[0].copies))


class _LoopWriter:
    """Collects the code of a loop, and the words of its record. See :class:`Access` for what those mean."""

    def __init__(self, plan: Plan, fused: Fused) -> None:
        self.plan, self.fused = plan, fused
        self.code: list[Instruction[Access]] = []
        self.words: list[int] = []
        self.tables: dict[int, list[int]] = {}  # Each table of lines, by the word that will point to it.
        self.known: dict[Strip, int | Access] = {}  # The instruction that computes a strip, or else where it lies.

    def add(self, strip: Strip) -> None:
        assert isinstance(strip.op, Polynomial | Map)
        for arg in strip.args:
            if arg not in self.known:
                self.known[arg] = self._operand(arg)
        store, adds = None, False
        if strip in self.fused.parts:
            put, positions = self.fused.parts[strip]
            store, adds = self._access(put, positions), needs_zeros(put)
        elif strip in self.fused.stored:
            store = self._access(strip)
        operands = tuple(self.known[arg] for arg in strip.args)
        self.known[strip] = self._append(Instruction(strip.op, operands, store, adds))

    def command(self, copies: int) -> Command:
        for word, lines in self.tables.items():
            self.words[word] = len(self.words)
            self.words += lines
        return Command(Loop(tuple(self.code)), Looping(copies, self.words))

    def _append(self, instruction: Instruction[Access]) -> int:
        self.code.append(instruction)
        return len(self.code) - 1

    def _operand(self, x: Strip) -> int | Access:
        if isinstance(x.op, Shared):
            word, column = len(self.words), self.plan.matrix(x.op.vector[:, None])
            self.words += [column.tensor, column.offset, column.down]
            return Access("numbers", word)
        if isinstance(x.op, Polynomial) and not x.args:  # A constant.
            return self._append(Instruction(x.op, (), None, False))
        if isinstance(x.op, Take):
            return self._access(x.args[0], x.op.positions)
        return self._access(x)

    def _access(self, strip: Strip, positions: Positions = (0,)) -> Access:
        """How the loop finds these copies of a strip. By default they are consecutive, from the first on."""
        word = len(self.words)
        self.words.append(self.plan.line(strip, positions[0]))
        match progression(positions):
            case (_, 1):
                return Access("lines", word)
            case (_, 0):
                return Access("line", word)
        self.tables[word] = [self.plan.line(strip, u) for u in positions]
        return Access("table", word)


def plan_terms(plan: Plan, strip: Strip) -> None:
    """Write the commands of a sum of products whose terms are read from records."""
    assert isinstance(strip.op, Products)
    for start, height, count in blocks(strip.copies, plan.tile.vectors, plan.tile):
        lines = [plan.line(x, start) for x in strip.args]
        terms = [LineProduct(lines[a], lines[b], c) for c, (a, b) in strip.op.terms]
        plan.each_tile.append(Command(Terms(height), SumOfProducts(plan.line(strip, start), count, terms)))
