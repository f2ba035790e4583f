"""The built-in transforms. Each states its output and its size before it builds anything."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from pydantic import BaseModel
from torch import nn

from equifuse import lorentz, o3
from equifuse.lorentz.linear import SCHEMES as INITIALIZATIONS
from equifuse.lorentz.nonlinearity import NAMES as LORENTZ_NONLINEARITIES
from equifuse.o3 import Irreps
from equifuse.o3.e3mlp import NONLINEARITIES, VARIANTS
from equifuse.o3.features import SIZES
from equifuse.pipeline.options import (
    Channels,
    Count,
    Flag,
    Flags,
    Layout,
    Number,
    Positive,
    Probability,
    choice,
    model,
    validated,
)
from equifuse.pipeline.specs import MultivectorSpec, Spec, describe, global_irreps, layouts_of, parse_irreps, rows_of
from equifuse.pipeline.transforms import sizes
from equifuse.pipeline.transforms.joins import Add, Concat
from equifuse.tracing.activations import NAMED

Options = dict[str, Any]


class Plan(NamedTuple):
    build: Callable[[], nn.Module]
    output: Spec
    size: sizes.Size


Planner = Callable[[Options, Sequence[Spec]], Plan]


class BuiltIn:
    """A factory ``(options, inputs, mapper) -> (module, output specs)`` that can also plan without building."""

    def __init__(self, planner: Planner, options: type[BaseModel], takes_irreps: bool) -> None:
        self.planner, self.options, self.takes_irreps = planner, options, takes_irreps
        self.__name__, self.__doc__ = planner.__name__, planner.__doc__

    def plan(self, options: Mapping[str, Any], inputs: Sequence[Spec]) -> Plan:
        return self.planner(validated(self.options, options), inputs)

    def __call__(self, options: Mapping[str, Any], inputs: Sequence[Spec], mapper: Any) -> tuple[nn.Module, list[Spec]]:
        plan = self.plan(options, inputs)
        return plan.build(), [plan.output]


BUILT_IN: dict[str, BuiltIn] = {}


def _built_in(options: type[BaseModel], takes_irreps: bool = True) -> Callable[[Planner], Planner]:
    def register(planner: Planner) -> Planner:
        BUILT_IN[planner.__name__] = BuiltIn(planner, options, takes_irreps)
        return planner

    return register


_INVARIANTS, _ACTIVATION = choice("invariants", SIZES), choice("activation", NAMED)
_GLU = {"hidden": Count, "invariants": _INVARIANTS, "bilinear": Flag, "bilinear_width": Count}
_OUT_CHANNELS = {"out_mv_channels": (Channels, None), "out_s_channels": (Channels, None)}


@_built_in(model(o3.EquivariantGLU, irreps_out=Layout, **_GLU))
def equivariant_glu(options: Options, inputs: Sequence[Spec]) -> Plan:
    """A linear map whose copies are gated by a function of the input's invariants."""
    spec, source = _irreps_input(inputs)
    target = _layout(options, "irreps_out", source)
    build = partial(o3.EquivariantGLU, source, **options)
    return Plan(build, _holding(spec, target), sizes.glu(source, target, options))


@_built_in(model(o3.GLUFeedForward, o3.EquivariantGLU, irreps_hidden=Layout, **_GLU))
def glu_feed_forward(options: Options, inputs: Sequence[Spec]) -> Plan:
    """Two GLUs, out to a wider layout and back, with a skip around them."""
    spec, source = _irreps_input(inputs)
    hidden = _layout(options, "irreps_hidden", Irreps([(2 * mul, ir) for mul, ir in source]))
    size = sizes.glu(source, hidden, options) + sizes.glu(hidden, source, options)
    return Plan(partial(o3.GLUFeedForward, source, **options), _holding(spec, source), size)


@_built_in(
    model(
        o3.E3MLP,
        irreps_hidden=Layout,
        irreps_out=Layout,
        variant=choice("variant", VARIANTS),
        layers=Count,
        activate_last=Flag,
        pre_norm=Flag,
        nonlinearity=choice("nonlinearity", NONLINEARITIES),
        scalar_activation=_ACTIVATION,
        gate_activation=_ACTIVATION,
        norm_activation=_ACTIVATION,
        biases=Flag,
        residual_scale=Number,
        film_hidden=Count,
        gate_hidden=Count,
        bilinear_width=Count,
        invariants=_INVARIANTS,
    )
)
def e3mlp(options: Options, inputs: Sequence[Spec]) -> Plan:
    """A stack of nonlinear blocks of one variant, then a linear map."""
    spec, source = _irreps_input(inputs)
    hidden, target = (_layout(options, name, source) for name in ("irreps_hidden", "irreps_out"))
    size = sizes.e3mlp(source, hidden, target, options)
    return Plan(partial(o3.E3MLP, source, **options), _holding(spec, target), size)


@_built_in(model(o3.Linear, irreps_out=(Layout, None), biases=Flags))
def irrep_linear(options: Options, inputs: Sequence[Spec]) -> Plan:
    """A linear map between the copies of each irrep."""
    spec, source = _irreps_input(inputs)
    target, biases = _layout(options, "irreps_out", source), options["biases"]
    build = partial(o3.Linear, source, target, biases=biases)
    return Plan(build, _holding(spec, target), sizes.linear(source, target, biases))


