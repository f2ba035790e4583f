"""The point-wise built-in transforms. Each states its output and its size before it builds anything."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from equifuse import lorentz, o3
from equifuse.lorentz.linear import SCHEMES as INITIALIZATIONS
from equifuse.lorentz.nonlinearity import NAMES as LORENTZ_NONLINEARITIES
from equifuse.o3 import Irreps
from equifuse.o3.e3mlp import DEFAULTS, NONLINEARITIES, PRODUCTS, VARIANTS, unread_options
from equifuse.o3.e3mlp.steps import Radial
from equifuse.o3.features import SIZES
from equifuse.o3.grid import checked_resolution
from equifuse.pipeline import limits
from equifuse.pipeline.options import (
    Channels,
    Count,
    Flag,
    Flags,
    Layout,
    Number,
    Positive,
    PreNorm,
    Probability,
    choice,
    model,
)
from equifuse.pipeline.specs import MultivectorSpec, Spec, describe, global_irreps, layouts_of, rows_of
from equifuse.pipeline.transforms import sizes
from equifuse.pipeline.transforms.factory import (
    Blueprint,
    Options,
    built_in,
    holding,
    irreps_input,
    layout_option,
    only,
    same_basis,
)
from equifuse.pipeline.transforms.joins import Add, Concat
from equifuse.tracing.activations import NAMED

_INVARIANTS, _ACTIVATION = choice("invariants", SIZES), choice("activation", NAMED)
_GLU = {"hidden": Count, "invariants": _INVARIANTS, "bilinear": Flag, "bilinear_width": Count}
_VARIANT_OPTIONS = {
    "nonlinearity": choice("nonlinearity", NONLINEARITIES),
    "scalar_activation": _ACTIVATION,
    "gate_activation": _ACTIVATION,
    "norm_activation": _ACTIVATION,
    "residual_scale": Number,
    "film_hidden": Count,
    "gate_hidden": Count,
    "product": choice("product", PRODUCTS),
    "bilinear_width": Count,
    "invariants": _INVARIANTS,
}
_OUT_CHANNELS = {"out_mv_channels": (Channels, None), "out_s_channels": (Channels, None)}


@built_in(model(o3.EquivariantGLU, irreps_out=Layout, **_GLU))
def equivariant_glu(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """A linear map whose copies are gated by a function of the input's invariants."""
    spec, source = irreps_input(inputs)
    target = layout_option(options, "irreps_out", source)
    build = partial(o3.EquivariantGLU, source, **options)
    return Blueprint(build, holding(spec, target), sizes.glu(source, target, options))


