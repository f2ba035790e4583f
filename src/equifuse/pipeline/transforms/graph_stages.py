"""The built-in transforms that make a network on a graph, from species and edge vectors to orbital blocks."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from torch import nn

from equifuse import o3
from equifuse.o3.irreps import EVEN, Irreps
from equifuse.pipeline import limits
from equifuse.pipeline.options import Channels, Count, Flag, Layout, Positive, Shells, choice, model
from equifuse.pipeline.specs import FeatureSpec, Spec, global_irreps, layouts_of
from equifuse.pipeline.transforms import graph_blocks as blocks
from equifuse.pipeline.transforms import sizes
from equifuse.pipeline.transforms.envelopes import CUTOFFS
from equifuse.pipeline.transforms.factory import Blueprint, Options, holding, irreps_input, layout_option
from equifuse.pipeline.transforms.ports import by_index, expect, graph_stage, same_rows
from equifuse.tracing.activations import NAMED

_BASES = {"gaussian": o3.GaussianBasis, "bessel": o3.BesselBasis}
_ENDS = {"both": (0, 1), "source": (0,), "target": (1,)}


@graph_stage(model(width=(Count, 32)))
def embedding(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """Learned scalars for each species, or on edges for each pair of species."""
    expect(inputs, ["species"], ["species", "edge_index"])
    kinds, irreps = inputs[0].width ** len(inputs), Irreps([(options["width"], EVEN)])
    build = by_index(partial(blocks.Embedding, kinds, irreps.dim), inputs)
    return Blueprint(
        build, FeatureSpec(inputs[-1].domain, irreps=str(irreps)), sizes.termwise(irreps, kinds * irreps.dim)
    )


@graph_stage(model(lmax=(Channels, 2)))
def spherical_harmonics(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """The harmonics of each vector's direction, with components of unit mean square."""
    expect(inputs, ["vectors (1x1o)"])
    limits.DEGREE.check(options["lmax"])
    irreps = Irreps.spherical_harmonics(options["lmax"])
    build = partial(o3.SphericalHarmonics, irreps, True, "component")
    return Blueprint(build, holding(inputs[0], irreps), sizes.componentwise(irreps))


