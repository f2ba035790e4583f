"""LAMMPS on one and two ranks."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from ase import Atoms
from ase.io import write

from benchmarks.dynamics import models
from benchmarks.hosts.models import crystal
from benchmarks.report import ROOT, Report, duration, table, times

_STEPS = 20
_CUTOFF = 6.0
_SHARED_BYTES = 4 * (128 + 2 * 512)  # For each ghost: both layers' features, and the second's gradient.

METHOD = """\
MACE medium in float32 on rattled MgO, with the manual's script and one thread on each rank. Times are per atom and
step."""
ESTIMATE = """\
Beyond two ranks this is an estimate. A rank computes nothing for its ghosts, but exchanges their features. The table
gives their number around a cubic domain, and the exchange's share of a step at 1 GB/s for each rank."""


def manual_script() -> str:
    """The input script of the manual, up to its run."""
    manual = (ROOT / "docs" / "dynamics.md").read_text(encoding="utf-8")
    return manual.partition("```lammps\n")[2].partition("\nrun ")[0] + "\n"


def run(folder: Path, script: str, atoms: Atoms, elements: list[str], ranks: int) -> subprocess.CompletedProcess[str]:
    """With the LAMMPS of this environment, on ranks that share this machine's memory."""
    programs = Path(sys.executable).parent
    (folder / "in.md").write_text(script.replace("Mg O", " ".join(elements)))
    write(folder / "crystal.data", atoms, format="lammps-data", specorder=elements, masses=True)
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    launch = [
        programs / "mpirun",
        "--allow-run-as-root",
        "--oversubscribe",
        "--mca",
        "pml",
        "ob1",
        "--mca",
        "btl",
        "self,sm",
    ]
    command = [*launch, "-n", str(ranks), programs / "lmp", "-in", "in.md"]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)


def lammps(report: Report) -> None:
    from equifuse.dynamics.pair_style import prepare

    atoms, seconds = crystal(5), {}
    script = manual_script().replace("timestep 0.001", "timestep 0.0002") + f"run 2\nrun {_STEPS}\n"
    with tempfile.TemporaryDirectory() as folder:
        prepare(models.saved("medium"), Path(folder, "medium.pkl"))
        for ranks in (1, 2):
            done = run(Path(folder), script, atoms, ["Mg", "O"], ranks)
            if done.returncode:
                raise RuntimeError(done.stdout + done.stderr)
            seconds[ranks] = float(re.findall(r"Loop time of (\S+)", done.stdout)[-1]) / _STEPS / len(atoms)
    measured = [
        {"Ranks": ranks, "Atoms": f"{len(atoms):,}", "Time": duration(x), "Speed-up": times(seconds[1] / x)}
        for ranks, x in seconds.items()
    ]
    estimated = []
    for count in (100, 1000, 10_000):
        side = (count * atoms.get_volume() / len(atoms)) ** (1 / 3)
        ghosts = (1 + 2 * _CUTOFF / side) ** 3 - 1
        exchange = ghosts * _SHARED_BYTES / 1e9
        share = f"{exchange / (exchange + seconds[1]):.0%}"
        estimated.append({"Atoms per rank": f"{count:,}", "Ghosts per atom": f"{ghosts:.1f}", "Exchange": share})
    report.publish("LAMMPS", METHOD, table(measured), ESTIMATE, table(estimated))
