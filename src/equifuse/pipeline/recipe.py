"""The form of a recipe: its keys, and the types of their values. What the names mean is the loader's business."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from equifuse.pipeline.blocks import Expansion
from equifuse.pipeline.document import Node
from equifuse.pipeline.errors import OptionError, RecipeError, brief
from equifuse.pipeline.options import Channels, Flag, Layout, model, validated
from equifuse.pipeline.potential import Header, read_header
from equifuse.pipeline.reading import entries_of, is_enabled, located, name_of, option_nodes, slots_of
from equifuse.pipeline.specs import FeatureSpec, MultivectorSpec, Spec, check_spec, is_spec
from equifuse.pipeline.wiring import Stage

_RECIPE_KEYS = ("inputs", "stages", "outputs", "blocks", "potential")
_FEATURES = model(FeatureSpec, domain=str, representation=str, irreps=Layout, frame=str, width=Channels, support=str)
_MULTIVECTORS = model(
    MultivectorSpec, domain=str, mv_channels=Channels, s_channels=Channels, subgroup=Flag, support=str
)


@dataclass(frozen=True)
class Recipe:
    """A recipe with its blocks and repeats written out.

    Attributes:
        outputs: for each name, its slot and that entry's node. ``None`` if the recipe leaves them out.
        blocks: the names of its blocks. Only a disabled stage still has one as its transform.
        expanded: the ids of the stages that were replaced by several.
    """

    inputs: dict[str, Spec]
    stages: list[tuple[Stage, Node]]
    outputs: dict[str, tuple[str, Node]] | None
    blocks: Collection[str]
    expanded: Collection[str]
    potential: Header | None


def read_recipe(root: Node, options: Mapping[str, Node]) -> Recipe:
    """Read a recipe from its tree. ``options`` holds, by stage id, options that add to the recipe's or replace them."""
    if isinstance(root.value, dict) and "pipeline" in root.value:
        root = entries_of(root, "The file", ["pipeline"])["pipeline"]
    if isinstance(root.value, list):
        root = Node({"stages": root}, root.line)
    if isinstance(root.value, dict) and "plugins" in root.value:
        cause = "Unknown key 'plugins': a recipe never imports code. Import the plugin first, or pass --plugin."
        raise RecipeError(cause, line=root.value["plugins"].line)
    entries = entries_of(root, "A recipe", _RECIPE_KEYS, required=["stages"])
    expansion = Expansion(entries.get("blocks", Node(None)), options)
    stages = [(_stage(node), node) for node in expansion.stages(entries["stages"])]
    inputs = read_inputs(entries.get("inputs", Node(None)))
    potential = None
    if "potential" in entries:
        potential = read_header(entries["potential"])
        if inputs:
            cause = f"A potential's inputs are given: {', '.join(potential.inputs)}. Remove the key inputs."
            raise RecipeError(cause, line=entries["inputs"].line)
        inputs = potential.inputs
    outputs = _outputs(entries.get("outputs", Node(None)))
    return Recipe(inputs, stages, outputs, expansion.blocks.keys(), expansion.expanded, potential)


def read_inputs(node: Node) -> dict[str, Spec]:
    specs = {}
    declared = {} if node.value is None else entries_of(node, "inputs")
    for name, entry in declared.items():
        with located(entry):
            if name_of(Node(name), "An input") == "self":
                raise ValueError("An input cannot be named 'self', since inputs are keywords of a module call.")
            specs[name] = _spec(entry, name)
            check_spec(specs[name])
    return specs


def options_of(stage: Node) -> dict[str, Any]:
    entries = option_nodes(stage)
    for name, entry in entries.items():
        if entry.bare == "":
            raise RecipeError(f"The option {brief(name)} has no value. Give one, or remove it.", line=entry.line)
    return Node(dict(entries)).data()


def _spec(node: Node, name: str) -> Spec:
    if is_spec(node.value):
        return node.value
    keys = _FEATURES.model_fields.keys() | _MULTIVECTORS.model_fields.keys()
    given = Node(entries_of(node, f"The input {name!r}", sorted(keys))).data()
    if given.keys() <= _FEATURES.model_fields.keys():
        return FeatureSpec(**validated(_FEATURES, given, "key"))
    return MultivectorSpec(**validated(_MULTIVECTORS, given, "multivector key"))


def _stage(node: Node) -> Stage:
    entries, name = node.value, name_of(node.value["id"], "An id")
    with located(node, name):
        options_of(node)
        inputs, outputs = (slots_of(entries[key], key) for key in ("inputs", "outputs"))
        role = name_of(entries["role"], "A role") if "role" in entries else "feature"
        enabled = is_enabled(node)
        if not enabled and (not inputs or len(outputs) != 1):
            raise OptionError(
                "A disabled stage passes on its first input, so it needs one, and 1 output.", ("enabled",)
            )
        return Stage(name, name_of(entries["transform"], "A transform"), inputs, outputs, role, enabled)


def _outputs(node: Node) -> dict[str, tuple[str, Node]] | None:
    if node.value is None:
        return None
    if isinstance(node.value, list):
        pairs = [(name_of(item, "A slot"), item) for item in node.value]
    else:
        pairs = [(name_of(Node(key, x.line), "An output"), x) for key, x in entries_of(node, "outputs").items()]
    if not pairs:
        raise RecipeError("outputs is empty. Name a slot, or leave the key out.", line=node.line)
    return {name: (name_of(entry, "A slot"), entry) for name, entry in pairs}
