"""Which values go through memory from one program to later ones, and which are computed again.

Costs are for one row, in the time of one multiply-add inside a matrix product. They describe a processor's core, and
no particular one: a tape must be the same on every machine.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from equifuse.program import value as v
from equifuse.program.mincut import Choices
from equifuse.program.ops import Map, Mix, Product, Project, Put, Read, Shared, Sum, Take
from equifuse.program.program import in_order, view_of
from equifuse.program.value import Value

#: An operation outside a mix, which loads and stores what a mix keeps in registers.
ELEMENTWISE = 3
#: Reading a number from memory, or writing it.
MOVE = 20
#: Holding a number in memory. It is charged once, and buys memory with a little time. So the weights that a radial
#: network makes from 64 hidden numbers are computed again, and those from 128 are not.
HOLD = 28
_VALUE = 16  # Handling one more block, however small.
_LOOKUP = 64  # Finding the part of a table that an index chooses. The table itself is in the cache.
_FUNCTION = 12  # The operations in an exponential or a root.


def size(x: Value) -> int:
    return x.copies * x.dim


def _function_cost(op: Map) -> int:
    return 1 if op.function in ("where", "absolute", "detach") else _FUNCTION


def operations(x: Value, function_cost: Callable[[Map], int] = _function_cost) -> int:
    """The elementwise operations that make each copy of a value. A back end may give its own cost of functions."""
    match x.op:
        case Product(table):
            return len(table)
        case Project(table):
            written = {k for k, *_ in table}
            return len(table) - len(written)  # The first term of a component needs no addition.
        case Sum(coefficients):
            return (len(coefficients) - 1) * x.dim
        case Map():
            return x.dim * function_cost(x.op)
    return 0


def work(x: Value) -> int:
    """What it costs to get a value once its operands are at hand."""
    match x.op:
        case Read():
            return MOVE * size(x)
        case Mix(matrix):
            return matrix.size * x.dim
        case Shared(vector) if vector.choice:
            return _LOOKUP + size(x)
        case Put():
            return sum(map(size, x.args))
    return ELEMENTWISE * operations(x) * x.copies


def worth_storing(programs: Sequence[Sequence[Value]], written: Mapping[Value, int] = {}) -> list[Value]:
    """The values that the first program to compute them should write, for later ones to read.

    ``programs`` holds the outputs of each, in the order in which they run. ``written`` says which values reach memory
    anyway, and from which program.
    """
    values = in_order(x for outputs in programs for x in outputs)
    users, stored = _users(programs, values, written)
    changing, in_memory = varying(values), selections(values)
    repeats = {x: users[x].bit_count() - 1 for x in values if x in changing}  # The later programs that need each.
    shared = [x for x, count in repeats.items() if count]

    # For each shared value there are two choices: whether later programs need it, and whether they compute it again.
    choices = Choices()
    for x in shared:
        choices.charge(repeats[x] * (work(x) + _VALUE), yes=("again", x))
        if x in in_memory:
            choices.require(yes=("needed", x), then=("again", x))
        elif x not in stored:
            storing = _VALUE + size(x) * (MOVE + HOLD + repeats[x] * MOVE)
            choices.charge(storing, yes=("needed", x), no=("again", x))
        for arg in x.args:
            choices.require(yes=("again", x), then=("needed", arg))
    # Where a value is used by another program than its first, it is needed. A program is a bit here.
    uses = [(_first(users[x]), arg) for x in values for arg in x.args]
    uses += [(1 << number, x) for number, outputs in enumerate(programs) for x in outputs]
    for program, x in uses:
        if program != _first(users[x]):
            choices.require(then=("needed", x))
    taken = choices.cheapest()
    return [x for x in shared if ("needed", x) in taken and ("again", x) not in taken and x not in stored]


def by_component(x: Value) -> tuple[Value, ...]:
    """The blocks in which a value is stored. Each is one component, so that its copies lie side by side."""
    return (x,) if 1 in x.shape else tuple(v.components(x, [k]) for k in range(x.dim))


def rebuilt(roots: Sequence[Value], replacement: Callable[[Value], Value | None]) -> dict[Value, Value]:
    """Rebuild the roots with some of their parts replaced. Returns the new form of each value that they still need.

    ``replacement`` gives a value's substitute, or ``None``. Nothing below a substitute is looked at.
    """
    new: dict[Value, Value] = {}
    pending = [(x, False) for x in reversed(roots)]
    while pending:
        x, expanded = pending.pop()
        if expanded:
            args = tuple(new[arg] for arg in x.args)
            new[x] = x if args == x.args else v.node(x.op, args, *x.shape)
        elif x in new:
            continue
        elif (y := replacement(x)) is not None:
            new[x] = y
        else:
            pending += [(x, True), *((arg, False) for arg in reversed(x.args))]
    return new


def varying(values: Sequence[Value]) -> set[Value]:
    """The values that differ from row to row."""
    found: set[Value] = set()
    for x in values:
        view = view_of(x)
        if isinstance(x.op, Read) or (view is not None and view.choice) or not found.isdisjoint(x.args):
            found.add(x)
    return found


def selections(values: Sequence[Value]) -> set[Value]:
    """The values that only pick numbers from memory. Storing one would make a second copy."""
    found: set[Value] = set()
    for x in values:
        picks = isinstance(x.op, Take) or (isinstance(x.op, Project) and not operations(x))
        if isinstance(x.op, Read) or (picks and found.issuperset(x.args)):
            found.add(x)
    return found


def _users(
    programs: Sequence[Sequence[Value]], values: Sequence[Value], written: Mapping[Value, int]
) -> tuple[dict[Value, int], set[Value]]:
    """For each value, one bit for each program that needs it. Also the values that their first program writes."""
    users: dict[Value, int] = defaultdict(int)
    stored = set()
    for number, outputs in enumerate(programs):
        for x in outputs:
            users[x] |= 1 << number
    for x in reversed(values):
        computing = users[x]
        if x in written and _first(computing) == 1 << written[x]:
            stored.add(x)
            computing = _first(computing)
        for arg in x.args:
            users[arg] |= computing
    return users, stored


def _first(bits: int) -> int:
    """The lowest bit, which stands for the earliest program."""
    return bits & -bits
