"""Starts LAMMPS, on ranks that share this machine."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

# Open MPI would otherwise probe for networks, pin ranks, and let waiting ranks spin on a core that another needs.
ONE_MACHINE = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm", "OMPI_MCA_mpi_yield_when_idle": "1"}
_MPIRUN = ["--allow-run-as-root", "--map-by", ":oversubscribe", "--bind-to", "none"]


def launch(
    lmp: Path, folder: Path, script: str, ranks: int = 1, threads: int = 1, options: Sequence[str] = ()
) -> subprocess.CompletedProcess[str]:
    """Run an input script in a folder. ``stdout`` holds all the output."""
    (folder / "in.lammps").write_text(script)
    mpirun = [lmp.with_name("mpirun"), *_MPIRUN, "-n", str(ranks)] if ranks > 1 else []
    return subprocess.run(
        [*mpirun, lmp, "-in", "in.lammps", *options],
        cwd=folder,
        env=os.environ | ONE_MACHINE | {"OMP_NUM_THREADS": str(threads)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=3600,
    )
