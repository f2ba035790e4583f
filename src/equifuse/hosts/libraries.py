"""The host libraries, and the versions of them that are known to compute what their conversions do."""

from __future__ import annotations

import re
import sys
from importlib import import_module
from typing import NamedTuple


class _Host(NamedTuple):
    oldest: tuple[int, ...]
    first_untested: tuple[int, ...]
    tested: str


_HOSTS = {
    "e3nn": _Host((0, 4, 4), (0, 7), "0.4.4 to 0.6"),
    "lgatr": _Host((2, 0), (2, 1), "2.0"),
}


def _host_of(kind: type) -> str | None:
    return next((name for base in kind.__mro__ if (name := base.__module__.partition(".")[0]) in _HOSTS), None)


def untested(kind: type) -> str | None:
    """Why a class that comes from a host cannot be trusted: lgatr 1.4 has the names of 2.0, and another GELU."""
    if (name := _host_of(kind)) is None:
        return None
    host, version = _HOSTS[name], str(getattr(sys.modules[name], "__version__", "of unknown version"))
    if host.oldest <= tuple(map(int, re.findall(r"\d+", version)[:3])) < host.first_untested:
        return None
    return f"{name} {version} is untested, and may compute something else (tested: {host.tested})"


def load(kind: type) -> None:
    """Import the conversions for the host that a class comes from, if there are any."""
    if (name := _host_of(kind)) and not untested(kind):
        import_module(f"equifuse.hosts.{name}")
