"""From a recipe to a pipeline: every contract and limit is checked before a built-in stage is built."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from equifuse.pipeline import document
from equifuse.pipeline.document import Node
from equifuse.pipeline.errors import OptionError, RecipeError, counted, unknown
from equifuse.pipeline.module import Pipeline, can_trace, is_free_id
from equifuse.pipeline.options import validated
from equifuse.pipeline.potential import RecipePotential, as_potential
from equifuse.pipeline.reading import entries_of, located
from equifuse.pipeline.recipe import Recipe, options_of, read_inputs, read_recipe
from equifuse.pipeline.specs import Spec, check_spec, layouts_of
from equifuse.pipeline.transforms.factory import BuiltIn
from equifuse.pipeline.transforms.joins import Bypass
from equifuse.pipeline.transforms.plugins import run_factory
from equifuse.pipeline.transforms.registry import transforms
from equifuse.pipeline.transforms.sizes import Size
from equifuse.pipeline.wiring import Stage, Wiring
from equifuse.tracing.tracer import result_layouts

#: The path of a YAML file, or what it would hold: a mapping, or a list of stages.
RecipeSource = str | os.PathLike[str] | Mapping[str, Any] | Sequence[Mapping[str, Any]]


def load(
    source: RecipeSource,
    inputs: Mapping[str, Spec] | None = None,
    *,
    options: Mapping[str, Mapping[str, object]] | None = None,
    mapper: object = None,
) -> Pipeline | RecipePotential:
    """Build the :class:`Pipeline` that a recipe describes, or with the key ``potential``, the ``equifuse.Potential``.

    A mistake in the recipe raises :class:`RecipeError`.

    Args:
        source: the path of a YAML file, or the parsed mapping or list of stages.
        inputs: a :class:`FeatureSpec` or :class:`MultivectorSpec` by slot. They add to the recipe's or replace them.
        options: for some stage ids, options that add to the recipe's or replace them.
        mapper: passed to every factory.
    """
    loaded = load_with_lines(source, inputs, options, mapper)
    for warning in loaded.unread:
        warnings.warn(str(warning), stacklevel=2)
    return loaded.pipeline if loaded.potential is None else loaded.potential


class Loaded(NamedTuple):
    pipeline: Pipeline
    potential: RecipePotential | None  # Of the same stages, if the recipe is one.
    lines: dict[str, int | None]  # At which each stage starts.
    unread: list[RecipeError]  # The options that have no effect.


def load_with_lines(
    source: RecipeSource,
    inputs: Mapping[str, Spec] | None = None,
    options: Mapping[str, Mapping[str, object]] | None = None,
    mapper: object = None,
) -> Loaded:
    """Load a recipe as :func:`load` does, and also return its stages' lines and unread options, for a report."""
    file = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    try:
        overrides = entries_of(document.wrap(options or {}), "options")
        recipe = read_recipe(document.wrap(source) if file is None else document.read(Path(file)), overrides)
        loader = _Loader(recipe, read_inputs(document.wrap(inputs)), overrides, mapper)
        pipeline = loader.pipeline()
        potential = None if recipe.potential is None else as_potential(pipeline, recipe.potential)
    except RecipeError as error:
        raise RecipeError(error.cause, file, error.line, error.stage) from error.__cause__
    unread = [RecipeError(cause, file, line, stage) for cause, line, stage in loader.unread]
    return Loaded(pipeline, potential, {stage.id: node.line for stage, node in recipe.stages}, unread)


