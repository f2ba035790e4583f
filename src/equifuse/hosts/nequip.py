"""NequIP's interaction, and the networks of invariants and the radial basis that Allegro shares with it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from equifuse.hosts import Adapter, Equation, adapts, attempt, is_a, plain, run
from equifuse.o3.features import Features, Layout
from equifuse.o3.radial import bessel, polynomial_cutoff, radial_network
from equifuse.o3.weights import RowWeightLayout
from equifuse.program.activations import SHIFTED_SOFTPLUS
from equifuse.program.value import mix
from equifuse.tracing.indices import EdgeIndex, Edges, Index, Pointer
from equifuse.tracing.scalars import ScalarLayout, Scalars
from equifuse.tracing.tracer import parameter, trace

NORM = "nequip.nn.AvgNumNeighborsNorm"
_NETWORK, _CUTOFF = "nequip.nn.ScalarMLPFunction", "nequip.nn.PolynomialCutoff"


def layers_of(parent: Any, name: str) -> Sequence[nn.Module]:
    """The layers of a child that is a ``ScalarMLPFunction``."""
    network = plain(parent, name, _NETWORK)
    if isinstance(network.mlp, nn.Sequential):
        return list(plain(network, "mlp", "torch.nn.Sequential"))
    return [network.mlp]


def norm_of(block: Any) -> Any:
    """A block's module that scales by the number of neighbours. NequIP before 0.16 and Allegro before 0.8 have none."""
    return plain(block, "avg_num_neighbors_norm", NORM) if hasattr(block, "avg_num_neighbors_norm") else None


def neighbour_factors(block: Any, data: Any, like: Tensor) -> Tensor | None:
    """Each atom's factor from :func:`norm_of`, or 1. As in the host, ``data`` keeps it for later layers."""
    norm = getattr(block, "avg_num_neighbors_norm", None)
    if "atom_types" not in data or not (norm is None or is_a(norm, NORM)):
        return None
    ones = like.new_ones(data["atom_types"].shape[0], 1)
    if norm is None:
        return ones
    probe = norm.forward({**data, norm.in_field: ones})
    data[norm.norm_key] = probe[norm.norm_key]
    return probe[norm.out_field]


def with_types(data: dict[str, Tensor], block: Any, atoms: int) -> dict[str, Tensor]:
    """An example with the fields from which the host counts its atoms and their factors."""
    norm = norm_of(block)
    types = 1 if norm is None else len(norm.norm_const)
    return data | {"atom_types": torch.arange(atoms) % types, "pos": torch.zeros(atoms, 3)}


def envelope(module: Any, x: Scalars) -> Scalars:
    """The child ``cutoff`` of a module, at lengths over the cutoff."""
    is_scripted = getattr(module.cutoff, "original_name", None) == "PolynomialCutoff"
    return polynomial_cutoff(x, (module.cutoff if is_scripted else plain(module, "cutoff", _CUTOFF)).p)


def basis(module: Any, x: Scalars) -> tuple[Scalars, Scalars]:
    """A ``BesselEdgeLengthEncoding`` of lengths over the cutoff: the basis times the cutoff, and the cutoff."""
    cutoff = envelope(module, x)
    frequencies = Scalars.of(parameter(module, "bessel_weights", (1, module.num_bessels))[0]) * math.pi
    return bessel(x, frequencies) * (cutoff / math.pi), cutoff


def interaction(
    block: Any, x: Features, attributes: Features, factors: Scalars, harmonics: Features, radial: Scalars, edges: Edges
) -> Features:
    """An ``InteractionBlock``. Messages go from an edge's second node to its first."""
    weights = radial_network(layers_of(block, "edge_mlp"), radial)
    factors *= getattr(block, "scatter_norm_factor", None) or 1.0
    sums = trace(block.tp_scatter, trace(block.linear_1, x) * factors, harmonics, weights, edges[0], edges[1])
    y = trace(block.linear_2, sums)
    return y if block.sc is None else y + trace(block.sc, x, attributes)


@adapts("nequip.nn.ScalarLinearLayer")
class ScalarLinearLayer(Adapter):
    def forward(self, input: Tensor) -> Tensor:
        return run(self, super().forward, input)

    def equation(self) -> Equation:
        def equation(x: Scalars) -> Scalars:
            # The factor goes on the input, since the results of a radial network's last layer are many more.
            weight = parameter(self, "weight", (self.in_features, self.out_features))
            y = Scalars(mix(weight, (x * parameter(self, "alpha", ())).value))
            return y if self.bias is None else y + parameter(self, "bias", (self.out_features,))

        return Equation(equation, {"input": ScalarLayout(self.in_features)})


