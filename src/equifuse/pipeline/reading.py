"""Reads a node of a recipe as a mapping, a list or a name, and gives every mistake its line."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from equifuse.pipeline import limits
from equifuse.pipeline.document import Node
from equifuse.pipeline.errors import OptionError, RecipeError, brief, unknown

STAGE_KEYS = ("id", "transform", "inputs", "outputs", "options", "enabled", "role", "repeat")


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


def entries_of(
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


def items_of(node: Node, what: str) -> list[Node]:
    if not isinstance(node.value, list):
        fix = " Put it in [brackets]." if isinstance(node.value, str) else ""
        raise RecipeError(f"{what} must be a list, but got {_got(node)}.{fix}", line=node.line)
    return node.value


def name_of(node: Node, what: str) -> str:
    name = node.value
    with located(node):
        if not isinstance(name, str):
            fix = " Put it in quotes." if node.bare else ""
            raise ValueError(f"{what} must be a name, but got {_got(node)}.{fix}")
        limits.NAME.check(len(name))
        if not name.strip() or not name.isprintable():
            raise ValueError(f"{what} must be a name of printable characters, but got {brief(name)}.")
    return name


def slots_of(node: Node, key: str) -> tuple[str, ...]:
    with located(node):
        limits.PORTS.check(len(items := items_of(node, key)))
    return tuple(name_of(item, "A slot") for item in items)


def option_nodes(holder: Node) -> Mapping[str, Node]:
    """The entries under the key ``options`` of a stage or a block."""
    node = holder.value.get("options", Node(None))
    return {} if node.value is None else entries_of(node, "options")


def is_enabled(stage: Node) -> bool:
    enabled = stage.value.get("enabled", Node(True)).data()
    if not isinstance(enabled, bool):
        raise OptionError(f"enabled must be true or false, but got {brief(enabled)}.", ("enabled",))
    return enabled


def _got(node: Node) -> str:
    return "nothing" if node.value is None else brief(node.data())
