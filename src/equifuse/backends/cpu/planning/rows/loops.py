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
    """Results of a loop, each with an operand whose memory it can take, which saves fetching another buffer."""
    inside = set(strips)
    last_reader = {x: strip for strip in strips for x in strip.args if x not in inside}
    taken = {owner(x) for x in last_reader if isinstance(x.op, Take)}  # Other copies still read these.
    free = {x: reader for x, reader in last_reader.items() if x in dying and x not in taken}
    spent: list[Strip] = []
    for strip in strips:
        spent += [x for x in dict.fromkeys(strip.args) if free.get(x) is strip]
        if spent and strip in fused.stored and strip not in fused.parts:
            yield strip, spent.pop()


def plan_loop(plan: Plan, fused: Fused, strips: Sequence[Strip]) -> None:
    record: list[int] = []
    tables: dict[int, list[int]] = {}
    code: list[Instruction[Access]] = []
    known: dict[Strip, int | Access] = {}

    def access(strip: Strip, index: Positions = (0,)) -> Access:
        word = len(record)
        record.append(plan.line(strip, index[0]))
        match progression(index):
            case (_, 1):
                return Access("lines", word)
            case (_, 0):
                return Access("line", word)
        tables[word] = [plan.line(strip, u) for u in index]
        return Access("table", word)

    def operand(x: Strip) -> int | Access:
        if isinstance(x.op, Shared):
            record.extend(plan.matrix(x.op.vector[:, None])[:3])
            return Access("numbers", len(record) - 3)
        if isinstance(x.op, Polynomial) and not x.args:
            code.append(Instruction(x.op, (), None, False))
            return len(code) - 1
        return access(x.args[0], x.op.positions) if isinstance(x.op, Take) else access(x)

    for strip in strips:
        assert isinstance(strip.op, Polynomial | Map)
        for arg in strip.args:
            if arg not in known:
                known[arg] = operand(arg)
        store: Access | None
        if strip in fused.parts:
            store, adds = access(*fused.parts[strip]), needs_zeros(fused.parts[strip][0])
        else:
            store, adds = access(strip) if strip in fused.stored else None, False
        code.append(Instruction(strip.op, tuple(known[arg] for arg in strip.args), store, adds))
        known[strip] = len(code) - 1
    for word, lines in tables.items():
        record[word] = len(record)
        record += lines
    plan.each_tile.append(Command(Loop(tuple(code)), Looping(strips[0].copies, record)))


def plan_terms(plan: Plan, strip: Strip) -> None:
    assert isinstance(strip.op, Products)
    for start, height, count in blocks(strip.copies, plan.tile.vectors, plan.tile):
        lines = [plan.line(x, start) for x in strip.args]
        terms = [LineProduct(lines[a], lines[b], c) for c, (a, b) in strip.op.terms]
        plan.each_tile.append(Command(Terms(height), SumOfProducts(plan.line(strip, start), count, terms)))
