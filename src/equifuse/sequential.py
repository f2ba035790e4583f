"""A container in which neighbouring blocks become one program."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_dynamo_compiling

from equifuse.runtime.call import call, derived, known_tape
from equifuse.runtime.checks import in_order
from equifuse.runtime.play import play
from equifuse.runtime.scope import Scope, with_options
from equifuse.tracing.features import Layout, SymmetryError
from equifuse.tracing.guard import Guard, memo_of
from equifuse.tracing.indices import Index
from equifuse.tracing.jets import SCOPE, SCOPES, Attends, attention_in, scopes_of
from equifuse.tracing.rules import Equation, Traceable, equation_of, is_fusable
from equifuse.tracing.state import current
from equifuse.tracing.tracer import result_layouts, trace

Keywords = dict[str, Any]


class Span(NamedTuple):
    """A run of members that is fused, or one member that is called."""

    start: int
    stop: int
    is_fused: bool
    names: tuple[str, ...]  # Of its inputs, if it declares them.
    attends: bool  # Whether it holds an attention.
    batch: str | None  # The input that gives each row its jet, if it has one.


# A longer run is cut into spans, which share their kernels if they are alike. Each cut costs one pass over the rows.
_LONGEST = 8


class Sequential(Traceable, nn.Sequential):
    """``nn.Sequential``, with the same keys, in which each run of blocks is fused. Other modules simply run.

    A member that returns a tuple, such as ``(multivectors, scalars)``, passes it on as several inputs. The options
    of an attention, such as ``offsets``, are given as keywords and reach every member that holds one.
    """

    def __init__(self, *members: Any) -> None:
        super().__init__(*members)
        if not is_dynamo_compiling() and len(_spans(self)) == 1:  # Several are checked as they are found.
            _check_neighbours(self)

    @property
    def irreps_in(self) -> Any:
        """The irreps that the first layer takes."""
        return self._end(0).irreps_in

    @property
    def irreps_out(self) -> Any:
        """The irreps that the last layer gives."""
        return self._end(-1).irreps_out

    def equation(self, *part: int) -> Equation | None:
        members = list(self)[slice(*part)] if part else list(self)
        layouts = list(map(_layouts, members))
        if not layouts or not all(layouts):
            return None

        own = {name: layout.loosened() for name, layout in layouts[0].items() if name not in SCOPES}
        scopes = {} if _batch_input(own) else _scope_layouts(members)

        def through(*inputs: Any) -> Any:
            with scopes_of(current(), dict(zip(scopes, inputs[len(own) :], strict=True))):
                inputs = inputs[: len(own)]
                for member in members:
                    result = trace(member, *inputs)
                    inputs = result if isinstance(result, tuple) else (result,)
            return result

        return Equation(through, own | scopes)

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        if not is_dynamo_compiling() and not named:
            padded = _padded(self, inputs)
            if tape := known_tape(self, padded):  # The whole is one run, as in an earlier call.
                return play(self, tape, padded)
        members = list(self)
        result = inputs[0] if len(inputs) == 1 else inputs  # If there are no members.
        spans = derived(_spans, self) or [_called(i, x, getattr(x, "layouts", {})) for i, x in enumerate(members)]
        options, named = _attention_options(spans, inputs, named)
        for span in spans:
            if span.attends and span.batch is None:
                named = {**named, **options}
            if span.is_fused:
                inputs = _arguments(type(members[span.start]).__name__, span.names, inputs, named)
                result = call(self, inputs, (span.start, span.stop) if len(spans) > 1 else ())
            else:
                result = members[span.start](*inputs, **named)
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


def _batch_input(layouts: Mapping[str, Layout]) -> str | None:
    """The name of the input that gives each row its jet: a ``Batch``, or else another index into other rows."""
    indices = {name: x for name, x in layouts.items() if isinstance(x, Index) and x.into != x.rows}
    batches = [name for name, x in indices.items() if (x.rows, x.into) == ("nodes", "graphs")]
    return next(iter(batches or indices), None)


def _scope_layouts(members: Sequence[nn.Module]) -> dict[str, Layout]:
    """The scopes that the attentions in these members take."""
    parts = [part for part in map(attention_in, members) if part is not None]
    is_conditional = any(isinstance(part, Attends) and len(part.attention_inputs().scopes) > 1 for part in parts)
    if not parts:
        return {}
    return dict(SCOPES if is_conditional else SCOPE)


def _attention_options(spans: Sequence[Span], inputs: Sequence[Any], named: Keywords) -> tuple[Keywords, Keywords]:
    """The keywords for the members that attend, and those that are left for the first member."""
    if not any([span.attends for span in spans]):  # noqa: C419  (The compiler of torch 2.10 takes no generator here.)
        return {}, named
    first = spans[0]
    if first.batch is not None:
        position = first.names.index(first.batch)
        return {"batch": inputs[position] if position < len(inputs) else named.get(first.batch)}, named
    own = [name for name in first.names if name not in SCOPES]
    options = {name: x for name, x in named.items() if name in (*Scope.OPTIONS, *SCOPES) and name not in own}
    return options, {name: x for name, x in named.items() if name not in options}


def _arguments(owner: str, names: tuple[str, ...], inputs: tuple[Any, ...], named: Keywords) -> tuple[Any, ...]:
    """One input for each name of a fused run."""
    if "attn_kwargs" in names and named:
        return tuple(with_options(owner, names, inputs, named))
    return in_order(owner, names, inputs, named) if named or len(inputs) != len(names) else inputs


def _padded(sequence: Sequential, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The inputs with ``None`` for those left out, going by the last call in which the whole was one tape."""
    known = memo_of(sequence).get(())
    return inputs + (None,) * (len(known[0][1].inputs) - len(inputs)) if known else inputs


