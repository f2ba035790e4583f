"""The steps that call back into the program, to exchange numbers with its other ranks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from equifuse.backends.cpu.codegen.emit import Function
from equifuse.backends.cpu.codegen.steps import SmallStep, StepFrame
from equifuse.dynamics.compiling.routines.job import Job
from equifuse.dynamics.compiling.routines.values import Doubles, Reals, is_given


@dataclass(frozen=True)
class Exchange(SmallStep):
    """Takes the job and an array with foreign rows, and hands it to a callback. The setting is the bytes of a row."""

    callback: Literal["forward", "reverse"]
    runs_after_errors = True

    def emit(self, f: Function, frame: StepFrame) -> None:
        step = Job(frame.address(0)).step
        with f.when(is_given(callback := getattr(step, self.callback))):
            callback.invoke(frame.address(1), frame.setting(0), step.context)


@dataclass(frozen=True)
class SumOverRanks(SmallStep):
    """Takes the job, an array, and room for its numbers in float64. The setting counts them."""

    runs_after_errors = True

    def emit(self, f: Function, frame: StepFrame) -> None:
        step, count = Job(frame.address(0)).step, frame.setting(0)
        numbers, room = Reals(frame.address(1)), Doubles(frame.address(2))
        with f.when(is_given(step.sum)):
            for i in f.range(count):
                room[i] = numbers[i]
            step.sum.invoke(room.start, count, step.context)
            for i in f.range(count):
                numbers[i] = room[i]
