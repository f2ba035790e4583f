"""What a LAMMPS program says about how it was built."""

from __future__ import annotations

import re
import shutil
import subprocess
from datetime import date
from pathlib import Path
from typing import NamedTuple

_MONTHS = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"]
_RELEASE = rf"(\d\d?) ({'|'.join(_MONTHS)})[a-z]* (\d{{4}})"


class Build(NamedTuple):
    """A LAMMPS. Its ``release`` is named by a date, and an ``update`` of a release only mends faults."""

    program: Path
    release: date
    update: int
    integers: str  # SMALLBIG or BIGBIG
    has_mpi: bool
    loads_plugins: bool
    has_our_style: bool

    def __str__(self) -> str:
        update = f", update {self.update}" if self.update else ""
        return f"{self.program} (LAMMPS {spelled(self.release)}{update})"


def inspect(program: str | Path) -> Build:
    """Ask a LAMMPS program, given by its path or by a name on ``PATH``."""
    if not (found := shutil.which(program)):
        raise ValueError(f"There is no LAMMPS program {str(program)!r}. Name yours with --lmp, or use --no-plugin.")
    done = subprocess.run([found, "-help"], stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    title = re.search(r"Massively Parallel Simulator - (.*)", done.stdout)
    if not title or not (release := release_in(title[1])):
        raise ValueError(f"'{found} -help' did not print a version of LAMMPS:\n{(done.stderr or done.stdout)[-2000:]}")
    update = re.search(r"Update (\d+)", title[1])
    words = set(done.stdout.split())
    pair_styles = done.stdout.partition("* Pair styles")[2].partition("*")[0].split()
    return Build(
        program=Path(found).absolute(),
        release=release,
        update=int(update[1]) if update else 0,
        integers="BIGBIG" if "-DLAMMPS_BIGBIG" in words else "SMALLBIG",
        has_mpi="STUBS" not in words,
        loads_plugins="PLUGIN" in words,
        has_our_style="equifuse" in pair_styles,
    )


def release_in(text: str) -> date | None:
    """The first date that is written as LAMMPS writes its releases, such as ``22 Jul 2025``."""
    found = re.search(_RELEASE, text)
    return date(int(found[3]), _MONTHS.index(found[2]) + 1, int(found[1])) if found else None


def spelled(release: date) -> str:
    return f"{release.day} {_MONTHS[release.month - 1]} {release.year}"
