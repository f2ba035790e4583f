"""Groups a program's elementwise strips into loops over copies."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from equifuse.backends.cpu.codegen.arithmetic import cost, is_long
from equifuse.backends.strips import Lowered, Mixes, Polynomial, Products, Strip, is_computed
from equifuse.program.ops import Map, Positions, Put, Shared, Take, progression
from equifuse.program.program import in_order

# LLVM's time grows faster than a loop's length, and short loops recur, so that they are compiled once.
_LOOP_COST = 160
# Code for more terms takes over ten seconds to build. Reading them from records runs about half as long again.
_LONG_PROGRAM = 40_000

_IDENTITY = Polynomial(((1.0, (0,)),))


@dataclass(frozen=True)
class Fused:
    """The strips of a program, rewritten so that whatever must lie in memory has a command that puts it there."""

    lowered: Lowered
    loops: list[list[Strip]]
    stored: set[Strip]  # The members of loops that something outside their loop reads.
    parts: dict[Strip, tuple[Strip, Positions]]  # The members that go straight to some copies of a ``Put``.

    def destination(self, member: Strip) -> Strip:
        """The strip into whose memory a loop stores this member."""
        return self.parts[member][0] if member in self.parts else member


def is_slice(strip: Strip) -> bool:
    """Whether the strip is consecutive lines of another, and so needs no memory of its own."""
    return isinstance(strip.op, Take) and progression(strip.op.positions) == (strip.op.positions[0], 1)


def fuse(lowered: Lowered) -> Fused:
    """Decide which strips each loop computes, and which of those it stores. It rewrites the strips in place."""
    _set_products_apart(lowered.strips)
    lowered, parts = _materialise(lowered)
    strips = in_order(lowered.roots)
    loops = [loop for group in _groups(strips) for loop in _cut(group)]
    loop_of = {strip: number for number, loop in enumerate(loops) for strip in loop}
    read_from_outside = set(lowered.roots)
    for strip in strips:
        read_from_outside.update(arg for arg in strip.args if loop_of.get(arg) != loop_of.get(strip))
    stored = loop_of.keys() & read_from_outside
    return Fused(replace(lowered, strips=tuple(strips)), loops, stored, parts)


def _set_products_apart(strips: Sequence[Strip]) -> None:
    """In a very long program, mark the sums of products, whose terms are then read from records and not compiled."""
    polynomials = [(strip, strip.op.terms) for strip in strips if isinstance(strip.op, Polynomial)]
    if sum(len(terms) for _, terms in polynomials) > _LONG_PROGRAM:
        for strip, terms in polynomials:
            if len(terms) > 1 and all(len(factors) == 2 for _, factors in terms):
                strip.op = Products(terms)


def _materialise(lowered: Lowered) -> tuple[Lowered, dict[Strip, tuple[Strip, Positions]]]:
    """Insert copies wherever a command needs an operand in memory that has none, such as a constant or a parameter.

    Also returns :attr:`Fused.parts`.
    """
    copies: dict[Strip, Strip] = {}
    parts: dict[Strip, tuple[Strip, Positions]] = {}

    def copy(x: Strip) -> Strip:
        return Strip(_IDENTITY, (x,), x.copies, x.origin)

    def in_memory(x: Strip) -> Strip:
        if not isinstance(x.op, Shared | Polynomial | Take) or is_computed(x) or is_slice(x):
            return x
        if x not in copies:
            copies[x] = copy(x)
        return copies[x]

    for strip in lowered.strips:
        if isinstance(strip.op, Put):
            strip.args = tuple(map(copy, strip.args))
            for part, positions in zip(strip.args, strip.op.targets, strict=True):
                parts[part] = strip, positions
        elif isinstance(strip.op, Take | Products):
            strip.args = tuple(map(in_memory, strip.args))
        elif isinstance(strip.op, Mixes):
            count = len(strip.op.terms)
            addend = [x if isinstance(x.op, Shared) else in_memory(x) for x in strip.args[count:]]
            strip.args = (*map(in_memory, strip.args[:count]), *addend)
    writes = tuple((column, in_memory(x)) for column, x in lowered.writes)
    accumulations = []
    for each in lowered.accumulations:
        terms = tuple((c, in_memory(a), in_memory(b)) for c, a, b in each.terms)
        accumulations.append(replace(each, terms=terms))
    return Lowered(lowered.strips, writes, tuple(accumulations)), parts


def _stages(strips: Sequence[Strip]) -> dict[Strip, int]:
    """For each strip, how often its numbers still pass through memory on their way to the results.

    Each is computed as late as it can be. Only strips of one stage can share a loop.
    """
    stage = dict.fromkeys(strips, 0)

    def settle() -> None:
        for strip in reversed(strips):
            for arg in strip.args:
                passes = 0 if is_computed(strip) and is_computed(arg) else 1
                stage[arg] = max(stage[arg], stage[strip] + passes)

    settle()
    # The components of a dense product share their operands, so they all run when the first is needed.
    blocks: dict[int, list[Strip]] = defaultdict(list)
    for strip in strips:
        if is_long(strip.op):
            blocks[strip.origin].append(strip)
    for block in blocks.values():
        earliest = max(stage[strip] for strip in block)
        stage.update(dict.fromkeys(block, earliest))
    settle()
    return stage


def _groups(strips: Sequence[Strip]) -> list[list[Strip]]:
    """The sets of strips that can share a loop, found by union-find.

    Within a stage, a strip joins its operands, and its *siblings*: the other components of the same value.
    """
    stage = _stages(strips)
    leader = {strip: strip for strip in strips if is_computed(strip)}

    def find(strip: Strip) -> Strip:
        while leader[strip] is not strip:
            leader[strip] = leader[leader[strip]]
            strip = leader[strip]
        return strip

    siblings: dict[tuple[int, int, int], Strip] = {}
    for strip in list(leader):
        first_sibling = siblings.setdefault((strip.origin, stage[strip], strip.copies), strip)
        for other in (first_sibling, *strip.args):
            if other in leader and stage[other] == stage[strip]:
                leader[find(other)] = find(strip)
    groups: dict[Strip, list[Strip]] = defaultdict(list)
    for strip in sorted(leader, key=lambda strip: strip.origin):
        groups[find(strip)].append(strip)
    return list(groups.values())


def _cut(group: list[Strip]) -> Iterator[list[Strip]]:
    """Split a long group, if possible where one block ends and the next begins."""

    def work(strips: Sequence[Strip]) -> int:
        return sum(cost(strip.op) for strip in strips if isinstance(strip.op, Polynomial | Map))

    loop: list[Strip] = []
    for _, members in groupby(group, lambda strip: strip.origin):
        block = list(members)
        if work(loop) > _LOOP_COST // 4 and work(loop) + work(block) > _LOOP_COST:
            yield loop
            loop = []
        for strip in block:
            if work(loop) > 2 * _LOOP_COST:
                yield loop
                loop = []
            loop.append(strip)
    yield loop
