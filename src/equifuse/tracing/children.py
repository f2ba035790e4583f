"""A child inside an equation: traced through if it may be fused, and else called between two programs."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from itertools import chain, repeat
from typing import Any

from torch import nn

from equifuse.program.view import View
from equifuse.tracing.features import Features, Indices, Layout
from equifuse.tracing.jets import check_called, with_scopes
from equifuse.tracing.opaque import Opaque
from equifuse.tracing.rules import Equation, equation_of, is_fusable, trimmed
from equifuse.tracing.scalars import ScalarLayout
from equifuse.tracing.state import Like, Tracer, as_tuple
from equifuse.tracing.tape import CallChild, StridedPart


def apply_child(tracer: Tracer, module: nn.Module, inputs: tuple[Any, ...], like: Like | None) -> Any:
    """A child's symbolic result."""
    equation = equation_of(module)
    inputs = with_scopes(tracer, module, inputs)
    if equation is not None and is_fusable(module):
        tracer.traced.append(module)
        return _through(tracer, module, equation, inputs)
    tracer.called.append(module)
    check_called(tracer, module, inputs)
    if equation is None and any(isinstance(x, Features) and x.as_scalars() is None for x in inputs):
        _check_symmetry(tracer, module, inputs)
    like = _placed(tracer, like, inputs) or _result_layouts(tracer, module, equation, inputs)
    if equation is not None and equation.layouts:
        layouts = chain(equation.layouts.values(), repeat(None))  # Surplus inputs have none.
        inputs = tuple(map(_in_layout, inputs, layouts))
    return _call(tracer, module, inputs, like)


def _in_layout(x: Any, layout: Layout | None) -> Any:
    """Features as a child's layout holds them, since the same ones can lie in a tensor in several orders."""
    accepted = layout.accept(x) if layout and isinstance(x, Features) else None
    return x if accepted is None or accepted.layout == x.layout else accepted


def _call(tracer: Tracer, module: nn.Module, inputs: tuple[Any, ...], like: Like) -> Any:
    """Add the step that calls a child, and return its symbolic results, whose layouts are ``like``."""
    path, layouts = tracer.path(module), as_tuple(like)
    declared = _declared_rows(tracer, module)
    sources = tuple(_operand(tracer, x, declared.get(position)) for position, x in enumerate(inputs))
    expected = tuple(layout and layout.expected(f"the result of {'.'.join(path)}") for layout in layouts)
    counters = tuple(layout and tracer.counter(layout.rows) for layout in layouts)
    needs = [x for x in sources if isinstance(x, int)]
    needs += [counter[0] for counter in counters if counter]
    results = tracer.effect(CallChild(path, sources, expected, counters), needs, layouts)
    tracer.note_rows(results)
    return results if isinstance(like, tuple) else results[0]


def _operand(tracer: Tracer, x: Any, rows: str | None) -> int | StridedPart | None:
    """The tensor that a called child gets for a symbolic input. ``rows`` places a constant."""
    if isinstance(x, View):
        if x.choice is not None:
            raise TypeError(
                f"{tracer.symbols.owner} gives weights chosen by species to a child that is hooked or has no "
                "equation. No tensor holds those: give it the species, or Scalars.of(weights)."
            )
        return StridedPart(x.argument, x.shape, x.strides, x.offset)
    if isinstance(x, Indices):
        return x.position
    return None if x is None else tracer.tensor(x, rows)


def _placed(tracer: Tracer, like: Like | None, inputs: tuple[Any, ...]) -> Like | None:
    """The layouts of a called child's results, on the rows of its inputs unless it may move them."""
    kinds = {tracer.rows_of(x) for x in inputs} - {None} or {tracer.latest_rows}
    has_index = any(isinstance(x, Indices) and not isinstance(x, Opaque) for x in inputs)
    if not like or len(kinds) > 1 or has_index:
        return like
    rows = next(iter(kinds))
    layouts = tuple(layout and replace(layout, rows=rows) for layout in as_tuple(like))
    return layouts if isinstance(like, tuple) else layouts[0]


