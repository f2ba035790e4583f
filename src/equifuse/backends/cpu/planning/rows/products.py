"""Writes the steps of one matrix product, for mixes and weight gradients alike."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import Literal, NamedTuple

from equifuse.backends.cpu.codegen.driver import SCRATCH
from equifuse.backends.cpu.codegen.matmul import Matmul
from equifuse.backends.cpu.planning.plan import Matrix, Plan, Step


class Term(NamedTuple):
    """``coefficient · a @ b``. Successive blocks of ``a`` lie ``advance`` bytes apart."""

    coefficient: float
    a: Matrix
    advance: int
    depth: int
    b: int


def multiply(
    plan: Plan,
    y: int,
    height: int,
    count: int,
    vectors: int,
    terms: Sequence[Term],
    addend: Matrix | None,
    over_rows: bool,
) -> None:
    """One step for each stride among the terms."""
    terms = sorted(terms, key=lambda term: (term.a.down, term.coefficient == 1, term.coefficient))
    for stride, members in groupby(terms, lambda term: term.a.down):
        group = list(members)
        kind: Literal["lines", "numbers"] | None = None
        if addend is not None:
            kind = "lines" if addend.tensor == SCRATCH else "numbers"
        record = [y, count, *(addend[:3] if addend else (SCRATCH, 0, 0)), len(group)]
        for term, factor in zip(group, plan.factors([term.coefficient for term in group]), strict=True):
            record += [*term.a[:2], term.advance, term.a.across, term.depth, term.b, factor]
        plan.each_tile.append(Step(Matmul(height, vectors, stride, kind, over_rows), record))
        addend = Matrix(SCRATCH, y, vectors * plan.tile.target.vector_bytes, 0)
