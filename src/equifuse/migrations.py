"""Lets the pickles of earlier releases open. A pickle names each of its classes by module and name."""

from __future__ import annotations

import pkgutil
import sys
from functools import partial
from types import ModuleType
from typing import Any

#: For each module that is gone, the classes that pickles name in it, and where they are now.
MOVED = {
    "equifuse.dynamics.table": {"Table": "equifuse.dynamics.splines.table:Table"},
    "equifuse.runtime.activations": {"Elementwise": "equifuse.tracing.activations:Elementwise"},
    "equifuse.runtime.features": {
        "ScalarLayout": "equifuse.tracing.scalars:ScalarLayout",
        "SharedLayout": "equifuse.tracing.features:SharedLayout",
    },
    "equifuse.runtime.guard": {"Memo": "equifuse.tracing.guard:Memo"},
    "equifuse.runtime.tape": {"Expected": "equifuse.tracing.tape:Expected"},
}


def install() -> None:
    """Put a stand-in for each of those modules where an import will find it."""
    for name in MOVED:
        stand_in = sys.modules[name] = ModuleType(name)
        vars(stand_in)["__getattr__"] = partial(_successor, name)


def _successor(module: str, name: str) -> Any:
    if name not in MOVED[module]:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return pkgutil.resolve_name(MOVED[module][name])
