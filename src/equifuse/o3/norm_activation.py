"""e3nn's norm nonlinearity."""

from __future__ import annotations

import math

import torch
from torch import nn

from equifuse.block import Block, freeze_empty
from equifuse.o3.features import Features, Layout
from equifuse.o3.irreps import EVEN, Irreps, IrrepsLike, as_irreps
from equifuse.o3.length_ratios import RATIOS, refuse_jump
from equifuse.o3.products.layers import TensorProduct, scaling_product
from equifuse.program import functions as f
from equifuse.program.activations import Activation
from equifuse.program.value import shared
from equifuse.program.view import View
from equifuse.tracing.activations import ActivationLike, as_module, traced
from equifuse.tracing.kinks import refuse_kink
from equifuse.tracing.options import check_flag
from equifuse.tracing.scalars import ScalarLayout, Scalars
from equifuse.tracing.tracer import parameter, trace


def norm_factors(
    squares: Scalars, activation: Activation, normalize: bool, epsilon: float | None, bias: View | None
) -> Scalars:
    """``φ(r + bias) [/ r]`` with ``r = max(|v|, epsilon)``, from ``|v|²``. The layer is ``x.scale_copies`` of this."""
    r = f.root(squares.value if epsilon is None else f.maximum(squares.value, epsilon**2))
    if normalize and bias is None and activation in RATIOS:
        return Scalars(RATIOS[activation](r))
    length = activation(r if bias is None else r + shared(bias))
    return Scalars(length * f.inverse(r) if normalize else length)


class NormActivation(Block):
    """``y = φ(r + b) v / r`` on every copy ``v``, with ``r = max(|v|, epsilon)``, as e3nn's ``nn.NormActivation``.

    Args:
        scalar_nonlinearity: ``φ``, as a name, a function or a module. Unless ``φ(0) = 0``, rounding noise in a
            vanishing copy is blown up to length ``φ(0)``.
        normalize: if false, ``y = φ(|v| + b) v``.
        epsilon: 1e-8 by default. Only with ``normalize``.
        bias: learn ``b``, one per copy, from 0.
    """

    def __init__(
        self,
        irreps_in: IrrepsLike,
        scalar_nonlinearity: ActivationLike,
        normalize: bool = True,
        epsilon: float | None = None,
        bias: bool = False,
    ) -> None:
        super().__init__(features=Layout(irreps_in))
        if epsilon is not None and not normalize:
            raise ValueError("epsilon bounds the norm that normalize divides by. Leave it out with normalize=False.")
        if epsilon is not None and not 0 < epsilon < math.inf:
            raise ValueError(f"epsilon must be positive and finite, but got {epsilon}.")
        self.irreps_in = self.irreps_out = as_irreps(irreps_in)
        self.normalize, self.bias = check_flag("normalize", normalize), check_flag("bias", bias)
        self.epsilon = 1e-8 if normalize and epsilon is None else epsilon
        self.norm = SquaredNorms(self.irreps_in)
        self.scalar_nonlinearity = as_module(scalar_nonlinearity)
        if bias:
            self.biases = nn.Parameter(torch.zeros(self.irreps_in.num_irreps))
        self.scalar_multiplier = scaling_product(Irreps([(self.irreps_in.num_irreps, EVEN)]), self.irreps_in)
        freeze_empty(self)

    def reset_parameters(self) -> None:
        if self.bias:
            nn.init.zeros_(self.biases)

    def trace(self, features: Features) -> Features:
        copies = self.irreps_in.num_irreps
        squares = trace(self.norm, features, like=ScalarLayout(copies))
        bias = parameter(self, "biases", (copies,)) if self.bias else None
        activation = traced(self.scalar_nonlinearity)
        if self.normalize:
            refuse_jump(features.blocks, activation.name)
        if self.normalize and self.bias:
            refuse_kink(features.blocks, "adds a bias to each copy's length", "Pass bias=False.")
        factors = norm_factors(squares, activation, self.normalize, self.epsilon, bias)
        return trace(self.scalar_multiplier, factors, features, like=features.layout).regroup(self.irreps_out)


class SquaredNorms(Block):
    """``|v|²`` of every copy, as the tensor product whose buffers e3nn's checkpoints hold."""

    def __init__(self, irreps: Irreps) -> None:
        super().__init__(x=Layout(irreps))
        paths = [(i, i, i, "uuu", False, ir.dim) for i, (_, ir) in enumerate(irreps)]
        self.tp = TensorProduct(irreps, irreps, [(mul, EVEN) for mul, _ in irreps], paths)

    def trace(self, x: Features) -> Scalars:
        return trace(self.tp, x, x, like=Layout([(x.irreps.num_irreps, EVEN)])).scalars()
