"""The small steps of a script that are no programs. Each takes a frame, and returns 0 unless an index is wrong."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from equifuse.backends.cpu.codegen.attention import GROUP_WORDS
from equifuse.backends.cpu.codegen.driver import Code
from equifuse.backends.cpu.codegen.emit import Flag, Function, Int, Pointer, Variable
from equifuse.backends.cpu.target import Tile


class _Step(Code):
    """The frame holds the address and the rows of each argument and of the result, and then the settings."""

    arrays = 3

    def define(self, module: Any, name: str, tile: Tile) -> None:
        f = Function(module, name, "p", tile, returns=True)
        (frame,) = f.args
        arrays = [(frame[2 * i].pointer(), frame[2 * i + 1]) for i in range(self.arrays)]
        refusal = Variable(f.integer(0))
        self.emit(f, arrays, frame + 16 * self.arrays, refusal)
        f.finish(refusal.get())

    @abstractmethod
    def emit(
        self, f: Function, arrays: list[tuple[Pointer, Int]], settings: Pointer, refusal: Variable[Int]
    ) -> None: ...


def _is_below(x: Int, bound: Int) -> Flag:
    return x.compare(">=", 0).binary("and_", x.compare("<", bound))


def _require(condition: Flag, refusal: Variable[Int]) -> Flag:
    refusal.set(condition.select(refusal.get(), 1, refusal.get()))
    return condition


@dataclass(frozen=True)
class Lookup(_Step):
    """``y[row] = table[index[row]]``, of integers."""

    def emit(self, f: Function, arrays: list[tuple[Pointer, Int]], settings: Pointer, refusal: Variable[Int]) -> None:
        (table, length), (index, rows), (y, _) = arrays
        for row in f.range(rows):
            with f.when(_require(_is_below(entry := index[row], length), refusal)):
                y[row] = table[entry]


@dataclass(frozen=True)
class Pair(_Step):
    """Numbers each ordered pair of species. The settings are how many there are of each."""

    def emit(self, f: Function, arrays: list[tuple[Pointer, Int]], settings: Pointer, refusal: Variable[Int]) -> None:
        (first, rows), (second, _), (y, _) = arrays
        for row in f.range(rows):
            _require(_is_below(first[row], settings[0]), refusal)
            _require(_is_below(second[row], settings[1]), refusal)
            y[row] = first[row] * settings[1] + second[row]


@dataclass(frozen=True)
class Search(_Step):
    """``y[row] = values[n]``, where ``n`` of the rising bounds are at most the key. The setting counts the bounds."""

    arrays = 4

    def emit(self, f: Function, arrays: list[tuple[Pointer, Int]], settings: Pointer, refusal: Variable[Int]) -> None:
        (keys, rows), (bounds, _), (values, _), (y, _) = arrays
        size, count = f.tile.itemsize, settings[0]
        digits = f.integer(64) - count.intrinsic("ctlz", Flag(f, ir.IntType(1)(0)))
        for row in f.range(rows):
            key, found = (keys + row * size).scalar(), Variable(f.integer(0))
            for digit in f.range(digits):
                more = (found.get() + f.integer(1).binary("shl", digits - digit - 1)).intrinsic("smin", count)
                is_reached = f.builder.fcmp_ordered(">=", key.value, (bounds + (more - 1) * size).scalar().value)
                found.set(Flag(f, is_reached).select(more, found.get(), more))
            y[row] = values[found.get()]


@dataclass(frozen=True)
class Largest(_Step):
    """``y[i]`` is the largest ``x[row]`` whose index is ``i``, in each channel. The setting counts the channels."""

    def emit(self, f: Function, arrays: list[tuple[Pointer, Int]], settings: Pointer, refusal: Variable[Int]) -> None:
        (x, rows), (index, _), (y, targets) = arrays
        size = f.tile.itemsize
        for i in f.range(targets * settings[0]):
            (y + i * size).store(f.constant(-math.inf).lane(0))
        for row in f.range(rows):
            with f.when(_require(_is_below(entry := index[row], targets), refusal)):
                for channel in f.range(settings[0]):
                    new = (x + (row * settings[0] + channel) * size).scalar()
                    place = y + (entry * settings[0] + channel) * size
                    place.store((new - place.scalar()).where(">", 0.0, new, place.scalar()))


@dataclass(frozen=True)
class Groups(_Step):
    """An attention's groups, from the offsets of its queries and of its keys. The settings count those two."""

    def emit(self, f: Function, arrays: list[tuple[Pointer, Int]], settings: Pointer, refusal: Variable[Int]) -> None:
        *sides, (groups, count) = arrays
        for side, (offsets, _) in enumerate(sides):
            stop = Variable(offsets[0])
            _require(stop.get().compare("==", 0), refusal)
            for i in f.range(count):
                group, start = groups + (i * GROUP_WORDS + 2 * side) * 8, stop.get()
                stop.set(offsets[i + 1])
                group[0], group[1] = start, stop.get()
                _require(start.compare("<=", stop.get()), refusal)
            _require(stop.get().compare("==", settings[side]), refusal)


@dataclass(frozen=True)
class Whole(_Step):
    """The one group in which all attend to all. The settings count the queries and the keys."""

    arrays = 1

    def emit(self, f: Function, arrays: list[tuple[Pointer, Int]], settings: Pointer, refusal: Variable[Int]) -> None:
        ((group, _),) = arrays
        group[0], group[1], group[2], group[3] = 0, settings[0], 0, settings[1]


STEPS: dict[str, Code] = {
    "lookup": Lookup(),
    "pair": Pair(),
    "search": Search(),
    "largest": Largest(),
    "groups": Groups(),
    "whole": Whole(),
}
