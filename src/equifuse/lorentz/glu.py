"""The gated linear unit on multivectors."""

from __future__ import annotations

from torch import nn

from equifuse.block import Block, freeze_empty
from equifuse.lorentz.config import ConfigLike, PrimitivesConfig
from equifuse.lorentz.features import Multivectors, interleave
from equifuse.lorentz.linear import EquiLinear
from equifuse.lorentz.pair import Pair, trace_pair
from equifuse.tracing.dense import mlp
from equifuse.tracing.options import check_count
from equifuse.tracing.scalars import ScalarLayout, Scalars
from equifuse.tracing.tracer import trace


def grade_invariants(x: Multivectors, subgroup: bool) -> Scalars:
    """One invariant for each channel ``c`` and grade ``k``, at ``5c + k``."""
    # Minkowski squares are unbounded and cross zero on the light cone, where a root would have no derivative.
    squares = [x.square(grade).apply("asinh") for grade in (1, 2, 3)]
    return interleave([x.scalar, *squares, x.pseudoscalar if subgroup else -x.square(4)])


class EquivariantGLU(Block):
    """``(y, s') = [(x, s) +] value(x, s) ⊙ sigmoid(gate(ι(x), s))``, with a gate per channel and grade, and per scalar.

    ``value`` is an :class:`EquiLinear` without bias, and ``gate`` an MLP with ``hidden`` units. For each channel,
    ``ι`` holds the scalar, ``asinh`` of the Minkowski squares of grades 1 to 3, and the pseudoscalar (squared for the
    full group). Multivectors and scalars each get the skip term when their own channel counts match.
    """

    def __init__(
        self,
        in_mv_channels: int,
        out_mv_channels: int,
        primitives: PrimitivesConfig | ConfigLike,
        in_s_channels: int = 0,
        out_s_channels: int = 0,
        hidden: int = 32,
    ) -> None:
        value = EquiLinear(in_mv_channels, out_mv_channels, primitives, in_s_channels, out_s_channels, bias=False)
        super().__init__(**value.layouts)
        self.in_mv_channels, self.out_mv_channels = value.in_mv_channels, value.out_mv_channels
        self.in_s_channels, self.out_s_channels = value.in_s_channels, value.out_s_channels
        self.primitives = value.primitives
        self.value = value
        invariants = 5 * self.in_mv_channels + self.in_s_channels
        gates = 5 * self.out_mv_channels + self.out_s_channels
        self.gate = mlp(invariants, check_count("hidden", hidden), gates, nn.SiLU())
        freeze_empty(self)

    def trace(self, multivectors: Multivectors, scalars: Scalars | None) -> Pair:
        x, s = multivectors, scalars
        invariants = grade_invariants(x, self.primitives.subgroup)
        if s:
            invariants = Scalars.concat([invariants, s])
        sizes = 5 * self.out_mv_channels, self.out_s_channels
        logits = trace(self.gate, invariants, like=ScalarLayout(sum(sizes)))
        grade_gates, scalar_gates = logits.apply("sigmoid").split(sizes)

        y, t = trace_pair(self.value, x, s, self.out_mv_channels, self.out_s_channels)
        y = y.scale_grades(grade_gates)
        if len(x) == len(y):
            y = x + y
        if not t:
            return y, None
        t = t * scalar_gates
        if s and len(s) == len(t):
            t = s + t
        return y, t