@built_in(model(o3.GLUFeedForward, o3.EquivariantGLU, irreps_hidden=Layout, **_GLU))
def glu_feed_forward(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """Two GLUs, out to a wider layout and back, with a skip around them."""
    spec, source = irreps_input(inputs)
    hidden = layout_option(options, "irreps_hidden", Irreps([(2 * mul, ir) for mul, ir in source]))
    size = sizes.glu(source, hidden, options) + sizes.glu(hidden, source, options)
    return Blueprint(partial(o3.GLUFeedForward, source, **options), holding(spec, source), size)


@built_in(
    model(
        o3.E3MLP,
        irreps_hidden=Layout,
        irreps_out=Layout,
        variant=choice("variant", VARIANTS),
        layers=Count,
        activate_last=Flag,
        pre_norm=PreNorm,
        biases=Flag,
        output_scale=Number,
        **{name: (kind, DEFAULTS[name]) for name, kind in _VARIANT_OPTIONS.items()},
    )
)
def e3mlp(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """A stack of nonlinear blocks of one variant, then a linear map."""
    spec, source = irreps_input(inputs)
    hidden, target = (layout_option(options, name, source) for name in ("irreps_hidden", "irreps_out"))
    size = sizes.e3mlp(source, hidden, target, options)
    unread = unread_options(options["variant"], options["nonlinearity"], options["product"])
    read = {name: x for name, x in options.items() if name not in unread}
    return Blueprint(partial(o3.E3MLP, source, **read), holding(spec, target), size, unread)


@built_in(model(o3.Linear, irreps_out=(Layout, None), biases=Flags))
def irrep_linear(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """A linear map between the copies of each irrep."""
    spec, source = irreps_input(inputs)
    target, biases = layout_option(options, "irreps_out", source), options["biases"]
    build = partial(o3.Linear, source, target, biases=biases)
    return Blueprint(build, holding(spec, target), sizes.linear(source, target, biases))


@built_in(model(o3.RMSNorm, eps=Positive, per_term=Flag))
def rms_norm(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """Each row over its root mean square, with a gain per copy."""
    spec, source = irreps_input(inputs)
    return Blueprint(partial(o3.RMSNorm, source, **options), holding(spec, source), sizes.rms_norm(source))


@built_in(model(o3.DegreeNorm, eps=Positive, centre=Flag))
def degree_norm(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """All terms over one root mean square, with a gain per copy."""
    spec, source = irreps_input(inputs)
    return Blueprint(partial(o3.DegreeNorm, source, **options), holding(spec, source), sizes.rms_norm(source))


@built_in(
    model(
        activation=(choice("activation", NAMED), "silu"),
        hidden=(Channels, 0),
        hidden_layers=(Count, 2),
        resolution=(Count, None),
    )
)
def grid_activation(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """An activation, or with hidden channels a dense network, at each point of a grid on the sphere."""
    spec, source = irreps_input(inputs)
    limits.LAYERS.check(options["hidden_layers"])
    resolution = checked_resolution(source, options["resolution"] and [options["resolution"]] * 2)
    hidden = [options["hidden"]] * options["hidden_layers"] if options["hidden"] else []
    layer = partial(o3.GridMLP, source, hidden) if hidden else partial(o3.GridActivation, source)
    build = partial(layer, options["activation"], resolution=resolution)
    unread = {} if hidden else {"hidden_layers": "hidden_layers has no effect unless hidden is above 0."}
    return Blueprint(build, holding(spec, source), sizes.grid(source, hidden, resolution), unread)


@built_in(model(activation=(_ACTIVATION, "silu")))
def norm_activation(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """Each copy keeps its direction, and its length goes through an activation."""
    spec, source = irreps_input(inputs)
    return Blueprint(partial(Radial, source, options["activation"]), spec, sizes.termwise(source))


@built_in(model(p=(Probability, 0.1)))
def irrep_dropout(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """Drops whole copies in training."""
    spec, source = irreps_input(inputs)
    return Blueprint(partial(o3.Dropout, source, **options), holding(spec, source), sizes.termwise(source))


@built_in(model())
def add(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """The sum of two or more slots of one layout, of either symmetry."""
    size, first = _joined_size(inputs), inputs[0]
    contents = [spec if isinstance(spec, MultivectorSpec) else global_irreps(spec).simplify() for spec in inputs]
    for spec, content in zip(inputs, contents, strict=True):
        if content != contents[0]:
            raise ValueError(
                f"A sum needs equal layouts, but got {describe(first)} and {describe(spec)}. "
                "Map one onto the other with irrep_linear or equi_linear."
            )
    return Blueprint(partial(_join, Add, inputs), first, size)


@built_in(model())
def concat(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """The terms or channels of two or more slots, one after another, of either symmetry."""
    size, first = _joined_size(inputs), inputs[0]
    if isinstance(first, MultivectorSpec):
        output = _with_channels(first, (sum(x.mv_channels for x in inputs), sum(x.s_channels for x in inputs)))
    else:
        output = holding(same_basis(inputs), Irreps([term for spec in inputs for term in global_irreps(spec)]))
    return Blueprint(partial(_join, Concat, inputs), output, size)


@built_in(
    model(
        lorentz.EquiLinear,
        **_OUT_CHANNELS,
        bias=Flag,
        initialization=choice("initialization", INITIALIZATIONS),
    ),
    takes_irreps=False,
)
def equi_linear(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """The most general equivariant linear map of multivectors and scalars."""
    spec, source = _multivector_input(inputs)
    target, build = _channel_map(lorentz.EquiLinear, spec, options)
    return Blueprint(
        build, _with_channels(spec, target), sizes.equi_linear(source, target, spec.subgroup, options["bias"])
    )


@built_in(model(lorentz.EquivariantGLU, **_OUT_CHANNELS, hidden=Count), takes_irreps=False)
def multivector_glu(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """A linear map of multivectors whose grades are gated by a function of the input's invariants."""
    spec, source = _multivector_input(inputs)
    target, build = _channel_map(lorentz.EquivariantGLU, spec, options)
    size = sizes.multivector_glu(source, target, spec.subgroup, options["hidden"])
    return Blueprint(build, _with_channels(spec, target), size)


@built_in(
    model(
        lorentz.MLPConfig,
        lorentz.PrimitivesConfig,
        mlp_ratio=Count,
        num_layers_mlp=Count,
        nonlinearity=choice("nonlinearity", LORENTZ_NONLINEARITIES),
        dropout_prob=Probability,
        geometric_product=Flag,
        bivector=Flag,
    ),
    takes_irreps=False,
)
def geo_mlp(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """The MLP of an L-GATr block: geometric products, gates and linear maps."""
    spec, channels = _multivector_input(inputs)
    size = sizes.geo_mlp(channels, spec.subgroup, options)
    primitives = lorentz.PrimitivesConfig(spec.subgroup, options.pop("bivector"), options.pop("geometric_product"))
    return Blueprint(partial(lorentz.GeoMLP, lorentz.MLPConfig(*channels, **options), primitives), spec, size)


@built_in(model(lorentz.EquiLayerNorm, epsilon=Number, gain=Number, elementwise_affine=Flag), takes_irreps=False)
def equi_layer_norm(options: Options, inputs: Sequence[Spec]) -> Blueprint:
    """Layer normalisation of multivectors and scalars."""
    spec, channels = _multivector_input(inputs)
    size = sizes.channelwise(channels, options["elementwise_affine"] * (5 * channels[0] + channels[1]))
    return Blueprint(partial(lorentz.EquiLayerNorm, *channels, **options), spec, size)


def _multivector_input(inputs: Sequence[Spec]) -> tuple[MultivectorSpec, sizes.Channels]:
    if not isinstance(spec := only(inputs), MultivectorSpec):
        raise ValueError(f"Expected multivector features, but got {describe(spec)}.")
    return spec, (spec.mv_channels, spec.s_channels)


def _with_channels(spec: MultivectorSpec, channels: sizes.Channels) -> MultivectorSpec:
    return replace(spec, mv_channels=channels[0], s_channels=channels[1])


def _channel_map(layer: Any, spec: MultivectorSpec, options: Options) -> tuple[sizes.Channels, Callable[[], nn.Module]]:
    """The output's channels, which default to the input's, and the constructor of a layer that maps onto them."""
    mv, s = options.pop("out_mv_channels"), options.pop("out_s_channels")
    mv, s = spec.mv_channels if mv is None else mv, spec.s_channels if s is None else s
    primitives = lorentz.PrimitivesConfig(spec.subgroup)
    return (mv, s), partial(layer, spec.mv_channels, mv, primitives, spec.s_channels, s, **options)


def _joined_size(inputs: Sequence[Spec]) -> sizes.Size:
    if len(inputs) < 2:
        raise ValueError(f"The transform takes 2 or more inputs, but got {len(inputs)}.")
    first, size = inputs[0], sizes.Size()
    same_basis(inputs)
    for spec in inputs:
        if rows_of(spec) != rows_of(first):
            raise ValueError(f"Joined slots need one domain and support, but got {rows_of(first)} and {rows_of(spec)}.")
        if getattr(spec, "subgroup", None) != getattr(first, "subgroup", None):
            raise ValueError(f"Joined slots need one symmetry group, but got {describe(first)} and {describe(spec)}.")
        if isinstance(spec, MultivectorSpec):
            size += sizes.channelwise((spec.mv_channels, spec.s_channels))
        else:
            size += sizes.termwise(global_irreps(spec))
    return size


def _join(kind: type[Add | Concat], inputs: Sequence[Spec]) -> nn.Module:
    return kind([layouts_of(spec) or () for spec in inputs])
