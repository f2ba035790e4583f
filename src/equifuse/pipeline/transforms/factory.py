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


Planner = Callable[[Options, Sequence[Spec]], Blueprint]


class BuiltIn:
    """A factory ``(options, inputs, mapper) -> (module, output specs)`` that can also plan without building."""

    def __init__(self, planner: Planner, options: type[BaseModel], takes_irreps: bool) -> None:
        self.planner, self.options, self.takes_irreps = planner, options, takes_irreps
        self.__name__, self.__doc__ = planner.__name__, planner.__doc__

    def plan(self, options: Mapping[str, Any], inputs: Sequence[Spec]) -> Blueprint:
        plan = self.planner(validated(self.options, options), inputs)
        return plan._replace(unread={name: plan.unread[name] for name in options if name in plan.unread})

    def __call__(self, options: Mapping[str, Any], inputs: Sequence[Spec], mapper: Any) -> tuple[nn.Module, list[Spec]]:
        plan = self.plan(options, inputs)
        for cause in plan.unread.values():
            warnings.warn(cause, stacklevel=2)
        return plan.build(), [plan.output]


BUILT_IN: dict[str, BuiltIn] = {}


def built_in(options: type[BaseModel], takes_irreps: bool = True) -> Callable[[Planner], Planner]:
    """Register a planner under its name. ``takes_irreps`` says that it reads nothing but irreps on one set of rows."""

    def register(planner: Planner) -> Planner:
        BUILT_IN[planner.__name__] = BuiltIn(planner, options, takes_irreps)
        return planner

    return register


def only(inputs: Sequence[Spec]) -> Spec:
    if len(inputs) != 1:
        raise ValueError(f"The transform takes 1 input, but got {len(inputs)}. Join several with concat or add.")
    return inputs[0]


def irreps_input(inputs: Sequence[Spec]) -> tuple[Spec, Irreps]:
    return (spec := only(inputs)), global_irreps(spec)


def layout_option(options: Options, name: str, default: Irreps) -> Irreps:
    return default if options[name] is None else parse_irreps(options[name])


def holding(spec: Spec, irreps: Irreps) -> Spec:
    """The spec with other irreps. Each other field stays, a host's own too, unless the irreps contradict it."""
    if irreps == global_irreps(spec):
        return spec
    if spec.representation == "scalar" and set(distinct(irreps)) <= {EVEN}:
        return replace(spec, irreps=str(irreps), width=irreps.dim)
    return replace(spec, representation="irreps", irreps=str(irreps), width=None)


def same_basis(inputs: Sequence[Spec]) -> Spec:
    """The first spec with a degree above 0, or else the first. A host's specs may state their order of axes."""
    turning = [x for x in inputs if has_global_irreps(x) and any(ir.l for ir in distinct(global_irreps(x)))]
    bases = dict.fromkeys(getattr(spec, "angular_basis", None) or "xyz" for spec in turning)
    if len(bases) > 1:
        raise ValueError(f"Joined slots need one angular basis, but got {' and '.join(bases)}. Convert one of them.")
    return (turning or inputs)[0]
