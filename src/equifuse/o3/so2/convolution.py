"""The SO(2) convolution of eSCN."""

from __future__ import annotations

import torch
from torch import nn

from equifuse.block import Block, freeze_empty
from equifuse.o3.features import Features, Layout
from equifuse.o3.irreps import Irreps, IrrepsLike, as_irreps
from equifuse.o3.so2.frame import Frame, FrameFeatures, Order, orders_of
from equifuse.o3.weights import split_weights
from equifuse.program import value as v
from equifuse.tracing.options import check_count, check_flag
from equifuse.tracing.scalars import ScalarLayout, Scalars
from equifuse.tracing.tracer import parameter


def matrix_shapes(source: Irreps, target: Irreps, mmax: int | None, reflections: bool) -> dict[Order, tuple[int, int]]:
    """The copies in and out of each order that both layouts have."""
    before, after = orders_of(source, reflections), orders_of(target, reflections)
    shared = [order for order in before if order in after]
    return {order: (before[order], after[order]) for order in shared if mmax is None or order.m <= mmax}


class InFrame(Block):
    """The inputs and options of a layer that works in each edge's frame."""

    def __init__(
        self, irreps_in: IrrepsLike, irreps_out: IrrepsLike, radial: int, mmax: int | None, reflections: bool
    ) -> None:
        radial = check_count("radial", radial, least=0)
        super().__init__(x=Layout(irreps_in), vectors=Layout("1x1o"), radial=ScalarLayout(radial, optional=not radial))
        self.irreps_in, self.irreps_out = as_irreps(irreps_in), as_irreps(irreps_out)
        self.radial, self.reflections = radial, check_flag("reflections", reflections)
        self.mmax = None if mmax is None else check_count("mmax", mmax, least=0)


class SO2Convolution(InFrame):
    """``y = Dᵀ (s ⊙ W D x)``, called as ``layer(x, vectors)``, or with ``radial`` as ``layer(x, vectors, radial)``.

    ``D`` rotates into the frame of each edge's vector, and ``W`` mixes the copies of each order ``|m|``. ``s`` is a
    linear map of the radial features to one number for each copy and order of the result. The layer spans the same
    maps as a fully connected product with the harmonics of every degree.

    Args:
        radial: the number of radial features. With 0, ``s`` is 1.
        mmax: the highest order to keep; by default all.
        reflections: if false, ``W`` is complex, as in eSCN, and the layer keeps rotations only.
    """

    def __init__(
        self,
        irreps_in: IrrepsLike,
        irreps_out: IrrepsLike,
        radial: int = 0,
        *,
        mmax: int | None = None,
        reflections: bool = True,
    ) -> None:
        super().__init__(irreps_in, irreps_out, radial, mmax, reflections)
        shapes = self._shapes()
        self.weight = nn.Parameter(torch.empty(sum(u * w for u, w in shapes.values())))
        if not reflections:
            self.imaginary_weight = nn.Parameter(torch.empty(sum(u * w for order, (u, w) in shapes.items() if order.m)))
        if radial:
            self.radial_weight = nn.Parameter(torch.empty(radial, sum(w for _, w in shapes.values())))
        self.reset_parameters()
        freeze_empty(self)

    def reset_parameters(self) -> None:
        for weight in self.parameters(recurse=False):
            nn.init.normal_(weight)

    def trace(self, x: Features, vectors: Features, radial: Scalars | None = None) -> Features:
        frame, shapes = Frame(vectors, self.reflections), self._shapes()
        local = frame.enter(x)
        y = self._mixed("weight", local, shapes)
        if not self.reflections:
            y += self._mixed("imaginary_weight", local.turned(), {m: shape for m, shape in shapes.items() if m.m})
        if self.radial and radial is not None:
            weight = parameter(self, "radial_weight", (self.radial, sum(y.orders.values())))
            y *= Scalars(v.mix(weight, radial.value * self.radial**-0.5))
        return frame.leave(y, self.irreps_out)

    def _mixed(self, name: str, x: FrameFeatures, shapes: dict[Order, tuple[int, int]]) -> FrameFeatures:
        weights = split_weights(self, name, None, list(shapes.values()))
        y = x.mix({order: weight.view for order, weight in zip(shapes, weights, strict=True)})
        fan_in = {m: u if self.reflections else u * m.dim for m, (u, _) in shapes.items()}
        return FrameFeatures(y.frame, {m: block * fan_in[m] ** -0.5 for m, block in y.blocks.items()})

    def _shapes(self) -> dict[Order, tuple[int, int]]:
        return matrix_shapes(self.irreps_in, self.irreps_out, self.mmax, self.reflections)

    def extra_repr(self) -> str:
        return f"{self.irreps_in} -> {self.irreps_out}, radial={self.radial}"
