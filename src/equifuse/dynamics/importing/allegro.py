"""Allegro as a potential."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from equifuse.dynamics.importing.framework import Dense, Framework, pair_of
from equifuse.dynamics.importing.reading import Neighbourhood, by_species, expect, read_harmonics
from equifuse.hosts import is_a
from equifuse.hosts.allegro import contracted, scatter_factor
from equifuse.hosts.nequip import basis, norm_of
from equifuse.o3.features import Features
from equifuse.o3.weights import part_of, spans
from equifuse.program.value import Value
from equifuse.tracing.indices import stored
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.tracer import parameter, trace

_SPLINES = "allegro.nn.TwoBodySplineScalarEmbed"
_PARTS = ["radial_chemical_embed", "scalar_embed_mlp", "tensor_embed", "allegro", "edge_readout", "edge_eng_sum"]


class _BesselEmbedding(nn.Module):
    """An embedding of both species, times a linear map of the Bessel basis."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.bessel = expect(module, "bessel_encode", "nequip.nn.BesselEdgeLengthEncoding")
        types = expect(module, "type_embed", "allegro.nn.ProductTypeEmbedding")
        self.centres, self.neighbours = by_species(types.center_embed.weight), by_species(types.neighbor_embed.weight)
        self.linear = Dense(types, "basis_linear")

    def of(self, around: Neighbourhood) -> Scalars:
        types = Scalars.concat([around.at_ends(self.centres)[1], around.at_ends(self.neighbours)[0]])
        return types * self.linear.of(basis(self.bessel, around.basis)[0])


class _SplineEmbedding(nn.Module):
    """Bumps along the length, which each pair of species mixes with weights of its own."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.spline = expect(module, "spline", "allegro.nn.PerClassSpline")

    def of(self, around: Neighbourhood) -> Scalars:
        spline = self.spline
        lower, upper = parameter(spline, "lower"), parameter(spline, "upper")
        angles = (around.basis.clamp(lower, upper) - lower) * spline._const
        shape = spline.num_classes, spline.num_channels, spline.num_splines
        weights = pair_of(around.species, around.edges).choose(parameter(spline, "class_embed.weight").reshape(*shape))
        return ((1 - angles.apply("cos")) ** 2 * 0.25) @ weights.T


class Allegro(Framework):
    """Each layer multiplies an edge's tensors by a weighted sum of its centre's harmonics, and reads the invariants."""

    def __init__(self, model: Any, head: str | None) -> None:
        super().__init__(model, head, _PARTS)
        model = self.sequence
        embed = expect(model, "tensor_embed", "allegro.nn.TwoBodySphericalHarmonicTensorEmbed")
        layers = expect(model, "allegro", "allegro.nn.Allegro_Module")
        reduce = expect(model, "edge_eng_sum", "allegro.nn.EdgewiseReduce")
        self.harmonics = read_harmonics(embed, "sh")
        irreps, self.width = embed.sh.irreps_out, layers.num_scalar_features
        self.sizes = (layers.num_tensor_features,) * len(irreps)

        def by_irrep(weighter: Any, weights: Tensor) -> Tensor:
            """The factor of each copy of each harmonic, irrep after irrep."""
            factors = weighter(weights.new_ones(len(weights), irreps.dim), weights)
            return torch.cat([factors[:, :, columns.start] for columns in irreps.slices()], dim=1)

        def with_weights(y: Tensor) -> Tensor:
            """A layer's invariants, then the weights of the next sum over neighbours if there is one."""
            if y.shape[1] == self.width:
                return y
            return torch.cat([y[:, : self.width], by_irrep(layers._env_weighter, y[:, self.width :])], dim=1)

        pairs = expect(model, "radial_chemical_embed", _SPLINES, "nequip.nn.SequentialGraphNetwork")
        self.pairs = _SplineEmbedding(pairs) if is_a(pairs, _SPLINES) else _BesselEmbedding(pairs)
        self.hidden = Dense(expect(model, "scalar_embed_mlp", "nequip.nn.ScalarMLP"), "mlp_module")
        self.first = Dense(layers, "first_layer_env_embed_projection", with_weights)
        self.tensors = Dense(embed, "env_embed_linear", lambda y: by_irrep(embed._edge_weighter, y))
        depth = range(len(layers.tps))
        self.products = nn.ModuleList(expect(layers, f"tps.{i}", "allegro.nn.Contracter") for i in depth)
        self.latents = nn.ModuleList(Dense(layers, f"latents.{i}", with_weights) for i in depth)
        self.readout = Dense(expect(model, "edge_readout", "nequip.nn.ScalarMLP"), "mlp_module")
        self.inner_norms = by_species(self.norms(norm_of(layers)))
        if hasattr(reduce, "norm_module"):
            self.outer_norms = by_species(self.norms(reduce.norm_module, 0.5**0.5))
        else:  # Up to Allegro 0.7.
            self.outer_norms = by_species(self.norms(None, reduce._factor))

    def learnt(self, around: Neighbourhood) -> Scalars:
        centre = around.edges.target

        def weighted(weights: Sequence[Value]) -> Features:
            return Features.from_terms(
                [(ir, y * w) for (ir, y), w in zip(around.harmonics.terms, weights, strict=True)]
            )

        hidden = stored(self.hidden.of(self.pairs.of(around)))
        first, *weights = _parts(self.first.of(hidden), (self.width, *self.sizes))
        invariants, tensors = [stored(Scalars(first))], weighted(_parts(self.tensors.of(hidden), self.sizes))
        latent: Any
        for product, latent in zip(self.products, self.latents, strict=True):
            environment = centre.sum(weighted(weights)) * trace(self.inner_norms, around.species)
            tensors = contracted(product, tensors, centre.gather(environment * scatter_factor(product)))
            # Stored, so that the dense layers are a program of their own, and are not repeated by later ones.
            y = stored(latent.of(Scalars.concat([*invariants, stored(Scalars(tensors.blocks[0]))])))
            invariants.append(y[: self.width])
            if len(y) > self.width:
                weights = [part.value for part in y[self.width :].split(self.sizes)]
        return centre.sum(self.readout.of(Scalars.concat(invariants))) * trace(self.outer_norms, around.species)


def _parts(x: Scalars, sizes: Sequence[int]) -> list[Value]:
    """Consecutive runs of a dense layer's results, each of which can be computed alone."""
    return [part_of(x.value, span) for span in spans([(size,) for size in sizes])]
