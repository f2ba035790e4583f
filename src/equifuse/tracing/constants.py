"""Turns the constants that keep changing from one trace to the next into an argument, so that no new code is built."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace

from equifuse.program import value as v
from equifuse.program.ops import Fill, Op, Product, Project, Sum
from equifuse.program.program import Argument, Program, Rows
from equifuse.program.value import Value
from equifuse.program.view import View

Constants = list[tuple[float, ...]]  # Those of each value of a program.

_PROGRAMS = 256  # For each module.


class History(dict[Hashable, tuple[Constants, set[tuple[int, int]]]]):
    """Remembers which constants of a module's programs have changed from one trace to another.

    For each *form*, a program without its constants, it has the latest constants, and the places of those that changed.
    A place is the number of a value, and that of the constant within the value.
    """

    def generalised(self, position: int, program: Program) -> tuple[Program, tuple[float, ...]]:
        """The program at this position in a call, and the numbers that it takes as one more argument, if any."""
        place = {x: i for i, x in enumerate(program.values)}
        form = tuple((_form(x.op), x.shape, *(place[arg] for arg in x.args)) for x in program.values)
        constants = [_constants(x.op) for x in program.values]
        before, changing = self.pop((position, form), (constants, set()))
        for i, (olds, news) in enumerate(zip(before, constants, strict=True)):
            for j, (old, new) in enumerate(zip(olds, news, strict=True)):
                if old != new:
                    changing.add((i, j))
        self[position, form] = constants, changing
        if len(self) > _PROGRAMS:
            del self[next(iter(self))]  # The one that was used longest ago.
        return _lifted(program, changing) if changing else (program, ())


def _lifted(program: Program, changing: set[tuple[int, int]]) -> tuple[Program, tuple[float, ...]]:
    """The program with these constants read from one more argument, and the numbers to pass as that argument."""
    numbers: list[float] = []

    def read(number: float) -> Value:
        # The argument has the dtype of the call, so a power of two that half precision lacks stays in the program.
        scale = 2.0 ** (16 * round(math.frexp(number)[1] / 16))
        numbers.append(number / scale)
        entry = View(len(program.arguments), shape=(1,), strides=(1,), offset=len(numbers) - 1)
        return v.shared(entry) * scale

    new: dict[Value, Value] = {}
    for i, x in enumerate(program.values):
        args = [new[arg] for arg in x.args]
        varies = [(i, j) in changing for j in range(len(_constants(x.op)))]
        new[x] = _with_reads(x, args, varies, read) if any(varies) else v.node(x.op, args, *x.shape)
    outputs = [replace(y, values=tuple(new[x] for x in y.values)) for y in program.outputs if isinstance(y, Rows)]
    return Program((*program.arguments, Argument((len(numbers),))), tuple(outputs)), tuple(numbers)


def _with_reads(x: Value, args: list[Value], varies: list[bool], read: Callable[[float], Value]) -> Value:
    """A value whose constants are read where they vary."""
    if isinstance(x.op, Fill):
        return v.broadcast(read(x.op.number), x)[0]
    if isinstance(x.op, Sum):
        terms = zip(x.op.coefficients, args, varies, strict=True)
        return v.add(*(arg * (read(c) if is_read else c) for c, arg, is_read in terms))
    assert isinstance(x.op, Project | Product)
    # Entries of one magnitude share a number. Those that do not vary are under None.
    tables: dict[float | None, list[tuple[int, int, int, float]]] = defaultdict(list)
    for (k, i, j, c), is_read in zip(x.op.table, varies, strict=True):
        if is_read:
            tables[abs(c)].append((k, i, j, math.copysign(1, c)))
        else:
            tables[None].append((k, i, j, c))
    parts = []
    for magnitude, table in tables.items():
        part = v.node(type(x.op)(tuple(table)), args, *x.shape)
        parts.append(part if magnitude is None else part * read(magnitude))
    return v.add(*parts)


def _constants(op: Op) -> tuple[float, ...]:
    if isinstance(op, Project | Product):  # Signs stay in the table.
        return tuple(abs(entry[3]) for entry in op.table)
    if isinstance(op, Sum):
        return op.coefficients
    return (op.number,) if isinstance(op, Fill) else ()


def _form(op: Op) -> object:
    """An operation without its constants."""
    if isinstance(op, Project | Product):
        return type(op), tuple(entry[:3] for entry in op.table)
    return type(op) if isinstance(op, Sum | Fill) else op