class _Loader:
    def __init__(self, recipe: Recipe, inputs: dict[str, Spec], overridden: Collection[str], mapper: object) -> None:
        self.recipe, self.overridden, self.mapper = recipe, overridden, mapper
        self.inputs = recipe.inputs | inputs
        self.specs = dict(self.inputs)
        self.factories = transforms()
        self.size = Size()
        self.unread: list[tuple[str, int | None, str]] = []

    def pipeline(self) -> Pipeline:
        self.check_names()
        outputs = self.outputs()
        stages = [(_as_run(stage), node) for stage, node in self.recipe.stages]
        builders, modules = {}, {}
        for stage, node in stages:
            with located(node, stage.id):
                builders[stage.id] = self.prepare(stage, node)
        for stage, node in stages:
            with located(node, stage.id):
                modules[stage.id] = builders[stage.id]()
        pipeline = Pipeline(Wiring(self.inputs, [stage for stage, _ in stages], outputs, self.specs), modules)
        for i, (stage, node) in enumerate(stages):
            is_plugin = stage.enabled and not isinstance(self.factories[stage.transform], BuiltIn)
            if is_plugin and can_trace(pipeline.wiring, stage, modules[stage.id]):
                with located(node, stage.id):
                    _check_block(pipeline, i)
        return pipeline

    def check_names(self) -> None:
        """Check the ids, and the names of transforms and slots, before any factory runs."""
        ids: dict[str, Node] = {}
        blocks = self.recipe.blocks
        writers = dict.fromkeys(self.inputs, "it is an input")
        for stage, node in self.recipe.stages:
            with located(node, stage.id):
                _check_id(stage.id, ids)
                ids[stage.id] = node
                if stage.transform not in self.factories and (stage.enabled or stage.transform not in blocks):
                    raise OptionError(self.unknown_transform(stage.transform), ("transform",))
                for position, slot in enumerate(stage.inputs):
                    if slot not in writers:
                        raise OptionError(self.undefined(slot, writers), ("inputs", position))
                if not stage.outputs:
                    raise OptionError("A stage needs at least 1 output, but got 0.", ("outputs",))
                for position, slot in enumerate(stage.outputs):
                    if slot in writers:
                        cause = f"The slot {slot!r} is written twice: {writers[slot]}. Give this one a new name."
                        raise OptionError(cause, ("outputs", position))
                    writers[slot] = f"the stage {stage.id!r} writes it too"
        for slot, node in (self.recipe.outputs or {}).values():
            if slot not in writers:
                raise RecipeError(f"outputs: {self.undefined(slot, writers)}", line=node.line)
        for name in self.overridden:
            if name not in ids and name not in self.recipe.expanded:
                raise RecipeError(f"options: {unknown('stage', name, [*self.recipe.expanded, *ids])}")

    def unknown_transform(self, name: str) -> str:
        if name in self.recipe.blocks:
            return f"A block can use only the blocks above it, and {name!r} is not among those."
        return unknown("transform", name, [*self.recipe.blocks, *self.factories])

    def undefined(self, slot: str, defined: Mapping[str, str]) -> str:
        for stage, _ in self.recipe.stages:
            if slot in stage.outputs:
                return f"The slot {slot!r} is undefined until the stage {stage.id!r} writes it. Stages run in order."
        if not self.inputs:
            return f"The slot {slot!r} is undefined. Declare it under inputs, or pass its spec as inputs when loading."
        return unknown("slot", slot, defined).replace("Unknown", "Undefined", 1)

    def outputs(self) -> dict[str, str]:
        if self.recipe.outputs is not None:
            return {name: slot for name, (slot, _) in self.recipe.outputs.items()}
        read = {slot for stage, _ in self.recipe.stages for slot in stage.inputs}
        return {slot: slot for stage, _ in self.recipe.stages for slot in stage.outputs if slot not in read}

    def prepare(self, stage: Stage, node: Node) -> Callable[[], nn.Module]:
        """Record the specs and size of a stage, and return what gives its module."""
        factory, inputs = self.factories.get(stage.transform), [self.specs[slot] for slot in stage.inputs]
        options = options_of(node)
        outputs: Sequence[Spec]
        build: Callable[[], nn.Module]
        try:
            if not stage.enabled:
                if isinstance(factory, BuiltIn):
                    validated(factory.options, options)
                build, outputs, size = partial(_bypass, inputs[0]), inputs, Size()
            elif isinstance(factory, BuiltIn):
                build, output, size, unread = factory.blueprint(options, inputs)
                outputs = [output]
                self.unread += [(cause, node.at(("options", name)).line, stage.id) for name, cause in unread.items()]
            else:
                assert factory is not None
                module, outputs, size = run_factory(factory, options, inputs, self.mapper, self.size.parameters)
                build = lambda: module  # noqa: E731
        except OptionError as error:
            raise OptionError(str(error), ("options", *error.path)) from None
        if len(outputs) != len(stage.outputs):
            cause = f"{stage.transform} gives {counted(len(outputs), 'output')}"
            raise OptionError(f"{cause}, but the stage names {len(stage.outputs)}.", ("outputs",))
        self.size += size
        self.size.check()
        for slot, spec in zip(stage.outputs, outputs, strict=True):
            check_spec(spec)
            self.specs[slot] = spec
        return build


def _as_run(stage: Stage) -> Stage:
    """The stage with the inputs that it reads. One that is switched off reads only its first."""
    return stage if stage.enabled else stage._replace(inputs=stage.inputs[:1])


def _bypass(spec: Spec) -> nn.Module:
    layouts = layouts_of(spec)
    return Bypass([layouts]) if layouts else nn.Identity()


def _check_id(name: str, earlier: Mapping[str, Node]) -> None:
    if name in earlier:
        where = f"line {earlier[name].line}" if earlier[name].line else "an earlier stage"
        raise OptionError(f"Duplicate id {name!r}: {where} has it already.", ("id",))
    if "." in name or not is_free_id(name):
        rule = "has no dot" if "." in name else "is no attribute of their ModuleDict"
        fix = name.replace(".", "_") if "." in name else name + "_1"
        raise OptionError(f"An id names a submodule, so it {rule}, but got {name!r}. Try {fix!r}.", ("id",))


def _check_block(pipeline: Pipeline, position: int) -> None:
    """Trace a plugin's block, so that a broken promise about its layouts shows now."""
    equation = pipeline.transforms.equation(position)
    assert equation is not None
    try:
        result_layouts(pipeline.transforms, equation, (equation.layouts or {}).values())
    except Exception as error:
        raise RecipeError(f"Its block does not fit the wiring. {error}") from error
