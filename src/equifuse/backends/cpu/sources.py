"""A digest of the source that generates some code, so that the kernel cache never serves a stale one."""

from __future__ import annotations

import hashlib
import re
from functools import cache
from pathlib import Path

_ROOT = Path(__file__).parents[3]  # The folder that holds the package.
_IMPORT = re.compile(r"^ *from (equifuse[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


@cache
def digest(*modules: str) -> str:
    """A digest of these modules of ours, and of all ours that they import. Other edits leave it unchanged."""
    found, pending = set(), list(modules)
    while pending:
        if (module := pending.pop()) not in found:
            found.add(module)
            pending += _imports(module)
    return hashlib.sha256("".join(map(_text, sorted(found))).encode()).hexdigest()


@cache
def _imports(module: str) -> list[str]:
    """The modules of ours that this one imports from."""
    imported = []
    for origin, names in _IMPORT.findall(_text(module)):
        if _path(origin).name != "__init__.py":
            imported.append(origin)
            continue
        for name in re.findall(r"(\w+)(?: as \w+)?", names):  # Each is a module, or is defined by the package.
            imported.append(f"{origin}.{name}" if _path(f"{origin}.{name}").exists() else origin)
    return imported


@cache
def _text(module: str) -> str:
    return _path(module).read_text(encoding="utf-8")


def _path(module: str) -> Path:
    path = _ROOT.joinpath(*module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
