"""LAMMPS: a rank's start and memory, its step beside the calculator's, and two ranks beside one."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from ase import Atoms
from ase.io import write

from benchmarks.report import Report, duration, times
from references.hosts import sevennet
from references.lammps import launch
from references.pages import BUILD, ROOT, table
from references.structures import crystal
from references.timing import best_time, timed

LMP = ROOT / ".venv-lammps" / "bin" / "lmp"
_ROUNDS = 3

METHOD = """\
SevenNet-0 in float32 on rattled MgO, in conda-forge's LAMMPS with a skin of 0.5 Å and one thread on each rank. The two
sides of each ratio took turns, and each time is the best of three."""
START = """\
*Start* runs from launching `lmp` to its exit after the forces on 8 atoms. *Memory* is its peak resident size."""
LARGE_METHOD = """\
SevenNet-0 in float32 on rattled MgO, in conda-forge's LAMMPS on one rank with one thread. *Memory* is the process's
peak resident size after the forces on all atoms."""


class Run(NamedTuple):
    seconds: float  # From launch to exit.
    step_seconds: float
    peak_bytes: int


def _prepare() -> Path:
    """Compile the model and build the plugin, and return the folder that holds them."""
    from equifuse.lammps import build_plugin, compile_model

    folder = BUILD / "lammps"
    build_plugin(folder, LMP, download_headers=True)
    compile_model(sevennet.checkpoint(), folder / "model.so", ["Mg", "O"])
    return folder


def _run(built: Path, atoms: Atoms, steps: int, ranks: int = 1, with_model: bool = True) -> Run:
    model = f"pair_style equifuse\npair_coeff * * {built / 'model.so'} Mg O"
    script = f"""
        {f"plugin load {built / 'equifuseplugin.so'}" if with_model else ""}
        units metal
        read_data atoms.data
        {model if with_model else ""}
        neighbor 0.5 bin
        velocity all create 300 1
        fix integrate all nve
        run {steps} post no
        shell "grep VmHWM /proc/$PPID/status"
    """
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder, "atoms.data"), atoms, "lammps-data", specorder=["Mg", "O"], masses=True)
        done, seconds = timed(lambda: launch(LMP, Path(folder), script, ranks))
    if done.returncode:
        raise RuntimeError(done.stdout)
    loop = float(re.findall(r"Loop time of (\S+)", done.stdout)[-1])
    peak = int(re.findall(r"VmHWM:\s+(\d+) kB", done.stdout)[-1])  # LAMMPS's own figure would inherit this process's.
    return Run(seconds, loop / max(steps, 1), peak * 1024)


def _calculator_step(calculator: Any, atoms: Atoms, steps: int) -> float:
    atoms = atoms.copy()

    def run() -> None:
        for _ in range(steps):
            atoms.positions += 1e-3
            calculator.get_forces(atoms)

    return best_time(run, 1) / steps


def starts(built: Path) -> list[dict[str, str]]:
    rows = []
    for name, with_model in (("with the model", True), ("with no pair style", False)):
        best = min(_run(built, crystal(1), 0, with_model=with_model) for _ in range(_ROUNDS))
        rows.append({"LAMMPS": name, "Start": duration(best.seconds), "Memory": f"{best.peak_bytes / 1e6:.0f} MB"})
    return rows


def beside_the_calculator(built: Path, calculator: Any) -> list[dict[str, str]]:
    atoms, steps = crystal(5), 4
    _calculator_step(calculator, atoms, 2)
    rounds = [
        (_calculator_step(calculator, atoms, steps), _run(built, atoms, steps).step_seconds) for _ in range(_ROUNDS)
    ]
    theirs, ours = map(min, zip(*rounds, strict=True))
    step = {"Calculator's step": duration(theirs), "LAMMPS's step": duration(ours), "Ratio": f"{ours / theirs:.2f}"}
    return [{"Atoms": f"{len(atoms):,}", **step}]


def two_ranks(built: Path) -> list[dict[str, str]]:
    atoms = crystal(8)
    rounds = [[_run(built, atoms, 2, ranks).step_seconds for ranks in (1, 2)] for _ in range(_ROUNDS)]
    one, two = map(min, zip(*rounds, strict=True))
    steps = {"A step on one rank": duration(one), "On two": duration(two), "Speed-up": times(one / two)}
    return [{"Atoms": f"{len(atoms):,}", **steps}]


def lammps(report: Report) -> None:
    from equifuse.ase import Calculator

    built = _prepare()
    calculator = Calculator(sevennet.checkpoint())
    tables = [table(rows) for rows in (beside_the_calculator(built, calculator), two_ranks(built), starts(built))]
    report.publish(METHOD, *tables[:2], START, tables[2])


def capacity(report: Report) -> None:
    built, atoms = _prepare(), crystal(24)
    peak = _run(built, atoms, 0).peak_bytes
    row = {
        "Atoms": f"{len(atoms):,}",
        "Memory": f"{peak / 1e9:.1f} GB",
        "Per atom": f"{peak / len(atoms) / 1e3:.0f} kB",
    }
    report.publish(LARGE_METHOD, table([row]))
