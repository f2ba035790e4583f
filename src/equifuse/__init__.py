"""Fused equivariant point-wise layers for O(3) irreps and Lorentz multivectors.

Names are imported on first use, so that the command line starts without loading PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from equifuse.block import Block
    from equifuse.explanation import explain
    from equifuse.hosts.convert import accelerate, restore
    from equifuse.runtime.choice import backend
    from equifuse.runtime.features import ScalarLayout, Scalars, SymmetryError
    from equifuse.runtime.tracer import parameter, trace
    from equifuse.sequential import Sequential

__version__ = "0.1.0"

__all__ = [
    "Block",
    "ScalarLayout",
    "Scalars",
    "Sequential",
    "SymmetryError",
    "accelerate",
    "backend",
    "explain",
    "parameter",
    "restore",
    "trace",
]

_HOMES = {
    "Block": "block",
    "ScalarLayout": "runtime.features",
    "Scalars": "runtime.features",
    "Sequential": "sequential",
    "SymmetryError": "runtime.features",
    "accelerate": "hosts.convert",
    "backend": "runtime.choice",
    "explain": "explanation",
    "parameter": "runtime.tracer",
    "restore": "hosts.convert",
    "trace": "runtime.tracer",
}


def __getattr__(name: str) -> Any:
    if name in ("o3", "lorentz", "pipeline", "testing"):
        return import_module(f"equifuse.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'equifuse' has no attribute {name!r}")
    return globals().setdefault(name, getattr(import_module(f"equifuse.{_HOMES[name]}"), name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
