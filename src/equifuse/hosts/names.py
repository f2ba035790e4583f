"""Host classes by name, so that no host is imported early and a copy of one from ``torch.package`` counts too."""

from __future__ import annotations

import re
from importlib import import_module
from importlib.util import find_spec

from torch import nn


def _home(kind: type) -> str:
    return re.sub(r"^<torch_package_\d+>\.", "", kind.__module__)


def names_of(kind: type) -> list[str]:
    """The class's name after its module, and after each package around that: ``e3nn.o3.Linear`` is among them."""
    parts = _home(kind).split(".")
    return [".".join([*parts[:depth], kind.__qualname__]) for depth in range(len(parts), 0, -1)]


def written_type(module: nn.Module) -> type:
    """A module's class, below those that PyTorch generates for parametrizations and for FSDP."""
    kind: type = type(module)
    while kind.__module__.startswith(("torch.nn.utils.parametrize", "torch.distributed.fsdp")):
        kind = kind.__bases__[-1]
    return kind


def load_adapters(kind: type) -> None:
    """Import the adapters that ship for the libraries of a class and its bases. Each file is named after its host."""
    for library in {_home(base).partition(".")[0] for base in kind.__mro__}:
        if library.isidentifier() and find_spec(name := f"equifuse.hosts.{library}"):
            import_module(name)
