"""Runs a whole script on one thread: lays out its memory, fills each step's frame, and calls the step.

It is the same code for every script. The script is a table of words, and all that changes from call to call lies in
*registers*: first a zero, then the counts of rows, the caller's addresses, two for each buffer, and room for a frame.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from equifuse.backends.cpu.codegen import team
from equifuse.backends.cpu.codegen.emit import POINTER, VOID, Function, Int, Pointer, Variable
from equifuse.backends.cpu.codegen.routines import Code
from equifuse.backends.cpu.codegen.team import Team
from equifuse.backends.cpu.target import Tile

_PAGE, _LINE = 4096, 64


class Status(IntEnum):
    """What a launch returns. An exported model adds the last two."""

    OK = 0
    BAD_INDEX = 1
    NO_MEMORY = 2
    BAD_ARGUMENT = 3
    WRONG_PROCESSOR = 4


class Word(NamedTuple):
    """``base + factor * registers[register]``."""

    base: int = 0
    factor: int = 0
    register: int = 0


class Head(IntEnum):
    """The first words of a table. Each buffer's size follows, as a :class:`Word`, and then the steps."""

    BUFFERS = 0
    STEPS = 1
    FIRST_BUFFER = 2  # The register of its offset. The next holds its address, and so on for the other buffers.


class Call(IntEnum):
    """The first words of a step. Those of its frame follow, each as a :class:`Word`."""

    CODE = 0  # It takes the frame, and returns 0 unless an index is out of range.
    COUNT = 1  # The step runs only if this register is at least LEAST and less than BOUND.
    LEAST = 2
    BOUND = 3
    WORDS = 4


_WORD_BYTES = 8 * len(Word._fields)


@dataclass(frozen=True)
class Launcher(Code):
    """Takes a table and the registers, and returns a :class:`Status`. Each call has memory of its own."""

    def define(self, module: Any, name: str, tile: Tile) -> None:
        f = Function(module, name, "pp", tile, returns=True)
        table, registers = f.args
        count, sizes = table[Head.BUFFERS], table + 8 * len(Head)
        buffers, total = registers + table[Head.FIRST_BUFFER] * 8, Variable(f.integer(0))
        for i in f.range(count):
            buffers[i * 2] = total.get()
            total.set(total.get() + _rounded(_value(sizes + i * _WORD_BYTES, registers), _LINE))
        memory = Pointer(f, f.call("malloc", POINTER, total.get() + _PAGE))
        status = Variable(f.integer(Status.NO_MEMORY))
        with f.when(memory.address().compare("!=", 0)):
            for i in f.range(count):
                buffers[i * 2 + 1] = _rounded(memory.address(), _PAGE) + buffers[i * 2]
            threads = buffers[1].pointer()
            threads.clear(f.integer(8 * len(Team)))
            threads[Team.THREADS] = 1
            steps = sizes + count * _WORD_BYTES
            status.set(_run_steps(threads, table[Head.STEPS], steps, registers, buffers + count * 16))
            f.call("free", VOID, threads[Team.MEMORY].pointer())
            f.call("free", VOID, memory)
        f.finish(status.get())


def _run_steps(threads: Pointer, count: Int, first: Pointer, registers: Pointer, frame: Pointer) -> Int:
    f = threads.f
    cursor, status = Variable(first), Variable(f.integer(Status.OK))
    for _ in f.range(count):
        step = cursor.get()
        words, rows = step + 8 * len(Call), registers[step[Call.COUNT]]
        cursor.set(words + step[Call.WORDS] * _WORD_BYTES)
        is_due = rows.compare(">=", step[Call.LEAST]).binary("and_", rows.compare("<", step[Call.BOUND]))
        with f.when(is_due), f.when(status.get().compare("==", Status.OK)):
            for i in f.range(step[Call.WORDS]):
                frame[i] = _value(words + i * _WORD_BYTES, registers)
            result = team.run(threads, step[Call.CODE].pointer(), frame)
            with f.when(result.compare("!=", 0)):
                status.set(result.compare("<", 0).select(Status.NO_MEMORY, Status.BAD_INDEX, result))
    return status.get()


def _value(word: Pointer, registers: Pointer) -> Int:
    return word[0] + word[1] * registers[word[2]]


def _rounded(x: Int, unit: int) -> Int:
    return (x + (unit - 1)).binary("and_", -unit)
