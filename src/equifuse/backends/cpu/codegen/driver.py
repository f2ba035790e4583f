"""The entry point of every kernel: splits a call among a team's threads, and runs the tables of its plan."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir

from equifuse.backends.cpu.codegen import layout, team
from equifuse.backends.cpu.codegen.emit import Function, Int, Pointer, Variable
from equifuse.backends.cpu.codegen.frames import (
    CACHE_LINE,
    NONE,
    PAGE,
    FrameWord,
    Header,
    Index,
    Part,
    Sum,
    listed,
    tensor_word,
)
from equifuse.backends.cpu.codegen.indices import CHECK_WORK, IndexState, state_of
from equifuse.backends.cpu.codegen.records import read, size_of
from equifuse.backends.cpu.codegen.routines import Code, Head
from equifuse.backends.cpu.codegen.sorting import Sorter, Sorting, choose_key, cut_rows
from equifuse.backends.cpu.codegen.sums import BYTES_PER_OPERATION, Summed, SumState, add_run
from equifuse.backends.cpu.codegen.team import WORK_PER_THREAD, Team
from equifuse.backends.cpu.target import Tile


@dataclass(frozen=True)
class Driver(Code):
    """Runs a call: it takes a frame, and returns 0 when the outputs are written.

    Otherwise it returns 1 + the position of an index that is out of range; or, if the team's memory is too small,
    minus the bytes that it needs. Each part has a fixed run of rows and its own sums, so results repeat exactly.
    """

    work_per_thread: int = WORK_PER_THREAD

    def define(self, module: ir.Module, name: str, tile: Tile) -> None:
        stages = _Stages(module, name, tile, self.work_per_thread)
        f = Function(module, name, "p", tile, returns=True)
        (frame,) = f.args
        threads, sorting = frame[FrameWord.TEAM].pointer(), f.words(len(Sorting._fields))
        _start_states(frame)
        frame[FrameWord.KEY], frame[FrameWord.ORDER] = choose_key(frame), 0
        frame[FrameWord.PARTS] = layout.count_parts(frame, self.work_per_thread)
        frame[FrameWord.DIVIDES] = frame[FrameWord.PARTS].compare("==", 1).select(1, 0, frame[FrameWord.PARTS])
        _choose_plan(frame, self.work_per_thread)
        size = layout.lay_out(frame, sorting, self.work_per_thread)

        status = Variable(f.integer(-PAGE) - size)  # A page more, since the memory may not start at one.
        with f.when((frame[FrameWord.SCRATCH] + size).compare("<=", threads[Team.MEMORY] + threads[Team.MEMORY_BYTES])):
            stages.prepare(frame)
            status.set(_refusal(frame))
            with f.when(status.get().compare("==", 0)):
                stages.sort(frame, sorting)
                cut_rows(frame)
                stages.compute(frame)
        f.finish(status.get())


def _choose_plan(frame: Pointer, work_per_thread: int) -> None:
    """Take the plan that packs the weights, if each part then saves more time than packing takes."""
    in_place, parts = frame[FrameWord.PLAN].pointer(), frame[FrameWord.PARTS]
    packing = in_place + in_place[Header.PACKING] * 8
    work = packing[Header.PREPARE_WORK] - in_place[Header.PREPARE_WORK]
    wait = work.min(work // parts + team.waking_work(parts, work_per_thread))  # On one thread, or on all.
    with frame.f.when((frame[FrameWord.ROWS] * packing[Header.PACKING_GAIN] // parts).compare(">", wait)):
        frame[FrameWord.PLAN] = packing.address()


def _start_states(frame: Pointer) -> None:
    """Make room on the stack for the states of the indices and of the sums."""
    f, indices, sums = frame.f, listed(frame, Header.INDICES, Index), listed(frame, Header.SUMS, Sum)
    frame[FrameWord.INDICES] = f.words(indices.count * len(IndexState._fields)).address()
    frame[FrameWord.SUMS] = f.words(sums.count * len(SumState._fields)).address()
    counts = frame + tensor_word(frame[FrameWord.PLAN].pointer()[Header.TENSORS]) * 8
    for number in f.range(indices.count):
        state = state_of(frame, number)
        state.targets, state.bound = counts[number], counts[number].min(indices[number].options)
        state.is_wrong, state.is_ordered = 0, 1


def _refusal(frame: Pointer) -> Int:
    """1 + the position of an index that is out of range, or 0 if none is."""
    indices, refusal = listed(frame, Header.INDICES, Index), Variable(frame.f.integer(0))
    for number in frame.f.range(indices.count):
        with frame.f.when(state_of(frame, number).is_wrong.compare("!=", 0)):
            refusal.set(indices[number].tensor + 1)
    return refusal.get()


class _Stage(NamedTuple):
    """What each thread of one parallel loop is told."""

    frame: Pointer
    parts: int


class _Stages:
    """The parallel loops of a call. Only that of the rows has results that depend on its number of parts."""

    def __init__(self, module: ir.Module, name: str, tile: Tile, work_per_thread: int) -> None:
        self.sorter, self.work_per_thread = Sorter(module, name, tile), work_per_thread
        self.bodies: dict[Callable[[Pointer, Pointer], None], Pointer] = {}
        for run_part in (_prepare, _run_rows, _merge, _finish):
            f = Function(module, name + run_part.__name__, "iip", tile)
            begin, end, words = f.args
            stage, part_words = read(words, _Stage), f.words(len(Part._fields))
            for number in f.range(end, start=begin):
                part = read(part_words, Part)
                part.number, part.parts = number, stage.parts
                part.valid = stage.frame[FrameWord.PLAN].pointer()[Header.TILE_ROWS]
                run_part(stage.frame, part_words)
            self.bodies[run_part] = f.finish()

    def prepare(self, frame: Pointer) -> None:
        """Check the indices, zero the sums and pack the weights."""
        checks = frame[FrameWord.ROWS] * listed(frame, Header.INDICES, Index).count
        work = Variable(frame[FrameWord.PLAN].pointer()[Header.PREPARE_WORK] + checks * CHECK_WORK)
        for summed in _sums(frame):
            work.set(work.get() + summed.about.has_rows * summed.rows * summed.about.size // BYTES_PER_OPERATION)
        self._run(_prepare, frame, self._threads_for(frame, work.get()))

    def sort(self, frame: Pointer, sorting: Pointer) -> None:
        """Sort the rows by the key, unless they are in order already."""
        f, key = frame.f, frame[FrameWord.KEY]
        with f.when(key.compare("!=", NONE)), f.when(state_of(frame, key).is_ordered.compare("==", 0)):
            self.sorter.sort(frame[FrameWord.TEAM].pointer(), sorting)
            frame[FrameWord.ORDER] = read(sorting, Sorting).order.address()
            for number in f.range(listed(frame, Header.INDICES, Index).count):
                state_of(frame, number).is_ordered = number.compare("==", key).select(1, 0, key)

    def compute(self, frame: Pointer) -> None:
        """Run all tiles, add up the parts' own sums, and move the weight gradients to the outputs."""
        plan, parts = frame[FrameWord.PLAN].pointer(), frame[FrameWord.PARTS]
        self._run(_run_rows, frame, parts)
        with frame.f.when(parts.compare(">", 1)):
            size = Variable(plan[Header.TOTAL_BYTES])
            for summed in _sums(frame):
                carry = summed.about.size // summed.about.options
                size.set(size.get() + summed.has_slots.select(summed.state.buffer_bytes, carry, carry))
            self._run(_merge, frame, self._threads_for(frame, size.get() * (parts - 1) // BYTES_PER_OPERATION))
        self._run(_finish, frame, self._threads_for(frame, plan[Header.AFTER_WORK]))

    def _threads_for(self, frame: Pointer, work: Int) -> Int:
        return team.threads_for(frame[FrameWord.TEAM].pointer(), work, self.work_per_thread)

    def _run(self, run_part: Callable[[Pointer, Pointer], None], frame: Pointer, parts: Int) -> None:
        words = frame.f.words(len(_Stage._fields))
        stage = read(words, _Stage)
        stage.frame, stage.parts = frame, parts
        team.parallel(frame[FrameWord.TEAM].pointer(), parts, 1, self.bodies[run_part], words)


def _sums(frame: Pointer) -> Iterator[Summed]:
    """A run-time loop over the sums of the frame's plan."""
    return (Summed(frame, number) for number in frame.f.range(listed(frame, Header.SUMS, Sum).count))


def _scratch(frame: Pointer, part: Int | int) -> Pointer:
    return frame[FrameWord.SCRATCH].pointer() + frame[FrameWord.PLAN].pointer()[Header.SCRATCH_BYTES] * part


def _prepare(frame: Pointer, part_words: Pointer) -> None:
    _run_in_turns(frame, Header.PREPARE, part_words)


def _run_rows(frame: Pointer, part_words: Pointer) -> None:
    """Run one part's rows, tile by tile. A command may end a tile early, by lowering ``part.valid``."""
    f, plan, part = frame.f, frame[FrameWord.PLAN].pointer(), read(part_words, Part)
    scratch, cuts = _scratch(frame, part.number), frame[FrameWord.CUTS].pointer()
    begin, end = cuts[part.number], cuts[part.number + 1]
    scratch.clear(plan[Header.TOTAL_BYTES])
    for command in _commands(frame, Header.BEFORE):
        _call(command, scratch, frame, f.integer(0), part_words)
    for row in f.range(end, start=begin, step=lambda: part.valid):
        part.valid = (end - row).min(plan[Header.TILE_ROWS])
        for command in _commands(frame, Header.EACH_TILE):
            _call(command, scratch, frame, row, part_words)


def _merge(frame: Pointer, part_words: Pointer) -> None:
    """Add this thread's share of the other parts' sums to those of the first part, and to the outputs."""
    lines = frame[FrameWord.PLAN].pointer()[Header.TOTAL_BYTES] // CACHE_LINE
    begin, end = (line * CACHE_LINE for line in Part.share(read(part_words, Part), lines))
    for other in frame.f.range(frame[FrameWord.PARTS], start=1):
        add_run(_scratch(frame, 0) + begin, _scratch(frame, other) + begin, end - begin)
    _run_in_turns(frame, Header.MERGE, part_words)


def _finish(frame: Pointer, part_words: Pointer) -> None:
    _run_in_turns(frame, Header.AFTER, part_words)


def _run_in_turns(frame: Pointer, table: Header, part_words: Pointer) -> None:
    """Run a table that is not about a tile. Its commands see the first part's scratch memory."""
    part = read(part_words, Part)
    for command in _commands(frame, table):
        turn = read(command, Head).turn
        with frame.f.when(turn.compare("==", NONE) | (turn % part.parts).compare("==", part.number)):
            _call(command, _scratch(frame, 0), frame, frame.f.integer(0), part_words)


def _commands(frame: Pointer, table: Header) -> Iterator[Pointer]:
    """A run-time loop over the commands of one of the plan's tables."""
    plan = frame[FrameWord.PLAN].pointer()
    start = plan + plan[table] * 8
    cursor = Variable(start + 8)
    for _ in frame.f.range(start[0]):
        command = cursor.get()
        cursor.set(command + read(command, Head).words * 8)
        yield command


def _call(command: Pointer, scratch: Pointer, frame: Pointer, row: Int, part_words: Pointer) -> None:
    routine, valid = read(command, Head).routine.pointer(), read(part_words, Part).valid
    routine.invoke(command + size_of(Head), scratch, frame, row, valid, part_words)
