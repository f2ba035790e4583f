"""``s(r) = φ(r) / r``: the factor that turns a copy's length ``r`` into ``φ(r)``.

The plain quotient loses every digit of its derivatives as ``r`` nears 0, so each activation has a form of its own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from equifuse.program import functions as f
from equifuse.program.activations import ACTIVATIONS, Activation
from equifuse.program.value import Value, fill
from equifuse.tracing.kinks import refuse_kink

# With φ(0) ≠ 0, second derivatives pass through 1 / r³, which overflows float32 not far below this length.
_SHORTEST = 1e-10
_SLOPES_AT_ZERO = {"sigmoid": 0.25, "softplus": 0.5}


def _tanh_ratio(r: Value) -> Value:
    near, far = f.where(r - 0.5, 0.5, r), f.maximum(r, 0.5)
    # Lambert's continued fraction 1 / (1 + r² / (3 + r² / (5 + ...))). Below 0.5, this depth is exact in float64.
    numerator, denominator = fill(1.0), fill(15.0)
    for odd in range(13, 0, -2):
        numerator, denominator = denominator, denominator * odd + near * near * numerator
    return f.where(r - 0.5, f.tanh(far) * f.reciprocal(far), numerator * f.reciprocal(denominator))


def _one(r: Value) -> Value:
    return fill(1.0, *r.shape)


RATIOS: dict[Activation, f.Function] = {
    ACTIVATIONS["silu"]: f.sigmoid,
    ACTIVATIONS["relu"]: _one,
    ACTIVATIONS["leakyrelu"]: _one,
    ACTIVATIONS["gelu"]: lambda r: (1 + f.erf(r * math.sqrt(0.5))) * 0.5,
    ACTIVATIONS["tanh"]: _tanh_ratio,
    ACTIVATIONS["softsign"]: lambda r: f.reciprocal(1 + r),
}


def refuse_jump(blocks: Sequence[Value], name: str) -> None:
    """In a force field, refuse an activation that gives even the shortest of these copies the length ``φ(0)``."""
    if name in _SLOPES_AT_ZERO:
        refuse_kink(blocks, f"gives a copy the length {name}(|v|), which is not 0 at zero", "Use silu or tanh.")


def ratio(name: str, r: Value) -> Value:
    """``φ(r) / r`` for ``r ≥ 0``, and ``φ′(0)`` at 0, so that a vanishing copy still passes gradients."""
    activation = ACTIVATIONS[name]
    if activation in RATIOS:
        return RATIOS[activation](r)
    safe = f.maximum(r, _SHORTEST)
    return f.where(r - _SHORTEST, activation(safe) * f.reciprocal(safe), _SLOPES_AT_ZERO[name])
