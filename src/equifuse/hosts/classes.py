"""Host classes by name, so that no host is imported early and a copy of one from ``torch.package`` counts too."""

from __future__ import annotations

import re
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import nn

HOST = "_equifuse_host"  # The attribute of a converted class that holds its host's.


def _home(kind: type) -> str:
    """The name of a class's module, without the prefix that ``torch.package`` adds."""
    return re.sub(r"^<torch_package_\d+>\.", "", kind.__module__)


def library_of(kind: type) -> str:
    """The package that defines a class."""
    return _home(kind).partition(".")[0]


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


def host_type(module: nn.Module) -> type:
    """The class that a module was built with, converted or not."""
    kind = written_type(module)
    return vars(kind).get(HOST, kind)


def is_a(module: Any, *names: str) -> bool:
    """Whether a module is of a class with one of these qualified names, and not of a subclass."""
    return isinstance(module, nn.Module) and not set(names).isdisjoint(names_of(host_type(module)))


def title(module: nn.Module) -> tuple[str, str]:
    """The library and the name of a module's class."""
    kind = host_type(module)
    return library_of(kind), kind.__name__


def retype(module: nn.Module, new: type) -> None:
    """Put another class in the place of the module's :func:`written_type`."""
    old = written_type(module)

    def rebased(kind: type) -> type:
        if kind is old or not issubclass(kind, old):
            return new if kind is old else kind
        return type(kind.__name__, tuple(map(rebased, kind.__bases__)), dict(vars(kind)))

    if new is not old:
        module.__class__ = rebased(type(module))


def load_adapters(kind: type) -> None:
    """Import the adapters that ship for the libraries of a class and its bases. Each file is named after its host."""
    for library in set(map(library_of, kind.__mro__)):
        if library.isidentifier() and find_spec(name := f"equifuse.hosts.{library}"):
            import_module(name)