@graph_stage(
    model(
        cutoff=(Positive, ...),
        count=(Count, 16),
        basis=(choice("basis", _BASES), "gaussian"),
        envelope=(choice("envelope", CUTOFFS), "cosine"),
    )
)
def radial_basis(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """Functions of each vector's length that vanish smoothly at the cutoff."""
    expect(inputs, ["vectors (1x1o)"])
    irreps, cutoff = Irreps([(options["count"], EVEN)]), options["cutoff"]

    def build() -> nn.Module:
        return blocks.RadialBasis(_BASES[options["basis"]](irreps.dim, cutoff), CUTOFFS[options["envelope"]](cutoff))

    return Blueprint(build, holding(inputs[0], irreps), sizes.componentwise(irreps))


@graph_stage(model(end=(choice("end", _ENDS), "both")))
def gather(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """The features of each edge's ends, then any of its own, with the copies of each irrep in one term."""
    expect(inputs, ["node features", "edge_index", *["edge features"] * (len(inputs) - 2)])
    ends, nodes, own = _ENDS[options["end"]], global_irreps(inputs[0]), [global_irreps(spec) for spec in inputs[2:]]
    joined = Irreps([term for irreps in [nodes] * len(ends) + own for term in irreps])
    output = FeatureSpec("edge", irreps=str(blocks.merged_irreps(joined)))
    return Blueprint(partial(blocks.Gather, ends, nodes, own), output, sizes.termwise(joined))


@graph_stage(model(o3.SO2Convolution, irreps_out=(Layout, None), mmax=Channels))
def so2_convolution(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """A linear map of each order in the edge's frame, scaled by a linear map of radial features."""
    expect(inputs, ["features", "vectors (1x1o)"], ["features", "vectors (1x1o)", "invariants (0e)"])
    same_rows(inputs)
    source, radial = global_irreps(inputs[0]), sum(spec.dim for spec in inputs[2:])
    target = layout_option(options, "irreps_out", source)
    build = partial(o3.SO2Convolution, source, target, radial, mmax=options["mmax"])
    return Blueprint(build, holding(inputs[0], target), sizes.so2_convolution(source, target, radial, options["mmax"]))


@graph_stage(model(o3.SO2GatedConvolution, irreps_hidden=(Layout, None), irreps_out=(Layout, None), mmax=Channels))
def so2_gated_convolution(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """eSEN's message: in the edge's frame, a scale by radial features and two linear maps with a gate between."""
    expect(inputs, ["features", "vectors (1x1o)"], ["features", "vectors (1x1o)", "invariants (0e)"])
    same_rows(inputs)
    source, radial = global_irreps(inputs[0]), sum(spec.dim for spec in inputs[2:])
    target = layout_option(options, "irreps_out", source)
    layouts = source, layout_option(options, "irreps_hidden", target), target
    build = partial(o3.SO2GatedConvolution, *layouts, radial, mmax=options["mmax"])
    return Blueprint(build, holding(inputs[0], target), sizes.so2_gated_convolution(*layouts, radial, options["mmax"]))


@graph_stage(
    model(
        scalar_activation=(choice("activation", NAMED), "silu"),
        gate_activation=(choice("activation", NAMED), "sigmoid"),
    )
)
def gate(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """Activates the scalars, and gates each other copy by one of the last 0e. The result is sorted by irrep."""
    spec, source = irreps_input(inputs)
    gated, even = sum(mul for mul, ir in source if ir.l), source.count(EVEN)
    if even < gated:
        raise ValueError(
            f"Each copy with l > 0 needs a 0e as its gate, but {source} has {gated} such and {even} of 0e."
        )
    target = blocks.merged_irreps(Irreps([(even - gated, EVEN), *(term for term in source if term.ir != EVEN)]))
    return Blueprint(
        partial(blocks.GateByLast, source, target, **options), holding(spec, target), sizes.termwise(source)
    )


@graph_stage(model(hidden=(Channels, 64), hidden_layers=(Channels, 2)))
def radial_scale(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """Each copy times a dense network of radial features."""
    expect(inputs, ["features", "invariants (0e)"])
    same_rows(inputs)
    limits.LAYERS.check(options["hidden_layers"])
    irreps, widths = global_irreps(inputs[0]), [inputs[1].dim] + [options["hidden"]] * options["hidden_layers"]
    return Blueprint(partial(blocks.RadialScale, irreps, widths), inputs[0], sizes.radial_scale(irreps, widths))


@graph_stage(model(divisor=(Positive, 1.0)))
def aggregate(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """The sum of the edges' features at their targets."""
    expect(inputs, ["edge features", "edge_index", "any slot on nodes"])
    irreps, (nodes,) = global_irreps(inputs[0]), layouts_of(inputs[2]) or ()
    build = partial(blocks.Aggregate, irreps, nodes, options["divisor"])
    return Blueprint(build, FeatureSpec("node", irreps=str(irreps)), sizes.termwise(irreps))


@graph_stage(model(irreps_out=(Layout, None)))
def species_linear(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """A linear map with other weights for each species, or on edges for each pair of species."""
    expect(inputs, ["node features", "species"], ["edge features", "species", "edge_index"])
    source, kinds = global_irreps(inputs[0]), inputs[1].width ** (len(inputs) - 1)
    target = layout_option(options, "irreps_out", source)
    build = by_index(partial(o3.SpeciesLinear, source, target, kinds), inputs)
    return Blueprint(build, holding(inputs[0], target), sizes.species_linear(source, target, kinds))


@graph_stage(model(o3.GraphNorm, eps=Positive, per_term=Flag))
def graph_norm(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """The features over their root mean square in the whole graph, with a gain per copy."""
    expect(inputs, ["node features", "batch"], ["edge features", "batch", "edge_index"])
    irreps = global_irreps(inputs[0])
    return Blueprint(by_index(partial(o3.GraphNorm, irreps, **options), inputs), inputs[0], sizes.rms_norm(irreps))


@graph_stage(model(orbitals=(Shells, ...), spin=(Flag, False), two_centre=(Flag, False)))
def orbital_head(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """The blocks of a Hermitian matrix: those on the atoms from node features, or the others from edge features."""
    expect(inputs, ["node features", "species"], ["edge features", "species", "edge_index", "reverse"])
    source, orbitals, onsite = global_irreps(inputs[0]), options["orbitals"], len(inputs) == 2
    if len(orbitals.species) != inputs[1].width:
        raise ValueError(f"orbitals must list each of the {inputs[1].width} species, but has {len(orbitals.species)}.")
    orbitals = o3.Orbitals(orbitals.species, spin=options["spin"])
    limits.ORBITALS.check(orbitals.size)
    output = FeatureSpec(inputs[0].domain, "spinor_blocks" if orbitals.spin else "blocks", str(orbitals.shell_irreps))
    size = sizes.orbital_head(source, orbitals.irreps, inputs[1].width, onsite)
    return Blueprint(
        partial(o3.OrbitalHead, source, orbitals, onsite=onsite, two_centre=options["two_centre"]), output, size
    )
