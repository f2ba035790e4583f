"""The nonlinear steps of ``E3MLP``'s variants. ``f``, ``g`` and ``φ`` are activations, given by name."""

from __future__ import annotations

import torch
from torch import nn

from equifuse.block import Block, freeze_empty
from equifuse.o3.features import Features, Layout
from equifuse.o3.gate import Gate
from equifuse.o3.irreps import EVEN, ODD, Irrep, Irreps, distinct, selected
from equifuse.o3.length_ratios import ratio, refuse_jump
from equifuse.o3.linear import Linear
from equifuse.o3.products.layers import FullyConnectedTensorProduct
from equifuse.program import functions
from equifuse.tracing.activations import NAMED
from equifuse.tracing.dense import mlp
from equifuse.tracing.kinks import refuse_kink
from equifuse.tracing.scalars import ScalarLayout, Scalars
from equifuse.tracing.tracer import parameter, trace


def _is_scalar(ir: Irrep) -> bool:
    return ir.l == 0


def _is_tensor(ir: Irrep) -> bool:
    return ir.l > 0


def _radial(z: Features, phi: str) -> Features:
    refuse_jump(z.blocks, phi)
    # The norm scales its own copy, so the result has no kink and keeps its exact slope.
    return z.scale_copies(Scalars(ratio(phi, functions.root(z.dot(z).value))))


def _activate_scalars(z: Features, f: str) -> Features:
    return z.on("0e", lambda even: even.apply(f)).on("0o", lambda odd: odd.apply("tanh"))


class _OneInput(Block):
    """A block of one input, which keeps its layout unless ``irreps_out`` is given."""

    def __init__(self, irreps_in: Irreps, irreps_out: Irreps | None = None) -> None:
        super().__init__(x=Layout(irreps_in))
        self.irreps_in, self.irreps_out = irreps_in, irreps_in if irreps_out is None else irreps_out


class Radial(_OneInput):
    """``R(v) = φ(|v|) v / |v|`` on every copy, scalars included."""

    def __init__(self, irreps: Irreps, phi: str) -> None:
        super().__init__(irreps)
        self.phi = phi

    def trace(self, x: Features) -> Features:
        return _radial(x, self.phi)


class GateMagnitudes(_OneInput):
    """``f`` on ``0e``, tanh on ``0o``, and ``R`` on the rest."""

    def __init__(self, irreps: Irreps, f: str, phi: str) -> None:
        super().__init__(irreps)
        self.f, self.phi = f, phi

    def trace(self, x: Features) -> Features:
        return _activate_scalars(x, self.f).on(_is_tensor, lambda rest: _radial(rest, self.phi))


class GateByScalars(_OneInput):
    """``f`` on ``0e``; every other copy times ``g(mlp(0e values))``."""

    def __init__(self, irreps: Irreps, f: str, g: str, hidden: int) -> None:
        super().__init__(irreps)
        self.f, self.g, self.gates = f, g, irreps.num_irreps - irreps.count(EVEN)
        self.mlp = mlp(irreps.count(EVEN), hidden, self.gates, NAMED[f]())
        freeze_empty(self)

    def trace(self, x: Features) -> Features:
        gates = trace(self.mlp, x.scalars(), like=ScalarLayout(self.gates)).apply(self.g)
        gated = x.on(lambda ir: ir != EVEN, lambda rest: rest * gates)
        return gated.on("0e", lambda even: even.apply(self.f))


class FiLM(_OneInput):
    """``0e → f(γz + b)``, ``0o → tanh((γ + b) z)``, others ``→ γ ⊙ z``; ``(a, b) = mlp(ι(z))``, ``γ = 2 sigmoid(a)``.

    ``mlp`` gives ``a`` for every copy, then ``b`` for the ``0e`` copies, then ``b`` for the ``0o`` ones.
    """

    def __init__(self, irreps: Irreps, f: str, hidden: int, invariants: str) -> None:
        super().__init__(irreps)
        self.f, self.invariants = f, invariants
        self.sizes = irreps.num_irreps, irreps.count(EVEN), irreps.count(ODD)
        self.mlp = mlp(irreps.num_irreps, hidden, sum(self.sizes), NAMED[f]())
        freeze_empty(self)

    def trace(self, x: Features) -> Features:
        modulation = trace(self.mlp, x.invariants(self.invariants), like=ScalarLayout(sum(self.sizes)))
        a, b_even, b_odd = modulation.split(self.sizes)
        y = x.scale_copies(2 * a.apply("sigmoid")).add_bias(b_even)
        y = y.on("0o", lambda odd: odd + x.select("0o") * b_odd)
        return _activate_scalars(y, self.f)


