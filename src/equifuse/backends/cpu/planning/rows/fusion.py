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
    parts: dict[Strip, tuple[Strip, Positions]]  # The members of loops that go straight into a put.


def is_slice(strip: Strip) -> bool:
    """Whether the strip is consecutive lines of another, and so needs no memory of its own."""
    return isinstance(strip.op, Take) and progression(strip.op.positions) == (strip.op.positions[0], 1)


def fuse(lowered: Lowered) -> Fused:
    _set_products_apart(lowered.strips)
    lowered, parts = _materialise(lowered)
    roots = [x for _, x in lowered.writes]
    roots += [x for each in lowered.accumulations for _, *pair in each.terms for x in pair]
    strips = in_order(roots)
    loops = [loop for group in _groups(strips) for loop in _cut(group)]
    home = {strip: number for number, loop in enumerate(loops) for strip in loop}
    outside = (arg for strip in strips for arg in strip.args if home.get(arg) != home.get(strip))
    return Fused(replace(lowered, strips=tuple(strips)), loops, home.keys() & {*roots, *outside}, parts)


def _set_products_apart(strips: Sequence[Strip]) -> None:
    polynomials = [(strip, strip.op.terms) for strip in strips if isinstance(strip.op, Polynomial)]
    if sum(len(terms) for _, terms in polynomials) > _LONG_PROGRAM:
        for strip, terms in polynomials:
            if len(terms) > 1 and all(len(factors) == 2 for _, factors in terms):
                strip.op = Products(terms)


def _materialise(lowered: Lowered) -> tuple[Lowered, dict[Strip, tuple[Strip, Positions]]]:
    """Put a copying strip before each use that needs memory of something that has none."""
    copies: dict[Strip, Strip] = {}
    parts: dict[Strip, tuple[Strip, Positions]] = {}

    def copy(x: Strip) -> Strip:
        return Strip(_IDENTITY, (x,), x.copies, x.origin)

    def in_memory(x: Strip) -> Strip:
        if not isinstance(x.op, Shared | Polynomial | Take) or is_computed(x) or is_slice(x):
            return x
        return copies.get(x) or copies.setdefault(x, copy(x))

    for strip in lowered.strips:
        if isinstance(strip.op, Put):
            strip.args = tuple(map(copy, strip.args))
            parts.update({part: (strip, index) for part, index in zip(strip.args, strip.op.targets, strict=True)})
        elif isinstance(strip.op, Take | Products):
            strip.args = tuple(map(in_memory, strip.args))
        elif isinstance(strip.op, Mixes):
            count = len(strip.op.terms)
            addend = [x if isinstance(x.op, Shared) else in_memory(x) for x in strip.args[count:]]
            strip.args = (*map(in_memory, strip.args[:count]), *addend)
    writes = tuple((column, in_memory(x)) for column, x in lowered.writes)
    accumulations = tuple(
        replace(each, terms=tuple((c, in_memory(a), in_memory(b)) for c, a, b in each.terms))
        for each in lowered.accumulations
    )
    return Lowered(lowered.strips, writes, accumulations), parts


def _stages(strips: Sequence[Strip]) -> dict[Strip, int]:
    """How many commands through memory follow each strip, when it is computed as late as it can be."""
    stage = dict.fromkeys(strips, 0)

    def settle() -> None:
        for strip in reversed(strips):
            for arg in strip.args:
                stage[arg] = max(stage[arg], stage[strip] + (not (is_computed(strip) and is_computed(arg))))

    settle()
    # The components of a dense product share their operands, so they all run when the first is needed.
    blocks: dict[int, list[Strip]] = defaultdict(list)
    for strip in strips:
        if is_long(strip.op):
            blocks[strip.origin].append(strip)
    for block in blocks.values():
        stage.update(dict.fromkeys(block, max(stage[strip] for strip in block)))
    settle()
    return stage


def _groups(strips: Sequence[Strip]) -> list[list[Strip]]:
    """Each strip joins its neighbours and siblings of the same stage."""
    stage = _stages(strips)
    leader = {strip: strip for strip in strips if is_computed(strip)}

    def find(strip: Strip) -> Strip:
        while leader[strip] is not strip:
            leader[strip] = leader[leader[strip]]
            strip = leader[strip]
        return strip

    siblings: dict[tuple[int, int, int], Strip] = {}
    for strip in list(leader):
        for other in (siblings.setdefault((strip.origin, stage[strip], strip.copies), strip), *strip.args):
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
