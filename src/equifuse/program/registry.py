"""Programs by name, so that compiled graphs can refer to them with a string.

A derivative's name spells out how it is derived, ``<digest>/<wanted>:<given>`` or in forward mode ``<digest>/<given>``.
``<digest>/+<wanted>`` also keeps values for its backward pass. A cached backward graph therefore works in a process
that has traced only the forward program.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from equifuse.program import derive, keeping
from equifuse.program.program import Program, Total
from equifuse.program.value import Value

Flags = tuple[bool, ...]


class Key(str):
    """A program's name. The program, its derivatives and its kernels live for as long as this object does."""

    program: Program
    # What the functions below have returned for this program.
    derivatives: dict[tuple[Flags | None, Flags], Derivative | None]
    saved: dict[Flags, Flags]
    keepers: dict[Flags, Key | None]
    kept: tuple[Value, ...] = ()  # What its last output holds for its backward programs, if it is a keeper.
    kernels: dict[Any, Any]  # From here on, the runtime's.
    bindings: dict[Any, Any]
    latest: tuple[Any, Any] = None, None


class Derivative(NamedTuple):
    """A derived program, and how to call it. Its *seeds* are the cotangents, or tangents, that it starts from."""

    key: Key
    taken: tuple[int, ...]  # Its arguments, as positions in: the program's own, a keeper's last output, the seeds.
    results: tuple[int, ...]  # The positions of the arguments, or of the outputs, whose derivatives it gives.


_KEYS: WeakValueDictionary[str, Key] = WeakValueDictionary()
_RECENT: deque[Key] = deque(maxlen=256)  # So that a model which is built again finds its kernels.
_PINNED: dict[str, Key] = {}


def register(program: Program) -> Key:
    """The key of a program. Equal programs get the same one."""
    key = _key(program.digest, program)
    _RECENT.append(key)
    return key


def pin(key: Key) -> str:
    """Keep a program for ever, and return its bare name. A recorded graph holds that, and may live for any time."""
    name = str(key)
    _PINNED[name] = key
    return name


def find(name: str) -> Key:
    """The key of this name. A derivative that does not exist yet is derived as its name says."""
    if (key := _PINNED.get(name) or _KEYS.get(name)) is not None:
        return key
    parent, _, step = name.rpartition("/")
    if not parent:
        raise LookupError(f"No equifuse block in this process has traced the program {name}. Use torch.export.")
    flags = [tuple(digit == "1" for digit in digits) for digits in step.lstrip("+").split(":")]
    if step.startswith("+"):
        found = keeper(find(parent), *flags)
        assert found is not None
        return found
    derived = backward(find(parent), *flags) if len(flags) == 2 else forward(find(parent), *flags)
    assert derived is not None
    return derived.key


def backward(key: Key, wanted: Flags, given: Flags) -> Derivative | None:
    """The gradients of the arguments ``wanted``, from the cotangents of the outputs ``given``.

    As in PyTorch, an argument that feeds only other outputs, or is always detached, gets none. One that feeds no output
    at all gets zeros, since data-parallel training waits for every parameter. ``None`` if no gradient is left.
    """
    if (derived := key.derivatives.get((wanted, given))) is None and (wanted, given) not in key.derivatives:
        program = key.program
        idle = program.used - derive.reached(program, _positions(given))
        reached = tuple(flag and i not in idle for i, flag in enumerate(wanted))
        if any(reached) and any(given):
            whole = derive.backward(program, _positions(reached), _positions(given))
            if key.kept:
                whole = keeping.reading(whole, key.kept, len(program.arguments))
            name = f"{key}/{_spelled(reached)}:{_spelled(given)}"
            derived = _trimmed(name, whole, sum(given), _positions(reached))
        key.derivatives[wanted, given] = derived
    return derived


def forward(key: Key, given: Flags) -> Derivative:
    """The tangents of all outputs, from those of the arguments ``given``."""
    if (derived := key.derivatives.get((None, given))) is None:
        whole = derive.forward(key.program, _positions(given))
        derived = _trimmed(f"{key}/{_spelled(given)}", whole, sum(given), tuple(range(len(whole.outputs))))
        # The caller offers the arguments and the tangents, with no cotangents between them.
        taken = tuple(i if i < len(given) else i - len(whole.outputs) for i in derived.taken)
        derived = derived._replace(taken=taken)
        key.derivatives[None, given] = derived
    return derived


def keeper(key: Key, wanted: Flags) -> Key | None:
    """The program with one more output, which saves its backward pass some work. ``None`` if that would not pay."""
    if wanted not in key.keepers:
        found = None
        if kept := keeping.worth_keeping(key.program, _positions(wanted)):
            found = _key(f"{key}/+{_spelled(wanted)}", keeping.writing(key.program, kept), kept)
        key.keepers[wanted] = found
    return key.keepers[wanted]


def saved(key: Key, wanted: Flags) -> Flags:
    """Which arguments a backward pass may take, if it wants some of these gradients."""
    if (flags := key.saved.get(wanted)) is None:
        program = key.program
        fullest = backward(key, wanted, (True,) * len(program.outputs))
        taken = set(fullest.taken) if fullest else set()
        # With fewer cotangents, these may be all that counts the rows.
        taken |= {*program.indices, *program.counters.values()}
        if any(isinstance(output, Total) for output in program.outputs):
            taken.add(program.first_row_argument)
        flags = key.saved[wanted] = tuple(i in taken for i in range(len(wanted)))
    return flags


def _key(name: str, program: Program, kept: tuple[Value, ...] = ()) -> Key:
    key = Key(name)
    key.program, key.kept = program, kept
    key.derivatives, key.saved, key.keepers, key.kernels, key.bindings = {}, {}, {}, {}, {}
    return _KEYS.setdefault(name, key)


def _trimmed(name: str, program: Program, seeds: int, results: tuple[int, ...]) -> Derivative:
    """A derived program without the arguments that it neither reads nor needs to count rows."""
    arguments = program.arguments
    kept = {*program.used, *range(len(arguments) - seeds, len(arguments))}
    counted = {arguments[i].index for i in kept}  # The indices that a kept argument is read through.
    kept |= {counter for index, counter in program.counters.items() if index in kept - counted}
    kept |= {index for index in counted if index is not None}
    if not any(arguments[i].per_row and arguments[i].index is None for i in kept):
        kept.add(program.first_row_argument)
    taken = tuple(sorted(kept, key=lambda i: (arguments[i].is_index, i)))
    return Derivative(_key(name, program.restricted(taken)), taken, results)


def _positions(flags: Sequence[bool]) -> tuple[int, ...]:
    return tuple(compress(range(len(flags)), flags))


def _spelled(flags: Flags) -> str:
    return "".join("1" if flag else "0" for flag in flags)
