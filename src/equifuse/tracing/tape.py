"""The result of tracing a call: the steps that compute it, as nested tuples that ``torch.compile`` can hold.

Steps read numbered slots and append their results to them; the call's inputs are the first slots. A fully fused
block is a single ``Run``.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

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
    path: Path
    name: str
    shape: tuple[int, ...]


def name_of(source: int | Parameter, names: Sequence[str]) -> str:
    return names[source] if isinstance(source, int) else ".".join((*source.path, source.name))


class Piece(NamedTuple):
    """A strided part of a slot or parameter that all rows share."""

    whole: int | Parameter
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Run(NamedTuple):
    """Run a program, given by its key, on slots and parameters."""

    program: Key
    sources: tuple[int | Parameter, ...]


class Call(NamedTuple):
    """Call a child that is hooked or has no equation, as PyTorch would."""

    path: Path
    sources: tuple[int | Piece | None, ...]
    results: tuple[Expected | None, ...]
    counters: tuple[
        tuple[int, int] | None, ...
    ]  # For each result, a slot with its rows, and the rank of one row there.


class Apply(NamedTuple):
    """Call one of the runtime's functions of whole tensors, given by its name, on slots and then on settings."""

    function: str
    sources: tuple[int | Parameter, ...]
    settings: tuple[Any, ...] = ()


class Tape(NamedTuple):
    owner: str
    inputs: tuple[Expected | None, ...]
    steps: tuple[Run | Call | Apply, ...]
    result: Any  # A slot, None, or a tuple of those.
    is_graph: bool  # Whether it has an index, or several kinds of rows.
    names: tuple[str, ...]  # For each slot, what its user knows as the source of its dtype and device.
    spent: Spent  # For each step, the intermediate slots that no later step reads.


def spent_slots(steps: Sequence[Run | Call | Apply], inputs: int, results: Sequence[int | None]) -> Spent:
    """A tape's ``spent``."""
    last_reader = {slot: number for number, step in enumerate(steps) for slot in _slots_read(step)}
    spent: list[list[int]] = [[] for _ in steps]
    for slot, number in last_reader.items():
        if slot >= inputs and slot not in results:
            spent[number].append(slot)
    return tuple(map(tuple, spent))


def _slots_read(step: Run | Call | Apply) -> list[int]:
    sources = [source.whole if isinstance(source, Piece) else source for source in step.sources]
    if isinstance(step, Call):
        sources += [counter[0] for counter in step.counters if counter]
    return [source for source in sources if isinstance(source, int)]
