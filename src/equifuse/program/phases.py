"""Splits a program whose parts want different things in the vector lanes.

A kernel has either several rows in a vector, or several copies of one row. Weights chosen by species need copies
there, and rows that an index names are quicker so. Pairs of copies, and values of a few copies, are several times
faster with rows. A program that has both kinds runs best as two, if little passes between them. Costs are those of
:mod:`equifuse.program.sharing`.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from equifuse.program.mincut import Choices
from equifuse.program.ops import Put, Read, Take, is_run
from equifuse.program.program import in_order, view_of
from equifuse.program.sharing import ELEMENTWISE, HOLD, MOVE, operations, selections, size, varying, work
from equifuse.program.value import Value

Users = dict[Value, list[Value]]  # The values that a program computes, in order, each with those that read it.

_LANES = 8
_TRANSPOSE = 14  # Bringing a number into the lanes, or out of them, from a row that an index names.
_PICK = 64  # Moving one number on its own.
_CROSSING = 200  # Passing one more value between two programs.
_LEAST_GAIN = 0.15  # Of the whole program's work. The estimates are no better than that.


class Phase(NamedTuple):
    """One of the programs that take the place of another."""

    outputs: list[int]  # Which of the other's outputs it writes.
    passed: list[Value]  # What it writes for later phases.


def phases(outputs: Sequence[Sequence[Value]], indexed: Collection[Value]) -> list[Phase]:
    """The programs that compute these outputs, in order. Nearly always there is one.

    ``indexed`` holds the values that are read through an index, or summed through one.
    """
    values = in_order(x for output in outputs for x in output)
    changing = varying(values)
    computed = [x for x in values if x in changing and not isinstance(x.op, Read)]
    users: Users = {x: [] for x in computed}
    for x in computed:
        for arg in dict.fromkeys(x.args):
            if arg in users:
                users[arg].append(x)
    by_copies = _with_copies_in_lanes(users, indexed, sum(map(work, values)))
    if not by_copies:
        return [Phase(list(range(len(outputs))), [])]

    # Each value is computed as late as it can be. Phases alternate, and are counted from the last.
    both_ways = [_depths(users, by_copies, last_is_by_copies) for last_is_by_copies in (True, False)]
    depths = min(both_ways, key=lambda each: max(each.values()))
    found: dict[int, Phase] = defaultdict(lambda: Phase([], []))
    for number, output in enumerate(outputs):
        depth = min((depths.get(x, 0) for x in output), default=0)
        found[depth].outputs.append(number)
    in_memory = selections(values)
    for x in _crossings(users, by_copies):
        if x not in in_memory:
            found[depths[x]].passed.append(x)
    return [found[depth] for depth in sorted(found, reverse=True)]


def _with_copies_in_lanes(users: Users, indexed: Collection[Value], total: int) -> set[Value]:
    """The values of the phases that have copies in the lanes. Empty, if one program would do nearly as well."""
    with_copies = {x: _extra_with_copies(x) for x in users}
    with_rows = {x: _extra_with_rows(x, indexed) for x in users}
    together = min(sum(with_copies.values()), sum(with_rows.values()))
    least_gain = _LEAST_GAIN * (total + together)
    if together <= least_gain:
        return set()

    choices = Choices()
    for x in users:
        choices.charge(with_copies[x], yes=x)
        choices.charge(with_rows[x], no=x)
        _charge_crossing(choices, x, users[x])
    by_copies = {x for x in choices.cheapest() if isinstance(x, Value)}
    apart = sum(with_copies[x] if x in by_copies else with_rows[x] for x in users)
    apart += sum(map(_crossing, _crossings(users, by_copies)))
    return by_copies if together - apart > least_gain else set()


def _crossings(users: Users, by_copies: set[Value]) -> list[Value]:
    """The values that a phase of the other kind reads."""
    return [x for x in users if any((user in by_copies) != (x in by_copies) for user in users[x])]


def _charge_crossing(choices: Choices, x: Value, users: Sequence[Value]) -> None:
    """Add the cost of passing a value between phases. It is paid once, however many users lie in other phases."""
    every: Hashable = ("every user of", x)
    some: Hashable = ("some user of", x)
    choices.charge(_crossing(x), yes=x, no=every)
    choices.charge(_crossing(x), yes=some, no=x)
    for user in users:
        choices.require(yes=every, then=user)
        choices.require(yes=user, then=some)


def _crossing(x: Value) -> int:
    return _CROSSING + size(x) * (2 * MOVE + HOLD)


def _depths(users: Users, by_copies: set[Value], last_is_by_copies: bool) -> dict[Value, int]:
    """For each value, how many phases run after its own."""
    depths: dict[Value, int] = {}
    for x in reversed(users):
        own = x in by_copies
        before_users = [depths[user] if (user in by_copies) == own else depths[user] + 1 for user in users[x]]
        depths[x] = max(before_users, default=int(own != last_is_by_copies))
    return depths


def _extra_with_rows(x: Value, indexed: Collection[Value]) -> float:
    """What a value costs with rows in the lanes, beyond what it costs with copies there."""
    if (view := view_of(x)) is not None and view.choice:
        return math.inf
    reads = [arg for arg in x.args if isinstance(arg.op, Read)]
    return _TRANSPOSE * sum(size(y) for y in (x, *reads) if y in indexed and y.copies > 1)


def _extra_with_copies(x: Value) -> int:
    """What a value costs with copies in the lanes, beyond what it costs with rows there."""
    match x.op:
        case Take(positions) if not is_run(positions):
            return _PICK * size(x)
        case Put(targets):
            return _PICK * x.dim * sum(len(each) for each in targets if not is_run(each))
    empty_lanes = 0 if x.copies == 1 else -x.copies % _LANES
    return ELEMENTWISE * operations(x) * empty_lanes
