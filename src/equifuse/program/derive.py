"""Differentiation, from a program to a program. Applied again, it gives any order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from equifuse.program.functions import DERIVATIVES, where
from equifuse.program.ops import Map, Mix, Op, Product, Project, Put, Read, Shared, Sum, Take
from equifuse.program.program import Outer, Program, Rows, Total, source
from equifuse.program.value import Value, add, fill, mix, product, project, put, take, zeros


def backward(program: Program, wanted: Sequence[int], given: Sequence[int]) -> Program:
    """The program from the arguments, then the cotangents of the outputs ``given``, to the gradients ``wanted``.

    It recomputes what it needs from the arguments, and computes no other gradient.
    """
    active: set[Value] = set()  # The values that depend on a wanted argument.
    for x in program.values:
        if source(x) in wanted or not active.isdisjoint(x.args):
            active.add(x)

    cotangents: dict[Value, list[Value]] = defaultdict(list)
    for position, output in enumerate((program.outputs[i] for i in given), start=len(program.arguments)):
        for x, g in _seeds(output, position):
            cotangents[x].append(g)

    totals: dict[int, list[Outer]] = defaultdict(list)
    reads: dict[Op, list[Value]] = defaultdict(list)  # By operation: threads that race can build one value twice.
    for x in reversed(program.values):
        if x not in active or x not in cotangents:
            continue
        g = add(*cotangents[x])
        if g.is_zero:
            continue
        if isinstance(x.op, Mix):
            totals[x.op.matrix.argument].append(Outer(x.op.matrix, x.args[0], g))
        elif isinstance(x.op, Read):
            reads[x.op].append(g)
        elif isinstance(x.op, Shared):
            totals[x.op.vector.argument].append(Outer(x.op.vector[None], fill(1.0), g))
        for operand, arg in enumerate(x.args):
            if arg in active:
                cotangents[arg].append(_pull_back(x, operand, g))

    def gradient(position: int) -> Rows | Total:
        argument = program.arguments[position]
        if not argument.per_row:
            return Total(argument.shape, tuple(totals[position]))
        blocks = tuple(add(zeros(*x.shape), *reads[x.op]) for x in argument.read(position))
        return Rows(argument.shape, blocks, argument.index)

    arguments = program.arguments + tuple(program.outputs[i].argument for i in given)
    return Program(arguments, tuple(map(gradient, wanted)))


def forward(program: Program, given: Sequence[int]) -> Program:
    """The program from the arguments, the outputs' cotangents and the tangents ``given``, to the outputs' tangents.

    A backward program is linear in its cotangents, and this is its transpose. So it reads none of them.
    """
    first, count = len(program.arguments), len(program.outputs)
    gradients = backward(program, wanted=given, given=range(count))
    return backward(gradients, wanted=range(first, first + count), given=range(len(given)))


def reached(program: Program, given: Sequence[int]) -> set[int | None]:
    """The arguments that the cotangents of the outputs ``given`` lead back to."""
    live = {x for i in given for x in program.outputs[i].values}
    for x in reversed(program.values):
        if x in live and x.op != Map("detach"):
            live.update(x.args)
    return set(map(source, live))


def _seeds(output: Rows | Total, position: int) -> list[tuple[Value, Value]]:
    """The cotangents of an output's values, when its own cotangent is the argument at ``position``."""
    if isinstance(output, Rows):
        return list(zip(output.values, output.argument.read(position), strict=True))
    seeds = []
    for term in output.terms:
        matrix = replace(term.matrix, argument=position)
        seeds += [(term.a, mix(matrix.T, term.b)), (term.b, mix(matrix, term.a))]
    return seeds


def _pull_back(y: Value, operand: int, g: Value) -> Value:
    """The share of one operand in the cotangent ``g`` of ``y``."""
    x = y.args[operand]
    match y.op:
        case Mix(matrix):
            return mix(matrix.T, g)
        case Sum(coefficients):
            return g * coefficients[operand]
        case Project(table):
            return project([(i, 0, k, c) for k, p, i, c in table if p == operand], [g], x.dim)
        case Product(table) if operand == 0:
            return product([(i, k, j, c) for k, i, j, c in table], g, y.args[1], x.dim)
        case Product(table):
            return product([(j, k, i, c) for k, i, j, c in table], g, y.args[0], x.dim)
        case Map("where"):
            return where(y.args[0], g if operand == 1 else 0, g if operand == 2 else 0)
        case Map("detach"):
            return zeros(*x.shape)
        case Map(function):
            return DERIVATIVES[function](g, x, y)
        case Take(positions):
            return put([(positions, g)], x.copies)
        case Put(targets):
            return take(g, targets[operand])
    raise AssertionError(f"{y} has no operands")
