"""Dropout of whole grades."""

from __future__ import annotations

from equifuse.block import Block
from equifuse.lorentz.features import Multivectors
from equifuse.lorentz.pair import Pair, pair_layouts
from equifuse.tracing.options import check_probability
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.tracer import dropout_mask


def grade_dropout(x: Multivectors, s: Scalars | None, p: float, training: bool) -> Pair:
    """The equation of :class:`GradeDropout`."""
    if not (training and p):
        return x, s
    return x.scale_grades(dropout_mask(p, 5 * len(x))), s * dropout_mask(p, len(s)) if s else s


class GradeDropout(Block):
    """``y_c = Σ_k m[c,k] ⟨x_c⟩_k`` and ``s' = m' s`` in training; the identity in evaluation.

    Each row draws every ``m`` and ``m'`` anew: 0 with probability ``p``, else ``1 / (1 − p)``.
    """

    def __init__(self, p: float = 0.0) -> None:
        super().__init__(**pair_layouts())
        self.p = check_probability("p", p)

    def trace(self, multivectors: Multivectors, scalars: Scalars | None) -> Pair:
        return grade_dropout(multivectors, scalars, self.p, self.training)

    def extra_repr(self) -> str:
        return f"p={self.p}"
