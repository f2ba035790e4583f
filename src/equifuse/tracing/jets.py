"""Keeps each attention of a traced call inside its jet, however deep in the block it sits.

A layer with attention takes its *scope*, which says who attends to whom, as a last input. Where an equation gives
none, the scope comes from the block's index of jets, or from the options of the container around it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn

from equifuse.program.builtin import Builtin
from equifuse.tracing.features import GRAPHS
from equifuse.tracing.indices import Edges, Pointer
from equifuse.tracing.opaque import Opaque, OpaqueLayout
from equifuse.tracing.state import Tracer, as_tuple
from equifuse.tracing.tape import Apply

#: The last inputs of a layer that attends among its particles, and of one that also attends to a condition.
SCOPE = {"attn_kwargs": OpaqueLayout(optional=True)}
SCOPES = {**SCOPE, "crossattn_kwargs": OpaqueLayout(optional=True)}
CONDITION = "condition"  # The rows of a cross-attention's keys.


class AttentionInputs(NamedTuple):
    """What a module with attention takes: some features, and then its scopes."""

    features: int
    scopes: tuple[str, ...]
    has_condition: bool  # Then the second input holds the keys of the last scope.


class Attends:
    """The base of every module whose equation, and whose call, takes ``SCOPE`` or ``SCOPES`` as its last inputs."""

    def attention_inputs(self: Any) -> AttentionInputs:
        """Describe the inputs, whether or not the module can be fused now."""
        layouts = self.equation().layouts
        scopes = tuple(name for name in layouts if name in SCOPES)
        return AttentionInputs(len(layouts) - len(scopes), scopes, any(x.rows == CONDITION for x in layouts.values()))


def attention_in(module: nn.Module) -> nn.Module | None:
    """The outermost part of a module that is known to let its rows attend to each other."""
    for part in module.modules():
        kind = type(part)
        is_foreign = kind.__module__.startswith(("lgatr.", "torch.nn.")) and "Attention" in kind.__name__
        if is_foreign or isinstance(part, Attends):
            return part
    return None


@contextmanager
def scopes_of(tracer: Tracer, scopes: Mapping[str, Any]) -> Iterator[None]:
    """Within this context, these scopes or indices serve the attentions that are given none."""
    outer = tracer.scopes
    tracer.scopes = {**outer, **{name: scope for name, scope in scopes.items() if scope is not None}}
    try:
        yield
    finally:
        tracer.scopes = outer


def with_scopes(tracer: Tracer, module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A child's inputs, with a scope for each of its attentions, if the call has jets."""
    if not isinstance(module, Attends) or not (tracer.scopes or tracer.groupings or _has_index(inputs)):
        return inputs
    features, scopes, has_condition = module.attention_inputs()
    given = list(inputs) + [None] * (features + len(scopes) - len(inputs))
    own = _rows(tracer, given[0], given)
    for i, name in enumerate(scopes, features):
        keys = _rows(tracer, given[1], given) if has_condition and name == scopes[-1] else own
        scope = tracer.scopes.get(name) if given[i] is None else given[i]
        if scope is None or _has_index(as_tuple(scope)):
            scope = _scope(tracer, own, keys, scope)
        given[i] = scope
    return tuple(given)


def check_called(tracer: Tracer, module: nn.Module, inputs: tuple[Any, ...]) -> None:
    """Refuse to call a child whose attention would see all the jets."""
    if any(isinstance(x, Pointer | Edges | Opaque) for x in inputs) or attention_in(module) is None:
        return
    if tracer.scopes or _jets_of_block(tracer) or any(_candidates(tracer, tracer.rows_of(x)) for x in inputs):
        raise ValueError(
            f"{tracer.symbols.owner} cannot tell its jets to the attention in its part {'.'.join(tracer.path(module))} "
            f"({type(module).__name__}), which is hooked or has no equation, so the jets would mix. Give that part "
            "the batch as an input, for it to pass on. For a network of lgatr's, first call accelerate(network)."
        )


def _has_index(inputs: tuple[Any, ...]) -> bool:
    return any(isinstance(x, Pointer) for x in inputs)


def _rows(tracer: Tracer, x: Any, others: list[Any]) -> str:
    """The rows of an input. A constant has none, and takes those of the inputs beside it."""
    return next(filter(None, map(tracer.rows_of, [x, *others])), tracer.latest_rows)


def _candidates(tracer: Tracer, rows: str | None) -> list[Pointer]:
    """The indices that put these rows into groups of another kind."""
    return [x for x in tracer.groupings if x.layout.rows == rows != x.layout.into]


def _jets_of_block(tracer: Tracer) -> set[str]:
    """The kinds of rows that the block's indices group others into. Nodes are particles, and no group of them."""
    return {x.layout.into for x in tracer.groupings if x.layout.into not in ("nodes", x.layout.rows)}


def _scope(tracer: Tracer, queries: str, keys: str, chosen: Pointer | tuple[Pointer, ...] | None) -> Opaque | None:
    """The scope in which rows attend to each other if they belong to the same jet."""
    named = () if chosen is None else as_tuple(chosen)
    pointers = named or _candidates(tracer, queries) + _candidates(tracer, keys)
    targets = {x.layout.into for x in pointers} or _jets_of_block(tracer)
    if not targets:
        return None
    if GRAPHS in targets:  # A batch comes before any other index.
        targets = {GRAPHS}
    if len(targets) > 1:
        raise _ambiguous(tracer, queries)
    (jets,) = targets
    positions = tuple(_jet_of(tracer, rows, jets, named) for rows in (queries, keys))
    layout = SCOPE["attn_kwargs"]
    step = Apply(Builtin.SCOPE, positions, (jets,))
    return layout.read(tracer.symbols.applied(step, layout.argument, None))


def _jet_of(tracer: Tracer, rows: str, jets: str, named: tuple[Pointer, ...]) -> int:
    """The symbol of the index that gives each of these rows its jet."""
    symbols = tracer.symbols
    if rows == jets:  # Each row is a jet.
        return symbols.integers(Builtin.NUMBERING, (symbols.counters[rows],), rows)
    for pointers in (named, tracer.groupings):
        found = {x.position for x in pointers if (x.layout.rows, x.layout.into) == (rows, jets)}
        if len(found) > 1:
            raise _ambiguous(tracer, rows)
        if found:
            return found.pop()
    raise ValueError(
        f"{symbols.owner} keeps an attention inside each of its {jets}, but no input says to which of them its {rows} "
        f'belong. Add the input equifuse.Index(rows="{rows}", into="{jets}"), or pass such an index to trace as batch.'
    )


def _ambiguous(tracer: Tracer, rows: str) -> ValueError:
    return ValueError(
        f"{tracer.symbols.owner} has several indices that group its {rows}, so it is unclear who attends to whom. "
        "Choose one, as in equifuse.trace(network, x, s, batch=index)."
    )
