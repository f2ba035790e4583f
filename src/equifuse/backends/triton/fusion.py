"""Which elementwise strips are computed together in registers, and the formulas that result."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from equifuse.backends.strips import Lowered, Polynomial, Strip
from equifuse.backends.triton import tuning
from equifuse.program.ops import Map


class Operation(NamedTuple):
    """A function of ``operands[0]``, or with no name, a polynomial with these factors in each term."""

    function: str | None
    operands: tuple[tuple[int, ...], ...]


class Formula(NamedTuple):
    """Elementwise operations that one generated function computes in registers.

    Values are numbered: the inputs, then one for each operation. Coefficients are left out, so that more strips share
    one function.
    """

    inputs: int
    operations: tuple[Operation, ...]
    results: tuple[int, ...]


def is_long(strip: Strip) -> bool:
    return isinstance(strip.op, Polynomial) and len(strip.op.terms) > tuning.FORMULA_TERMS


def fuse(lowered: Lowered) -> dict[Strip, list[Strip]]:
    """For each short elementwise strip that must be stored, the strips that only it needs, in order, then itself."""
    stored = set(lowered.roots)
    clusters: dict[Strip, list[Strip]] = {}
    users: dict[Strip, set[Strip]] = defaultdict(set)  # A fused user counts as the last strip of its cluster.
    for strip in reversed(lowered.strips):
        owner = strip
        if isinstance(strip.op, Polynomial | Map) and strip.args and not is_long(strip):
            user = next(iter(users[strip])) if len(users[strip]) == 1 and strip not in stored else None
            if user in clusters and fits([strip, *clusters[user]]):
                owner = user
            clusters[owner] = [strip, *clusters.get(owner, ())]
        for arg in strip.args:
            users[arg].add(owner)
    return clusters


def formula(members: Sequence[Strip], results: Sequence[Strip]) -> tuple[Formula, list[Strip], tuple[float, ...]]:
    """The formula of some strips in order, with its inputs and its coefficients."""
    given = inputs(members)
    number = {strip: i for i, strip in enumerate((*given, *members))}
    operations, coefficients = [], []
    for strip in members:
        args = tuple(number[x] for x in strip.args)
        if isinstance(strip.op, Polynomial):
            operations.append(Operation(None, tuple(tuple(args[i] for i in factors) for _, factors in strip.op.terms)))
            coefficients += [c for c, _ in strip.op.terms]
        else:
            assert isinstance(strip.op, Map)
            operations.append(Operation(strip.op.function, (args,)))
    return Formula(len(given), tuple(operations), tuple(number[x] for x in results)), given, tuple(coefficients)


def worth_unrolling(products: Sequence[Sequence[Strip]]) -> set[Strip]:
    """The strips of the products that save most loads when unrolled, as far as registers and build time allow."""
    savings: dict[Formula, int] = defaultdict(int)
    members: dict[Formula, list[Strip]] = defaultdict(list)
    for product in products:
        shape = formula(product, product)[0]
        if 2 * shape.inputs <= _terms(shape) and shape.inputs <= tuning.PRODUCT_INPUTS:
            savings[shape] += (2 * _terms(shape) - shape.inputs) * product[0].copies
            members[shape] += product
    budget, chosen = tuning.UNROLLED_TERMS, set()
    for shape in sorted(savings, key=lambda shape: -savings[shape] / _terms(shape)):
        if _terms(shape) <= budget:
            budget -= _terms(shape)
            chosen.update(members[shape])
    return chosen


def _terms(formula: Formula) -> int:
    return sum(len(operation.operands) for operation in formula.operations)


def inputs(members: Sequence[Strip]) -> list[Strip]:
    return list(dict.fromkeys(x for strip in members for x in strip.args if x not in members))


def fits(members: Sequence[Strip]) -> bool:
    """Whether one formula can hold these strips in registers."""
    return len(members) <= tuning.FORMULA_OPERATIONS and len(inputs(members)) <= tuning.FORMULA_INPUTS
