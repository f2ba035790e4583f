"""Records: what a planner tells a routine. Both sides use one named tuple, so they cannot disagree on a position.

An ``int``, a ``float`` or a ``Pointer`` takes one word. A nested tuple lies in place. A list, which must come last,
is its length and then its items.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple, TypeAlias, get_args, get_origin, get_type_hints

from equifuse.backends.cpu.codegen.emit import Int, Pointer
from equifuse.backends.cpu.target import Tile

#: A named tuple of the type that one routine takes, as a planner fills it in.
Record: TypeAlias = Any


class Matrix(NamedTuple):
    """Where numbers lie: a tensor or the scratch memory, an offset and two strides, in bytes."""

    tensor: int
    offset: int
    down: int
    across: int


class Place(NamedTuple):
    """Copy ``u`` of a row lies ``offset + u · stride`` bytes past that row's entry of a table of addresses."""

    table: int
    offset: int
    stride: int

    def at(self, copy: int) -> Place:
        return self._replace(offset=self.offset + copy * self.stride)


def encode(number: float, tile: Tile) -> int:
    """A word that begins with this real."""
    return struct.unpack("q", struct.pack("f4x" if tile.itemsize == 4 else "d", number))[0]


def write(record: Record, tile: Tile, words: list[int]) -> None:
    """Append a record's words."""
    for field in record:
        if isinstance(field, int):
            words.append(field)
        elif isinstance(field, float):
            words.append(encode(field, tile))
        else:
            if isinstance(field, list):
                words.append(len(field))
            write(field, tile, words)


def read(start: Pointer, kind: type) -> Any:
    """In generated code, the value of this type that lies at ``start``. A ``float`` comes in every lane."""
    if kind is int:
        return start[0]
    if kind is Pointer:
        return start[0].pointer()
    if kind is float:
        return start.splat()
    if get_origin(kind) is list:
        return Items(start, *get_args(kind))
    return Fields(start, kind)


class Fields:
    """A record as generated code sees it. Each field is loaded where it is used. Integers and pointers can be set."""

    def __init__(self, start: Pointer, kind: type) -> None:
        vars(self).update(_start=start, _kind=kind)

    def __setattr__(self, name: str, word: Pointer | Int | int) -> None:
        offset, _ = _layout(self._kind)[name]
        (self._start + offset)[0] = word.address() if isinstance(word, Pointer) else word

    def __getattr__(self, name: str) -> Any:
        offset, kind = _layout(self._kind)[name]
        return read(self._start + offset, kind)


class Items:
    """A list in a record, as generated code sees it."""

    def __init__(self, start: Pointer, kind: type) -> None:
        self.start, self.kind = start, kind

    @property
    def count(self) -> Int:
        return self.start[0]

    def address(self, number: Int | int) -> Pointer:
        return self.start + (number * size_of(self.kind) + 8)

    def __getitem__(self, number: Int | int) -> Any:
        return read(self.address(number), self.kind)

    def __iter__(self) -> Iterator[Any]:
        """A run-time loop."""
        return (self[number] for number in self.start.f.range(self.count))


@cache
def _layout(record: type) -> dict[str, tuple[int, type]]:
    """The offset in bytes, and the type, of each field."""
    layout, offset = {}, 0
    for name, kind in get_type_hints(record).items():
        layout[name] = offset, kind
        offset += size_of(kind)
    return layout


def size_of(kind: type) -> int:
    """The bytes that a value of this type takes in a record, without the items of a list."""
    is_record = hasattr(kind, "_fields")
    return sum(size_of(each) for _, each in _layout(kind).values()) if is_record else 8
