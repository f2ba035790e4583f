"""Orders a call's rows by one of its indices, the *key*, and cuts them into parts of equal work."""

from __future__ import annotations

from typing import NamedTuple

from llvmlite import ir

from equifuse.backends.cpu.codegen import team
from equifuse.backends.cpu.codegen.emit import Function, Int, Pointer, Variable
from equifuse.backends.cpu.codegen.frames import CACHE_LINE, NONE, FrameWord, Header, Index, listed
from equifuse.backends.cpu.codegen.indices import entry_at, state_of
from equifuse.backends.cpu.codegen.records import Fields, read
from equifuse.backends.cpu.target import Tile

SORT_WORK = 6  # Vector operations that take as long as one pass of the sort over one row.


class Sorting(NamedTuple):
    """A stable counting sort. Each *sorter* counts, and later places, an equal run of the rows."""

    entries: Pointer
    rows: int
    bound: int
    sorters: int
    counts: Pointer  # For each sorter and each value of the key.
    starts: Pointer  # For each value of the key.
    order: Pointer


def counts_bytes(bound: Int) -> Int:
    """The bytes of one sorter's counts."""
    return (bound * 8).aligned(CACHE_LINE)


class Sorter:
    """Defines the three passes of the sort in a module."""

    def __init__(self, module: ir.Module, name: str, tile: Tile) -> None:
        self.count = _count(Function(module, f"{name}_count", "iip", tile))
        self.gather = _gather(Function(module, f"{name}_gather", "iip", tile))
        self.place = _place(Function(module, f"{name}_place", "iip", tile))

    def sort(self, threads: Pointer, words: Pointer) -> None:
        """Fill the order of the :class:`Sorting` that lies at ``words``."""
        f, sorting = words.f, read(words, Sorting)
        team.parallel(threads, sorting.sorters, 1, self.count, words)
        team.parallel(threads, sorting.sorters, 1, self.gather, words)
        starts, total = sorting.starts, Variable(f.integer(0))
        for value in f.range(sorting.bound):
            count = starts[value]
            starts[value] = total.get()
            total.set(total.get() + count)
        team.parallel(threads, sorting.sorters, 1, self.place, words)


def _share(sorting: Fields, length: Int, sorter: Int) -> Int:
    """Where a sorter's equal share of a length begins."""
    return length * sorter // sorting.sorters


def _counts(sorting: Fields, sorter: Int) -> Pointer:
    return sorting.counts + sorter * counts_bytes(sorting.bound)


def _count(f: Function) -> Pointer:
    """Each sorter counts how often it meets each value."""
    begin, end, words = f.args
    sorting = read(words, Sorting)
    for sorter in f.range(end, start=begin):
        entries, counts = sorting.entries, _counts(sorting, sorter)
        counts.clear(sorting.bound * 8)
        for row in f.range(_share(sorting, sorting.rows, sorter + 1), start=_share(sorting, sorting.rows, sorter)):
            counts[entries[row]] += 1
    return f.finish()


def _gather(f: Function) -> Pointer:
    """Each count becomes that of the sorters before it, and each value's total goes to ``starts``."""
    begin, end, words = f.args
    sorting = read(words, Sorting)
    totals = sorting.starts
    first, stop = _share(sorting, sorting.bound, begin), _share(sorting, sorting.bound, end)
    (totals + first * 8).clear((stop - first) * 8)
    for sorter in f.range(sorting.sorters):
        counts = _counts(sorting, sorter)
        for value in f.range(stop, start=first):
            counts[value], totals[value] = totals[value], totals[value] + counts[value]
    return f.finish()


def _place(f: Function) -> Pointer:
    """Each sorter writes its rows to their places in the order."""
    begin, end, words = f.args
    sorting = read(words, Sorting)
    for sorter in f.range(end, start=begin):
        entries, counts, starts, order = sorting.entries, _counts(sorting, sorter), sorting.starts, sorting.order
        for row in f.range(_share(sorting, sorting.rows, sorter + 1), start=_share(sorting, sorting.rows, sorter)):
            value = entries[row]
            earlier = counts[value]
            order[starts[value] + earlier], counts[value] = row, earlier + 1
    return f.finish()


def choose_key(frame: Pointer) -> Int:
    """The number of the index that reaches the most memory, or NONE."""
    f, indices = frame.f, listed(frame, Header.INDICES, Index)
    key, most = Variable(f.integer(NONE)), Variable(f.integer(0))
    for number in f.range(indices.count):
        reach = indices[number].width * state_of(frame, number).bound
        with f.when(reach.compare(">", most.get())):
            key.set(number)
            most.set(reach)
    return key.get()


def key_cuts_tiles(frame: Pointer) -> Int:
    """1 if the key chooses matrices, else 0."""
    cuts_tiles = Variable(frame.f.integer(0))
    with frame.f.when(frame[FrameWord.KEY].compare("!=", NONE)):
        cuts_tiles.set(listed(frame, Header.INDICES, Index)[frame[FrameWord.KEY]].cuts_tiles)
    return cuts_tiles.get()


def cut_rows(frame: Pointer) -> None:
    """Fill the frame's cuts, so that the parts have equal numbers of grains.

    If the key chooses matrices, each of its values starts a new grain, and costs one more for fetching its weights.
    """
    f, rows, parts, cuts = frame.f, frame[FrameWord.ROWS], frame[FrameWord.PARTS], frame[FrameWord.CUTS].pointer()
    grain, extra = frame[FrameWord.PLAN].pointer()[Header.GRAIN], key_cuts_tiles(frame)
    cuts[0], cuts[parts] = 0, rows
    with f.when(parts.compare(">", 1)):
        # First count the grains, over the runs of rows that have one value of the key.
        begin, total = Variable(f.integer(0)), Variable(f.integer(0))
        with f.repeat_while(lambda: begin.get().compare("<", rows)):
            end = _end_of_run(frame, begin.get(), extra)
            total.set(total.get() + extra + (end - begin.get()).units(grain))
            begin.set(end)

        # Then go over the runs again, and cut wherever the grains so far reach the next part's share.
        begin, done, part = (Variable(f.integer(start)) for start in (0, 0, 1))
        with f.repeat_while(lambda: begin.get().compare("<", rows)):
            end = _end_of_run(frame, begin.get(), extra)
            first = done.get() + extra
            done.set(first + (end - begin.get()).units(grain))
            with f.repeat_while(lambda: (total.get() * part.get() // parts).compare("<", done.get())):
                cuts[part.get()] = begin.get() + (total.get() * part.get() // parts - first).max(0) * grain
                part.set(part.get() + 1)
            begin.set(end)


def _end_of_run(frame: Pointer, begin: Int, is_cut: Int) -> Int:
    """Where the key first differs from its value at ``begin``, by bisection; or, unless it ``is_cut``, the last row."""
    f, key = frame.f, frame[FrameWord.KEY]
    low, high = Variable(begin), Variable(frame[FrameWord.ROWS])
    with f.when(is_cut.compare("!=", 0)):
        value = entry_at(frame, key, begin)
        with f.repeat_while(lambda: (high.get() - low.get()).compare(">", 1)):
            middle = (low.get() + high.get()) // 2
            is_same = entry_at(frame, key, middle).compare("==", value)
            low.set(is_same.select(middle, low.get(), middle))
            high.set(is_same.select(high.get(), middle, middle))
    return high.get()
