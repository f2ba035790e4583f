"""Decides, in generated code, how many parts a call has and where its scratch memory lies."""

from __future__ import annotations

from equifuse.backends.cpu.codegen import team
from equifuse.backends.cpu.codegen.emit import Int, Pointer, Variable
from equifuse.backends.cpu.codegen.frames import CACHE_LINE, NONE, PAGE, FrameWord, Header, Index, Sum, listed
from equifuse.backends.cpu.codegen.indices import state_of
from equifuse.backends.cpu.codegen.records import read
from equifuse.backends.cpu.codegen.sorting import SORT_WORK, Sorting, counts_bytes, key_cuts_tiles
from equifuse.backends.cpu.codegen.sums import Summed
from equifuse.backends.cpu.codegen.team import Team

_SUM_BYTES = 32 << 20  # All parts' own sums may take this much, or as much as the call's tensors.
_FEW_PARTS = 4  # This many may take more.
_SLOTS_PER_USED = 4  # A part has room to meet another atom on each edge. Neighbours repeat, so most stays untouched.


def count_parts(frame: Pointer, work_per_thread: int) -> Int:
    """How many parts to cut the rows into.

    There is one for each thread, unless there is too little work, or their own sums would take too much memory.
    """
    plan, rows = frame[FrameWord.PLAN].pointer(), frame[FrameWord.ROWS]
    parts = Variable(frame.f.integer(1))
    threads = team.threads_for(frame[FrameWord.TEAM].pointer(), rows * plan[Header.ROW_WORK], work_per_thread)
    with frame.f.when(threads.compare(">", 1) & rows.compare(">", plan[Header.TILE_ROWS])):
        parts.set(threads.min(rows.units(plan[Header.GRAIN])))
        room = _tensor_bytes(frame).max(_SUM_BYTES)
        with frame.f.when((parts.get() * _own_bytes(frame, parts.get())).compare(">", room)):
            fitting = room // _own_bytes(frame, frame.f.integer(1))
            parts.set(parts.get().min(fitting.max(_FEW_PARTS)))
    return parts.get()


def _tensor_bytes(frame: Pointer) -> Int:
    """The size of all arguments and outputs of the call."""
    plan, indices = frame[FrameWord.PLAN].pointer(), listed(frame, Header.INDICES, Index)
    size = Variable(plan[Header.SHARED_BYTES] + frame[FrameWord.ROWS] * plan[Header.ROW_BYTES])
    for number in frame.f.range(indices.count):
        size.set(size.get() + state_of(frame, number).targets * indices[number].target_bytes)
    return size.get()


def _own_bytes(frame: Pointer, parts: Int) -> Int:
    """About how much memory the sums of each of this many parts will use."""
    size = Variable(frame[FrameWord.PLAN].pointer()[Header.TOTAL_BYTES] + 1)
    for number in frame.f.range(listed(frame, Header.SUMS, Sum).count):
        summed = Summed(frame, number)
        size.set(size.get() + _buffer_bytes(summed, parts, _SLOTS_PER_USED) // summed.about.options)
    return size.get()


def _buffer_bytes(summed: Summed, parts: Int, thinning: int = 1) -> Int:
    """The size of one buffer of a sum. With ``thinning``, only one slot in that many counts.

    Only the key is sure to be in order, so a sum through any other index may need slots.
    """
    frame, about = summed.frame, summed.about
    rows, grain = frame[FrameWord.ROWS], frame[FrameWord.PLAN].pointer()[Header.GRAIN]
    size = Variable(about.size)
    with frame.f.when(summed.has_index & about.through.compare("!=", frame[FrameWord.KEY])):
        has_equal_parts = key_cuts_tiles(frame).compare("==", 0)
        longest_part = has_equal_parts.select(rows.units(grain).units(parts) * grain, rows, rows)
        size.set(summed.slots_offset + summed.rows.min(longest_part) * about.size // thinning)
    return size.get().aligned(CACHE_LINE)


def lay_out(frame: Pointer, sorting_words: Pointer, work_per_thread: int) -> Int:
    """Give everything its address in the team's memory. Returns how many bytes that takes from a page's start on."""
    f, plan, threads = frame.f, frame[FrameWord.PLAN].pointer(), frame[FrameWord.TEAM].pointer()
    rows, parts = frame[FrameWord.ROWS], frame[FrameWord.PARTS]
    start, used = threads[Team.MEMORY].aligned(PAGE), Variable(f.integer(0))

    def take(size: Int) -> Int:
        offset = used.get()
        used.set(offset + size.aligned(CACHE_LINE))
        return start + offset

    frame[FrameWord.SCRATCH] = take(parts * plan[Header.SCRATCH_BYTES])
    frame[FrameWord.PACKED] = take(plan[Header.PACKED_BYTES])
    frame[FrameWord.CUTS] = take((parts + 1) * 8)
    for number in f.range(listed(frame, Header.INDICES, Index).count):
        state_of(frame, number).entries = take(rows * 8)
    for number in f.range(listed(frame, Header.SUMS, Sum).count):
        summed = Summed(frame, number)
        summed.state.buffer_bytes = _buffer_bytes(summed, parts)
        summed.state.memory = take((parts - 1).units(summed.about.options) * summed.state.buffer_bytes)
    with f.when(frame[FrameWord.KEY].compare("!=", NONE)):
        key, sorting = state_of(frame, frame[FrameWord.KEY]), read(sorting_words, Sorting)
        sorting.entries, sorting.rows, sorting.bound = key.entries, rows, key.bound
        most_sorters = (rows * 2 // key.bound).max(1)  # More would spend longer on their counts than on their rows.
        sorting.sorters = team.threads_for(threads, rows * SORT_WORK, work_per_thread).min(most_sorters)
        sorting.counts = take(sorting.sorters * counts_bytes(key.bound))
        sorting.starts, sorting.order = take(key.bound * 8), take(rows * 8)
    return used.get()
