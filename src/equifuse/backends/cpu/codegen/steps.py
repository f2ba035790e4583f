"""The small steps of a script that are no programs. Each takes a frame, and returns 0 unless an index is wrong."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from equifuse.backends.cpu.codegen.attention import GROUP_WORDS
from equifuse.backends.cpu.codegen.emit import I64, Flag, Function, Int, Pointer, Real, Variable
from equifuse.backends.cpu.codegen.routines import Code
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
class Piece(_Step):
    """``y[row]`` is the piece of a spline in which the row's key lies, or -1.

    The settings count the tables and the starts, and say whether each row has a table of its own or takes table 0.
    """

    arrays = 5

    def emit(self, f: Function, arrays: list[tuple[Pointer, Int]], settings: Pointer, refusal: Variable[Int]) -> None:
        (keys, rows), (spans, _), (starts, _), (tables, _), (y, _) = arrays
        size = f.tile.itemsize
        for row in f.range(rows):
            table, y[row] = Variable(f.integer(0)), -1
            with f.when(settings[2].compare("!=", 0)):
                table.set(tables[row])
            with f.when(_is_below(table.get(), settings[0])):
                first, stop = (_whole((spans + (table.get() * 2 + end) * size).scalar()) for end in (0, 1))
                with f.when(_is_below(first, stop)), f.when(stop.compare("<=", settings[1])):
                    y[row] = _bisect(starts, first, stop, (keys + row * size).scalar())


def _whole(x: Real) -> Int:
    return Int(x.f, x.f.call(f"llvm.fptosi.sat.i64.{x.value.type.intrinsic_name}", I64, x))


def _bisect(starts: Pointer, first: Int, stop: Int, key: Real) -> Int:
    """The last position from ``first`` on whose start is at most the key. -1 if there is none, or it is the last."""
    f = key.f

    def is_reached(position: Int) -> Flag:
        start = (starts + position * f.tile.itemsize).scalar()
        return Flag(f, f.builder.fcmp_ordered("<=", start.value, key.value))

    found, left = Variable(first), Variable(stop - first)
    for _ in f.range(f.integer(64) - (stop - first - 1).intrinsic("ctlz", Flag(f, ir.IntType(1)(0)))):
        half = left.get().binary("lshr", 1)
        # A mask, since the compiler would turn a choice into a branch that is mispredicted half of the time.
        mask = Int(f, f.builder.sext(is_reached(found.get() + half).value, I64))
        found.set(found.get() + half.binary("and_", mask))
        left.set(left.get() - half)
    is_inside = is_reached(first).binary("and_", found.get().compare("<", stop - 1))
    return is_inside.select(found.get(), -1, first)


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
    "piece": Piece(),
    "largest": Largest(),
    "groups": Groups(),
    "whole": Whole(),
}
