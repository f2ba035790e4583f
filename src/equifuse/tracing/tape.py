"""The result of tracing a call: the steps that compute it, as nested tuples that ``torch.compile`` can hold.

Steps read numbered slots and append their results to them; the call's inputs are the first slots. A fully fused
block is a single ``Run``.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from equifuse.program.builtin import Builtin
from equifuse.program.registry import Key

Path = tuple[str, ...]  # From the called module down to a descendant.
Spent = tuple[tuple[int, ...], ...]


class Expected(NamedTuple):
    """A tensor of shape ``(..., *shape)``, or exactly ``shape`` if all rows share it."""

    name: str
    shape: tuple[int, ...]
    per_row: bool
    meaning: str
    rows: str = "nodes"
    into: str | int | None = None  # For an index: the kind of rows that it names, or its number of species.
    ends: tuple[int, ...] = ()  # The axes of an index that come before its rows.
    is_opaque: bool = False  # Whether it is an OpaqueInput in place of a tensor.


class Parameter(NamedTuple):
    """Where a parameter, buffer or property lies under the called module, and the shape that it must have."""

    path: Path
    name: str
    shape: tuple[int, ...]


def name_of(source: int | Parameter, names: Sequence[str]) -> str:
    """What an error calls a parameter, or a slot of a tape with these ``names``."""
    return names[source] if isinstance(source, int) else ".".join((*source.path, source.name))


class StridedPart(NamedTuple):
    """A strided part of a slot or parameter that all rows share."""

    whole: int | Parameter
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Run(NamedTuple):
    """Run a program, given by its key, on slots and parameters."""

    program: Key
    sources: tuple[int | Parameter, ...]


class CallChild(NamedTuple):
    """Call a child that is hooked or has no equation, as PyTorch would."""

    path: Path
    sources: tuple[int | StridedPart | None, ...]
    results: tuple[Expected | None, ...]
    #: For each result, a slot with its rows, and the rank of one row there.
    counters: tuple[tuple[int, int] | None, ...]


class Apply(NamedTuple):
    """Apply a function of whole tensors to slots and parameters, and then to settings."""

    function: Builtin
    sources: tuple[int | Parameter, ...]
    settings: tuple[Any, ...] = ()


TapeStep = Run | CallChild | Apply


class Tape(NamedTuple):
    """All that one call of a module does."""

    owner: str  # The name of the module's class, for errors.
    inputs: tuple[Expected | None, ...]
    steps: tuple[TapeStep, ...]
    result: int | tuple[int | None, ...] | None  # The slot of each result that is not absent.
    is_graph: bool  # Whether it has an index, or several kinds of rows.
    names: tuple[str, ...]  # For each slot, what its user knows as the source of its dtype and device.
    spent: Spent  # For each step, the intermediate slots that no later step reads.


def spent_slots(steps: Sequence[TapeStep], inputs: int, results: Sequence[int | None]) -> Spent:
    """For each step, the slots that it is the last to read. Inputs and results are never among them."""
    last_reader = {slot: number for number, step in enumerate(steps) for slot in _slots_read(step)}
    spent: list[list[int]] = [[] for _ in steps]
    for slot, number in last_reader.items():
        if slot >= inputs and slot not in results:
            spent[number].append(slot)
    return tuple(map(tuple, spent))


def _slots_read(step: TapeStep) -> list[int]:
    sources = [source.whole if isinstance(source, StridedPart) else source for source in step.sources]
    if isinstance(step, CallChild):
        sources += [counter[0] for counter in step.counters if counter]
    return [source for source in sources if isinstance(source, int)]
