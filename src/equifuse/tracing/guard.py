"""Remembers what was derived from a module tree, for exactly as long as the tree is unchanged."""

from __future__ import annotations

import copy
from argparse import Namespace
from collections.abc import Callable, Hashable, Iterable
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from equifuse.tracing.constants import History
from equifuse.tracing.rules import hook_tables

MEMO = "_equifuse_memo"

# Room for training and evaluation, a few open shapes and optional inputs. A miss only traces again.
_ENTRIES = 8


class _AnyTensor:
    """Equals any tensor, and any memo. A snapshot holds it in their place, since replacing those changes no tape."""

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return type(other) is Memo or isinstance(other, Tensor)


MODULE_STATE = vars(nn.Module()).keys()


def _snapshot(attributes: dict[Any, Any]) -> dict[Any, Any]:
    return {key: x if key in MODULE_STATE else _frozen(x) for key, x in attributes.items()}


def _frozen(x: Any) -> Any:
    """Something that equals ``x`` until ``x`` is replaced, or is changed in place."""
    if isinstance(x, Tensor | Memo):
        return _AnyTensor()
    if type(x) is list:
        return list(map(_frozen, x))
    if type(x) is dict:
        return {key: _frozen(item) for key, item in x.items()}
    options = getattr(type(x), "__dataclass_params__", None)
    is_record = options is not None and options.eq and not options.frozen
    if not is_record and not isinstance(x, set | SimpleNamespace | Namespace):
        return x
    snapshot = copy.copy(x)
    for name, item in getattr(x, "__dict__", {}).items():
        if isinstance(item, Tensor):  # A record may be given new tensors for each batch, as a module may.
            vars(snapshot)[name] = _AnyTensor()
    return snapshot


class Guard:
    """Sees changes to the types, attributes, children and hooks of some modules, and parameters that come or go.

    It compares whole lists of dictionaries, which costs a microsecond or two since equal entries are identical.
    """

    def __init__(
        self,
        root: nn.Module,
        traced: Iterable[nn.Module],
        called: Iterable[nn.Module],
        assumed: Iterable[Callable[[], bool]] = (),
    ) -> None:
        children = [module for module in dict.fromkeys(traced) if module is not root]
        self.modules = [*children, *called]
        self.kind = type(root)
        self.kinds = list(map(type, self.modules))

        hooks = {id(table): table for module in self.modules for table in hook_tables(module)}
        tables: list[dict[Any, Any]] = [*hooks.values(), *(module._modules for module in (root, *self.modules))]
        self.empty = [table for table in tables if not table]
        self.live = [table for table in tables if table] + [vars(child) for child in children]
        self.copies = list(map(_snapshot, self.live))
        self.own = _snapshot(vars(root))  # Apart, since a shallow copy of the root shares its memo.

        holders = [table for module in (root, *children) for table in (module._parameters, module._buffers)]
        self.tensors = [table.values() for table in holders if table]
        self.absent = [x is None for table in self.tensors for x in table]
        self.assumed = list(assumed)

    def holds(self, root: nn.Module) -> bool:
        """Whether everything is still as it was when the guard was made."""
        try:
            return (
                self.own == root.__dict__
                and self.copies == self.live
                and not any(self.empty)
                and self.kind is type(root)
                and (not self.kinds or self.kinds == list(map(type, self.modules)))
                and (not self.absent or self.absent == [x is None for table in self.tensors for x in table])
                and (not self.assumed or all(condition() for condition in self.assumed))
            )
        except (RuntimeError, ValueError):  # A replaced attribute is an array, whose comparison has no truth value.
            return False


class Memo(dict[Hashable, list[tuple[Guard, Any]]]):
    """Guarded results, newest first. It lives on the module, and is empty in every copy or pickle of it."""

    def __init__(self) -> None:
        super().__init__()
        self.history = History()

    def __reduce__(self) -> tuple[type[Memo], tuple[()]]:
        return Memo, ()

    def recall(self, key: Hashable, module: nn.Module) -> Any:
        """The newest result that still holds for the module, or ``None``."""
        for guard, result in self.get(key, ()):
            if guard.holds(module):
                return result
        return None

    def remember(self, key: Hashable, guard: Guard, result: Any) -> None:
        self[key] = [(guard, result), *self.get(key, ())][:_ENTRIES]


def memo_of(module: nn.Module) -> Memo:
    memo = module.__dict__.get(MEMO)
    return module.__dict__.setdefault(MEMO, Memo()) if memo is None else memo
