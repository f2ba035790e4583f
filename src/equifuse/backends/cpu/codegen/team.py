"""A *team*: the threads and the scratch memory that a caller lends to generated code."""

from __future__ import annotations

from enum import IntEnum

from equifuse.backends.cpu.codegen.emit import POINTER, VOID, Int, Pointer, Variable

WORK_PER_THREAD = 12_000  # Vector operations that take about as long as starting a thread on them.
_WOKEN_TOGETHER = 4  # A parallel loop wakes every thread, at one such start for each this many.


class Team(IntEnum):
    """The words of a team. Results depend on the number of its threads, and on nothing else in it.

    ``parallel_for(begin, end, grain, body, closure, context)`` must call ``body(first, stop, closure)`` on ranges that
    together cover ``begin`` to ``end`` once, in any order and on any threads, and return when all have returned.
    PyTorch's ``torch_parallel_for`` is such a function. A team of one thread needs none.
    """

    PARALLEL_FOR = 0
    CONTEXT = 1
    THREADS = 2
    MEMORY = 3
    MEMORY_BYTES = 4


def parallel(team: Pointer, count: Int, grain: Int | int, body: Pointer, closure: Pointer) -> None:
    """Run ``body`` on the range below ``count``. Ranges shorter than ``grain`` are not worth a thread."""
    f = team.f
    is_shared = team[Team.THREADS].compare(">", 1) & count.compare(">", grain)
    with f.when(is_shared):
        arguments = f.integer(0), count, f.integer(grain), body, closure, team[Team.CONTEXT]
        team[Team.PARALLEL_FOR].pointer().invoke(*arguments)
    with f.when(~is_shared):  # A forked process, which has one thread, must not enter its parent's thread pool.
        Pointer(f, body.value).invoke(f.integer(0), count, closure)


def waking_work(threads: Int, per_thread: int = WORK_PER_THREAD) -> Int:
    """The vector operations that take as long as starting and ending a parallel loop on this many threads."""
    return (threads // _WOKEN_TOGETHER).max(1) * per_thread


def threads_for(team: Pointer, work: Int, per_thread: int = WORK_PER_THREAD) -> Int:
    """How many of the threads to give this many vector operations."""
    threads = team[Team.THREADS]
    is_worth_waking = work.compare(">=", waking_work(threads, per_thread))
    return is_worth_waking.select((work // per_thread).min(threads), 1, threads)


def run(team: Pointer, code: Pointer, frame: Pointer) -> Int:
    """Call code that returns minus a number of bytes if the team's memory is too small, and give it those.

    They come from ``malloc``, and the team's owner frees them in the end. The result stays negative if there are none.
    """
    f = team.f
    status = Variable(code.result(frame))
    with f.when(status.get().compare("<", 0)):
        size = f.integer(0) - status.get()
        f.call("free", VOID, team[Team.MEMORY].pointer())
        team[Team.MEMORY], team[Team.MEMORY_BYTES] = Pointer(f, f.call("malloc", POINTER, size)).address(), 0
        with f.when(team[Team.MEMORY].compare("!=", 0)):
            team[Team.MEMORY_BYTES] = size
            status.set(code.result(frame))
    return status.get()
