"""Which code opens a kind of file, and which turns a class of model into a potential."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from equifuse.hosts.classes import HOST, names_of
from equifuse.potential import Potential

Importer = Callable[..., Potential]
Opener = Callable[[Path], Any]
AnyImporter = TypeVar("AnyImporter", bound=Importer)
AnyOpener = TypeVar("AnyOpener", bound=Opener)

_IMPORTERS: dict[str, Importer] = {}
_OPENERS: dict[str, Opener] = {}


def imports(*names: str) -> Callable[[AnyImporter], AnyImporter]:
    """Register a class or function that turns models of these classes into a potential. Subclasses are not affected.

    It is called as ``importer(model, head, **options)``, with a private copy of the model. If that is a module, it is
    on the CPU, in float64 and in evaluation mode. A name may leave out inner modules, as in ``"mace.modules.MACE"``.
    """
    if not names or not all(isinstance(name, str) and "." in name for name in names):
        raise TypeError(f'imports takes qualified names of classes, such as "mace.modules.MACE", but got {names}.')

    def register(importer: AnyImporter) -> AnyImporter:
        _IMPORTERS.update(dict.fromkeys(names, importer))
        return importer

    return register


def opens(*endings: str) -> Callable[[AnyOpener], AnyOpener]:
    """Register a function from the path of a file with one of these endings to its model, or to a potential."""
    if not endings or not all(isinstance(ending, str) and ending.startswith(".") for ending in endings):
        raise TypeError(f'opens takes endings of file names, such as ".nqx", but got {endings}.')

    def register(opener: AnyOpener) -> AnyOpener:
        _OPENERS.update(dict.fromkeys(endings, opener))
        return opener

    return register


def importer_of(model: object) -> Importer | None:
    kind = vars(type(model)).get(HOST, type(model))
    return next((_IMPORTERS[name] for name in names_of(kind) if name in _IMPORTERS), None)


def opener_of(path: Path) -> Opener | None:
    """The one with the longest ending that fits."""
    ending = max((ending for ending in _OPENERS if path.name.endswith(ending)), key=len, default=None)
    return None if ending is None else _OPENERS[ending]
