"""A recipe as a force field."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from equifuse.o3.irreps import Irreps
from equifuse.pipeline import limits
from equifuse.pipeline.document import Node
from equifuse.pipeline.errors import RecipeError
from equifuse.pipeline.module import Pipeline, Slots, store, trace_stage
from equifuse.pipeline.options import Number, Positive, model, validated
from equifuse.pipeline.reading import entries_of, items_of, located, name_of
from equifuse.pipeline.specs import FeatureSpec, Spec, describe, global_irreps, has_global_irreps, rows_of
from equifuse.potential import Info, Potential
from equifuse.structures.elements import atomic_numbers_of
from equifuse.tracing.tracer import result_layouts, watch

_KEYS = ("elements", "cutoff", "energies", "info")
_CUTOFF, _ENERGY = model(cutoff=(Positive, ...)), model(energy=(Number, ...))


class Header(NamedTuple):
    """What stands under a recipe's key ``potential``: the arguments of ``Potential``."""

    numbers: tuple[int, ...]
    cutoff: float
    energies: Mapping[str | int, float] | None
    info: Mapping[str, Info]
    line: int | None

    @property
    def inputs(self) -> dict[str, Spec]:
        """The slots that the stages may read."""
        specs = {
            "species": FeatureSpec("node", "species", width=len(self.numbers)),
            "vectors": FeatureSpec("edge", irreps="1o"),
            "edges": FeatureSpec("edge", "edge_index"),
            "batch": FeatureSpec("node", "batch"),
            "reverse": FeatureSpec("edge", "reverse"),
        }
        for name, entry in self.info.items():
            if entry.choices is None:
                specs[name] = FeatureSpec("node", irreps="0e")
            else:
                specs[name] = FeatureSpec("node", "species", width=len(entry.choices))
        return specs


class RecipePotential(Potential):
    """The stages of a recipe as a :class:`Potential`. Their modules are in ``transforms``, by id."""

    def __init__(self, pipeline: Pipeline, header: Header) -> None:
        self.wiring = pipeline.wiring
        self.names = list(dict.fromkeys(["species", "vectors", "edges", *header.info, *self.wiring.required]))
        super().__init__(header.numbers, header.cutoff, header.energies, **header.info)
        self.transforms = pipeline.transforms

    def input_names(self) -> list[str]:
        return self.names

    def trace(self, *inputs: Any) -> Any:
        watch(self.transforms)
        slots: Slots = {}
        store(self.wiring, slots, self.names, inputs)
        for stage in self.wiring.stages:
            trace_stage(self.wiring, stage, self.transforms[stage.id], slots)
        (output,) = self.wiring.outputs.values()
        return slots[output][0]


def read_header(node: Node) -> Header:
    entries = entries_of(node, "potential", _KEYS, required=_KEYS[:2])
    with located(entries["elements"]):
        elements = items_of(entries["elements"], "elements")
        limits.SPECIES.check(len(elements))
        numbers = atomic_numbers_of([x.value if type(x.value) is int else name_of(x, "An element") for x in elements])
    with located(node):
        cutoff = validated(_CUTOFF, {"cutoff": entries["cutoff"].data()}, "key")["cutoff"]
    energies: dict[str | int, float] | None = None
    if "energies" in entries:
        energies = {}
        for element, entry in entries_of(entries["energies"], "energies").items():
            with located(entry):
                energy = validated(_ENERGY, {"energy": entry.data()}, "key")["energy"]
            energies[int(element) if element.isdecimal() else element] = energy
    declared = entries_of(entries["info"], "info") if "info" in entries else {}
    info = {name_of(Node(name, entry.line), "An input"): _info(entry, name) for name, entry in declared.items()}
    return Header(numbers, cutoff, energies, info, node.line)


def as_potential(pipeline: Pipeline, header: Header) -> RecipePotential:
    """The potential, traced once, so that a step which it refuses shows now."""
    outputs = [pipeline.specs[slot] for slot in pipeline.wiring.outputs.values()]
    if len(outputs) != 1 or not _is_energy(outputs[0]):
        got = ", ".join(f"{describe(spec)} on {spec.domain}" for spec in outputs)
        cause = f"A potential has one output, each atom's energy as 1x0e on node, but got {got}."
        raise RecipeError(cause, line=header.line)
    try:
        potential = RecipePotential(pipeline, header)
        result_layouts(potential, potential.equation(), potential.layouts.values())
    except (TypeError, ValueError) as error:
        raise RecipeError(str(error), line=header.line) from error
    return potential


def _is_energy(spec: Spec) -> bool:
    return (
        has_global_irreps(spec) and global_irreps(spec).simplify() == Irreps("0e") and rows_of(spec) == ("node", None)
    )


def _info(node: Node, name: str) -> Info:
    entries = {} if node.value is None else entries_of(node, f"The input {name!r}", ("default", "choices", "key"))
    with located(node):
        if name in ("self", "elements", "cutoff", "energies"):
            raise ValueError(f"An input cannot be named {name!r}. Give it another name, with key: {name}.")
        choices = None
        if "choices" in entries:
            choices = [_number_or_text(x) for x in items_of(entries["choices"], "choices")]
        default = _number_or_text(entries["default"]) if "default" in entries else None
        return Info(default, choices, name_of(entries["key"], "A key") if "key" in entries else None)


def _number_or_text(node: Node) -> float | str:
    return node.value if type(node.value) in (int, float) else name_of(node, "A value that is no number")
