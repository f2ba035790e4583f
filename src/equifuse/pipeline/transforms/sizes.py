"""What a stage would take to build, counted from its layouts so that a recipe past a limit allocates nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement, pairwise, product
from typing import Any

from equifuse.o3.e3mlp.steps import products_of
from equifuse.o3.irreps import EVEN, ODD, Irrep, Irreps, distinct
from equifuse.o3.so2.convolution import matrix_shapes
from equifuse.o3.so2.frame import INVARIANT
from equifuse.o3.so2.gated import gated_shapes
from equifuse.pipeline import limits

Options = Mapping[str, Any]
Channels = tuple[int, int]  # Multivectors and scalars.


@dataclass(frozen=True)
class Size:
    parameters: int = 0
    layers: int = 0
    paths: int = 0
    components: int = 0

    def __add__(self, other: Size) -> Size:
        return Size(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __mul__(self, times: int) -> Size:
        return Size(*(a * times for a in vars(self).values()))

    def check(self) -> None:
        limits.PARAMETERS.check(self.parameters)
        limits.LAYERS.check(self.layers)
        limits.PATHS.check(self.paths)
        limits.COMPONENTS.check(self.components)


def termwise(irreps: Irreps, parameters: int = 0) -> Size:
    return Size(parameters, 1, len(irreps), irreps.dim)


def rms_norm(irreps: Irreps) -> Size:
    return termwise(irreps, irreps.num_irreps + irreps.count(EVEN))


def linear(source: Irreps, target: Irreps, biases: bool | list[bool] = False) -> Size:
    copies, terms = counts(source)
    flags = biases if isinstance(biases, list) else [biases] * len(target)
    shifts = sum(mul for (mul, ir), flag in zip(target, flags, strict=False) if flag and ir == EVEN)
    paths = sum(max(terms[ir], 1) for _, ir in target)
    return Size(sum(mul * copies[ir] for mul, ir in target) + shifts, 1, max(paths, len(source)), target.dim)


def glu(source: Irreps, target: Irreps, options: Options) -> Size:
    size = linear(source, target) + _dense(source.num_irreps, options["hidden"], target.num_irreps)
    if options.get("bilinear"):
        products, coupling = _self_product(source, target, options["bilinear_width"])
        size += coupling + linear(products, target)
    return size


def e3mlp(source: Irreps, hidden: Irreps, target: Irreps, options: Options) -> Size:
    def block(a: Irreps, b: Irreps) -> Size:
        size = _block(options["variant"], a, b, options)
        if options["pre_norm"] == "copy":
            return size + termwise(a, a.num_irreps)
        return size + rms_norm(a) if options["pre_norm"] else size

    blocks = options["layers"] - 1
    last = hidden if blocks else source
    size = linear(last, target, options["biases"])
    if options["pre_norm"] == "copy":
        size += termwise(last, last.num_irreps)
    if blocks > 0:
        size += block(source, hidden)
    if blocks > 1:
        size += block(hidden, hidden) * (blocks - 1)
    if options["activate_last"]:
        size += block(target, target)
    return size


def componentwise(irreps: Irreps) -> Size:
    """The size of a layer that has an expression of its own for every component."""
    return Size(0, 1, irreps.dim, irreps.dim)


def factored_product(first: Irreps, second: Irreps, target: Irreps) -> Size:
    sides = [counts(irreps.remove_zero_multiplicities()) for irreps in (first, second, target)]
    (u, terms1), (v, terms2), (w, terms3) = sides
    size = termwise(target)
    for a, b in product(u, v):
        for c in filter(w.__contains__, a * b):
            pairs = terms1[a] * terms2[b]
            size += Size((u[a] * terms2[b] + v[b] * terms1[a]) * w[c], 0, pairs * terms3[c], pairs * w[c] * c.dim)
    return size


def so2_convolution(source: Irreps, target: Irreps, radial: int, mmax: int | None) -> Size:
    """The size of an SO(2) convolution. Each entry of a term's rotation counts as a path."""
    weights = sum((u + radial) * w for u, w in matrix_shapes(source, target, mmax, True).values())
    return Size(weights, 1, sum(ir.dim**2 for _, ir in source + target), source.dim + target.dim)


def so2_gated_convolution(source: Irreps, hidden: Irreps, target: Irreps, radial: int, mmax: int | None) -> Size:
    first, second = gated_shapes(source, hidden, target, mmax, True)
    matrices = [*first.items(), *second.items()]
    weights = sum(u * w for _, (u, w) in matrices)
    biases = sum(w for order, (_, w) in matrices if order == INVARIANT)
    scales = radial * sum(u for u, _ in first.values())
    paths = sum(ir.dim**2 for _, ir in source + hidden + target)
    return Size(weights + biases + scales, 2, paths, source.dim + hidden.dim + target.dim)


def grid(irreps: Irreps, hidden: Sequence[int], resolution: tuple[int, int]) -> Size:
    """The size of a layer on a grid. Each harmonic at each point counts as a path, and so does each layer there."""
    points, channels = resolution[0] * resolution[1], irreps[0].mul
    weights = sum(u * w for u, w in pairwise([channels, *hidden, channels])) if hidden else 0
    paths = points * (2 * len(irreps) ** 2 + len(hidden))
    return Size(weights, 1 + len(hidden), paths, points * (sum(hidden) or channels))


