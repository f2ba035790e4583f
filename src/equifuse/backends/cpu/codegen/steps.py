"""The small steps of a script that are no programs. Each takes a frame, and returns 0 unless an index is wrong."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from llvmlite import ir

from equifuse.backends.cpu.codegen.attention import GROUP_WORDS
from equifuse.backends.cpu.codegen.emit import I64, Flag, Function, Int, Pointer, Real, Variable
from equifuse.backends.cpu.codegen.routines import Code
from equifuse.backends.cpu.codegen.team import Team, parallel
from equifuse.backends.cpu.target import Tile

_ROWS_PER_THREAD = 4096  # Fewer take less time than handing them to another thread.


class StepFrame:
    """What a small step is called with: a team, its refusal, its number of arrays, and then the arrays and settings.

    Each array is an address and a number of rows. The arguments come first, and then the results.
    """

    TEAM, REFUSAL, ARRAYS, FIRST_ARRAY = range(4)

    def __init__(self, words: Pointer) -> None:
        self.words = words

    @property
    def team(self) -> Pointer:
        return self.words[self.TEAM].pointer()

    def address(self, array: int) -> Pointer:
        return self.words[self.FIRST_ARRAY + 2 * array].pointer()

    def rows(self, array: int) -> Int:
        return self.words[self.FIRST_ARRAY + 2 * array + 1]

    def setting(self, number: int) -> Int:
        return self.words[self.words[self.ARRAYS] * 2 + (self.FIRST_ARRAY + number)]

    def require(self, condition: Flag) -> Flag:
        """Refuse the call unless this holds. Any thread may do so. Returns the condition."""
        with self.words.f.when(~condition):
            self.words[self.REFUSAL] = 1
        return condition


class SmallStep(Code):
    """A step that runs on the calling thread."""

    #: Whether it runs although an earlier step has failed, as one must that other processes wait for.
    runs_after_errors: ClassVar[bool] = False

    def define(self, module: ir.Module, name: str, tile: Tile) -> None:
        f = Function(module, name, "p", tile, returns=True)
        frame = StepFrame(*f.args)
        self.emit(f, frame)
        f.finish(frame.words[StepFrame.REFUSAL])

    @abstractmethod
    def emit(self, f: Function, frame: StepFrame) -> None: ...

    def call(self, f: Function, team: Pointer, arrays: Sequence[tuple[Pointer, Int]]) -> None:
        """Run it from other generated code, outside a script."""
        given: list[Int | int] = [team.address(), 0, len(arrays)]
        given += [word for start, rows in arrays for word in (start.address(), rows)]
        words = f.words(len(given))
        for position, word in enumerate(given):
            words[position] = word
        self.emit(f, StepFrame(words))


class SharedStep(SmallStep):
    """A step of independent tasks, which the team's threads share."""

    def emit(self, f: Function, frame: StepFrame) -> None:
        module = f.builder.module
        body = Function(module, module.get_unique_name(f"{f.function.name}.tasks"), "iip", f.tile)
        begin, end, closure = body.args
        for number in body.range(end, start=begin):
            self.emit_one(body, StepFrame(closure), number)
        parallel(frame.team, *self.extent(frame), body.finish(), frame.words)

    @abstractmethod
    def extent(self, frame: StepFrame) -> tuple[Int, int]:
        """The number of tasks, and the fewest that are worth a thread."""

    @abstractmethod
    def emit_one(self, f: Function, frame: StepFrame, number: Int) -> None: ...


class RowStep(SharedStep):
    """A step with a task for each row of its result, which is its last array."""

    def extent(self, frame: StepFrame) -> tuple[Int, int]:
        return frame.words[frame.words[StepFrame.ARRAYS] * 2 + (StepFrame.FIRST_ARRAY - 1)], _ROWS_PER_THREAD


def is_below(x: Int, bound: Int) -> Flag:
    """Whether ``0 <= x < bound``."""
    return x.compare(">=", 0) & x.compare("<", bound)


@dataclass(frozen=True)
class Lookup(RowStep):
    """``y[row] = table[index[row]]``, of integers."""

    def emit_one(self, f: Function, frame: StepFrame, row: Int) -> None:
        table, index, y = map(frame.address, range(3))
        with f.when(frame.require(is_below(entry := index[row], frame.rows(0)))):
            y[row] = table[entry]


