"""Tells a user's own code from that of libraries, whose settings need not be watched."""

from __future__ import annotations

import sys
from functools import cache
from pathlib import Path
from types import ModuleType

#: The packages whose code reads no setting of the user's, other than those that it is given.
KNOWN_LIBRARIES = {*sys.stdlib_module_names, "equifuse", "torch", "numpy", "scipy", "e3nn", "lgatr"}


def package_of(module: str | None) -> str:
    """The top-level package of the module with this name."""
    return str(module).partition(".")[0]


def is_library(x: object) -> bool:
    """Whether this is a module or a class of one of the known libraries."""
    if isinstance(x, ModuleType):
        return package_of(x.__name__) in KNOWN_LIBRARIES
    return isinstance(x, type) and package_of(x.__module__) in KNOWN_LIBRARIES


@cache
def is_installed(file: str) -> bool:
    """Whether an installer such as pip put this source file where it lies. The source of an editable install is not."""
    path = Path(file)
    folders = [folder for folder in map(Path, sys.path) if folder in path.parents]
    return any(path.relative_to(folder).parts[0] in _installed_in(folder) for folder in folders)


@cache
def _installed_in(folder: Path) -> frozenset[str]:
    """The packages and files in a folder that the records of its installed distributions list."""
    names: set[str] = set()
    for record in folder.glob("*.dist-info/RECORD"):
        try:
            lines = record.read_text(encoding="utf-8", errors="replace").splitlines()
        except OSError:  # Its code then counts as the user's, which only makes the search longer.
            continue
        names.update(line.partition(",")[0].partition("/")[0] for line in lines)
    return frozenset(names)