class GateInto(_OneInput):
    """A :class:`Gate` with one extra ``0e`` input per copy of ``l > 0``, and its output in the order of ``irreps``."""

    def __init__(self, irreps: Irreps, f: str, g: str) -> None:
        scalars, gated = selected(irreps, _is_scalar), selected(irreps, _is_tensor)
        activations = [f if ir == EVEN else "tanh" for _, ir in scalars]
        gate = Gate(scalars, activations, [(gated.num_irreps, EVEN)], [g], gated)
        super().__init__(gate.irreps_in, irreps)
        self.gate = gate

    def trace(self, x: Features) -> Features:
        parts = [selected(self.irreps_out, kind) for kind in (_is_scalar, _is_tensor)]
        y = trace(self.gate, x, like=Layout(parts[0] + parts[1]))
        scalars, gated = (iter(part.terms) for part in y.split(*parts))
        return Features.from_terms([next(gated if ir.l else scalars) for _, ir in self.irreps_out])


class Residual(_OneInput):
    """``u + scale ⊙ branch(u)``, where ``u`` is ``x``, or ``skip(x)`` if the layout changes."""

    def __init__(self, irreps_in: Irreps, irreps_out: Irreps, branch: nn.Module, initial_scale: float) -> None:
        super().__init__(irreps_in, irreps_out)
        self.initial_scale = initial_scale
        self.skip = None if irreps_in == irreps_out else Linear(irreps_in, irreps_out)
        self.branch = branch
        self.scale = nn.Parameter(torch.full((irreps_out.num_irreps,), initial_scale))
        freeze_empty(self)

    def reset_parameters(self) -> None:
        nn.init.constant_(self.scale, self.initial_scale)

    def trace(self, x: Features) -> Features:
        u = x if self.skip is None else trace(self.skip, x, like=Layout(self.irreps_out))
        return u + trace(self.branch, u, like=u.layout) * parameter(self, "scale", (self.irreps_out.num_irreps,))


class CopyNorm(_OneInput):
    """``weight ⊙ v / max(|v|, 1e-8)`` on every copy ``v``, scalars included."""

    def __init__(self, irreps: Irreps) -> None:
        super().__init__(irreps)
        self.weight = nn.Parameter(torch.ones(irreps.num_irreps))
        freeze_empty(self)

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def trace(self, x: Features) -> Features:
        refuse_kink(x.blocks, "divides each copy by its own norm", "Pass pre_norm=True.")
        lengths = Scalars(functions.maximum(functions.root(x.dot(x).value), 1e-8))
        return x * (Scalars.of(parameter(self, "weight", (len(lengths),))) / lengths)


def products_of(irreps: Irreps) -> Irreps:
    """One copy of each irrep that a product of two of these can give."""
    return Irreps(sorted({ir for a in distinct(irreps) for b in distinct(irreps) for ir in a * b}))


class FullProduct(_OneInput):
    """``TP(W₁x, W₂x)``, fully connected, into one copy of each irrep that it can give."""

    def __init__(self, irreps: Irreps) -> None:
        super().__init__(irreps, products_of(irreps))
        self.left, self.right = Linear(irreps, irreps), Linear(irreps, irreps)
        self.product = FullyConnectedTensorProduct(irreps, irreps, self.irreps_out)

    def trace(self, x: Features) -> Features:
        left, right = (trace(side, x, like=x.layout) for side in (self.left, self.right))
        return trace(self.product, left, right, like=Layout(self.irreps_out))
