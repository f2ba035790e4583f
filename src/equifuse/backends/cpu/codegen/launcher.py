"""Runs a whole script: lays out its memory, fills each step's frame, and calls the step.

It is the same code for every script. The script is a table of words, and all that changes from call to call lies in
*registers*: a zero, the team's address, the counts of rows, the caller's addresses, one for each buffer, and a frame.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from llvmlite import ir

from equifuse.backends.cpu.codegen.emit import POINTER, VOID, Function, Int, Pointer, Variable
from equifuse.backends.cpu.codegen.routines import Code
from equifuse.backends.cpu.codegen.team import Team, run
from equifuse.backends.cpu.target import Tile

MOST_ROWS = 2**31 - 1  # Of one kind. No size in bytes can then overflow.
TEAM, FIRST_GIVEN = 1, 2  # Registers.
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
    FIRST_BUFFER = 2  # The register of its address. Those of the other buffers follow.
    REGISTERS = 3


class StepHead(IntEnum):
    """The first words of a step. Those of its frame follow, each as a :class:`Word`."""

    CODE = 0  # It takes the frame, and returns 0 unless an index is out of range.
    COUNT = 1  # The step runs only if this register is at least LEAST and less than BOUND.
    LEAST = 2
    BOUND = 3
    AFTER_ERRORS = 4  # Whether it runs although an earlier step has failed.
    WORDS = 5


_WORD_BYTES = 8 * len(Word._fields)


class ScriptRun:
    """Emits one run of a script. Its registers lie on the stack."""

    def __init__(
        self, table: Pointer, team: Pointer, given: Sequence[Int], addresses: Pointer, count: Int | int
    ) -> None:
        """The caller's registers are the ``given`` words, and then so many ``addresses``."""
        self.f, self.table, self.team = table.f, table, team
        self.registers = registers = self.f.words(table[Head.REGISTERS])
        registers[0], registers[TEAM] = 0, team.address()
        for position, word in enumerate(given, FIRST_GIVEN):
            registers[position] = word
        for i in self.f.range(count):
            registers[i + (FIRST_GIVEN + len(given))] = addresses[i]
        self.buffers, self.sizes = registers + table[Head.FIRST_BUFFER] * 8, table + 8 * len(Head)

    def lay_out(self) -> Int:
        """Give each buffer its offset. Returns the bytes of memory that :meth:`run` needs."""
        total = Variable(self.f.integer(0))
        for i in self.f.range(self.table[Head.BUFFERS]):
            self.buffers[i] = total.get()
            total.set(total.get() + _value(self.sizes + i * _WORD_BYTES, self.registers).aligned(_LINE))
        return total.get() + _PAGE

    def run(self, memory: Pointer) -> Int:
        """Returns a :class:`Status`."""
        count = self.table[Head.BUFFERS]
        for i in self.f.range(count):
            self.buffers[i] += memory.address().aligned(_PAGE)
        return self._run_steps(self.sizes + count * _WORD_BYTES, self.buffers + count * 8)

    def _run_steps(self, first: Pointer, frame: Pointer) -> Int:
        f, registers = self.f, self.registers
        cursor, status = Variable(first), Variable(f.integer(Status.OK))
        for _ in f.range(self.table[Head.STEPS]):
            step = cursor.get()
            words, rows = step + 8 * len(StepHead), registers[step[StepHead.COUNT]]
            cursor.set(words + step[StepHead.WORDS] * _WORD_BYTES)
            is_due = rows.compare(">=", step[StepHead.LEAST]) & rows.compare("<", step[StepHead.BOUND])
            may_run = status.get().compare("==", Status.OK) | step[StepHead.AFTER_ERRORS].compare("!=", 0)
            with f.when(is_due & may_run):
                for i in f.range(step[StepHead.WORDS]):
                    frame[i] = _value(words + i * _WORD_BYTES, registers)
                result = run(self.team, step[StepHead.CODE].pointer(), frame)
                with f.when(result.compare("!=", 0)):
                    status.set(result.compare("<", 0).select(Status.NO_MEMORY, Status.BAD_INDEX, result))
        return status.get()


@dataclass(frozen=True)
class Launcher(Code):
    """Runs a script on the calling thread, with memory of its own, and returns a :class:`Status`.

    It takes a table, the caller's registers, and their number.
    """

    def define(self, module: ir.Module, name: str, tile: Tile) -> None:
        f = Function(module, name, "ppi", tile, returns=True)
        table, given, count = f.args
        team = f.words(len(Team))
        team.clear(f.integer(8 * len(Team)))
        team[Team.THREADS] = 1
        launch = ScriptRun(table, team, (), given, count)
        memory = Pointer(f, f.call("malloc", POINTER, launch.lay_out()))
        status = Variable(f.integer(Status.NO_MEMORY))
        with f.when(memory.address().compare("!=", 0)):
            status.set(launch.run(memory))
            f.call("free", VOID, memory)
            f.call("free", VOID, team[Team.MEMORY].pointer())
        f.finish(status.get())


def _value(word: Pointer, registers: Pointer) -> Int:
    """What a :class:`Word` of the table stands for in this call."""
    return word[0] + word[1] * registers[word[2]]