@dataclass(frozen=True)
class Pair(RowStep):
    """Numbers each ordered pair of species. The settings are how many there are of each."""

    def emit_one(self, f: Function, frame: StepFrame, row: Int) -> None:
        first, second, y = map(frame.address, range(3))
        frame.require(is_below(first[row], frame.setting(0)))
        frame.require(is_below(second[row], frame.setting(1)))
        y[row] = first[row] * frame.setting(1) + second[row]


@dataclass(frozen=True)
class Reverse(RowStep):
    """``y[row]`` is 1 if the edge is its own reverse, and else 0. Each edge must be paired with one that runs back."""

    def emit_one(self, f: Function, frame: StepFrame, row: Int) -> None:
        reverse, sources, targets, y = map(frame.address, range(4))
        with f.when(frame.require(is_below(back := reverse[row], frame.rows(0)))):
            frame.require(reverse[back].compare("==", row))
            frame.require(sources[back].compare("==", targets[row]))
            y[row] = back.compare("==", row).select(1, 0, row)


@dataclass(frozen=True)
class SplinePiece(RowStep):
    """``y[row]`` is the piece of a spline in which the row's key lies, or -1.

    The settings count the tables and the starts, and say whether each row has a table of its own or takes table 0.
    """

    def emit_one(self, f: Function, frame: StepFrame, row: Int) -> None:
        keys, spans, starts, tables, y = map(frame.address, range(5))
        size = f.tile.itemsize
        table, y[row] = Variable(f.integer(0)), -1
        with f.when(frame.setting(2).compare("!=", 0)):
            table.set(tables[row])
        with f.when(is_below(table.get(), frame.setting(0))):
            first, stop = (_whole((spans + (table.get() * 2 + end) * size).scalar()) for end in (0, 1))
            with f.when(is_below(first, stop)), f.when(stop.compare("<=", frame.setting(1))):
                y[row] = _bisect(starts, first, stop, (keys + row * size).scalar())


def _whole(x: Real) -> Int:
    """A float as an integer. One that is too large gives the nearest, and NaN gives 0."""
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
    is_inside = is_reached(first) & found.get().compare("<", stop - 1)
    return is_inside.select(found.get(), -1, first)


@dataclass(frozen=True)
class Largest(SharedStep):
    """``y[i]`` is the largest ``x[row]`` whose index is ``i``, in each channel. The setting counts the channels.

    Each task owns a run of the results, and passes over the rows of the others.
    """

    def extent(self, frame: StepFrame) -> tuple[Int, int]:
        worth = frame.rows(0) * frame.setting(0) // _ROWS_PER_THREAD + 1
        return worth.min(frame.team[Team.THREADS]), 1

    def emit_one(self, f: Function, frame: StepFrame, number: Int) -> None:
        x, index, y = map(frame.address, range(3))
        size, channels, targets, (tasks, _) = f.tile.itemsize, frame.setting(0), frame.rows(2), self.extent(frame)
        first, stop = targets * number // tasks, targets * (number + 1) // tasks
        for i in f.range(stop * channels, start=first * channels):
            (y + i * size).store(f.constant(-math.inf).lane(0))
        for row in f.range(frame.rows(0)):
            frame.require(is_below(entry := index[row], targets))
            with f.when(is_below(entry - first, stop - first)):
                for channel in f.range(channels):
                    new = (x + (row * channels + channel) * size).scalar()
                    place = y + (entry * channels + channel) * size
                    place.store((new - place.scalar()).where(">", 0.0, new, place.scalar()))


@dataclass(frozen=True)
class GroupsOfOffsets(SmallStep):
    """An attention's groups, from the offsets of its queries and of its keys. The settings count those two."""

    def emit(self, f: Function, frame: StepFrame) -> None:
        for side in (0, 1):
            offsets = frame.address(side)
            stop = Variable(offsets[0])
            frame.require(stop.get().compare("==", 0))
            for i in f.range(frame.rows(2)):
                group, start = frame.address(2) + (i * GROUP_WORDS + 2 * side) * 8, stop.get()
                stop.set(offsets[i + 1])
                group[0], group[1] = start, stop.get()
                frame.require(start.compare("<=", stop.get()))
            frame.require(stop.get().compare("==", frame.setting(side)))


@dataclass(frozen=True)
class OneGroup(SmallStep):
    """The one group in which all attend to all. The settings count the queries and the keys."""

    def emit(self, f: Function, frame: StepFrame) -> None:
        group = frame.address(0)
        group[0], group[1], group[2], group[3] = 0, frame.setting(0), 0, frame.setting(1)
