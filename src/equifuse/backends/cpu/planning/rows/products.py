"""Writes the commands of one matrix product, for mixes and weight gradients alike."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import Literal

from equifuse.backends.cpu.codegen.frames import SCRATCH
from equifuse.backends.cpu.codegen.matmul import Factors, Matmul, Multiplication
from equifuse.backends.cpu.codegen.records import Matrix
from equifuse.backends.cpu.planning.plan import Command, Plan, running_factors


def multiply(
    plan: Plan,
    y: int,
    height: int,
    count: int,
    vectors: int,
    terms: Sequence[Factors],
    addend: Matrix | None,
    over_rows: bool,
) -> None:
    """Write the commands of ``y = addend + Σ terms``, for ``count`` blocks of ``height × vectors`` sums.

    Each term's ``rescale`` is given as its own coefficient. A routine is compiled for one stride of the left factors,
    so each stride gets a command, which adds to the result of the one before.
    """
    terms = sorted(terms, key=lambda term: (term.a.down, term.rescale == 1, term.rescale))
    for stride, members in groupby(terms, lambda term: term.a.down):
        group = list(members)
        kind: Literal["lines", "numbers"] | None = None
        if addend is not None:
            kind = "lines" if addend.tensor == SCRATCH else "numbers"
        rescales = running_factors([term.rescale for term in group])
        group = [term._replace(rescale=factor) for term, factor in zip(group, rescales, strict=True)]
        record = Multiplication(y, count, addend or Matrix(SCRATCH, 0, 0, 0), group)
        plan.each_tile.append(Command(Matmul(height, vectors, stride, kind, over_rows), record))
        addend = Matrix(SCRATCH, y, vectors * plan.tile.target.vector_bytes, 0)