def _through(tracer: Tracer, module: nn.Module, equation: Equation, inputs: tuple[Any, ...]) -> Any:
    """Run a child's equation as a part of its caller's."""
    tracer.note_rows(inputs)
    result = tracer.run(module, equation, _accepted(tracer, module, equation, inputs))
    results = tuple(y.returned_to(inputs) if isinstance(y, Features) else y for y in as_tuple(result))
    if any(map(tracer.rows_of, inputs)):
        for own, y in zip(as_tuple(result), results, strict=True):
            tracer.place(y, tracer.rows_of(own) or tracer.latest_rows)
    tracer.note_rows(results)
    return results if isinstance(result, tuple) else results[0]


def _result_layouts(tracer: Tracer, module: nn.Module, equation: Equation | None, inputs: tuple[Any, ...]) -> Like:
    """The layouts to expect from a called child, when its caller states none."""
    if equation is None and (inner := _wrapped(module)) is not None:
        with suppress(ValueError, TypeError):  # Then the child reads something else, and is not merely wrapped.
            return _result_layouts(tracer, inner, equation_of(inner), inputs)
    if equation is None and isinstance(module, nn.Embedding):
        return ScalarLayout(module.embedding_dim, rows=tracer.rows_of(inputs[0]) or tracer.latest_rows)
    if equation is None:
        features = [x for x in inputs if not isinstance(x, View | Indices)]
        layouts = tuple(
            None if x is None else replace(x.layout_after(module), rows=tracer.rows_of(x) or tracer.latest_rows)
            for x in features
        )
        return layouts[0] if len(layouts) == 1 and layouts[0] else layouts
    with tracer.unrecorded():
        return tracer.layouts(_through(tracer, module, equation, inputs))


def _check_symmetry(tracer: Tracer, module: nn.Module, inputs: tuple[Any, ...]) -> None:
    """Refuse a child with no equation, if it is known to break the symmetry of its inputs.

    In an ``nn.Sequential``, the members are followed up to the first that has no equation, and that one is checked.
    """
    is_plain = type(module) is nn.Sequential and "forward" not in vars(module)
    with tracer.unrecorded():
        members = module._modules.values() if is_plain else [module]
        for member in members:
            assert member is not None
            if (equation := equation_of(member)) is None:
                for position, x in enumerate(inputs):
                    if isinstance(x, Features):
                        x.check_reader(member, position)
                return
            inputs = as_tuple(_through(tracer, member, equation, inputs))


def _accepted(tracer: Tracer, module: nn.Module, equation: Equation, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A child's inputs, in the layouts that it declares."""
    if equation.layouts is None:
        return inputs
    path = ".".join((type(tracer.root).__name__, *tracer.paths.get(module, ())))
    owner = f"{type(module).__name__} ({path})"
    inputs = tuple(trimmed(inputs, len(equation.layouts)))
    missing = len(equation.layouts) - len(inputs)
    if missing < 0:
        raise TypeError(f"{owner} takes {', '.join(equation.layouts)}, but got {len(inputs)} inputs.")
    accepted = []
    for (name, layout), x in zip(equation.layouts.items(), inputs + (None,) * missing, strict=True):
        accepted.append(None if x is None else layout.accept(x))
        if accepted[-1] is None and not (x is None and layout.optional):
            got = x.layout if isinstance(x, Features | Indices) else x
            raise ValueError(f"{owner} expects {name} to hold {layout}, but got {got}.")
    return tuple(accepted)


def _wrapped(module: nn.Module) -> nn.Module | None:
    """The only child of a module that does not describe its own result."""
    children = list(module.children())
    described = hasattr(module, "irreps_out") or hasattr(module, "out_features")
    return children[0] if len(children) == 1 and not described and equation_of(children[0]) else None


def _declared_rows(tracer: Tracer, module: nn.Module) -> dict[int, str]:
    """The rows of each input, if a module tells several kinds apart and this call has them."""
    equation = equation_of(module)
    layouts = equation.layouts.values() if equation and equation.layouts else ()
    if len({layout.rows for layout in layouts}) < 2:
        return {}
    return {position: x.rows for position, x in enumerate(layouts) if x.rows in tracer.symbols.counters}
