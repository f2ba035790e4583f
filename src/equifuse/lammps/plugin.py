"""Gets the pair style into a LAMMPS: as a plugin, or as part of its source."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from equifuse.lammps import builds
from equifuse.lammps import headers as header_files
from equifuse.lammps.builds import Build
from equifuse.lammps.compilers import compiler, install, shared_library
from equifuse.lammps.script import quoted

PLUGIN = "equifuseplugin.so"  # LAMMPS loads files with this ending by itself, from the folders in LAMMPS_PLUGIN_PATH.
PAIR_LIBRARY = "pair_equifuse.so"

_SOURCE = Path(__file__).with_name("source")
_INTERFACE = Path(__file__).parents[1] / "dynamics" / "compiling" / "equifuse_field.h"
_STYLE = [_SOURCE / "pair_equifuse.cpp", _SOURCE / "pair_equifuse.h", _SOURCE / "equifuse_halo.h", _INTERFACE]


def build_plugin(
    folder: str | os.PathLike[str],
    lmp: str | os.PathLike[str] = "lmp",
    headers: str | os.PathLike[str] | None = None,
    download_headers: bool = False,
) -> Path | None:
    """Build the pair style for one LAMMPS, and return the file for ``plugin load``. It runs every model.

    Args:
        folder: where the plugin's two files go. They must stay together.
        lmp: the LAMMPS program. If it has the pair style built in, nothing is built and the result is ``None``.
        headers: LAMMPS's source, or the installation that holds its C++ headers, if that is not the program's own.
        download_headers: take the headers from the ``lammps`` wheel of the same release instead.
    """
    if headers and download_headers:
        raise ValueError("Give --headers or --download-headers, not both.")
    build = builds.inspect(os.fspath(lmp))
    if build.has_our_style:
        return None
    if not build.loads_plugins:
        raise ValueError(f"{build} lacks the package PLUGIN. Build it with that, or with the files of --into-source.")
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(headers) if headers else None
        if download_headers:
            root = header_files.download(build, Path(scratch))
        command = compiler_command(build, header_files.find(build, root))
        install(_pair_library(command), Path(folder, PAIR_LIBRARY))
        plugin = Path(folder, PLUGIN)
        install(loader(build, command), plugin)
    _try(build, plugin)
    return plugin


def compiler_command(build: Build, headers: Path) -> list[str]:
    """The C++ compiler and its options. No library is linked: a plugin finds LAMMPS and MPI in the running program."""
    mpi = build.program.resolve().parents[1] / "include" if build.has_mpi else headers / "STUBS"
    if (mpi / "mpi.h").exists():
        command, folders = compiler("CXX", "c++"), [headers, mpi]
    elif build.has_mpi:
        command, folders = compiler("MPICXX", "mpicxx"), [headers]
    else:
        raise ValueError(
            f"{build} has no MPI. Its stand-in for MPI is only in LAMMPS's source: name that with --headers."
        )
    macros = [f"LAMMPS_{build.integers}", "OMPI_SKIP_MPICXX", "MPICH_SKIP_MPICXX"]
    definitions = [f"-D{macro}" for macro in macros]
    includes = [f"-I{folder}" for folder in folders]
    return [*command, "-std=c++17", "-O2", *definitions, *includes]


def _pair_library(command: list[str]) -> bytes:
    sources = [_SOURCE / "pair_equifuse.cpp", _SOURCE / "creator.cpp"]
    return shared_library([*command, "-fopenmp", f"-I{_INTERFACE.parent}", *sources, "-ldl"])


def loader(build: Build, command: list[str]) -> bytes:
    """The library that checks the running LAMMPS against ``build``, and then loads the pair style."""
    macros = [f"-DBUILT_FOR_VERSION={build.release:%Y%m%d}", f'-DPAIR_LIBRARY="{PAIR_LIBRARY}"']
    return shared_library([*command, *macros, _SOURCE / "plugin.cpp", "-ldl"])


def _try(build: Build, plugin: Path) -> None:
    """Load the plugin now, so that a misfit does not wait for a job's turn in the queue."""
    script = f"plugin load {quoted(plugin.absolute())}\npair_style equifuse\n"
    command = [str(build.program), "-log", "none"]
    done = subprocess.run(command, input=script, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"The plugin was built, but {build} cannot load it:\n{done.stderr}{done.stdout}")


def copy_source(lammps: str | os.PathLike[str]) -> list[Path]:
    """Copy the pair style into LAMMPS's source, whose next build then has it."""
    for folder in (Path(lammps), Path(lammps, "src")):
        if (folder / "pair.cpp").exists():
            return [Path(shutil.copyfile(file, folder / file.name)) for file in _STYLE]
    raise ValueError(f"{lammps} is not LAMMPS's source: there is no pair.cpp in it or in its folder src.")
