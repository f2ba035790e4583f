"""SevenNet's modules that move or make per-edge data. The rest only wrap e3nn's layers, which are converted too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from equifuse.hosts import Adapter, Equation, adapts, attempt, is_a, plain, species_of
from equifuse.o3.features import Features, Layout
from equifuse.o3.radial import bessel, polynomial, radial_network, xplor
from equifuse.o3.species import species_linear
from equifuse.tracing.indices import EdgeIndex, Edges, Species
from equifuse.tracing.scalars import ScalarLayout, Scalars
from equifuse.tracing.tracer import parameter, trace

_POLYNOMIAL, _XPLOR = "sevenn.nn.PolynomialCutoff", "sevenn.nn.XPLORCutoff"


def embedding(module: Any, vectors: Features) -> tuple[Scalars, Scalars, Features]:
    """An ``EdgeEmbedding``: the lengths, their basis times their cutoff, and the harmonics."""
    basis = plain(module, "basis_function", "sevenn.nn.BesselBasis")
    cutoff = plain(module, "cutoff_function", _POLYNOMIAL, _XPLOR)
    r = vectors.norms()
    if is_a(cutoff, _POLYNOMIAL):
        envelope = polynomial(r / cutoff.cutoff_length, cutoff.p)
    else:
        envelope = xplor(r, cutoff.r_on, cutoff.r_cut)
    harmonics = trace(plain(module, "spherical", "sevenn.nn.SphericalEncoding").sph, vectors)
    return r, bessel(r, parameter(basis, "coeffs")) * (envelope * basis.prefactor), harmonics


def convolution(module: Any, x: Features, harmonics: Features, radial: Scalars, edges: Edges) -> Features:
    """An ``IrrepsConvolution``. Messages go from an edge's second node to its first."""
    weights = radial_network(plain(module, "weight_nn", "e3nn.nn.FullyConnectedNet"), radial)
    messages = trace(module.convolution, edges[1].gather(x), harmonics, weights)
    return edges[0].sum(messages) / parameter(module, "denominator", (1,))


@adapts("sevenn.nn.EdgeEmbedding")
class EdgeEmbedding(Adapter):
    def forward(self, data: Any) -> Any:
        if (result := attempt(self, data["edge_vec"])) is None:
            return super().forward(data)
        lengths, data["edge_embedding"], data["edge_attr"] = result
        data["edge_length"] = lengths.squeeze(-1)
        return data

    def equation(self) -> Equation:
        return Equation(lambda vectors: embedding(self, vectors), {"edge_vec": Layout(self.spherical.irreps_in)})

    def example(self, random: Callable[..., Tensor]) -> tuple[Any, ...]:
        return ({"edge_vec": 2 * random(16, 3)},)


@adapts("sevenn.nn.IrrepsConvolution")
class IrrepsConvolution(Adapter):
    ranks = (1, 1, 1, 0)

    def forward(self, data: Any) -> Any:
        if (y := attempt(self, *[data[key] for key in self._keys()])) is None:
            return super().forward(data)
        data[self.key_x] = y
        return data

    def _keys(self) -> list[str]:
        return [self.key_x, self.key_filter, self.key_weight_input, self.key_edge_idx]

    def equation(self) -> Equation:
        if self.is_parallel:
            raise ValueError("it is set up for LAMMPS' ghost atoms")
        layouts = {
            "x": Layout(self.convolution.irreps_in1),
            "filter": Layout(self.convolution.irreps_in2, rows="edges"),
            "weight_input": ScalarLayout(self.weight_nn.hs[0], rows="edges"),
            "edge_index": EdgeIndex(),
        }
        return Equation(lambda *inputs: convolution(self, *inputs), layouts)

    def example(self, random: Callable[..., Tensor]) -> tuple[Any, ...]:
        return (dict(zip(self._keys(), super().example(random), strict=True)),)


@adapts("sevenn.nn.SelfConnectionIntro")
class SelfConnectionIntro(Adapter):
    """A product with the one-hot species, at the cost of one species."""

    ranks = (1, 0)

    def forward(self, data: Any) -> Any:
        species = species_of(data[self.key_operand])
        fits = species is not None and data[self.key_operand].shape[1] == self.irreps_in2.dim
        if not fits or (y := attempt(self, data[self.key_x], species)) is None:
            return super().forward(data)
        data["self_cont_tmp"] = y
        return data

    def equation(self) -> Equation:
        product = plain(self, "fc_tensor_product", "e3nn.o3.FullyConnectedTensorProduct")
        layouts = {"x": Layout(product.irreps_in1), "species": Species(product.irreps_in2.dim)}
        return Equation(lambda x, species: species_linear(product, x, species), layouts)

    def example(self, random: Callable[..., Tensor]) -> tuple[Any, ...]:
        x, species = super().example(random)
        return ({self.key_x: x, self.key_operand: torch.eye(self.irreps_in2.dim, dtype=x.dtype)[species]},)
