"""Projects a training step's speed-up on 16 and 64 cores, from the calling thread's processor time. It needs Linux."""

from __future__ import annotations

import argparse
import shlex
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import report
from benchmarks.threads.cases import CASES, TAKE_MACE
from references import pages

TITLE = "Training on a whole node, projected"
METHOD = """\
These are projections, not measurements on a large machine. A training step runs on 16 or 64 threads that sleep while
they wait, on however few cores there are. The calling thread does all the serial work and one share of each parallel
loop, so its processor time is about what the step would take if each thread had a core. A speed-up is the time on one
thread over that time. Each time is the least of a few steps, in float32.

The method knows nothing of memory bandwidth or sockets, so it flatters large steps. It charges the calling thread for
waking the others, which a real node mostly avoids by spinning, so it is harsh on steps of many short loops. It would
also flatter a step that gave the calling thread less than its share. So the time of the busiest other thread stands
beside it, and the speed-up is taken from the longer of the two."""


class Times(NamedTuple):
    """Processor seconds of one call."""

    caller: float
    busiest_other: float


def _other_threads() -> dict[str, float]:
    """The processor seconds of each of this process's other threads so far."""
    tasks = [task for task in Path("/proc/self/task").iterdir() if int(task.name) != threading.get_native_id()]
    return {task.name: int((task / "schedstat").read_text().split()[0]) / 1e9 for task in tasks}


def times_of(run: Callable[[], Any]) -> Times:
    before, start = _other_threads(), time.thread_time()
    run()
    caller = time.thread_time() - start
    others = [seconds - before.get(name, 0.0) for name, seconds in _other_threads().items()]
    return Times(caller, max(others, default=0.0))


def measure(run: Callable[[], Any], threads: int, rounds: int) -> Times:
    torch.set_num_threads(threads)
    run()  # Starts the threads, and touches their memory.
    samples = [times_of(run) for _ in range(rounds)]
    return Times(*map(min, zip(*samples, strict=True)))


def project(name: str, counts: list[int], rounds: int) -> dict[str, str]:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    step = CASES[name].build()
    alone = measure(step, 1, rounds).caller
    row = {"Training step": CASES[name].title, "One thread": report.duration(alone)}
    for count in counts:
        times = measure(step, count, rounds)
        row[f"{count} threads"] = f"**{report.times(alone / max(times))}**"
        row[f"Caller, busiest other of {count}"] = ", ".join(map(report.duration, times))
    print(*row.values(), sep=" | ", flush=True)
    return row


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.threads", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, help="default: all but mace, which needs its environment")
    parser.add_argument("--threads", nargs="+", type=int, default=[16, 64])
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument(
        "--page", type=Path, help="default: docs/results, or build/benchmarks for other cases or threads"
    )
    options = parser.parse_args(argv)
    sections = {
        "Layers, taggers and Hamiltonians": [name for name in CASES if name not in TAKE_MACE],
        "MACE": TAKE_MACE,
    }
    names = options.cases or next(iter(sections.values()))
    rows = [project(name, options.threads, options.rounds) for name in names]

    torch.set_num_threads(1)
    machine = pages.machine(torch.device("cpu")).replace(", 1 threads", "")
    origin = f"Projected by `{shlex.join([*parser.prog.split(), *argv])}` on {machine}."
    heading = next((heading for heading, members in sections.items() if members == names), None)
    is_published = heading is not None and options.threads == parser.get_default("threads")
    page = options.page or (pages.DOCS if is_published else pages.BUILD) / "devices.md"
    pages.renew_section(page, [TITLE, "Method"], METHOD)
    pages.renew_section(page, [TITLE, heading or "Chosen cases"], pages.table(rows), origin)
    print(f"{origin}\nWrote {page}")
