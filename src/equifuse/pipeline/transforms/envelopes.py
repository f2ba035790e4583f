"""The built-in transforms that give each edge one factor from its length, and that apply such factors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from equifuse import o3
from equifuse.block import Block
from equifuse.o3 import Features, Irreps, Layout
from equifuse.pipeline.options import Positive, choice, model
from equifuse.pipeline.specs import Spec, describe, global_irreps, has_global_irreps, layouts_of, width_of
from equifuse.pipeline.transforms import sizes
from equifuse.pipeline.transforms.factory import Blueprint, Options, holding
from equifuse.pipeline.transforms.ports import by_index, expect, graph_stage, same_rows
from equifuse.tracing import features as tracing
from equifuse.tracing.indices import RowSpecies, Species
from equifuse.tracing.scalars import ScalarLayout, Scalars
from equifuse.tracing.tracer import parameter, trace

CUTOFFS = {"cosine": o3.CosineCutoff, "polynomial": o3.PolynomialCutoff}
_ONE = Irreps("1x0e")


@graph_stage(
    model(shape=(choice("shape", [*CUTOFFS, "gaussian"]), "cosine"), cutoff=(Positive, None), sigma=(Positive, None))
)
def envelope(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """A function of each vector's length that falls from 1 to 0."""
    expect(inputs, ["vectors (1x1o)"])
    shape = options["shape"]
    own, other = ("sigma", "cutoff") if shape == "gaussian" else ("cutoff", "sigma")
    if options[own] is None or options[other] is not None:
        raise ValueError(f"A {shape} envelope takes the option {own}, and no {other}.")
    function = Gaussian if shape == "gaussian" else CUTOFFS[shape]
    return Blueprint(lambda: OfLength(function(options[own])), holding(inputs[0], _ONE), sizes.termwise(_ONE))


@graph_stage(model(radius=(Positive, ...), rate=(Positive, 1.0)))
def pair_envelope(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """A learned decay with the length, for each pair of species."""
    expect(inputs, ["vectors (1x1o)", "species", "edge_index"])
    same_rows(inputs[::2])
    species = inputs[1].width
    build = by_index(partial(PairEnvelope, species, **options), inputs)
    return Blueprint(build, holding(inputs[0], _ONE), sizes.termwise(_ONE, 5 * species**2))


@graph_stage(model())
def scale(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """Features or orbital blocks times one invariant, or features times one for each copy."""
    expect(inputs, ["features or blocks", "invariants (0e)"])
    same_rows(inputs)
    scaled, factors = inputs[0], inputs[1].dim
    copies = global_irreps(scaled).num_irreps if has_global_irreps(scaled) else 1
    if factors not in (1, copies):
        wanted = f"1 factor, or {copies} for its copies" if copies > 1 else "1 factor"
        raise ValueError(f"{describe(scaled)} takes {wanted}, but got {factors}.")
    (layout,) = layouts_of(scaled) or ()
    size = sizes.Size(layers=1, paths=len(layout.argument.blocks or ()), components=width_of(scaled))
    return Blueprint(partial(Scale, layout, factors), scaled, size)


class Gaussian(Block):
    """``y = exp(−r² / 2σ²)``."""

    def __init__(self, sigma: float) -> None:
        super().__init__(r=ScalarLayout(1))
        self.sigma = sigma

    def trace(self, r: Scalars) -> Scalars:
        return (r * r * (-0.5 / self.sigma**2)).apply("exp")


class OfLength(Block):
    """``y = function(|vector|)``."""

    def __init__(self, function: nn.Module) -> None:
        super().__init__(vectors=Layout("1x1o"))
        self.function = function

    def trace(self, vectors: Features) -> Scalars:
        return trace(self.function, vectors.norms())


class PairEnvelope(Block):
    """``y = A (1 + r)^ν exp(−b r) sigmoid((r₀ − r) / τ)``, with five numbers for each pair of species.

    ``weight[source, target]`` holds ``log A``, ``log b``, ``ν``, ``r₀`` and ``log τ``. An edge takes the mean of its
    own entry and its reverse's, so that a Hermitian matrix stays Hermitian when it is scaled.
    """

    def __init__(self, species: int, radius: float, rate: float) -> None:
        super().__init__(vectors=Layout("1x1o"), pair=Species(species**2))
        self.start = (0.0, math.log(rate), 0.0, radius, math.log(radius / 10))
        self.weight = nn.Parameter(torch.empty(species, species, 5))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        with torch.no_grad():
            self.weight.copy_(self.weight.new_tensor(self.start))

    @property
    def symmetric(self) -> Tensor:
        return (self.weight + self.weight.transpose(0, 1)).flatten(0, 1) / 2

    def trace(self, vectors: Features, pair: RowSpecies) -> Scalars:
        numbers, r = Scalars.of(pair.choose(parameter(self, "symmetric", (pair.count, 5)))), vectors.norms()
        log_amplitude, log_rate, power, radius, log_softness = numbers.split([1] * 5)
        decay = (log_amplitude + power * (1 + r).apply("log") - log_rate.apply("exp") * r).apply("exp")
        return decay * ((radius - r) * (-log_softness).apply("exp")).apply("sigmoid")


class Scale(Block):
    """``y = x ⊙ factors``."""

    def __init__(self, layout: tracing.Layout, factors: int) -> None:
        super().__init__(x=layout, factors=ScalarLayout(factors))

    def trace(self, x: Any, factors: Scalars) -> Any:
        return x.map_blocks(lambda block: block * factors.value) if len(factors) == 1 else x * factors
