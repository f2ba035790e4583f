"""The built-in transforms that multiply features, with the blocks behind those that are no layer of their own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import torch
from torch import Tensor, nn

from equifuse import o3
from equifuse.block import Block, freeze_empty
from equifuse.o3 import Features, Irreps, Layout
from equifuse.o3.products.layers import allowed_paths
from equifuse.pipeline import options as kinds
from equifuse.pipeline.options import Count, model
from equifuse.pipeline.specs import Spec, global_irreps
from equifuse.pipeline.transforms import sizes
from equifuse.pipeline.transforms.factory import Blueprint, Options, built_in, holding, irreps_input, layout_option
from equifuse.pipeline.transforms.ports import by_index, expect, graph_stage, same_rows
from equifuse.pipeline.transforms.sizes import Size
from equifuse.program.value import add, mix, zeros
from equifuse.tracing.indices import RowSpecies, Species
from equifuse.tracing.tracer import parameter, trace


@graph_stage(model(irreps_out=(kinds.Layout, None)))
def full_product(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """A tensor product with a weight for each pair of input copies and each output copy."""
    return _product(o3.FullyConnectedTensorProduct, _product_size, options, inputs)


@graph_stage(model(irreps_out=(kinds.Layout, None)))
def factored_product(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """A fully connected tensor product whose weights have two factors."""
    return _product(o3.FactoredTensorProduct, sizes.factored_product, options, inputs)


@built_in(model(irreps_out=(kinds.Layout, None)))
def tensor_square(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """The full product of features with themselves, which counts each pair of copies once."""
    spec, source = irreps_input(inputs)
    target = layout_option(options, "irreps_out", source)
    return Blueprint(
        partial(TensorSquare, source, target), holding(spec, target), _square_size(source.simplify(), target.simplify())
    )


@graph_stage(model(irreps_out=(kinds.Layout, None), width=(Count, 32)))
def species_product(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """The full product with an embedding of the species, or on edges of the pair, at the cost of a linear map."""
    expect(inputs, ["node features", "species"], ["edge features", "species", "edge_index"])
    source, count, width = global_irreps(inputs[0]), inputs[1].width ** (len(inputs) - 1), options["width"]
    target = layout_option(options, "irreps_out", source)
    build = by_index(partial(SpeciesProduct, source, target, count, width), inputs)
    size = sizes.species_linear(source, target, width)
    # The weights of all species exist at once during a call, so they count as components.
    size += Size(count * width, components=count * size.parameters // width)
    return Blueprint(build, holding(inputs[0], target), size)


def _product(
    layer: Callable[..., nn.Module], size: Callable[..., Size], options: Options, inputs: Sequence[Spec]
) -> Blueprint:
    """The stage of a product of two slots. ``layer`` and ``size`` take its three layouts."""
    expect(inputs, ["features", "features"])
    same_rows(inputs)
    first, second = map(global_irreps, inputs)
    target = layout_option(options, "irreps_out", first)
    return Blueprint(partial(layer, first, second, target), holding(inputs[0], target), size(first, second, target))


def _product_size(first: Irreps, second: Irreps, target: Irreps) -> Size:
    """The size of a fully connected product. Each pair of copies counts, since a program may form all of them."""
    (u, terms1), (v, terms2), (w, terms3) = map(sizes.counts, (first, second, target))
    size = sizes.termwise(target)
    for a, b in product(u, v):
        for c in filter(w.__contains__, a * b):
            paths = terms1[a] * terms2[b] * terms3[c]
            size += Size(parameters=u[a] * v[b] * w[c], paths=paths, components=u[a] * v[b] * c.dim)
    return size


def _square_size(source: Irreps, target: Irreps) -> Size:
    """The size of a tensor square.

    Of the full product's weights, it keeps half of those between two copies, and some of a copy with itself.
    """
    size = _product_size(source, source, target)
    own = [(c, mul * target.count(c)) for mul, ir in source for c in ir * ir]
    between = size.parameters - sum(weights for _, weights in own)
    return replace(size, parameters=between // 2 + sum(weights for c, weights in own if c.l % 2 == 0))


class TensorSquare(Block):
    """``y[w] = Σ_{u ≤ v} W[u, v, w] x[u] ⊗ x[v]``, with the paths, weights and factors of e3nn's ``TensorSquare``."""

    def __init__(self, irreps_in: Irreps, irreps_out: Irreps) -> None:
        super().__init__(x=Layout(irreps_in))
        self.irreps_in, self.irreps_out = irreps_in.simplify(), irreps_out.simplify()
        paths = []
        for i, j, k in allowed_paths(self.irreps_in, self.irreps_in, self.irreps_out):
            (copies, source), target = self.irreps_in[i], self.irreps_out[k].ir
            if i < j:
                paths.append((i, j, k, "uvw", True, target.dim))
            if i == j and copies > 1:
                paths.append((i, j, k, "u<vw", True, target.dim))
            if i == j and target.l % 2 == 0:  # A copy with itself gives no odd degree.
                mean_square = source.dim + 2 if target.l == 0 else 2  # Of that product, for normal components.
                paths.append((i, j, k, "uuw", True, target.dim / mean_square))
        layouts = self.irreps_in, self.irreps_in, self.irreps_out
        self.product = o3.TensorProduct(*layouts, paths, irrep_normalization="none")

    def trace(self, x: Features) -> Features:
        x = x.regroup(self.irreps_in)
        return trace(self.product, x, x, like=Layout(self.irreps_out))


class SpeciesProduct(Block):
    """``y[w] = Σ_cu embedding[s, c] W[c, u, w] x[u] / √(width · fan_in)`` in a row of species ``s``.

    The sum over ``c`` is taken once for each species, and not for each row. A row of ``weight`` holds ``W[c]`` for all
    pairs of an input and an output term that have the same irrep.
    """

    def __init__(self, irreps_in: Irreps, irreps_out: Irreps, species: int, width: int) -> None:
        super().__init__(x=Layout(irreps_in), species=Species(species))
        self.irreps_in, self.irreps_out = irreps_in, irreps_out
        size = sum(mul * irreps_in.count(ir) for mul, ir in irreps_out)
        self.embedding = nn.Parameter(torch.empty(species, width))
        self.weight = nn.Parameter(torch.empty(width, size))
        self.reset_parameters()
        freeze_empty(self)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.embedding)
        nn.init.normal_(self.weight)

    @property
    def by_species(self) -> Tensor:
        with torch.autocast(self.weight.device.type, enabled=False):
            return self.embedding @ self.weight / math.sqrt(len(self.weight))

    def trace(self, x: Features, species: RowSpecies) -> Features:
        weights, start = species.choose(parameter(self, "by_species")), 0
        sums = [[zeros(mul, ir.dim)] for mul, ir in self.irreps_out]
        for (source, block), (k, (mul, target)) in product(x.terms, enumerate(self.irreps_out)):
            if source == target and (size := block.copies * mul):
                matrix = weights[start : start + size].reshape(block.copies, mul)
                sums[k].append(mix(matrix, block) * self.irreps_in.count(source) ** -0.5)
                start += size
        return Features(self.irreps_out, tuple(add(*terms) for terms in sums))
