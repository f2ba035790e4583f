"""The one tape of a whole model, or the part that stands in its way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from equifuse import lorentz
from equifuse.hosts.adapter import Adapter, trusted_equation
from equifuse.pipeline.module import Pipeline, Slots, can_trace, gather, store
from equifuse.pipeline.specs import layouts_of
from equifuse.runtime import checks
from equifuse.runtime.scripts import NoScriptError
from equifuse.tracing.features import Layout, SharedLayout
from equifuse.tracing.opaque import OpaqueLayout
from equifuse.tracing.rules import Equation, Traceable, equation_of, hook_tables
from equifuse.tracing.scalars import ScalarLayout
from equifuse.tracing.tape import Tape
from equifuse.tracing.tracer import record, result_layouts

_WORDS = {ScalarLayout: "scalars", lorentz.VectorLayout: "vectors", lorentz.Layout: "multivectors"}


class Traced(NamedTuple):
    """The tape's parameters lie under ``root``. Each result has a name, and a layout unless it is absent."""

    root: nn.Module
    tape: Tape
    results: list[tuple[str, Layout | None]]


def traced(model: nn.Module, example: Any, outputs: Sequence[str] | None = None) -> Traced:
    """The tape for inputs like the example. ``outputs`` names the results that have channels."""
    for name, part in model.named_modules():
        if any(hook_tables(part)):
            raise NoScriptError(f"its part {name} is hooked" if name else "it is hooked")
        if isinstance(part, Traceable) and part.is_checkpointed and part.training and name:
            raise NoScriptError(f"its part {name} is checkpointed in training mode. Call .eval() first")
    if isinstance(model, Pipeline):
        root, equation, names = _of_recipe(model)
    else:
        root, equation, names = model, _equation(model), []
    layouts = _layouts(type(model).__name__, dict(equation.layouts or {}), example)
    _, tape = record(root, equation, layouts)
    found = result_layouts(root, equation, layouts.values())
    results = found if isinstance(found, tuple) else (found,)
    if outputs is not None or not names:
        names = _output_names(type(model).__name__, results, outputs)
    return Traced(root, tape, list(zip(names, results, strict=True)))


def _output_names(owner: str, results: Sequence[Layout | None], given: Sequence[str] | None) -> list[str]:
    """A name for each result. By default it says what the result holds, with a number if several hold the same."""
    filled = {i: layout for i, layout in enumerate(results) if layout and layout.argument.size}
    if given is None:
        words = {i: _WORDS.get(type(layout), "features") for i, layout in filled.items()}
        given = [word if list(words.values()).count(word) == 1 else f"{word}_{i}" for i, word in words.items()]
    if not all(isinstance(name, str) for name in given) or not len(set(given)) == len(given) == len(filled):
        held = "; ".join(map(str, filled.values()))
        raise ValueError(f"outputs needs a name of its own for each result of {owner} ({held}), but got {given!r}.")
    names = dict(zip(filled, given, strict=True))
    return [names.get(i, "") for i in range(len(results))]


def _equation(model: nn.Module) -> Equation:
    if (equation := equation_of(model)) is not None and equation.layouts:
        return equation
    if isinstance(model, Adapter):
        try:
            trusted_equation(model)
        except ValueError as error:
            raise NoScriptError(str(error)) from None
    for name, member in model.named_children() if isinstance(model, nn.Sequential) else ():
        if equation_of(member) is None:
            raise NoScriptError(f"its part {name} ({type(member).__name__}) has no equation")
    whole = [name for name, part in model.named_children() if (found := equation_of(part)) and found.layouts]
    raise NoScriptError(
        "its own forward is plain Python. Export a Block, an equifuse.Sequential of blocks, a recipe, or a module that "
        "accelerate can fuse whole" + (f", such as its part {whole[0]}" if whole else "")
    )


def _of_recipe(pipeline: Pipeline) -> tuple[nn.Module, Equation, list[str]]:
    wiring, stages = pipeline.wiring, pipeline.transforms
    for stage in wiring.stages:
        if not can_trace(wiring, stage, stages[stage.id]):
            raise NoScriptError(f"its stage {stage.id!r} ({stage.transform}) has no equation")
    whole = stages.equation(*wiring.whole)

    def through(*inputs: Any) -> tuple[Any, ...]:
        slots: Slots = {}
        store(wiring, slots, wiring.required, inputs)
        if whole is not None:
            results = whole.trace(*gather(slots, wiring.reads(wiring.whole)))
            store(wiring, slots, wiring.writes(wiring.whole), results if isinstance(results, tuple) else (results,))
        return gather(slots, list(wiring.outputs.values()))

    def named(name: str, slot: str) -> list[str]:
        return [name] if wiring.counts[slot] == 1 else [f"{name} multivectors", f"{name} scalars"]

    layouts: dict[str, Layout] = {}
    for slot in wiring.required:
        layouts.update(zip(named(slot, slot), layouts_of(wiring.specs[slot], on_graph=True) or (), strict=True))
    names = [name for output, slot in wiring.outputs.items() for name in named(output, slot)]
    return stages, Equation(through, layouts), names


def _layouts(owner: str, declared: dict[str, Layout], example: Any) -> dict[str, Layout | None]:
    if example is None:
        return {name: _usual(owner, name, layout) for name, layout in declared.items()}
    inputs = checks.in_order(owner, declared, example if isinstance(example, tuple) else (example,), {})
    layouts: dict[str, Layout | None] = {}
    for (name, layout), x in zip(declared.items(), inputs, strict=True):
        if isinstance(layout, OpaqueLayout):
            layouts[name] = layout
            continue
        closed = checks.closed_layout(owner, name, layout, checks.trailing_shape(owner, name, len(layout.shape), x))
        if closed is not None and not checks.all_fit([closed.expected(name)], [x]):
            raise checks.misfit(owner, closed.expected(name), x)
        layouts[name] = closed
    return layouts


def _usual(owner: str, name: str, layout: Layout) -> Layout | None:
    """An input's layout when there is no example. An optional one is left out if it is empty or holds weights."""
    if None in layout.shape:
        raise ValueError(f"{owner} takes any number of channels in {name}, so export needs example_inputs.")
    return None if layout.optional and (0 in layout.shape or isinstance(layout, SharedLayout)) else layout
