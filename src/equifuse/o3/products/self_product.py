"""The channel-wise product of two linear maps of the same features."""

from __future__ import annotations

from equifuse.block import Block
from equifuse.o3.features import Features, Layout
from equifuse.o3.irreps import Irreps, distinct
from equifuse.o3.linear import Linear
from equifuse.o3.products.layers import TensorProduct, allowed_paths
from equifuse.tracing.options import check_count
from equifuse.tracing.tracer import trace


class SelfProduct(Block):
    """``TP(W₁x, W₂x)``: ``width`` copies of each wanted irrep that products of the input can give.

    Both factors have ``width`` copies of every input irrep. Copy ``u`` meets copy ``u``, with one weight per path and
    channel. Since both factors are learned, each pair of irreps is coupled in one order only.
    """

    def __init__(self, irreps_in: Irreps, wanted: Irreps, width: int) -> None:
        super().__init__(x=Layout(irreps_in))
        width = check_count("bilinear_width", width)
        factors, targets = (Irreps([(width, ir) for ir in distinct(irreps)]) for irreps in (irreps_in, wanted))
        self.irreps_in = irreps_in
        reached = {k for _, _, k in allowed_paths(factors, factors, targets)}
        self.irreps_out = Irreps([targets[k] for k in sorted(reached)])
        self.irreps_factors = factors
        self.left, self.right = Linear(irreps_in, factors), Linear(irreps_in, factors)
        paths = [(i, j, k, "uuu", True) for i, j, k in allowed_paths(factors, factors, self.irreps_out) if i <= j]
        self.product = TensorProduct(factors, factors, self.irreps_out, paths)

    def trace(self, x: Features) -> Features:
        left, right = (trace(side, x, like=Layout(self.irreps_factors)) for side in (self.left, self.right))
        return trace(self.product, left, right, like=Layout(self.irreps_out))
