"""e3nn's gate nonlinearity."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from equifuse.block import Block
from equifuse.o3.activations import Activations, TermActivations
from equifuse.o3.features import Features, Layout
from equifuse.o3.irreps import Irreps, IrrepsLike, as_irreps
from equifuse.o3.products.layers import scaling_product
from equifuse.tracing.tracer import trace


def gate(
    x: Features,
    irreps_scalars: Irreps,
    act_scalars: Callable[[Features], Features],
    irreps_gates: Irreps,
    act_gates: Callable[[Features], Features],
    irreps_gated: Irreps,
    multiply: Callable[[Features, Features], Features],
) -> Features:
    """``act_scalars(scalars) ⊕ multiply(gated, act_gates(gates))``, where ``x`` holds the three parts sorted."""
    parts = irreps_scalars + irreps_gates + irreps_gated
    in_order, positions, _ = parts.sort()
    blocks = x.regroup(in_order).blocks
    unsorted = Features(parts, tuple(blocks[i] for i in positions))
    scalars, gates, gated = unsorted.split(irreps_scalars, irreps_gates, irreps_gated)
    return Features.concat([act_scalars(scalars), multiply(gated, act_gates(gates))])


class Gate(Block):
    """``y = (⊕ c φ(scalars)) ⊕ (⊕ c φ(gates) ⊙ gated)``, as e3nn's ``nn.Gate``.

    The input holds the three layouts sorted by irrep: feed it ``irreps_in``. Each term of ``irreps_scalars`` and
    ``irreps_gates`` has its own ``φ``: a name, a function, a module, or ``None`` for none. ``c`` gives it unit mean
    square on normal inputs. An activation that has no equation here is called between two programs.
    """

    def __init__(
        self,
        irreps_scalars: IrrepsLike,
        act_scalars: Activations,
        irreps_gates: IrrepsLike,
        act_gates: Activations,
        irreps_gated: IrrepsLike,
    ) -> None:
        scalars, gates, gated = as_irreps(irreps_scalars), as_irreps(irreps_gates), as_irreps(irreps_gated)
        if gates.num_irreps != gated.num_irreps:
            raise ValueError(
                f"Each gated copy needs one gate, but {gated} has {gated.num_irreps} copies "
                f"and {gates} has {gates.num_irreps}."
            )
        irreps_in = (scalars + gates + gated).sort().irreps.simplify()
        super().__init__(features=Layout(irreps_in))
        self.irreps_scalars, self.irreps_gates, self.irreps_gated = (x.simplify() for x in (scalars, gates, gated))
        self.act_scalars = TermActivations("scalars", scalars, act_scalars)
        self.act_gates = TermActivations("gates", gates, act_gates)
        self.mul = scaling_product(gated, self.act_gates.irreps_out)
        self.irreps_in, self.irreps_out = irreps_in, self.act_scalars.irreps_out + self.mul.irreps_out
        self._results = tuple(Layout(child.irreps_out) for child in (self.act_scalars, self.act_gates, self.mul))

    def trace(self, features: Features) -> Features:
        act_scalars, act_gates, multiply = (
            partial(trace, child, like=like)
            for child, like in zip((self.act_scalars, self.act_gates, self.mul), self._results, strict=True)
        )
        y = gate(features, self.irreps_scalars, act_scalars, self.irreps_gates, act_gates, self.irreps_gated, multiply)
        return y.regroup(self.irreps_out)
