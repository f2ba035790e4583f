"""Finds the Python state that a user's equation can read, so that a change anywhere in it is seen.

The search follows the names in the equation's code: through attributes, classes, globals and closures, into the
functions that it finds there, and through every item of a container.
"""

from __future__ import annotations

import dis
import pickle
import random
import weakref
from collections.abc import Callable, Iterable, Mapping, MutableSequence, MutableSet
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache, partial
from multiprocessing.sharedctypes import Synchronized
from operator import attrgetter
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from equifuse.tracing.guard import MEMO, MODULE_STATE
from equifuse.tracing.libraries import KNOWN_LIBRARIES, is_installed, is_library, package_of

# Each call compares all that was found, so there is a limit to it.
_MOST = 20_000
_ANY_ATTRIBUTE = {"getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"}
_OPERATORS = "call getattr getitem get iter len contains bool int float index eq lt gt neg add sub mul truediv pow"
_IMPLICIT = {f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r")}
_WRAPPED = ("__self__", "__func__", "__wrapped__", "fget", "func", "args", "keywords")
_DEFINITION = attrgetter("__code__", "__defaults__", "__kwdefaults__")  # A notebook's autoreload swaps these.
_OWN = {*MODULE_STATE, MEMO} - {"training"}
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
# How to read the holders of one value that keep it in no attribute.
_BOXES: dict[type, Callable[[Any], object]] = {
    weakref.ref: lambda box: box(),
    ContextVar: lambda box: box.get(None),
    Synchronized: lambda box: box.value,
}


class _Scope(NamedTuple):
    """Attributes, of which only those that the code names are read."""

    table: Mapping[str, Any]
    owner: object


class Settings:
    """What the equations of one traced call can read."""

    def __init__(self) -> None:
        self.names: set[str] = set()  # All that the code found so far mentions.
        self.packages: set[str] = set()  # Those that define the blocks. Their code is searched even if installed.
        self.found: dict[int, object] = {}  # By id.
        self.size = 0
        self.scopes: list[_Scope] = []
        self.readers: list[Callable[[], object]] = []  # Each gives the present value of something that can change.
        self.generators: list[object] = []  # Of random numbers.

    def search(self, module: nn.Module, name: str) -> None:
        """Add what this method or attribute of the module can reach."""
        self.names.add(name)
        self.packages.update(package_of(base.__module__) for base in type(module).__mro__)
        pending: list[object] = [module]
        while pending:
            x = pending.pop()
            if id(x) not in self.found:
                self.found[id(x)] = x
                self.size += 1
                pending += self._inside(x)
            if self.size > _MOST:
                raise TypeError(
                    f"{type(module).__name__}.{name} can reach more than {_MOST:,} Python values, too many to watch "
                    "for changes. Copy the settings that it needs into attributes of the block."
                )
            if not pending:  # New code may have named more attributes of what was found before.
                values = [scope.table[key] for scope in self.scopes for key in self._named(scope)]
                pending = [x for x in values if id(x) not in self.found]

    def search_overrides(self, module: nn.Module) -> None:
        """Add the class attributes and properties by which a user's subclass may steer one of the library's layers."""
        tables = [vars(base) for base in type(module).__mro__ if not is_library(base)]
        for name, x in (entry for table in tables for entry in table.items()):
            if not name.startswith("__") and not isinstance(x, FunctionType):
                self.search(module, name)

    def random_states(self) -> list[bytes]:
        return list(map(pickle.dumps, self.generators))

    def unchanged(self, root: nn.Module) -> Callable[[], bool]:
        """A test of whether everything found is still as it is now.

        The root's own attributes are left to its guard. It keeps this test, and a cycle would keep its weights alive.
        """
        readers = list(self.readers)
        for scope in self.scopes:
            names = [] if scope.owner is root else self._named(scope)
            if not is_library(scope.owner) and (names or not isinstance(scope.owner, nn.Module)):
                readers.append(partial(_entries, scope.table, names))
            if not isinstance(scope.owner, nn.Module | ModuleType):  # A new attribute may hide its class's.
                readers.append(scope.table.__len__)
        before = [read() for read in readers]
        return lambda: [read() for read in readers] == before

    def _named(self, scope: _Scope) -> list[str]:
        """The attributes in a scope that the code found so far may read."""
        table, owner = scope
        names = [name for name in self.names if name in table]
        if not self.names.isdisjoint(_ANY_ATTRIBUTE) and not is_library(owner):
            code = (FunctionType, ModuleType, type) if isinstance(owner, ModuleType) else ()
            names += [name for name, x in table.items() if not str(name).startswith("__") and not isinstance(x, code)]
        if isinstance(owner, type) and not issubclass(owner, Mapping | MutableSequence):
            names += [name for name in _IMPLICIT if name in table]
        if isinstance(owner, nn.Module):  # Its tensors are fetched at each call.
            names = [name for name in names if name not in _OWN and not isinstance(table[name], Tensor)]
        return names

    def _inside(self, x: Any) -> Iterable[object]:
        """Note how to read what can change in ``x``, and give the objects that it leads to."""
        if x is None or isinstance(x, int | float | str | bytes):
            return ()
        if isinstance(x, _GENERATORS):
            self.generators.append(x)
            return ()
        if isinstance(x, np.ndarray):
            self.readers.append(x.tobytes)
            return x.flat if x.dtype == object else ()
        if isinstance(x, Tensor):
            if not x.is_meta:
                self.size += x.numel()
                self.readers.append(x.tolist)
            return ()
        if isinstance(x, FunctionType):
            return self._inside_function(x)
        if isinstance(x, type):
            if not is_library(x):
                self.scopes.append(_Scope(vars(x), x))
            return x.__bases__
        if isinstance(getattr(x, "__dict__", None), dict):
            self.scopes.append(_Scope(vars(x), x))
        return () if isinstance(x, ModuleType) else [type(x), *self._parts(x)]

    def _parts(self, x: Any) -> Iterable[object]:
        """The same for what an object holds outside its ``__dict__``: children, items, slots or a wrapped function."""
        if isinstance(x, nn.Module):
            return x._modules.values()
        if isinstance(x, Mapping):
            self.readers.append(partial(_items, x))
            return [value for _, value in _items(x)]
        for kind, get in _BOXES.items():
            if isinstance(x, kind):
                self.readers.append(partial(get, x))
                return [get(x)]
        if isinstance(x, MutableSequence | MutableSet):
            self.readers.append(partial(list, x))
            return x
        if isinstance(x, tuple):
            return tuple.__iter__(x)  # A subclass may refuse, as e3nn's `Irrep` does when asked its length.
        if isinstance(x, frozenset):
            return x
        slots = [name for name in _slots(type(x)) if hasattr(x, name)]
        if slots:
            self.readers.append(lambda: [getattr(x, name, None) for name in slots])
        wraps = is_library(type(x)) and (callable(x) or hasattr(x, "__get__"))
        return [getattr(x, name, None) for name in (_WRAPPED if wraps else slots)]

    def _inside_function(self, function: FunctionType) -> list[object]:
        wrapped = getattr(function, "__wrapped__", None)
        package = package_of(function.__globals__.get("__name__"))
        if package in KNOWN_LIBRARIES:
            return [wrapped]
        names, global_names = _names(function.__code__)
        self.names |= names
        if package not in self.packages and is_installed(function.__code__.co_filename):
            return [wrapped]  # Another library's code counts only for the attributes that it reads.
        readers = [partial(_entries, function.__globals__, global_names)] if global_names else []
        if function.__closure__:
            readers.append(partial(_contents, function.__closure__))
        self.readers += [*readers, partial(_DEFINITION, function)]
        reached = [x for read in readers for x in read()]
        return [wrapped, function.__defaults__, function.__kwdefaults__, *reached]


def _slots(kind: type) -> list[str]:
    tables = [vars(base) for base in kind.__mro__ if not is_library(base)]
    return [name for table in tables for name, x in table.items() if isinstance(x, MemberDescriptorType)]


def _entries(table: Mapping[str, Any], names: Iterable[str]) -> list[Any]:
    return list(map(table.get, names))


def _items(table: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
    """The items that can be read. A configuration may raise for an entry that is still to be filled in."""
    if isinstance(table, dict):
        return list(table.items())
    items = []
    for key in table:
        with suppress(Exception):
            items.append((key, table[key]))
    return items


def _contents(cells: Iterable[Any]) -> list[Any]:
    contents = []
    for cell in cells:
        with suppress(ValueError):  # It is empty.
            contents.append(cell.cell_contents)
    return contents


@lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """All the names in some code, and the globals among them."""
    names = set(code.co_names)
    global_names = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            names |= _names(inner)[0]
            global_names |= _names(inner)[1]
    return frozenset(names), frozenset(global_names)
