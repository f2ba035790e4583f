"""The state of one call, and the base of the steps that divide its work into parts."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from ctypes import Structure, c_double, c_int64, c_void_p, sizeof

from equifuse.backends.cpu.codegen.emit import Flag, Function, Int, Pointer
from equifuse.backends.cpu.codegen.steps import SharedStep, StepFrame
from equifuse.dynamics.compiling.interface import Model, Status, StepRecord
from equifuse.dynamics.compiling.routines.values import Struct


class JobRecord(Structure):
    _fields_ = (
        ("step", c_void_p),
        ("model", c_void_p),
        ("info", c_void_p),  # The step's, or else the defaults.
        ("rows", c_int64),  # Own and foreign.
        ("parts", c_int64),
        ("notes", c_void_p),  # [parts]
        ("species", c_void_p),  # [rows] int64
        ("starts", c_void_p),  # [own + 1] int64: each atom's first edge.
        ("counts", c_void_p),  # [parts][own] int32: a part's edges into an atom, and later, those of earlier parts.
        ("width", c_int64),  # The sums of one row: its force, and its virial if that is wanted.
    )


class Note(Structure):
    """What one part has found. It fills two cache lines."""

    _fields_ = (
        ("status", c_int64),
        ("culprit", c_int64),
        ("least", c_double),  # The square of the shortest edge.
        ("imbalance", c_int64),  # A checksum to which an edge and its reverse add nothing.
        ("energy", c_double),
        ("virial", c_double * 9),
        ("unused", c_int64 * 2),
    )


class Job:
    """The state of one call, in generated code."""

    def __init__(self, start: Pointer) -> None:
        self.f, self.state = start.f, Struct(start, JobRecord)
        self.step, self.model = Struct(self.state.step, StepRecord), Struct(self.state.model, Model)

    def note(self, part: Int) -> Struct:
        return Struct(self.state.notes + part * sizeof(Note), Note)


class Part(Job):
    """The job, as one of its parts sees it. Each part has a fixed share of the work, so results repeat exactly."""

    def __init__(self, start: Pointer, number: Int) -> None:
        super().__init__(start)
        self.number, self.mine = number, self.note(number)

    def share(self, count: Int) -> Iterator[Int]:
        """A run-time loop over this part's share of so many things."""
        parts = self.state.parts
        return self.f.range(count * (self.number + 1) // parts, start=count * self.number // parts)

    def refuse(self, is_wrong: Flag, status: Status, culprit: Int | int) -> None:
        """Note an error, unless one with a lower status is noted."""
        with self.f.when(is_wrong):
            noted = self.mine.status
            with self.f.when(noted.compare("==", Status.OK) | noted.compare(">", status)):
                self.mine.status, self.mine.culprit = status, culprit


class PartStep(SharedStep):
    """A step whose first array is the job. Its parts run on any threads."""

    def extent(self, frame: StepFrame) -> tuple[Int, int]:
        return Job(frame.address(0)).state.parts, 1

    def emit_one(self, f: Function, frame: StepFrame, number: Int) -> None:
        self.emit_part(f, Part(frame.address(0), number), frame)

    @abstractmethod
    def emit_part(self, f: Function, part: Part, frame: StepFrame) -> None: ...
