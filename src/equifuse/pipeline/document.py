"""A recipe as a tree of values that know their lines, from YAML or from parsed data.

The tree is built from the parser's events. So no tag is ever constructed, and a limit stops the reading at once.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from equifuse.pipeline import limits
from equifuse.pipeline.errors import RecipeError, brief

_STANDARD = "tag:yaml.org,2002:"
_TAGS = {_STANDARD + kind for kind in ("str", "int", "float", "bool", "null", "seq", "map", "merge")} | {None, "!"}

# YAML's core schema, except that `0x1e` is a layout and not thirty.
_PLAIN: dict[str, Callable[[str], Any]] = {
    r"~|null|Null|NULL|": lambda text: None,
    r"true|True|TRUE|false|False|FALSE": lambda text: text.lower() == "true",
    r"[-+]?[0-9](_?[0-9]){0,99}": int,
    r"(?!0x[0-9]+e$)0x[0-9a-fA-F]{1,99}|0o[0-7]{1,99}": lambda text: int(text, 0),
    r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?": float,
    r"[-+]?\.(inf|Inf|INF|nan|NaN|NAN)": lambda text: float(text.replace(".", "")),
}
_SCALARS = [(re.compile(pattern).fullmatch, convert) for pattern, convert in _PLAIN.items()]
_FIXES = {"'\\t'": "Use spaces, not tabs.", "'`'": "Remove the Markdown code fence."}
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}


@dataclass(frozen=True)
class Node:
    """A value of a recipe, with its line. It is a leaf, a list of nodes or a dict of nodes.

    An entry of a mapping has the line of its key.
    """

    value: Any
    line: int | None = None
    bare: str | None = None  # The text of a scalar that was written without quotes.

    def data(self) -> Any:
        """The node as dicts, lists and scalars.

        A bare ``no`` becomes false, as in YAML 1.1, since as text it would switch an option on.
        """
        if isinstance(self.value, dict):
            return {key: node.data() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.data() for node in self.value]
        return _SWITCHES.get((self.bare or "").lower(), self.value)

    def at(self, path: Iterable[str | int]) -> Node:
        """The deepest node along a path of keys and positions."""
        node = self
        for key in path:
            children = dict(enumerate(node.value)) if isinstance(node.value, list) else node.value
            if not isinstance(children, dict) or key not in children:
                break
            node = children[key]
        return node


def read(path: Path) -> Node:
    with path.open("rb") as file:
        return parse(file.read(limits.SIZE.most + 1))


def parse(text: bytes) -> Node:
    if len(text) > limits.SIZE.most:
        raise RecipeError(limits.SIZE.refusal())
    stream = YAML(typ="safe", pure=True).parse(text)
    reader = _Reader(stream)
    try:
        starts = (event for event in stream if isinstance(event, events.DocumentStartEvent))
        roots = [reader.node(next(stream), 0) for _ in starts]
        documents = [root for root in roots if root.value is not None]
    except MarkedYAMLError as error:
        raise reader.error(_syntax(error, text), (error.problem_mark or error.context_mark).line + 1) from None
    except ReaderError as error:
        cause = f"Not readable as text: {error.reason}. Save the file as UTF-8."
        raise RecipeError(cause, line=text.count(b"\n", 0, error.position) + 1) from None
    except RecipeError:
        raise
    except (AssertionError, ValueError, OverflowError) as error:  # As ruamel refuses a %YAML version or a \U escape.
        raise reader.error(f"Not valid YAML: {error}.", reader.line) from None
    if len(documents) > 1:
        raise RecipeError("A recipe is one YAML document, but a second starts here.", line=documents[1].line)
    if not documents:
        raise RecipeError("The file is empty. A recipe needs inputs and stages.", line=1)
    return documents[0]


def wrap(data: Any) -> Node:
    """The tree of data that is already parsed. It has no lines, and the same limits."""
    tally = Tally()

    def node(x: Any, depth: int) -> Node:
        tally.add(1, len(x) if isinstance(x, str) else 0, depth)
        if isinstance(x, Mapping):
            for key in x:
                if not isinstance(key, str):
                    raise RecipeError(f"A key must be text, but got {brief(key)}.")
            return Node({key: node(item, depth + 1) for key, item in x.items()})
        # Subclasses of tuple, such as Irreps, are values in their own right.
        if type(x) is tuple or (isinstance(x, Sequence) and not isinstance(x, str | bytes | tuple)):
            return Node([node(item, depth + 1) for item in x])
        return Node(x)

    return node(data, 0)


@dataclass
class Tally:
    """Counts a tree as it grows, and refuses it at the limits."""

    values: int = 0
    characters: int = 0
    deepest: int = 0

    def add(self, values: int, characters: int, depth: int, line: int | None = None) -> None:
        self.values += values
        self.characters += characters
        self.deepest = max(self.deepest, depth)
        for limit, amount in ((limits.VALUES, self.values), (limits.TEXT, self.characters), (limits.NESTING, depth)):
            if amount > limit.most:
                raise RecipeError(limit.refusal(), line=line)


class _Reader:
    def __init__(self, stream: Iterator[Any]) -> None:
        self.stream = stream
        self.line = 1
        self.tally = Tally()
        self.anchors: dict[str, tuple[Node, int, int, int]] = {}  # With what each use adds to the tally.
        self.open: list[dict[str, Node]] = []  # The mappings that are being read, outermost first.

    def error(self, cause: str, line: int | None) -> RecipeError:
        ids = [entries["id"].value for entries in self.open if "id" in entries]
        stage = ids[0][: limits.NAME.most] if ids and isinstance(ids[0], str) else None
        return RecipeError(cause, line=line, stage=stage)

    def node(self, event: Any, depth: int) -> Node:
        self.line = line = event.start_mark.line + 1
        tally = self.tally
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self.anchors:
                raise self.error(
                    f"The alias *{event.anchor[:80]} needs a complete anchor of that name before it.", line
                )
            node, values, characters, height = self.anchors[event.anchor]
            tally.add(values, characters, depth + height, line)
            return Node(node.value, line, node.bare)
        if event.tag not in _TAGS:
            tag = brief(event.tag.replace(_STANDARD, "!!"))
            raise self.error(f"The tag {tag} is not allowed: a recipe holds plain data and never runs code.", line)
        values, characters, outer = tally.values, tally.characters, tally.deepest
        tally.deepest = 0  # From here it measures this node alone, in case it has an anchor.
        tally.add(1, len(getattr(event, "value", "")), depth, line)
        if isinstance(event, events.ScalarEvent):
            node = _scalar(event, line)
        elif isinstance(event, events.SequenceStartEvent):
            node = Node(list(self.children(depth + 1)), line)
        else:
            node = Node(self.mapping(depth + 1), line)
        if event.anchor:
            added = tally.values - values, tally.characters - characters, tally.deepest - depth
            self.anchors[event.anchor] = (node, *added)
        tally.deepest = max(outer, tally.deepest)
        return node

    def children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self.stream), events.CollectionEndEvent):
            yield self.node(event, depth)

    def mapping(self, depth: int) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        self.open.append(entries)
        children = self.children(depth)
        for key in children:
            name = key.value if key.bare is None else key.bare
            if not isinstance(name, str):
                raise self.error(f"A key must be text, but got {brief(key.data())}.", key.line)
            if name in entries:
                raise self.error(f"Duplicate key {brief(name)}: line {entries[name].line} has it already.", key.line)
            node = next(children)
            entries[name] = Node(node.value, key.line, node.bare)
        merged: dict[str, Node] = {}
        if merge := entries.pop("<<", None):
            for source in reversed(merge.value) if isinstance(merge.value, list) else [merge]:
                if not isinstance(source.value, dict):
                    raise self.error(f"The key << merges mappings, but got {brief(source.data())}.", merge.line)
                merged |= source.value
        self.open.pop()
        return merged | entries


def _scalar(event: Any, line: int) -> Node:
    text = event.value
    if event.tag in ("!", _STANDARD + "str") or (event.style and event.tag is None):
        return Node(text, line)
    for matches, convert in _SCALARS:
        if matches(text):
            return Node(convert(text), line, text)
    return Node(text, line, text)


def _syntax(error: MarkedYAMLError, text: bytes) -> str:
    context = f"{error.context} from line {error.context_mark.line + 1}, " if error.context_mark else ""
    fixes = [fix for found, fix in _FIXES.items() if found in error.problem]
    if pasted := re.search(rb"^[^#\n]*\xc2\xa0", text, re.MULTILINE):
        line = text.count(b"\n", 0, pasted.start()) + 1
        fixes.append(f"Line {line} has a no-break space: type an ordinary one.")
    return " ".join([f"Not valid YAML: {context}{error.problem[:200]}.", *fixes])
