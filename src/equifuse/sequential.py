"""A container in which neighbouring blocks become one program."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from equifuse.runtime.call import call, derived, known_tape
from equifuse.runtime.checks import in_order
from equifuse.runtime.play import play
from equifuse.tracing.features import Layout
from equifuse.tracing.guard import Guard, memo_of
from equifuse.tracing.rules import Equation, Traceable, equation_of, is_fusable
from equifuse.tracing.tracer import result_layouts, trace

# The bounds of a fused run and the names of its inputs, or (i, i + 1, None) for a member that is called.
Span = tuple[int, int, tuple[str, ...] | None]


class Sequential(Traceable, nn.Sequential):
    """``nn.Sequential``, with the same keys, in which each run of blocks is fused. Other modules simply run.

    A member that returns a tuple, such as ``(multivectors, scalars)``, passes it on as several inputs.
    """

    def __init__(self, *members: Any) -> None:
        super().__init__(*members)
        if not is_dynamo_compiling():
            self._check_neighbours()

    @property
    def irreps_in(self) -> Any:
        return self._end(0).irreps_in

    @property
    def irreps_out(self) -> Any:
        return self._end(-1).irreps_out

    def equation(self, *part: int) -> Equation | None:
        members = list(self)[slice(*part)] if part else list(self)
        layouts = list(map(_layouts, members))
        if not layouts or not all(layouts):
            return None

        def through(*inputs: Any) -> Any:
            for member in members:
                result = trace(member, *inputs)
                inputs = result if isinstance(result, tuple) else (result,)
            return result

        return Equation(through, {name: layout.loosened() for name, layout in layouts[0].items()})

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        if not is_dynamo_compiling() and not named:
            padded = _padded(self, inputs)
            if tape := known_tape(self, padded):  # The whole is one run, as in an earlier call.
                return play(self, tape, padded)
        spans = derived(_spans, self) or [(i, i + 1, None) for i in range(len(self))]
        members, result = list(self), inputs[0] if len(inputs) == 1 else inputs
        for start, stop, names in spans:
            if names is None:
                result = members[start](*inputs, **named)
            else:
                if named or len(inputs) != len(names):
                    inputs = in_order(type(members[start]).__name__, names, inputs, named)
                result = call(self, inputs, (start, stop) if len(spans) > 1 else ())
            inputs, named = result if isinstance(result, tuple) else (result,), {}
        return result

    def _end(self, index: int) -> Any:
        return self[index] if len(self) else None

    def _check_neighbours(self) -> None:
        """Trace each run of blocks from its first member of known width, so that a mismatch raises now."""
        for start, stop, names in _find_spans(self):
            for first in range(start, stop - 1 if names else start):
                equation = self.equation(first, stop)
                layouts = list(equation.layouts.values()) if equation and equation.layouts else []
                if equation and not any(None in layout.shape for layout in layouts):
                    result_layouts(self, equation, layouts)
                    break


def _layouts(member: nn.Module) -> dict[str, Layout]:
    """The inputs of a member that is a block."""
    equation = equation_of(member)
    return dict(equation.layouts or {}) if equation else {}


def _padded(sequence: Sequential, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """With ``None`` for those that were left out, going by the last call that was a single program."""
    known = memo_of(sequence).get(())
    return inputs + (None,) * (len(known[0][1].inputs) - len(inputs)) if known else inputs


def _spans(sequence: Sequential) -> Sequence[Span]:
    memo = memo_of(sequence)
    if (spans := memo.recall("spans", sequence)) is None:
        spans = _find_spans(sequence)
        memo.remember("spans", Guard(sequence, sequence.modules(), ()), spans)
    return spans


def _find_spans(sequence: Sequential) -> tuple[Span, ...]:
    names = [tuple(_layouts(member)) if is_fusable(member) else () for member in sequence]
    spans: list[Span] = []
    for fused, group in groupby(range(len(names)), lambda i: bool(names[i])):
        run = list(group)
        spans += [(run[0], run[-1] + 1, names[run[0]])] if fused else [(i, i + 1, None) for i in run]
    return tuple(spans)
