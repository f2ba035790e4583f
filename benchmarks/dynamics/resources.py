"""Memory per atom, and the time from a model's file to its first forces."""

from __future__ import annotations

import multiprocessing
import os
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.dynamics import models
from benchmarks.report import Report, duration
from references.pages import table
from references.structures import crystal
from references.timing import timed

METHOD = """\
MACE medium in float32 on rattled MgO, each row in a fresh process. *First forces* runs from the model's file to the
forces on 8 atoms, after the imports. Three steps of the large crystal follow. *Per atom* is the growth of the
process's peak resident memory over those steps."""


def _measure(model: Path, repeat: int) -> dict[str, str]:
    import mace.modules  # noqa: F401

    from equifuse.ase import Calculator

    def start() -> Calculator:
        calculator = Calculator(model)
        calculator.get_forces(crystal(1))
        return calculator

    calculator, first = timed(start)
    atoms = crystal(repeat)
    before = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    for _ in range(3):
        atoms.positions += 0.01
        calculator.get_forces(atoms)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "First forces": duration(first),
        "Atoms": f"{len(atoms):,}",
        "Peak memory": f"{peak / 1e9:.2f} GB",
        "Per atom": f"{(peak - before) / len(atoms) / 1e6:.3f} MB",
    }


def resources(report: Report, repeats: tuple[int, int] = (10, 19)) -> None:
    rows, model = [], models.saved("medium")
    with tempfile.TemporaryDirectory() as os.environ["EQUIFUSE_CACHE"]:
        for cache, repeat in zip(("empty", "warm"), repeats, strict=True):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                rows.append({"Kernel cache": cache} | pool.submit(_measure, model, repeat).result())
    report.publish(METHOD, table(rows))
