"""Normalisation over each graph, as in DeepH-E3."""

from __future__ import annotations

from equifuse.o3.features import Features
from equifuse.o3.irreps import EVEN, IrrepsLike
from equifuse.o3.rms_norm import RMSNorm
from equifuse.program.value import sum_copies
from equifuse.tracing.indices import Batch, Pointer, stored
from equifuse.tracing.scalars import Scalars


class GraphNorm(RMSNorm):
    """``y = weight ⊙ (x − μ) / √(mean((x − μ)²) + eps) + bias``, called as ``layer(x, batch)``.

    The mean runs over the copies and components of one term in all rows of one graph. ``μ`` is that mean of ``x`` for
    a ``0e`` term, and 0 for any other. ``batch`` is each row's graph, so the rows may be nodes or edges.
    """

    def __init__(self, irreps: IrrepsLike, eps: float = 1e-5) -> None:
        super().__init__(irreps, eps)
        self.layouts = {**self.layouts, "batch": Batch()}

    def trace(self, x: Features, batch: Pointer) -> Features:  # type: ignore[override]
        def centred(even: Features) -> Features:
            own = Features.from_terms([(EVEN, sum_copies(term) * (1 / max(term.copies, 1))) for term in even.blocks])
            means = batch.gather(batch.mean(own))
            return Features(even.irreps, tuple(a - b for a, b in zip(even.blocks, means.blocks, strict=True)))

        x = stored(x).on([EVEN], centred)
        squares = Features.concat([Scalars(square) for square in self.mean_squares(x)])
        return self.rescaled(x, batch.gather(batch.mean(squares)).blocks)
