"""Fused equivariant layers and networks for O(3) irreps and Lorentz multivectors.

Names are imported on first use, so that the command line starts without loading PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from equifuse import migrations

if TYPE_CHECKING:
    from equifuse.block import Block
    from equifuse.deployment import ExportError, export
    from equifuse.explanation import explain
    from equifuse.hosts.convert import accelerate, restore
    from equifuse.potential import Info, Potential
    from equifuse.runtime.choice import backend
    from equifuse.sequential import Sequential
    from equifuse.structures import Graph
    from equifuse.tracing.features import SymmetryError
    from equifuse.tracing.indices import Batch, EdgeIndex, Index, Species, stored
    from equifuse.tracing.scalars import ScalarLayout, Scalars
    from equifuse.tracing.tokens import Tokens
    from equifuse.tracing.tracer import parameter, trace

__version__ = "0.3.0"

__all__ = [
    "Batch",
    "Block",
    "EdgeIndex",
    "ExportError",
    "Graph",
    "Index",
    "Info",
    "Potential",
    "ScalarLayout",
    "Scalars",
    "Sequential",
    "Species",
    "SymmetryError",
    "Tokens",
    "accelerate",
    "backend",
    "explain",
    "export",
    "parameter",
    "restore",
    "stored",
    "trace",
]

_HOMES = {
    "Batch": "tracing.indices",
    "Block": "block",
    "EdgeIndex": "tracing.indices",
    "ExportError": "deployment",
    "Graph": "structures",
    "Index": "tracing.indices",
    "Info": "potential",
    "Potential": "potential",
    "ScalarLayout": "tracing.scalars",
    "Scalars": "tracing.scalars",
    "Sequential": "sequential",
    "Species": "tracing.indices",
    "SymmetryError": "tracing.features",
    "Tokens": "tracing.tokens",
    "accelerate": "hosts.convert",
    "backend": "runtime.choice",
    "explain": "explanation",
    "export": "deployment",
    "parameter": "tracing.tracer",
    "restore": "hosts.convert",
    "stored": "tracing.indices",
    "trace": "tracing.tracer",
}

migrations.install()


def __getattr__(name: str) -> Any:
    if name in ("o3", "lorentz", "dynamics", "hosts", "matrices", "pipeline", "testing"):
        return import_module(f"equifuse.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'equifuse' has no attribute {name!r}")
    return globals().setdefault(name, getattr(import_module(f"equifuse.{_HOMES[name]}"), name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
