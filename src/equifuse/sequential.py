"""A container in which neighbouring blocks become one program."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import nn

from equifuse.runtime.call import call, constant_when_compiled
from equifuse.runtime.checks import bind
from equifuse.runtime.guard import Guard, memo_of
from equifuse.runtime.rules import Equation, Traceable, equation_of, is_fusable
from equifuse.runtime.tracer import trace

Span = tuple[int, int, tuple[str, ...] | None]


class Sequential(Traceable, nn.Sequential):
    """``nn.Sequential``, with the same keys, in which each run of blocks is fused. Other modules simply run.

    A member that returns a tuple, such as ``(multivectors, scalars)``, passes it on as several inputs.
    """

    def equation(self, *part: int) -> Equation | None:
        members = list(self)[slice(*part)] if part else list(self)
        equations = [equation_of(member) for member in members]
        if not equations or not all(equation and equation.layouts for equation in equations):
            return None

        def through(*inputs: Any) -> Any:
            for member in members:
                result = trace(member, *inputs)
                inputs = result if isinstance(result, tuple) else (result,)
            return result

        return Equation(through, equations[0] and equations[0].layouts)

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        result = inputs[0] if len(inputs) == 1 else inputs
        for start, stop, names in _find_spans(self) if torch.compiler.is_dynamo_compiling() else _spans(self):
            if names is None:
                result = self[start](*inputs, **named)
            else:
                if named or len(inputs) != len(names):
                    inputs = bind(type(self[start]).__name__, names, inputs, named)
                result = call(self, inputs, (start, stop))
            inputs, named = result if isinstance(result, tuple) else (result,), {}
        return result


def _spans(sequence: Sequential) -> Sequence[Span]:
    memo = memo_of(sequence)
    for guard, spans in memo.get("spans", ()):
        if guard.holds(sequence):
            return spans
    spans = _find_spans(sequence)
    memo.remember("spans", Guard(sequence, (), sequence), spans)
    return spans


@constant_when_compiled
def _find_spans(sequence: Sequential) -> tuple[Span, ...]:
    """The bounds and input names of each fused run, and ``(i, i + 1, None)`` for each member that is called."""
    names = [_input_names(member) for member in sequence]
    spans: list[Span] = []
    for fused, group in groupby(range(len(names)), lambda i: names[i] is not None):
        run = list(group)
        spans += [(run[0], run[-1] + 1, names[run[0]])] if fused else [(i, i + 1, None) for i in run]
    return tuple(spans)


def _input_names(member: nn.Module) -> tuple[str, ...] | None:
    equation = equation_of(member)
    return tuple(equation.layouts) if equation and equation.layouts and is_fusable(member) else None
