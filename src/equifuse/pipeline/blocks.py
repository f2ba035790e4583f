"""Writes out a recipe's blocks, which are groups of stages that it defines once, and its repeated stages.

The stage ``a`` that uses a block becomes the block's stages, and ``b`` among them becomes ``a_b``. The block's inputs
and outputs take the names that ``a`` gives them, and its other slots get the same prefix.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from equifuse.pipeline import limits
from equifuse.pipeline.document import Node, Tally
from equifuse.pipeline.errors import OptionError, RecipeError, brief, unknown
from equifuse.pipeline.reading import (
    STAGE_KEYS,
    entries_of,
    is_enabled,
    items_of,
    located,
    name_of,
    option_nodes,
    slots_of,
)

_BLOCK_KEYS = ("inputs", "outputs", "stages", "options", "summary")
_WHOLE = re.compile(r"\$(\w+)")
_INSIDE = re.compile(r"\$\((\w+)\)")


class _Block(NamedTuple):
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    stages: list[Node]
    defaults: Mapping[str, Node]
    above: frozenset[str]  # The blocks that its stages may use. So none can contain itself.


class Expansion:
    """Replaces the stages that use a block, or repeat, by plain ones.

    ``options`` holds, for some stage ids, options that add to the recipe's or replace them.
    """

    def __init__(self, blocks: Node, options: Mapping[str, Node]) -> None:
        self.options = options
        self.blocks: dict[str, _Block] = {}
        self.expanded: list[str] = []
        self.tally = Tally()
        defined = {} if blocks.value is None else entries_of(blocks, "blocks")
        for name, node in defined.items():
            block = _block(node, name, frozenset(self.blocks))
            self.blocks[name_of(Node(name, node.line), "A block")] = block

    def stages(self, listed: Node) -> list[Node]:
        """The recipe's stages, none of which uses a block or repeats."""
        stages = []
        for node in _stage_list(listed, "A recipe"):
            for stage in self._expand(node, frozenset(self.blocks)):
                stages.append(stage)
                with located(listed):
                    limits.STAGES.check(len(stages))
        return stages

    def _expand(self, node: Node, usable: frozenset[str]) -> Iterator[Node]:
        name = _id_of(node)
        with located(node, name):
            if name in self.options:
                given = entries_of(self.options[name], f"The options of {name!r}")
                node = _with(node, options={**option_nodes(node), **given})
            transform = name_of(node.value["transform"], "A transform")
            if "repeat" in node.value:
                parts = _repeats(node, name)
            elif transform not in usable:
                yield node
                return
            elif not is_enabled(node):
                self._arguments(node, transform)
                yield _with(node, options=None)
                return
            else:
                parts, usable = self._inner_stages(node, name, transform), self.blocks[transform].above
            self.expanded.append(name)
            for part in parts:
                yield from self._expand(part, usable)

    def _arguments(self, user: Node, transform: str) -> dict[str, Node]:
        """The value of each of a block's options."""
        defaults, given = self.blocks[transform].defaults, option_nodes(user)
        for option in given:
            if option not in defaults:
                raise OptionError(unknown("option", option, defaults), ("options", option))
        return {**defaults, **given}

    def _inner_stages(self, user: Node, name: str, transform: str) -> Iterator[Node]:
        block, arguments = self.blocks[transform], self._arguments(user, transform)
        outside: dict[str, str] = {}
        for key, own in (("inputs", block.inputs), ("outputs", block.outputs)):
            given = slots_of(user.value[key], key)
            if len(given) != len(own):
                raise OptionError(f"{transform} has the {key} [{', '.join(own)}], but got {len(given)}.", (key,))
            outside |= zip(own, given, strict=True)
        known = list(block.inputs)
        for template in block.stages:
            stage = self._filled(template, arguments, 0)
            inner = f"{name}_{_id_of(stage)}"
            with located(stage, inner):
                slots = {key: slots_of(stage.value[key], key) for key in ("inputs", "outputs")}
                for position, slot in enumerate(slots["inputs"]):
                    if slot not in known:
                        raise OptionError(f"In {transform}: {unknown('slot', slot, known)}", ("inputs", position))
            known += slots["outputs"]
            renamed = {key: [outside.get(slot, f"{name}_{slot}") for slot in own] for key, own in slots.items()}
            stage = _with(stage, id=inner, **renamed)
            if "role" in user.value and "role" not in stage.value:
                stage = _with(stage, role=user.value["role"].value)
            yield stage
        if missing := [slot for slot in block.outputs if slot not in known]:
            raise ValueError(f"No stage of {transform} writes its output {missing[0]!r}.")

    def _filled(self, node: Node, arguments: Mapping[str, Node] | None, depth: int) -> Node:
        """A copy with each ``$option`` and ``$(option)`` replaced. An entry whose option is null is left out."""
        value = node.value
        if arguments is not None and isinstance(value, str):
            if whole := _WHOLE.fullmatch(value):
                return self._filled(_argument(whole[1], arguments, node), None, depth)
            if _INSIDE.search(value):
                texts = {option: _as_text(option, arguments, node) for option in _INSIDE.findall(value)}
                self.tally.add(0, sum(len(texts[option]) for option in _INSIDE.findall(value)), depth, node.line)
                return Node(_INSIDE.sub(lambda match: texts[match[1]], value), node.line)
        self.tally.add(1, len(value) if isinstance(value, str) else 0, depth, node.line)
        if isinstance(value, list):
            return replace(node, value=[self._filled(item, arguments, depth + 1) for item in value])
        if isinstance(value, dict):
            filled = {key: self._filled(entry, arguments, depth + 1) for key, entry in value.items()}
            is_null = {key for key in value if filled[key].value is None and value[key].value is not None}
            return replace(node, value={key: entry for key, entry in filled.items() if key not in is_null})
        return node


