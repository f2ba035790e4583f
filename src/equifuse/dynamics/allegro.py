"""Allegro as one equation."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from equifuse.dynamics.affine import embedding
from equifuse.dynamics.nequip import Dense, Framework
from equifuse.dynamics.potential import Graph
from equifuse.dynamics.reading import expect, read_harmonics
from equifuse.dynamics.tables import Group
from equifuse.hosts.allegro import contracted
from equifuse.o3.features import Features
from equifuse.program.value import Value
from equifuse.tracing.indices import stored
from equifuse.tracing.scalars import Scalars

_EMBEDS = ["radial_chemical_embed", "scalar_embed_mlp"]


class Allegro(Framework):
    """Each layer multiplies an edge's tensors by a weighted sum of its receiver's harmonics, and reads the invariants.

    The radial groups are an edge's first invariants, the weights of the first sum, and those of its first tensors.
    """

    def __init__(self, model: Any, head: str | None) -> None:
        super().__init__(model, head, [*_EMBEDS, "tensor_embed", "allegro", "edge_readout", "edge_eng_sum"])
        model = self.model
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
            if y.shape[1] == self.width:
                return y
            return torch.cat([y[:, : self.width], by_irrep(layers._env_weighter, y[:, self.width :])], dim=1)

        identity = torch.eye(embed.env_embed_linear.dims[0], dtype=torch.float64)
        first = with_weights(layers.first_layer_env_embed_projection(identity))
        groups = [
            Group(first[:, : self.width], (self.width,)),
            Group(first[:, self.width :], self.sizes),
            Group(by_irrep(embed._edge_weighter, embed.env_embed_linear(identity)), self.sizes),
        ]
        self.set_radial(_EMBEDS, lambda hidden: [hidden] * len(groups), groups, by_pair=True)
        self.products = nn.ModuleList(
            expect(layers, f"tps.{i}", "allegro.nn.Contracter") for i in range(len(layers.tps))
        )
        self.latents = nn.ModuleList(Dense(layers, f"latents.{i}", with_weights) for i in range(len(layers.tps)))
        self.readout = Dense(expect(model, "edge_readout", "nequip.nn.ScalarMLP"), "mlp_module")
        self.inner_norms = embedding(self.norms(layers.avg_num_neighbors_norm))
        self.outer_norms = embedding(self.norms(reduce.norm_module) * 0.5**0.5)

    def learnt(self, graph: Graph) -> Scalars:
        def weighted(weights: Any) -> Features:
            blocks: list[Value] = [y * w for y, w in zip(graph.harmonics.blocks, weights, strict=True)]
            return Features.from_terms([(ir, y) for (_, ir), y in zip(graph.harmonics.irreps, blocks, strict=True)])

        invariants, weights, tensors = [stored(Scalars(*graph.radial[0]))], graph.radial[1], weighted(graph.radial[2])
        latent: Any
        for product, latent in zip(self.products, self.latents, strict=True):
            environment = graph.receivers.sum(weighted(weights)) * self.inner_norms.of(None, graph.species).scalars()
            tensors = contracted(product, tensors, graph.receivers.gather(environment))
            # Stored, so that the dense layers are a program of their own, and are not repeated by later ones.
            y = stored(latent.of(Scalars.concat([*invariants, stored(Scalars(tensors.blocks[0]))])))
            invariants.append(y[: self.width])
            if len(y) > self.width:
                weights = tuple(part.value for part in y[self.width :].split(self.sizes))
        energy = graph.receivers.sum(self.readout.of(Scalars.concat(invariants)))
        return energy * self.outer_norms.of(None, graph.species).scalars()