def _spans(sequence: Sequential) -> Sequence[Span]:
    """How the members are grouped, which is remembered until they change."""
    memo = memo_of(sequence)
    if (spans := memo.recall("spans", sequence)) is None:
        spans = tuple(span for run in _runs(sequence, _is_fused) for span in _spans_in(sequence, *run))
        if len(spans) > 1:  # Tracing a lone span checks as much.
            _check_neighbours(sequence)
        # The attributes of other members, which may change at every call, decide nothing here.
        blocks = [member for member in sequence if isinstance(member, Traceable) or _layouts(member)]
        parts = [part for block in blocks for part in block.modules()]
        memo.remember("spans", Guard(sequence, parts, list(sequence)), spans)
    return spans


def _is_fused(member: nn.Module) -> bool:
    return is_fusable(member) and bool(_layouts(member))


def _runs(sequence: Sequential, is_block: Callable[[nn.Module], Any]) -> Iterator[tuple[int, int, bool]]:
    """The bounds of each run of members that pass this test, and of each run of other members."""
    are_blocks = [bool(is_block(member)) for member in sequence]
    for passes, group in groupby(range(len(sequence)), are_blocks.__getitem__):
        run = list(group)
        yield run[0], run[-1] + 1, passes


def _spans_in(sequence: Sequential, start: int, stop: int, is_fused: bool) -> list[Span]:
    """The spans of one run of members."""
    if not is_fused:
        return [_called(i, sequence[i], _layouts(sequence[i])) for i in range(start, stop)]
    return [_fused(sequence, i, min(i + _LONGEST, stop)) for i in range(start, stop, _LONGEST)]


def _called(position: int, member: nn.Module, layouts: Mapping[str, Layout]) -> Span:
    return Span(position, position + 1, False, tuple(layouts), attention_in(member) is not None, _batch_input(layouts))


def _fused(sequence: Sequential, start: int, stop: int) -> Span:
    equation = sequence.equation(start, stop)
    layouts = (equation and equation.layouts) or {}
    return Span(start, stop, True, tuple(layouts), "attn_kwargs" in layouts, _batch_input(layouts))


def _check_neighbours(sequence: Sequential) -> None:
    """Trace each run of blocks from its first member of known width, and the members on both sides of it.

    A hooked block counts too, since it is expected to give what its equation says.
    """
    members, runs = list(sequence), list(_runs(sequence, _layouts))
    for number, (start, stop, is_block) in enumerate(runs):
        if not is_block:
            continue
        end = runs[number + 1][1] if number + 1 < len(runs) else stop
        first = next((i for i in range(start, stop) if _has_known_width(members[i])), end)
        if end - first > 1 and (run := sequence.equation(first, stop)):
            equation = Equation(partial(_with_readers, run, members[stop:end]))
            layouts = [None if name in SCOPES else x for name, x in (run.layouts or {}).items()]
            result_layouts(sequence, equation, layouts)
        writer = members[start - 1] if start and first == start else None
        if writer is not None and type(writer).__module__.startswith("torch.nn."):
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
            features = trace(reader, *(features if isinstance(features, tuple) else (features,)))
            if equation_of(reader) is None:
                break
    except SymmetryError as error:
        raise SymmetryError(f"{error} To run it all the same, use nn.Sequential.") from None
    except (TypeError, ValueError):
        pass  # It reads something that tracing cannot follow. Its call will tell.
    return result
