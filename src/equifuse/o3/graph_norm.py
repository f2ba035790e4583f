"""Normalisation over each graph."""

from __future__ import annotations

from equifuse.o3.features import Features
from equifuse.o3.irreps import EVEN, IrrepsLike
from equifuse.o3.rms_norm import RMSNorm
from equifuse.program.value import sum_copies
from equifuse.tracing.indices import Batch, Pointer
from equifuse.tracing.scalars import Scalars


class GraphNorm(RMSNorm):
    """``y = weight ⊙ (x − μ) / √(mean(x²) + eps) + bias``, called as ``layer(x, batch)``.

    The mean runs over all components in all rows of one graph. For a ``0e`` term, ``μ`` is the mean of that term in
    the graph, and for any other it is 0. ``batch`` is each row's graph, so the rows may be nodes or edges.

    Where all atoms are alike, ``x − μ`` may be nothing but noise. So the size is that of ``x``, and a term of one copy,
    which would vanish there, has ``μ = 0``.

    Args:
        per_term: divide each term by its own root mean square of ``x − μ`` instead, as for :class:`RMSNorm`. Then
            every ``0e`` term loses its mean.
    """

    def __init__(self, irreps: IrrepsLike, eps: float = 1e-5, *, per_term: bool = False) -> None:
        super().__init__(irreps, eps, per_term=per_term)
        self.layouts = {**self.layouts, "batch": Batch()}

    def trace(self, x: Features, batch: Pointer) -> Features:  # type: ignore[override]
        def minus_mean(even: Features) -> Features:
            own = Features.from_terms([(EVEN, sum_copies(term) * (1 / max(term.copies, 1))) for term in even.blocks])
            means = batch.gather(batch.mean(own))
            pairs = zip(even.blocks, means.blocks, strict=True)
            terms = [term - mean if self.per_term or term.copies > 1 else term for term, mean in pairs]
            return Features(even.irreps, tuple(terms))

        centred = x.on([EVEN], minus_mean)
        squares = Features.concat([Scalars(square) for square in self.mean_squares(centred if self.per_term else x)])
        return self.rescaled(centred, batch.gather(batch.mean(squares)).blocks)
