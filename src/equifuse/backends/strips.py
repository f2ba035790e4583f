"""Lowering for the code generators: blocks become strips, one for each component.

A strip is one number per copy and row. At this level, selecting and negating components is free, zero components
vanish, a sparse product is a polynomial, and a sum of mixes is one accumulation.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np
from numpy.typing import NDArray

from equifuse.program import ops
from equifuse.program.ops import Map, Put, Shared, Take
from equifuse.program.program import Program, Rows, Total, in_order
from equifuse.program.value import Value
from equifuse.program.view import View


@dataclass(frozen=True)
class Column:
    """``y[u] = row[start + u * step]`` of a per-row argument or output: one ``component`` of a block."""

    argument: int
    start: int
    step: int
    component: int = 0


@dataclass(frozen=True)
class Polynomial:
    """``y = Σ c Π operands[factors]`` over the terms ``(c, factors)``, with up to two factors. No terms give zero."""

    terms: tuple[tuple[float, tuple[int, ...]], ...]


@dataclass(frozen=True)
class Mixes:
    """``y[v] = Σ_p c_p Σ_u matrix_p[u, v] x_p[u]`` over the terms ``(c, matrix)``, plus a last operand if any."""

    terms: tuple[tuple[float, View], ...]


@dataclass(frozen=True)
class Products:
    """A polynomial whose terms all have two factors, once a planner has decided to keep it out of its loops."""

    terms: tuple[tuple[float, tuple[int, ...]], ...]


StripOp = Column | Shared | Polynomial | Products | Mixes | Map | Take | Put


@dataclass(eq=False)
class Strip:
    """One component of a value: ``copies`` numbers in each row."""

    op: StripOp
    args: tuple[Strip, ...]
    copies: int
    origin: int  # The strips of one block share this number; it follows the order of the program.
    serial: int = field(default_factory=count().__next__)  # Follows the order of blocks, and of their components.


def is_computed(strip: Strip) -> bool:
    """Whether a loop computes the strip. Constants and takes are instead read by each loop that uses them."""
    return isinstance(strip.op, Map) or (isinstance(strip.op, Polynomial) and bool(strip.args))


@dataclass(frozen=True)
class Accumulation:
    """``matrix[u, v] += Σ_rows Σ c a[u] b[v]`` over the terms ``(c, a, b)``. The view is of an output."""

    matrix: View
    terms: tuple[tuple[float, Strip, Strip], ...]

    @property
    def operands(self) -> list[Strip]:
        return [strip for _, a, b in self.terms for strip in (a, b)]


@dataclass(frozen=True)
class Lowered:
    """A program as strips, each after its operands.

    Outputs are numbered after the arguments. ``writes`` fill the per-row ones, and ``accumulations`` add to the shared
    ones, which start from zero.
    """

    strips: tuple[Strip, ...]
    writes: tuple[tuple[Column, Strip], ...]
    accumulations: tuple[Accumulation, ...]

    @property
    def roots(self) -> list[Strip]:
        """The strips that the outputs read, once for each time."""
        return _roots(self.writes, self.accumulations)


def _roots(writes: Sequence[tuple[Column, Strip]], accumulations: Sequence[Accumulation]) -> list[Strip]:
    return [strip for _, strip in writes] + [strip for each in accumulations for strip in each.operands]


Term = tuple[float, tuple[Strip, ...]]  # A coefficient times a product of strips.
_ZERO: Term = (0.0, ())


def elements(view: View) -> NDArray[np.int64]:
    """Where each element of a view lies in its tensor."""
    axes = np.ix_(*(np.arange(length) * stride for length, stride in zip(view.shape, view.strides, strict=True)))
    return np.asarray(sum(axes, view.offset))


def lower(program: Program) -> Lowered:
    """The strips of a program. Each call makes new ones, which a planner may rewrite."""
    lowering = _Lowering()
    for origin, value in enumerate(program.values):
        lowering.origin = origin
        lowering.add(value)
    writes: list[tuple[Column, Strip]] = []
    accumulations: list[Accumulation] = []
    for position, output in enumerate(program.outputs, start=len(program.arguments)):
        if isinstance(output, Rows):
            writes += lowering.writes(output, position)
        else:
            accumulations += lowering.accumulations(output, position)
    roots = _roots(writes, accumulations)
    _join_mixes(roots)
    return Lowered(tuple(in_order(roots)), tuple(writes), tuple(accumulations))


class _Lowering:
    """Holds each component as a constant, or a coefficient times one strip, so that scales fold into their users."""

    def __init__(self) -> None:
        self.components: dict[Value, list[Term]] = {}
        self.known: dict[tuple[StripOp, tuple[Strip, ...], int], Strip] = {}
        self.origin = 0

    def writes(self, output: Rows, position: int) -> Iterator[tuple[Column, Strip]]:
        start = 0
        for value in output.values:
            if value.copies:
                for k, term in enumerate(self.components[value]):
                    yield Column(position, start + k, value.dim, k), self.plain(term, value.copies)
            start += value.copies * value.dim

    def accumulations(self, output: Total, position: int) -> Iterator[Accumulation]:
        for outer in output.terms:
            terms = []
            for a, b in zip(self.components[outer.a], self.components[outer.b], strict=True):
                if a[0] and b[0]:  # Their coefficients.
                    terms.append((a[0] * b[0], self.bare(a, outer.a.copies), self.bare(b, outer.b.copies)))
            if terms:
                yield Accumulation(replace(outer.matrix, argument=position), tuple(terms))

    def add(self, value: Value) -> None:
        """Find the components of a value whose operands have been added."""
        operands = [self.components[arg] for arg in value.args]
        sums: list[list[Term]] = [[] for _ in range(value.dim)]
        match value.op:
            case ops.Sum(coefficients):
                for c, x in zip(coefficients, operands, strict=True):
                    for k, (d, factors) in enumerate(x):
                        sums[k].append((c * d, factors))
            case ops.Project(table):
                for k, p, i, c in table:
                    d, factors = operands[p][i]
                    sums[k].append((c * d, factors))
            case ops.Product(table):
                for k, i, j, c in table:
                    (ca, a), (cb, b) = operands[0][i], operands[1][j]
                    sums[k].append((c * ca * cb, a + b))
            case _:
                sums = [[self.component(value, k, [x[k] for x in operands])] for k in range(value.dim)]
        self.components[value] = [self.polynomial(terms, value.copies) for terms in sums]

    def component(self, value: Value, k: int, operands: list[Term]) -> Term:
        """Component ``k`` of a value that depends only on that component of its operands."""
        op, copies = value.op, value.copies
        match op:
            case ops.Fill(number):
                return number, ()
            case ops.Read(argument, start):
                return 1.0, (self.strip(Column(argument, start + k, value.dim, k), (), copies),)
            case Map("detach"):
                return operands[0]
            case Map("where") if operands[1] == operands[2]:  # Only their derivatives differ.
                return operands[1]
            case Shared() | Map():
                return 1.0, (self.strip(op, [self.plain(x, copies) for x in operands], copies),)
            case ops.Mix(matrix):
                x = self.bare(operands[0], matrix.shape[0])
                return operands[0][0], (self.strip(Mixes(((1.0, matrix),)), (x,), copies),)
            case Take():
                c, factors = operands[0]
                if factors and value.args[0].copies == 1 and abs(c) != 1:  # Scale the one copy, not all its repeats.
                    scaled = self.plain((abs(c), factors), 1)
                    return math.copysign(1, c), (self.strip(op, (scaled,), copies),)
                return c, tuple(self.strip(op, (x,), copies) for x in factors)
            case Put(indices):
                parts = {index: self.plain(x, len(index)) for index, x in zip(indices, operands, strict=True) if x[0]}
                return (1.0, (self.strip(Put(tuple(parts)), parts.values(), copies),)) if parts else _ZERO
        raise AssertionError(op)

    def strip(self, op: StripOp, args: Iterable[Strip], copies: int) -> Strip:
        """The one strip for this operation and these operands."""
        key = (op, tuple(args), copies)
        if key not in self.known:
            self.known[key] = Strip(*key, self.origin)
        return self.known[key]

    def polynomial(self, terms: Sequence[Term], copies: int) -> Term:
        """A sum of terms, as a constant or as a coefficient times one strip."""
        merged: dict[tuple[Strip, ...], float] = defaultdict(float)
        for c, factors in terms:
            swapped = factors[::-1]
            merged[swapped if swapped in merged else factors] += c
        kept = [(c, factors) for factors, c in merged.items() if c]
        if not kept:
            return _ZERO
        if len(kept) > 1:
            return 1.0, (self.strip(*as_polynomial(kept), copies),)
        c, factors = kept[0]
        if len(factors) < 2:
            return c, factors
        return c, (self.strip(*as_polynomial([(1.0, factors)]), copies),)

    def plain(self, term: Term, copies: int) -> Strip:
        """The term as a strip, coefficient included."""
        c, factors = term
        if c == 1 and factors:
            return factors[0]
        strip = self.strip(*as_polynomial([term] if c else []), copies)
        if factors:
            strip.origin = min(strip.origin, factors[0].origin)
        return strip

    def bare(self, term: Term, copies: int) -> Strip:
        """The term as a strip, coefficient left out."""
        return self.plain((1.0, term[1]), copies)


def as_polynomial(terms: Sequence[Term]) -> tuple[Polynomial, tuple[Strip, ...]]:
    """A sum of terms as an operation, and its operands."""
    operands = dict.fromkeys(x for _, factors in terms for x in factors)
    position = {x: i for i, x in enumerate(operands)}
    numbered = tuple((c, tuple(position[x] for x in factors)) for c, factors in terms)
    return Polynomial(numbered), tuple(operands)


def _join_mixes(roots: Sequence[Strip]) -> None:
    """Rewrite in place each sum that is the only user of some mixes, so that they accumulate in registers."""
    strips = in_order(roots)
    uses = Counter([*roots, *(arg for strip in strips for arg in strip.args)])
    for strip in strips:
        if not isinstance(strip.op, Polynomial):
            continue
        appearances = Counter(i for _, factors in strip.op.terms for i in factors)
        mixes: list[tuple[float, View, Strip]] = []
        rest: list[Term] = []
        for c, factors in strip.op.terms:
            x = strip.args[factors[0]] if len(factors) == 1 and appearances[factors[0]] == 1 else None
            if x is not None and isinstance(x.op, Mixes) and uses[x] == 1:
                mixes += [(c * d, matrix, arg) for (d, matrix), arg in zip(x.op.terms, x.args, strict=False)]
                rest += [(c, (arg,)) for arg in x.args[len(x.op.terms) :]]
            else:
                rest.append((c, tuple(strip.args[i] for i in factors)))
        if mixes:
            strip.op = Mixes(tuple((c, matrix) for c, matrix, _ in mixes))
            strip.args = tuple(x for _, _, x in mixes) + _addend(rest, strip)


def _addend(terms: Sequence[Term], like: Strip) -> tuple[Strip, ...]:
    """The sum of these terms as one strip, or as none if there are no terms."""
    match terms:
        case []:
            return ()
        case [(1, (x,))]:
            return (x,)
    return (Strip(*as_polynomial(terms), like.copies, like.origin),)
