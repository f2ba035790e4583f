"""The form of a recipe: its keys, and the types of their values. What the names mean is the loader's business."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from equifuse.pipeline import limits
from equifuse.pipeline.document import Node
from equifuse.pipeline.errors import OptionError, RecipeError, brief, unknown
from equifuse.pipeline.options import Channels, Flag, Layout, model, validated
from equifuse.pipeline.specs import FeatureSpec, MultivectorSpec, Spec, check_spec, is_spec
from equifuse.pipeline.wiring import Stage

_RECIPE_KEYS = ("inputs", "stages", "outputs")
_STAGE_KEYS = ("id", "transform", "inputs", "outputs", "options", "enabled", "role")
_FEATURES = model(FeatureSpec, domain=str, representation=str, irreps=Layout, frame=str, width=Channels, support=str)
_MULTIVECTORS = model(
    MultivectorSpec, domain=str, mv_channels=Channels, s_channels=Channels, subgroup=Flag, support=str
)


@dataclass(frozen=True)
class Recipe:
    """``outputs`` maps each name to its slot and that entry's node, or is ``None`` if the recipe leaves them out."""

    inputs: dict[str, Spec]
    stages: list[tuple[Stage, Node]]
    outputs: dict[str, tuple[str, Node]] | None


@contextmanager
def located(node: Node, stage: str | None = None) -> Iterator[None]:
    """Report what goes wrong inside at this node, unless the error knows a better place."""
    try:
        yield
    except RecipeError as error:
        raise RecipeError(error.cause, None, error.line or node.line, error.stage or stage) from error.__cause__
    except ValueError as error:
        path = error.path if isinstance(error, OptionError) else ()
        raise RecipeError(str(error), None, node.at(path).line, stage) from None


def read_recipe(root: Node) -> Recipe:
    if isinstance(root.value, dict) and "pipeline" in root.value:
        root = _entries(root, "The file", ["pipeline"])["pipeline"]
    if isinstance(root.value, list):
        root = Node({"stages": root}, root.line)
    if isinstance(root.value, dict) and "plugins" in root.value:
        cause = "Unknown key 'plugins': a recipe never imports code. Import the plugin first, or pass --plugin."
        raise RecipeError(cause, line=root.value["plugins"].line)
    entries = _entries(root, "A recipe", _RECIPE_KEYS, required=["stages"])
    stages = _items(entries["stages"], "stages")
    with located(entries["stages"]):
        limits.STAGES.check(len(stages))
        if not stages:
            raise ValueError("A recipe needs at least one stage.")
    inputs = read_inputs(entries.get("inputs", Node(None)))
    return Recipe(inputs, [(_stage(node), node) for node in stages], _outputs(entries.get("outputs", Node(None))))


def read_inputs(node: Node) -> dict[str, Spec]:
    specs = {}
    for name, entry in ({} if node.value is None else _entries(node, "inputs")).items():
        with located(entry):
            if _name(Node(name), "An input") == "self":
                raise ValueError("An input cannot be named 'self', since inputs are keywords of a module call.")
            specs[name] = _spec(entry, name)
            check_spec(specs[name])
    return specs


def options_of(stage: Node) -> dict[str, Any]:
    node = stage.value.get("options", Node(None))
    entries = {} if node.value is None else _entries(node, "options")
    for name, entry in entries.items():
        if entry.bare == "":
            raise RecipeError(f"The option {brief(name)} has no value. Give one, or remove it.", line=entry.line)
    return Node(entries).data()


def _spec(node: Node, name: str) -> Spec:
    if is_spec(node.value):
        return node.value
    keys = _FEATURES.model_fields.keys() | _MULTIVECTORS.model_fields.keys()
    given = Node(_entries(node, f"The input {name!r}", sorted(keys))).data()
    if given.keys() <= _FEATURES.model_fields.keys():
        return FeatureSpec(**validated(_FEATURES, given, "key"))
    return MultivectorSpec(**validated(_MULTIVECTORS, given, "multivector key"))


def _stage(node: Node) -> Stage:
    has_id = isinstance(node.value, dict) and "id" in node.value
    name = _name(node.value["id"], "An id") if has_id else None
    with located(node, name):
        if has_id and "initialization" in node.value:
            cause = (
                "The key initialization is not supported. After loading, set the weights of pipeline.transforms[id]."
            )
            raise OptionError(cause, ("initialization",))
        entries = _entries(node, "A stage", _STAGE_KEYS, required=_STAGE_KEYS[:4])
        options_of(node)
        inputs, outputs = (_slots(entries[key], key) for key in ("inputs", "outputs"))
        assert name is not None
        role = _name(entries["role"], "A role") if "role" in entries else "feature"
        enabled = Node({"enabled": entries.get("enabled", Node(True))}).data()["enabled"]
        if not isinstance(enabled, bool):
            raise OptionError(f"enabled must be true or false, but got {brief(enabled)}.", ("enabled",))
        if not enabled and (not inputs or len(outputs) != 1):
            raise OptionError(
                "A disabled stage passes on its first input, so it needs one, and 1 output.", ("enabled",)
            )
        return Stage(name, _name(entries["transform"], "A transform"), inputs, outputs, role, enabled)


def _slots(node: Node, key: str) -> tuple[str, ...]:
    with located(node):
        limits.PORTS.check(len(items := _items(node, key)))
    return tuple(_name(item, "A slot") for item in items)


def _outputs(node: Node) -> dict[str, tuple[str, Node]] | None:
    if node.value is None:
        return None
    if isinstance(node.value, list):
        pairs = [(_name(item, "A slot"), item) for item in node.value]
    else:
        pairs = [(_name(Node(key, x.line), "An output"), x) for key, x in _entries(node, "outputs").items()]
    if not pairs:
        raise RecipeError("outputs is empty. Name a slot, or leave the key out.", line=node.line)
    return {name: (_name(entry, "A slot"), entry) for name, entry in pairs}


def _entries(
    node: Node, what: str, keys: Collection[str] | None = None, required: Collection[str] = ()
) -> Mapping[str, Node]:
    if not isinstance(node.value, dict):
        expected = f" with the keys {', '.join(keys)}" if keys else ""
        raise RecipeError(f"{what} must be a mapping{expected}, but got {_got(node)}.", line=node.line)
    for key, entry in node.value.items():
        if keys is not None and key not in keys:
            raise RecipeError(unknown("key", key, keys), line=entry.line)
    for key in required:
        if key not in node.value:
            raise RecipeError(f"{what} needs the key {key}.", line=node.line)
    return node.value


def _items(node: Node, what: str) -> list[Node]:
    if not isinstance(node.value, list):
        fix = " Put it in [brackets]." if isinstance(node.value, str) else ""
        raise RecipeError(f"{what} must be a list, but got {_got(node)}.{fix}", line=node.line)
    return node.value


def _name(node: Node, what: str) -> str:
    name = node.value
    with located(node):
        if not isinstance(name, str):
            fix = " Put it in quotes." if node.bare else ""
            raise ValueError(f"{what} must be a name, but got {_got(node)}.{fix}")
        limits.NAME.check(len(name))
        if not name.strip() or not name.isprintable():
            raise ValueError(f"{what} must be a name of printable characters, but got {brief(name)}.")
    return name


def _got(node: Node) -> str:
    return "nothing" if node.value is None else brief(node.data())
