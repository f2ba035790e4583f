"""Dropout of whole copies."""

from __future__ import annotations

from equifuse.block import Block
from equifuse.o3.features import Features, Layout
from equifuse.o3.irreps import IrrepsLike, as_irreps
from equifuse.tracing.options import check_probability
from equifuse.tracing.tracer import dropout_mask


class Dropout(Block):
    """``y = m ⊙ x / (1 − p)`` in training, where ``m`` is 0 with probability ``p`` for each copy of each row."""

    def __init__(self, irreps: IrrepsLike, p: float) -> None:
        super().__init__(x=Layout(irreps))
        self.irreps_in = self.irreps_out = as_irreps(irreps)
        self.p = check_probability("p", p)

    def trace(self, x: Features) -> Features:
        return x.scale_copies(dropout_mask(self.p, x.irreps.num_irreps)) if self.training and self.p else x

    def extra_repr(self) -> str:
        return f"{self.irreps_in}, p={self.p}"
