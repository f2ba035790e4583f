"""The blocks behind those graph stages that are no layer of their own."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from equifuse.block import Block, freeze_empty
from equifuse.o3 import Features, Irreps, Layout
from equifuse.o3.e3mlp.steps import GateInto
from equifuse.o3.irreps import distinct
from equifuse.program.value import concat
from equifuse.tracing import features as tracing
from equifuse.tracing.indices import EdgeIndex, Edges, RowSpecies, Species
from equifuse.tracing.scalars import ScalarLayout, Scalars
from equifuse.tracing.tracer import parameter, trace


def merged_irreps(irreps: Irreps) -> Irreps:
    """One term for each irrep, sorted."""
    return Irreps([(irreps.count(ir), ir) for ir in distinct(irreps)])


def _merged(x: Features) -> Features:
    return Features.from_terms([(ir, concat(x.select([ir]).blocks)) for ir in distinct(x.irreps)])


class Embedding(Block):
    """``y = weight[species]``."""

    def __init__(self, species: int, width: int) -> None:
        super().__init__(species=Species(species))
        self.irreps_out = Irreps([(width, "0e")])
        self.weight = nn.Parameter(torch.randn(species, width))

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight)

    def trace(self, species: RowSpecies) -> Scalars:
        return Scalars.of(species.choose(parameter(self, "weight", (species.count, self.irreps_out.dim))))


class RadialBasis(Block):
    """``y = basis(r) envelope(r)`` for each vector's length ``r``."""

    def __init__(self, basis: nn.Module, envelope: nn.Module) -> None:
        super().__init__(vectors=Layout("1x1o"))
        self.basis, self.envelope = basis, envelope

    def trace(self, vectors: Features) -> Scalars:
        return trace(self.basis, vectors.norms()) * trace(self.envelope, vectors.norms())


class Gather(Block):
    """The features of these ends of each edge, then the edge's own, with the copies of each irrep in one term."""

    def __init__(self, ends: Sequence[int], irreps: Irreps, own: Sequence[Irreps]) -> None:
        others = {f"own{i}": Layout(layout, rows="edges") for i, layout in enumerate(own)}
        super().__init__(x=Layout(irreps), edges=EdgeIndex(), **others)
        self.ends = tuple(ends)

    def trace(self, x: Features, edges: Edges, *own: Features) -> Features:
        return _merged(Features.concat([*(edges[end].gather(x) for end in self.ends), *own]))


class Aggregate(Block):
    """``y[i] = Σ messages[e] / divisor`` over the edges whose target is ``i``. ``nodes`` only counts the nodes."""

    def __init__(self, irreps: Irreps, nodes: tracing.Layout, divisor: float) -> None:
        super().__init__(messages=Layout(irreps, rows="edges"), edges=EdgeIndex(), nodes=nodes)
        self.divisor = divisor

    def trace(self, messages: Features, edges: Edges, nodes: Any) -> Features:
        return edges.target.sum(messages) / self.divisor


class OnEdges(Block):
    """A layer whose last input is an index of each node, applied to edges: by their pair of species, or their graph."""

    def __init__(self, layer: nn.Module, **layouts: tracing.Layout) -> None:
        super().__init__(**layouts, edges=EdgeIndex())
        self.layer = layer

    def trace(self, *inputs: Any) -> Any:
        *features, index, edges = inputs
        index_of_edge = edges.source.gather(index)
        if isinstance(index, RowSpecies):
            index_of_edge = index_of_edge.pair(edges.target.gather(index))
        return trace(self.layer, *features, index_of_edge)


class GateByLast(Block):
    """:class:`Gate`, whose gates are the last ``0e`` copies. ``irreps_out`` is sorted, with one term for each irrep."""

    def __init__(self, irreps_in: Irreps, irreps_out: Irreps, scalar_activation: str, gate_activation: str) -> None:
        super().__init__(x=Layout(irreps_in))
        self.step = GateInto(irreps_out, scalar_activation, gate_activation)

    def trace(self, x: Features) -> Features:
        return trace(self.step, _merged(x))


class RadialScale(Block):
    """``y = x ⊙ mlp(radial)``. The dense network has no biases, so ``y`` vanishes with ``radial``."""

    def __init__(self, irreps: Irreps, widths: Sequence[int]) -> None:
        super().__init__(x=Layout(irreps), radial=ScalarLayout(widths[0]))
        dense = [nn.Linear(*ends, bias=False) for ends in pairwise([*widths, irreps.num_irreps])]
        self.mlp = nn.Sequential(dense[0])
        for layer in dense[1:]:
            self.mlp.append(nn.SiLU())
            self.mlp.append(layer)
        self.reset_parameters()
        freeze_empty(self)

    def reset_parameters(self) -> None:
        """Draw weights that keep the signal's size. PyTorch's default would shrink it some fourfold in each layer."""
        for weight in self.mlp.parameters():
            nn.init.normal_(weight, std=(2 / max(weight.shape[1], 1)) ** 0.5)

    def trace(self, x: Features, radial: Scalars) -> Features:
        return x * trace(self.mlp, radial)
