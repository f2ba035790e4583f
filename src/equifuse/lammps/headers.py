"""Finds the C++ headers of a LAMMPS. None are part of equifuse."""

from __future__ import annotations

import io
import re
import subprocess
import sys
import tempfile
import zipfile
from datetime import date
from pathlib import Path

from equifuse.backends import cache
from equifuse.lammps.builds import Build, release_in, spelled

_IN_WHEEL = ("lammps/include/", "lammps/pkgconfig/")


def find(build: Build, root: Path | None) -> Path:
    """The folder of ``pair.h``, in LAMMPS's source or an installation. By default, that of the program itself."""
    places = root or build.program.resolve().parents[1]
    for pattern in (
        "pair.h",
        "src/pair.h",
        "include/lammps/pair.h",
        "lib/*/site-packages/lammps/include/lammps/pair.h",
    ):
        for header in places.glob(pattern):
            _check_release(build, header.parent)
            return header.parent
    if root:
        raise ValueError(f"{root} holds neither LAMMPS's source nor its C++ headers: there is no pair.h.")
    raise ValueError(
        f"{build} has no C++ headers beside it. Name its source with --headers, or let --download-headers take them "
        "from the lammps package on PyPI."
    )


def _check_release(build: Build, folder: Path) -> None:
    release = _release_of(folder.resolve())
    if release is None:
        raise ValueError(f"The version of the headers in {folder} is unknown: they lack version.h and liblammps.pc.")
    if release != build.release:
        raise ValueError(f"The headers in {folder} are those of LAMMPS {spelled(release)}, but the program is {build}.")


def _release_of(folder: Path) -> date | None:
    """The release of these headers. LAMMPS's source states it in version.h, and an installation in liblammps.pc."""
    if (folder / "version.h").exists():
        return release_in((folder / "version.h").read_text(errors="replace"))
    for pattern in ("pkgconfig", "lib*/pkgconfig", "lib/*/pkgconfig"):
        for path in folder.parent.parent.glob(f"{pattern}/liblammps.pc"):
            if found := re.search(r"^Version: (\d{4})\.?(\d\d?)\.?(\d\d?)", path.read_text(errors="replace"), re.M):
                return date(*map(int, found.groups()))
    return None


def download(build: Build, folder: Path) -> Path:
    """Unpack the headers of the wheel of the same release into ``folder``, and return the root for :func:`find`.

    It is the wheel of the same update, or else of the last one before it. The kernel cache keeps the headers.
    """
    release = f"{build.release.year}.{build.release.month}.{build.release.day}"
    wanted = f"lammps>={release},<{release}.{build.update + 1}"
    packed = cache.fetch(f"lammps-headers-{release}.{build.update}", lambda: _from_wheel(wanted))
    with zipfile.ZipFile(io.BytesIO(packed)) as archive:
        archive.extractall(folder)
    return folder / "lammps"


def _from_wheel(wanted: str) -> bytes:
    """A zip file of the wheel's headers. The wheel is not installed, and nothing in it is run."""
    with tempfile.TemporaryDirectory() as folder:
        options = ["--quiet", "--no-deps", "--only-binary", ":all:", "--dest", folder]
        done = subprocess.run(
            [sys.executable, "-m", "pip", "download", *options, wanted], capture_output=True, text=True
        )
        if done.returncode:
            raise ValueError(f"pip could not download {wanted}, so name LAMMPS's source with --headers:\n{done.stderr}")
        (path,) = Path(folder).glob("*.whl")
        packed = io.BytesIO()
        with zipfile.ZipFile(path) as wheel, zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as kept:
            for name in wheel.namelist():
                if name.startswith(_IN_WHEEL):
                    kept.writestr(name, wheel.read(name))
            if "lammps/include/lammps/pair.h" not in kept.namelist():
                raise ValueError(f"{path.name} has no C++ headers, so name LAMMPS's source with --headers.")
    return packed.getvalue()
