"""Allegro's layers. Its tensors are ``(rows, channels, components)``, with all irreps' components side by side."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from equifuse.hosts import Adapter, Equation, adapts, attempt, plain, run
from equifuse.hosts.buffers import read, unchanged
from equifuse.hosts.nequip import layers_of, neighbour_factors, norm_of, with_types
from equifuse.o3.features import Features, Layout
from equifuse.o3.irreps import Irreps, as_irreps
from equifuse.o3.products.paths import Instruction, tensor_product
from equifuse.o3.radial import radial_network
from equifuse.o3.weights import RowWeights, part_of
from equifuse.program import value as v
from equifuse.program.program import Argument
from equifuse.program.value import Value
from equifuse.tracing import features as tracing
from equifuse.tracing.indices import EdgeIndex, Edges, Index, Pointer, Species
from equifuse.tracing.rules import hook_tables
from equifuse.tracing.scalars import ScalarLayout, Scalars
from equifuse.tracing.tracer import parameter, trace

_CONTRACTER, _WEIGHTER = "allegro.nn.Contracter", "allegro.nn.MakeWeightedChannels"


@dataclass(frozen=True)
class StridedLayout(tracing.Layout):
    """``(..., channels, components)``, for ``irreps`` that each have that many copies."""

    irreps: Irreps

    @property
    def shape(self) -> tuple[int, int]:
        return self.irreps[0].mul, sum(ir.dim for _, ir in self.irreps)

    @property
    def argument(self) -> Argument:
        return Argument(self.shape, (self.shape,))

    def read(self, position: int) -> Features:
        (whole,), single = self.argument.read(position), _with_copies(self.irreps, 1)
        return Features(self.irreps, tuple(v.components(whole, range(single.dim)[part]) for part in single.slices()))

    def accept(self, features: Any) -> Features | None:
        return Layout(self.irreps).accept(features)


@dataclass(frozen=True, eq=False)
class Strided(tracing.Features):
    """Features on their way into a tensor of :class:`StridedLayout`."""

    features: Features

    @property
    def layout(self) -> StridedLayout:
        return StridedLayout(self.features.irreps)

    @property
    def values(self) -> tuple[Value]:
        return (v.stack(self.features.blocks),)


def _with_copies(irreps: Any, copies: int) -> Irreps:
    return Irreps([(copies, ir) for _, ir in as_irreps(irreps)])


def _columns(x: Scalars, start: int, stop: int | None = None, step: int = 1) -> Scalars:
    return Scalars(part_of(x.value, slice(start, stop, step)))


def weighted(weighter: Any, harmonics: Features, weights: Scalars) -> Features:
    """A ``MakeWeightedChannels``: each harmonic times a weight for each channel."""
    step = len(harmonics.irreps) if weighter.weight_individual_irreps else 1
    parts = []
    for i, (ir, y) in enumerate(harmonics.terms):
        channels = Features.of(_columns(weights, i % step, None, step))
        parts.append(channels.couple(Features.from_terms([(ir, y)]), [(weighter.multiplicity_out, ir)]))
    return Features.concat(parts) * weighter.alpha


def contracted(module: Any, x: Features, y: Features) -> Features:
    """A ``Contracter`` of features on the same rows. It is a tensor product of ``uuu`` paths."""
    first, second, out = (as_irreps(irreps) for irreps in (module.irreps_in1, module.irreps_in2, module.irreps_out))
    everything = product(range(len(out)), range(len(first)), range(len(second)))
    paths = module.instructions or [(i, j, k) for k, i, j in everything if out[k].ir in first[i].ir * second[j].ir]
    instructions = [
        Instruction(
            i, j, k, "uuu", True, math.sqrt(out[k].ir.dim) if module.irrep_normalization else 1.0, (module.mul,)
        )
        for i, j, k in paths
    ]
    table = parameter(module, "weights").reshape(module.mul if module.path_channel_coupling else 1, len(paths))
    weights = RowWeights(tuple(v.shared(table[:, path]) * v.fill(1, module.mul) for path in range(len(paths))))
    layer = SimpleNamespace(irreps_out=_with_copies(out, module.mul), instructions=instructions)
    return tensor_product(layer, x, y, weights, [1.0] * len(paths))


def scatter_factor(module: Any) -> float:
    """Up to Allegro 0.7, a ``Contracter`` also sums its second input over the neighbours, with this factor."""
    return getattr(module, "scatter_factor", None) or 1.0


def layers(
    module: Any, harmonics: Features, tensors: Features, embedding: Scalars, factors: Scalars, edges: Edges
) -> tuple[Scalars, Strided]:
    """An ``Allegro_Module``: the invariants of all its layers, and the last sum over neighbours, times ``factors``."""
    weighter, width = plain(module, "_env_weighter", _WEIGHTER), module.num_scalar_features
    latents = trace(module.first_layer_env_embed_projection, embedding)
    invariants = [_columns(latents, 0, width)]
    for i in range(len(module.tps)):
        contracter = plain(module, f"tps.{i}", _CONTRACTER)
        environment = edges[0].sum(weighted(weighter, harmonics, _columns(latents, width)))
        environment *= factors * scatter_factor(contracter)
        tensors = contracted(contracter, tensors, edges[0].gather(environment))
        inputs = Scalars.concat([*invariants, Scalars(tensors.blocks[0])])
        latents = radial_network(layers_of(module, f"latents.{i}"), inputs)
        invariants.append(_columns(latents, 0, width))
    return Scalars.concat(invariants), Strided(environment)


@adapts(_CONTRACTER)
class Contracter(Adapter):
    ranks = (2, 2, 0)

    def forward(self, x1: Tensor, x2: Tensor, idxs: Tensor, *atoms: int) -> Tensor:
        if atoms:  # Up to Allegro 0.7. Such a contracter is only fused as a part of its Allegro_Module.
            return super().forward(x1, x2, idxs, *atoms)
        return run(self, super().forward, x1, x2, idxs)

    def equation(self) -> Equation:
        def equation(x: Features, y: Features, index: Pointer) -> Strided:
            return Strided(contracted(self, x, index.gather(y)))

        layouts = {
            "x1": StridedLayout(_with_copies(self.irreps_in1, self.mul), rows="edges"),
            "x2": StridedLayout(_with_copies(self.irreps_in2, self.mul)),
            "idxs": Index(rows="edges", into="nodes"),
        }
        return Equation(equation, layouts)

    def assumptions(self) -> list[Callable[[], bool]]:
        """A checkpoint brings its own tables. After any change to them, the module is compared with the host anew."""
        return [unchanged(partial(read, self, "w3j", lambda _: object()))]


@adapts("allegro.nn.Allegro_Module")
class AllegroModule(Adapter):
    ranks = (1, 2, 1, 1, 0)

    def forward(self, data: Any) -> Any:
        result = None
        *on_edges, embedding = [data[key] for key in self._keys()]
        if (factors := neighbour_factors(self, data, embedding)) is not None:
            result = attempt(self, *on_edges, embedding, factors, data["edge_index"])
        if result is None:
            return super().forward(data)
        data[self.scalar_out_field], environment = result
        if norm_of(self) is not None:
            data["node_features"] = environment.flatten(1)
        return data

    def _keys(self) -> list[str]:
        return [self.tensor_basis_in_field, self.tensor_features_in_field, self.scalar_in_field]

    def equation(self) -> Equation:
        norm_of(self)  # This refuses a norm that is hooked or of another class.
        harmonics = self.irreps_in[self.tensor_basis_in_field]
        layouts = {
            "harmonics": Layout(harmonics, rows="edges"),
            "tensors": StridedLayout(_with_copies(harmonics, self.num_tensor_features), rows="edges"),
            "embedding": ScalarLayout(self.irreps_in[self.scalar_in_field].dim, rows="edges"),
            "factors": ScalarLayout(1),
            "edge_index": EdgeIndex(),
        }
        return Equation(partial(layers, self), layouts)

    def example(self, random: Callable[..., Tensor]) -> tuple[Any, ...]:
        *on_edges, factors, edge_index = super().example(random)
        data = dict(zip(self._keys(), on_edges, strict=True), edge_index=edge_index)
        return (with_types(data, self, len(factors)),)


@adapts("allegro.nn.TwoBodySphericalHarmonicTensorEmbed")
class TensorEmbed(Adapter):
    ranks = (1, 1)

    def forward(self, data: Any) -> Any:
        # The harmonics are a call of their own, since the vectors are float64 in any model.
        if "edge_vectors" in data and not any(hook_tables(self.sh)):
            harmonics = self.sh(data["edge_vectors"]).to(self._output_dtype)
            if (tensors := attempt(self, harmonics, data[self.scalar_embedding_in_field])) is not None:
                data[self.tensor_basis_out_field], data[self.tensor_embedding_out_field] = harmonics, tensors
                return data
        return super().forward(data)

    def equation(self) -> Equation:
        weighter = plain(self, "_edge_weighter", _WEIGHTER)

        def equation(harmonics: Features, embedding: Scalars) -> Strided:
            return Strided(weighted(weighter, harmonics, trace(self.env_embed_linear, embedding)))

        embedding = ScalarLayout(self.env_embed_linear.dims[0])
        return Equation(equation, {"harmonics": Layout(self.sh.irreps_out), "embedding": embedding})

    def example(self, random: Callable[..., Tensor]) -> tuple[Any, ...]:
        _, embedding = super().example(random)
        return ({"edge_vectors": random(len(embedding), 3), self.scalar_embedding_in_field: embedding},)


@adapts("allegro.nn.ProductTypeEmbedding")
class ProductTypeEmbedding(Adapter):
    ranks = (1, 0, 0)

    def forward(self, data: Any) -> Any:
        if self.edge_type_field not in data:
            data[self.edge_type_field] = data["atom_types"].view(-1)[data["edge_index"]]
        if (y := attempt(self, data[self.in_field], *data[self.edge_type_field])) is None:
            return super().forward(data)
        data[self.out_field] = y
        return data

    def equation(self) -> Equation:
        def equation(basis: Scalars, centres: Any, neighbours: Any) -> Scalars:
            types = Scalars.concat([trace(self.center_embed, centres), trace(self.neighbor_embed, neighbours)])
            return types * trace(self.basis_linear, basis)

        basis, types = ScalarLayout(self.basis_linear.dims[0]), Species(self.num_types)
        return Equation(equation, {"basis": basis, "centres": types, "neighbours": types})

    def example(self, random: Callable[..., Tensor]) -> tuple[Any, ...]:
        basis, *types = super().example(random)
        return ({self.in_field: basis, self.edge_type_field: torch.stack(types)},)