@_built_in(model(o3.RMSNorm, eps=Positive))
def rms_norm(options: Options, inputs: Sequence[Spec]) -> Plan:
    """Each term over its root mean square, with a gain per copy."""
    spec, source = _irreps_input(inputs)
    return Plan(partial(o3.RMSNorm, source, **options), _holding(spec, source), sizes.rms_norm(source))


@_built_in(model(p=(Probability, 0.1)))
def irrep_dropout(options: Options, inputs: Sequence[Spec]) -> Plan:
    """Drops whole copies in training."""
    spec, source = _irreps_input(inputs)
    return Plan(partial(o3.Dropout, source, **options), _holding(spec, source), sizes.termwise(source))


@_built_in(model())
def add(options: Options, inputs: Sequence[Spec]) -> Plan:
    """The sum of two or more slots of one layout, of either symmetry."""
    size, first = _joined_size(inputs), inputs[0]
    contents = [spec if isinstance(spec, MultivectorSpec) else global_irreps(spec).simplify() for spec in inputs]
    for spec, content in zip(inputs, contents, strict=True):
        if content != contents[0]:
            raise ValueError(
                f"A sum needs equal layouts, but got {describe(first)} and {describe(spec)}. "
                "Map one onto the other with irrep_linear or equi_linear."
            )
    return Plan(partial(_join, Add, inputs), first, size)


@_built_in(model())
def concat(options: Options, inputs: Sequence[Spec]) -> Plan:
    """The terms or channels of two or more slots, one after another, of either symmetry."""
    size, first = _joined_size(inputs), inputs[0]
    if isinstance(first, MultivectorSpec):
        output = _with_channels(first, (sum(x.mv_channels for x in inputs), sum(x.s_channels for x in inputs)))
    else:
        output = _holding(first, Irreps([term for spec in inputs for term in global_irreps(spec)]))
    return Plan(partial(_join, Concat, inputs), output, size)


@_built_in(
    model(
        lorentz.EquiLinear,
        **_OUT_CHANNELS,
        bias=Flag,
        initialization=choice("initialization", INITIALIZATIONS),
    ),
    takes_irreps=False,
)
def equi_linear(options: Options, inputs: Sequence[Spec]) -> Plan:
    """The most general equivariant linear map of multivectors and scalars."""
    spec, source = _multivector_input(inputs)
    target, build = _channel_map(lorentz.EquiLinear, spec, options)
    return Plan(build, _with_channels(spec, target), sizes.equi_linear(source, target, spec.subgroup, options["bias"]))


@_built_in(model(lorentz.EquivariantGLU, **_OUT_CHANNELS, hidden=Count), takes_irreps=False)
def multivector_glu(options: Options, inputs: Sequence[Spec]) -> Plan:
    """A linear map of multivectors whose grades are gated by a function of the input's invariants."""
    spec, source = _multivector_input(inputs)
    target, build = _channel_map(lorentz.EquivariantGLU, spec, options)
    size = sizes.multivector_glu(source, target, spec.subgroup, options["hidden"])
    return Plan(build, _with_channels(spec, target), size)


@_built_in(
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
def geo_mlp(options: Options, inputs: Sequence[Spec]) -> Plan:
    """The MLP of an L-GATr block: geometric products, gates and linear maps."""
    spec, channels = _multivector_input(inputs)
    size = sizes.geo_mlp(channels, spec.subgroup, options)
    primitives = lorentz.PrimitivesConfig(spec.subgroup, options.pop("bivector"), options.pop("geometric_product"))
    return Plan(partial(lorentz.GeoMLP, lorentz.MLPConfig(*channels, **options), primitives), spec, size)


@_built_in(model(lorentz.EquiLayerNorm, epsilon=Number, gain=Number, elementwise_affine=Flag), takes_irreps=False)
def equi_layer_norm(options: Options, inputs: Sequence[Spec]) -> Plan:
    """Layer normalisation of multivectors and scalars."""
    spec, channels = _multivector_input(inputs)
    size = sizes.channelwise(channels, options["elementwise_affine"] * (5 * channels[0] + channels[1]))
    return Plan(partial(lorentz.EquiLayerNorm, *channels, **options), spec, size)


def _only(inputs: Sequence[Spec]) -> Spec:
    if len(inputs) != 1:
        raise ValueError(f"The transform takes 1 input, but got {len(inputs)}. Join several with concat or add.")
    return inputs[0]


def _irreps_input(inputs: Sequence[Spec]) -> tuple[Spec, Irreps]:
    return (spec := _only(inputs)), global_irreps(spec)


def _multivector_input(inputs: Sequence[Spec]) -> tuple[MultivectorSpec, sizes.Channels]:
    if not isinstance(spec := _only(inputs), MultivectorSpec):
        raise ValueError(f"Expected multivector features, but got {describe(spec)}.")
    return spec, (spec.mv_channels, spec.s_channels)


def _layout(options: Options, name: str, default: Irreps) -> Irreps:
    return default if options[name] is None else parse_irreps(options[name])


def _holding(spec: Spec, irreps: Irreps) -> Spec:
    return replace(spec, representation="irreps", irreps=str(irreps), width=None)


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
