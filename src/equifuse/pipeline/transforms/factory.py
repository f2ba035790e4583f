"""What a built-in transform is, and the questions that each asks of its input specs."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import BaseModel
from torch import nn

from equifuse.o3.irreps import EVEN, Irreps, distinct
from equifuse.pipeline.options import validated
from equifuse.pipeline.specs import Spec, global_irreps, has_global_irreps, parse_irreps
from equifuse.pipeline.transforms.sizes import Size

Options = dict[str, Any]


class Blueprint(NamedTuple):
    """What a stage will be, before it is built. ``unread`` holds a sentence for each option that has no effect."""

    build: Callable[[], nn.Module]
    output: Spec
    size: Size
    unread: Mapping[str, str] = {}


MakeBlueprint = Callable[[Options, Sequence[Spec]], Blueprint]


class BuiltIn:
    """A factory ``(options, inputs, mapper) -> (module, output specs)`` that can also describe its stage unbuilt."""

    def __init__(self, make_blueprint: MakeBlueprint, options: type[BaseModel], takes_irreps: bool) -> None:
        self.make_blueprint, self.options, self.takes_irreps = make_blueprint, options, takes_irreps
        self.__name__, self.__doc__ = make_blueprint.__name__, make_blueprint.__doc__

    def blueprint(self, options: Mapping[str, Any], inputs: Sequence[Spec]) -> Blueprint:
        """Check the options and the inputs, and describe the stage. Only options that were given count as unread."""
        blueprint = self.make_blueprint(validated(self.options, options), inputs)
        unread = {name: blueprint.unread[name] for name in options if name in blueprint.unread}
        return blueprint._replace(unread=unread)

    def __call__(
        self, options: Mapping[str, Any], inputs: Sequence[Spec], mapper: object
    ) -> tuple[nn.Module, list[Spec]]:
        blueprint = self.blueprint(options, inputs)
        for cause in blueprint.unread.values():
            warnings.warn(cause, stacklevel=2)
        return blueprint.build(), [blueprint.output]


BUILT_IN: dict[str, BuiltIn] = {}


def built_in(options: type[BaseModel], takes_irreps: bool = True) -> Callable[[MakeBlueprint], MakeBlueprint]:
    """Register a function that makes a blueprint as the transform of the same name.

    ``takes_irreps`` says that the transform reads nothing but irreps on one set of rows.
    """

    def register(make_blueprint: MakeBlueprint) -> MakeBlueprint:
        BUILT_IN[make_blueprint.__name__] = BuiltIn(make_blueprint, options, takes_irreps)
        return make_blueprint

    return register


def only(inputs: Sequence[Spec]) -> Spec:
    if len(inputs) != 1:
        raise ValueError(f"The transform takes 1 input, but got {len(inputs)}. Join several with concat or add.")
    return inputs[0]


def irreps_input(inputs: Sequence[Spec]) -> tuple[Spec, Irreps]:
    spec = only(inputs)
    return spec, global_irreps(spec)


def layout_option(options: Options, name: str, default: Irreps) -> Irreps:
    return default if options[name] is None else parse_irreps(options[name])


def holding(spec: Spec, irreps: Irreps) -> Spec:
    """The spec with other irreps. Its other fields stay, a plugin's own too, unless the irreps contradict them."""
    if irreps == global_irreps(spec):
        return spec
    if spec.representation == "scalar" and set(distinct(irreps)) <= {EVEN}:
        return replace(spec, irreps=str(irreps), width=irreps.dim)
    return replace(spec, representation="irreps", irreps=str(irreps), width=None)


def same_basis(inputs: Sequence[Spec]) -> Spec:
    """Check that the inputs agree in their order of axes, which MANDALA's specs state as ``angular_basis``.

    It returns the first spec with a degree above 0, or else the first of all.
    """

    def turns(spec: Spec) -> bool:
        return has_global_irreps(spec) and any(ir.l > 0 for ir in distinct(global_irreps(spec)))

    turning = [spec for spec in inputs if turns(spec)]
    bases = dict.fromkeys(getattr(spec, "angular_basis", None) or "xyz" for spec in turning)
    if len(bases) > 1:
        raise ValueError(f"Joined slots need one angular basis, but got {' and '.join(bases)}. Convert one of them.")
    return (turning or inputs)[0]
