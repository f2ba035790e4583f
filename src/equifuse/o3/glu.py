"""Gated linear units for irreps."""

from __future__ import annotations

from typing import Any

from torch import nn

from equifuse.block import Block, freeze_empty
from equifuse.o3.features import SIZES, Features, Layout
from equifuse.o3.irreps import IrrepsLike, as_irreps
from equifuse.o3.linear import Linear
from equifuse.o3.products.self_product import SelfProduct
from equifuse.sequential import Sequential
from equifuse.tracing.dense import mlp
from equifuse.tracing.options import check_choice, check_count, check_flag
from equifuse.tracing.scalars import ScalarLayout
from equifuse.tracing.tracer import trace


class EquivariantGLU(Block):
    """``y = [x +] value(x) ⊙ sigmoid(gate(ι(x)))``, where ``ι`` gives one invariant per copy and ``⊙`` scales copies.

    ``value`` is a :class:`Linear` and ``gate`` a small dense network. The skip term is there exactly when the two
    layouts are equal.

    Args:
        irreps_out: by default the input's.
        hidden: the width of ``gate``.
        invariants: ``"norm"`` for ``|v|``, or ``"smooth"`` for ``√(1 + |v|²) − 1``, which has no kink at zero.
        bilinear: add ``Linear(TP(W₁x, W₂x))`` to the value, so that degrees interact and new irreps can appear.
        bilinear_width: the number of channels in that product.
    """

    def __init__(
        self,
        irreps_in: IrrepsLike,
        irreps_out: IrrepsLike | None = None,
        hidden: int = 32,
        *,
        invariants: str = "norm",
        bilinear: bool = False,
        bilinear_width: int = 8,
    ) -> None:
        super().__init__(x=Layout(irreps_in))
        self.irreps_in = as_irreps(irreps_in)
        self.irreps_out = self.irreps_in if irreps_out is None else as_irreps(irreps_out)
        self.residual = self.irreps_in == self.irreps_out
        self.invariants = check_choice("invariants", invariants, SIZES)
        self.value = Linear(self.irreps_in, self.irreps_out)
        self.gate = mlp(self.irreps_in.num_irreps, check_count("hidden", hidden), self.irreps_out.num_irreps, nn.SiLU())
        self.bilinear = None
        if check_flag("bilinear", bilinear):
            product = SelfProduct(self.irreps_in, self.irreps_out, bilinear_width)
            self.bilinear = Sequential(product, Linear(product.irreps_out, self.irreps_out))
        freeze_empty(self)

    def trace(self, x: Features) -> Features:
        value = trace(self.value, x, like=Layout(self.irreps_out))
        if self.bilinear is not None:
            value += trace(self.bilinear, x, like=Layout(self.irreps_out))
        gates = trace(self.gate, x.invariants(self.invariants), like=ScalarLayout(self.irreps_out.num_irreps))
        y = value.scale_copies(gates.apply("sigmoid"))
        return x + y if self.residual else y


class GLUFeedForward(Block):
    """``y = x + down(up(x))``, where both are an :class:`EquivariantGLU`.

    Args:
        irreps_hidden: the layout between them; by default twice the multiplicities.
        hidden: the width of both gates.
        options: further keywords for both.
    """

    def __init__(
        self, irreps: IrrepsLike, irreps_hidden: IrrepsLike | None = None, hidden: int = 32, **options: Any
    ) -> None:
        super().__init__(x=Layout(irreps))
        self.irreps_in = self.irreps_out = as_irreps(irreps)
        doubled = [(2 * mul, ir) for mul, ir in self.irreps_in]
        self.irreps_hidden = as_irreps(doubled if irreps_hidden is None else irreps_hidden)
        self.up = EquivariantGLU(self.irreps_in, self.irreps_hidden, hidden, **options)
        self.down = EquivariantGLU(self.irreps_hidden, self.irreps_out, hidden, **options)

    def trace(self, x: Features) -> Features:
        wide = trace(self.up, x, like=Layout(self.irreps_hidden))
        return x + trace(self.down, wide, like=Layout(self.irreps_out))
