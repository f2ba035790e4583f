"""A container in which neighbouring blocks become one program."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from equifuse.runtime.call import call, derived, known_tape
from equifuse.runtime.checks import in_order
from equifuse.runtime.play import play
from equifuse.tracing.features import Layout, SymmetryError
from equifuse.tracing.guard import Guard, memo_of
from equifuse.tracing.rules import Equation, Traceable, equation_of, hook_tables, is_fusable
from equifuse.tracing.tracer import result_layouts, trace

# The bounds of a fused run and the names of its inputs, or (i, i + 1, None) for a member that is called.
Span = tuple[int, int, tuple[str, ...] | None]

# A longer run is cut into pieces, which share their kernels if they are alike. Each cut costs one pass over the rows.
_LONGEST = 8


class Sequential(Traceable, nn.Sequential):
    """``nn.Sequential``, with the same keys, in which each run of blocks is fused. Other modules simply run.

    A member that returns a tuple, such as ``(multivectors, scalars)``, passes it on as several inputs.
    """

    def __init__(self, *members: Any) -> None:
        super().__init__(*members)
        if not is_dynamo_compiling() and len(_spans(self)) == 1:  # Several are checked as they are found.
            _check_neighbours(self)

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

    # `torch.export` matches `dynamic_shapes` to this, so that one input, or a pair, needs no inner tuple.
    vars(forward)["__signature__"] = inspect.signature(lambda self, input=None, other=None, /, *inputs, **named: None)

    def _end(self, index: int) -> Any:
        return self[index] if len(self) else None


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
        spans = tuple(piece for run in _runs(sequence) for piece in _pieces(sequence, *run))
        if len(spans) > 1:  # Tracing a lone span checks as much.
            _check_neighbours(sequence)
        # The attributes of other members, which may change at every call, decide nothing here.
        blocks = [member for member in sequence if isinstance(member, Traceable) or _layouts(member)]
        parts = [part for block in blocks for part in block.modules()]
        memo.remember("spans", Guard(sequence, parts, list(sequence)), spans)
    return spans


def _runs(sequence: Sequential) -> Iterator[tuple[int, int, bool]]:
    """The bounds of each run of blocks that may be fused, and of each run of other members."""
    are_blocks = [is_fusable(member) and bool(_layouts(member)) for member in sequence]
    for is_block, group in groupby(range(len(sequence)), are_blocks.__getitem__):
        run = list(group)
        yield run[0], run[-1] + 1, is_block


def _pieces(sequence: Sequential, start: int, stop: int, is_block: bool) -> list[Span]:
    if not is_block:
        return [(i, i + 1, None) for i in range(start, stop)]
    return [(i, min(i + _LONGEST, stop), tuple(_layouts(sequence[i]))) for i in range(start, stop, _LONGEST)]


def _check_neighbours(sequence: Sequential) -> None:
    """Trace each run of blocks from its first member of known width, and the members on both sides of it."""
    members, runs = list(sequence), list(_runs(sequence))
    for number, (start, stop, is_block) in enumerate(runs):
        if not is_block:
            continue
        end = runs[number + 1][1] if number + 1 < len(runs) else stop
        first = next((i for i in range(start, stop) if _has_known_width(members[i])), end)
        if end - first > 1 and (run := sequence.equation(first, stop)):
            equation = Equation(partial(_with_readers, run, members[stop:end]))
            result_layouts(sequence, equation, (run.layouts or {}).values())
        if is_block and first == start > 0 and type(writer := members[start - 1]).__module__.startswith("torch.nn."):
            # What such a layer may not read, it may not write either.
            equation = Equation(partial(_with_readers, Equation(lambda x: x), [writer]))
            result_layouts(sequence, equation, list(_layouts(members[start]).values())[:1])


def _has_known_width(block: nn.Module) -> bool:
    return all(None not in layout.shape for layout in _layouts(block).values())


def _with_readers(run: Equation, readers: Sequence[nn.Module], *inputs: Any) -> Any:
    """The result of a run of blocks, unless what can be told of the members after it shows a broken symmetry."""
    result = features = run.trace(*inputs)
    try:
        for reader in readers:
            if any(hook_tables(reader)):
                break
            features = trace(reader, *(features if isinstance(features, tuple) else (features,)))
            if equation_of(reader) is None:
                break
    except SymmetryError as error:
        raise SymmetryError(f"{error} To run it all the same, use nn.Sequential.") from None
    except (TypeError, ValueError):
        pass  # It reads something that tracing cannot follow. Its call will tell.
    return result
