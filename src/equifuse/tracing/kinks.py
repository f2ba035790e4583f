"""Refuses a step that would make forces jump, while a module that ``must_be_smooth`` is traced."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from equifuse.program.ops import Mix, Read, Shared
from equifuse.program.program import in_order
from equifuse.program.value import Value
from equifuse.tracing.state import current
from equifuse.tracing.symbols import Gathered, Symbols, Written


def refuse_kink(operands: Sequence[Value], step: str, remedy: str) -> None:
    """Raise for a ``step`` that is not smooth where one of these values is zero, if a module around it must be smooth.

    Values that depend on the inputs alone are let through, since an edge's own vector is never zero.
    """
    tracer = current()
    layer = tracer.running or tracer.root
    path = tracer.paths.get(layer, ())
    around = accumulate(path, lambda module, name: module.get_submodule(name), initial=tracer.root)
    potential = next((module for module in around if getattr(module, "must_be_smooth", False)), None)
    if potential is None or not _is_learned(tracer.symbols, operands):
        return
    place = "its own trace" if layer is potential else f"{'.'.join(path)} ({type(layer).__name__})"
    raise ValueError(
        f"The forces of {type(potential).__name__} would jump where symmetry makes a feature vanish: {place} {step}. "
        + remedy
    )


def _is_learned(symbols: Symbols, values: Sequence[Value]) -> bool:
    """Whether the values depend on weights, on a sum over rows or on a called module, and not on inputs alone."""
    for x in in_order(values):
        if isinstance(x.op, Mix | Shared):
            return True
        if not isinstance(x.op, Read):
            continue
        origin = symbols[x.op.argument].origin
        while isinstance(origin, Gathered):
            origin = symbols[origin.source].origin
        if isinstance(origin, Written):
            if origin.index is not None or _is_learned(symbols, origin.values):
                return True
        elif not isinstance(origin, int):
            return True
    return False