def _block(node: Node, name: str, above: frozenset[str]) -> _Block:
    entries = entries_of(node, f"The block {name!r}", _BLOCK_KEYS, required=_BLOCK_KEYS[:3])
    inputs, outputs = (slots_of(entries[key], key) for key in ("inputs", "outputs"))
    if len({*inputs, *outputs}) < len(inputs) + len(outputs):
        raise RecipeError(f"The block {name!r} names a slot twice among its inputs and outputs.", line=node.line)
    return _Block(inputs, outputs, _stage_list(entries["stages"], f"The block {name!r}"), option_nodes(node), above)


def _stage_list(node: Node, owner: str) -> list[Node]:
    if not (stages := items_of(node, "stages")):
        raise RecipeError(f"{owner} needs at least one stage.", line=node.line)
    return stages


def _id_of(stage: Node) -> str:
    """Check that a stage has the right keys, and return its id."""
    has_id = isinstance(stage.value, dict) and "id" in stage.value
    name = name_of(stage.value["id"], "An id") if has_id else None
    with located(stage, name):
        if has_id and "initialization" in stage.value:
            cause = (
                "The key initialization is not supported. After loading, set the weights of pipeline.transforms[id]."
            )
            raise OptionError(cause, ("initialization",))
        entries_of(stage, "A stage", STAGE_KEYS, required=STAGE_KEYS[:4])
    assert name is not None
    return name


def _repeats(stage: Node, name: str) -> Iterator[Node]:
    """The stages ``name_1``, ``name_2``, ... The outputs of each take the place of the next one's first inputs."""
    count = stage.value["repeat"].value
    if type(count) is not int or count < 1:
        raise OptionError(f"repeat must be an integer from 1, but got {brief(count)}.", ("repeat",))
    inputs, outputs = (list(slots_of(stage.value[key], key)) for key in ("inputs", "outputs"))
    if len(outputs) > len(inputs):
        raise OptionError("A repeated stage reads its own outputs, so it needs at least as many inputs.", ("repeat",))
    once = replace(stage, value={key: entry for key, entry in stage.value.items() if key != "repeat"})
    for number in range(1, count + 1):
        results = outputs if number == count else [f"{name}_{number}_{slot}" for slot in outputs]
        yield _with(once, id=f"{name}_{number}", inputs=inputs, outputs=results)
        inputs = results + inputs[len(results) :]


def _with(stage: Node, **values: Any) -> Node:
    """A stage with other values under some keys, at the same lines. A list holds names, and a dictionary nodes."""
    entries = dict(stage.value)
    for key, value in values.items():
        line = entries.get(key, stage).line
        entries[key] = Node([Node(name, line) for name in value] if isinstance(value, list) else value, line)
    return replace(stage, value=entries)


def _argument(option: str, arguments: Mapping[str, Node], place: Node) -> Node:
    if option not in arguments:
        raise RecipeError(f"{unknown('option', option, arguments)} List it under the block's options.", line=place.line)
    return arguments[option]


def _as_text(option: str, arguments: Mapping[str, Node], place: Node) -> str:
    value = _argument(option, arguments, place).value
    if value is None or isinstance(value, list | dict):
        raise RecipeError(f"$({option}) is part of a text, so the option needs a number or a text.", line=place.line)
    return str(value)