def radial_scale(irreps: Irreps, widths: Sequence[int]) -> Size:
    dense = [Size(u * w, 1, 1, w) for u, w in pairwise([*widths, irreps.num_irreps])]
    return sum(dense, termwise(irreps))


def species_linear(source: Irreps, target: Irreps, kinds: int) -> Size:
    size = linear(source, target)
    return replace(size, parameters=size.parameters * kinds)


def orbital_head(source: Irreps, target: Irreps, species: int, onsite: bool) -> Size:
    """The size of an orbital head. Its scale has a number for each copy and kind, which count as components."""
    kinds = species if onsite else species**2
    biases = kinds * target.count(EVEN) if onsite else 0
    assembly = Size(biases, 1, target.dim, kinds * target.num_irreps)
    return species_linear(source, target, kinds) + assembly


def equi_linear(source: Channels, target: Channels, subgroup: bool, bias: bool = True) -> Size:
    (mv_in, s_in), (mv_out, s_out) = source, target
    slots = 2 if subgroup else 1
    weights = slots * (5 * mv_in * mv_out + s_in * mv_out + mv_in * s_out) + s_in * s_out
    mv_biases = slots * mv_out if s_in else mv_out
    return channelwise(target, weights + mv_biases + s_out if bias else weights)


def channelwise(channels: Channels, parameters: int = 0) -> Size:
    return Size(parameters, 1, 5, 16 * channels[0] + channels[1])


def multivector_glu(source: Channels, target: Channels, subgroup: bool, hidden: int) -> Size:
    gate = _dense(5 * source[0] + source[1], hidden, 5 * target[0] + target[1])
    return equi_linear(source, target, subgroup, bias=False) + gate


def geo_mlp(outer: Channels, subgroup: bool, options: Options) -> Size:
    depth, ratio = options["num_layers_mlp"], options["mlp_ratio"]
    inner = (ratio * outer[0], ratio * outer[1]) if depth > 1 else outer
    size = equi_linear(outer, inner, subgroup)
    if options["geometric_product"]:
        size = equi_linear(outer, (inner[0], 0), subgroup) * 2 + equi_linear((inner[0], outer[1]), inner, subgroup)
    if depth > 1:
        size += equi_linear(inner, inner, subgroup) * (depth - 2) + equi_linear(inner, outer, subgroup)
    return size


def _dense(inputs: int, hidden: int, outputs: int) -> Size:
    return Size((inputs + 1) * hidden + (hidden + 1) * outputs, 1, 2, hidden + outputs)


def _self_product(source: Irreps, wanted: Irreps, width: int) -> tuple[Irreps, Size]:
    targets = set(distinct(wanted))
    reached = [ir for a, b in combinations_with_replacement(distinct(source), 2) for ir in a * b if ir in targets]
    factors, products = (Irreps([(width, ir) for ir in irs]) for irs in (distinct(source), sorted(set(reached))))
    return products, linear(source, factors) * 2 + Size(width * len(reached), 1, len(reached), products.dim)


def _full_product(source: Irreps) -> tuple[Irreps, Size]:
    products = products_of(source)
    copies, terms = counts(source)
    pairs = [(a, b, sum(ir in products for ir in a * b)) for a in terms for b in terms]
    weights = sum(copies[a] * copies[b] * results for a, b, results in pairs)
    paths = sum(terms[a] * terms[b] * results for a, b, results in pairs)
    return products, linear(source, source) * 2 + Size(weights, 1, paths, source.num_irreps * source.dim)


def counts(irreps: Irreps) -> tuple[Counter[Irrep], Counter[Irrep]]:
    """The copies of each irrep, and its terms."""
    copies: Counter[Irrep] = Counter()
    for mul, ir in irreps:
        copies[ir] += mul
    return copies, Counter(ir for _, ir in irreps)


def _block(variant: str, source: Irreps, target: Irreps, options: Options) -> Size:
    copies, even = target.num_irreps, target.count(EVEN)
    if variant == "glu":
        return glu(source, target, {"hidden": options["gate_hidden"]})
    if variant == "bilinear" or variant.startswith("res"):
        size = termwise(target, copies)
        if source != target:
            size += linear(source, target)
        if variant != "bilinear":
            return size + _block(variant.removeprefix("res"), target, target, options)
        is_full = options["product"] == "full"
        products, coupling = (
            _full_product(target) if is_full else _self_product(target, target, options["bilinear_width"])
        )
        return size + coupling + linear(products, target)
    if variant == "gate":
        gates = Irreps([(copies - even - target.count(ODD), EVEN)])
        return linear(source, target + gates, options["biases"]) + termwise(target)
    size = linear(source, target, options["biases"]) + termwise(target)
    if variant == "film":
        return size + _dense(copies, options["film_hidden"], copies + even + target.count(ODD))
    if variant == "basic" and options["nonlinearity"] == "gate_scalars_mlp":
        return size + _dense(even, options["gate_hidden"], copies - even)
    return size