@adapts("nequip.nn.DeepLinearMLP")
class DeepLinearMLP(Adapter):
    def forward(self, input: Tensor) -> Tensor:
        return run(self, super().forward, input)

    def equation(self) -> Equation:
        def equation(x: Scalars) -> Scalars:
            y = (x * parameter(self, "alpha", ())).value
            for i in range(len(self.weights)):
                y = mix(parameter(self, f"weights.{i}"), y)
            return Scalars(y)

        return Equation(equation, {"input": ScalarLayout(len(self.weights[0]))})


@adapts("nequip.nn.ShiftedSoftplus")
class ShiftedSoftplus(Adapter):
    def forward(self, x: Tensor) -> Tensor:
        return run(self, super().forward, x)

    def equation(self) -> Equation:
        return Equation(lambda x: x.apply(SHIFTED_SOFTPLUS), {"x": ScalarLayout()})


@adapts(_NETWORK)
class ScalarMLPFunction(Adapter):
    def forward(self, x: Tensor) -> Tensor:
        return run(self, super().forward, x)

    def equation(self) -> Equation:
        return Equation(lambda x: trace(self.mlp, x), {"x": ScalarLayout(self.dims[0])})


@adapts("nequip.nn.BesselEdgeLengthEncoding")
class BesselEdgeLengthEncoding(Adapter):
    def forward(self, data: Any) -> Any:
        if (result := attempt(self, data[self.norm_length_field])) is None:
            return super().forward(data)
        data[self.edge_invariant_field], data["edge_cutoff"] = [y.to(self._output_dtype) for y in result]
        return data

    def equation(self) -> Equation:
        return Equation(lambda x: basis(self, x), {"normed_edge_lengths": ScalarLayout(1)})

    def example(self, random: Callable[..., Tensor]) -> tuple[Any, ...]:
        return ({self.norm_length_field: random(16, 1).abs()},)


@adapts("nequip.nn.TensorProductScatter")
class TensorProductScatter(Adapter):
    ranks = (1, 1, 1, 0, 0)

    def forward(self, x: Tensor, edge_attr: Tensor, edge_weight: Tensor, edge_dst: Tensor, edge_src: Tensor) -> Tensor:
        return run(self, super().forward, x, edge_attr, edge_weight, edge_dst, edge_src)

    def equation(self) -> Equation:
        def equation(x: Features, harmonics: Features, weights: Any, target: Pointer, source: Pointer) -> Features:
            return target.sum(trace(self.tp, source.gather(x), harmonics, weights))

        sizes = tuple(math.prod(ins.path_shape) for ins in self.tp.instructions)
        layouts = {
            "x": Layout(self.tp.irreps_in1),
            "edge_attr": Layout(self.tp.irreps_in2, rows="edges"),
            "edge_weight": RowWeightLayout(sizes, rows="edges"),
            "edge_dst": Index(rows="edges", into="nodes"),
            "edge_src": Index(rows="edges", into="nodes"),
        }
        return Equation(equation, layouts)


@adapts("nequip.nn.InteractionBlock")
class InteractionBlock(Adapter):
    ranks = (1, 1, 1, 1, 1, 0)

    def forward(self, data: Any) -> Any:
        x, y = data["node_features"], None
        # Under LAMMPS the host cuts off ghost atoms and exchanges them in the middle of the block.
        if "lmp_data" not in data and (factors := neighbour_factors(self, data, x)) is not None:
            on_nodes = x, data["node_attrs"], factors
            y = attempt(self, *on_nodes, data["edge_attrs"], data["edge_embedding"], data["edge_index"])
        if y is None:
            return super().forward(data)
        data["node_features"] = y
        return data

    def equation(self) -> Equation:
        norm_of(self)  # This and the next line refuse children that are hooked or of another class.
        plain(self, "ghost_exchange", "nequip.nn.NoOpGhostExchangeModule")
        irreps = self.irreps_in
        layouts = {
            "node_features": Layout(irreps["node_features"]),
            "node_attrs": Layout(irreps["node_attrs"]),
            "factors": ScalarLayout(1),
            "edge_attrs": Layout(irreps["edge_attrs"], rows="edges"),
            "edge_embedding": ScalarLayout(irreps["edge_embedding"].dim, rows="edges"),
            "edge_index": EdgeIndex(),
        }
        return Equation(lambda *inputs: interaction(self, *inputs), layouts)

    def example(self, random: Callable[..., Tensor]) -> tuple[Any, ...]:
        data = dict(zip(self.equation().layouts or (), super().example(random), strict=True))
        return (with_types(data, self, len(data.pop("factors"))),)
