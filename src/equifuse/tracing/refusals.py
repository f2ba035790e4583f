"""Keeps tensors' values and random draws out of a program, where they would stay fixed for ever."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

_READS = {"item", "tolist", "numpy", "equal", "allclose", "__array__", "__bool__", "__float__", "__index__", "__int__"}
_WRITES = {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"}
_FACTS = (int, torch.dtype, torch.device, torch.Size)


class NoValues(TorchFunctionMode):
    """Refuses to draw, to write to modules' tensors, or to turn those or any computed from them into Python numbers.

    It does so only while the module's own equation ``is_running``. A layer under it may read what it watches itself.
    What else the equation asks of a tensor, such as its dtype, is added to the tests in ``assumed``.
    """

    def __init__(
        self,
        module: nn.Module,
        reached: Iterable[object],
        is_running: Callable[[], bool],
        assumed: list[Callable[[], bool]],
    ) -> None:
        super().__init__()
        self.module, self.is_running, self.assumed = module, is_running, assumed
        self.tensors: dict[int, tuple[str, Tensor]] = {}  # The modules' tensors and what is computed from them, named.
        self.getters: dict[int, Callable[[], Any]] = {}  # How to fetch each module's tensor again at a later call.
        paths = {x: type(x).__name__ for x in reached if isinstance(x, nn.Module)}
        paths |= {part: path for path, part in module.named_modules()}
        for part, path in paths.items():
            for table in (part._parameters, part._buffers, vars(part)):
                for name, x in table.items():
                    if isinstance(x, Tensor):
                        self.tensors[id(x)] = f"{path}.{name}".lstrip("."), x
                        self.getters[id(x)] = partial(_entry, table, name)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.is_running():
            return func(*args, **(kwargs or {}))
        function = getattr(func, "__name__", "")
        if _draws(function):
            raise frozen_draw(self.module)
        names = [self.tensors[id(x)][0] for x in _leaves((args, kwargs)) if id(x) in self.tensors]
        if names and function in _READS:
            raise TypeError(
                f"{type(self.module).__name__}.trace reads the value of {names[0]}, which would stay fixed in its "
                "program and get no gradient. Use equifuse.parameter(module, name), or keep a setting as a Python "
                "number."
            )
        if args and id(args[0]) in self.tensors and _writes(function):
            raise frozen_write(self.module, names[0])
        result = func(*args, **(kwargs or {}))
        if isinstance(result, _FACTS) and args and (get := self.getters.get(id(args[0]))):
            self.assumed.append(partial(_still_gives, result, func, get, args[1:], kwargs or {}))
        if names:
            self.tensors.update({id(y): (names[0], y) for y in _leaves(result) if isinstance(y, Tensor)})
        return result


def _entry(table: Any, name: str) -> Any:
    return table[name] if name in table else None  # noqa: SIM401  (TorchScript's tables have no `get`)


def _still_gives(result: Any, function: Callable[..., Any], get: Callable[[], Any], args: Any, kwargs: Any) -> bool:
    return isinstance(x := get(), Tensor) and function(x, *args, **kwargs) == result


def frozen_draw(module: nn.Module) -> TypeError:
    return TypeError(
        f"{type(module).__name__}.trace draws a random number, which would stay fixed in its program. Use a dropout "
        "layer as a child, or draw in a property and read that with equifuse.parameter(module, name)."
    )


def frozen_write(module: nn.Module, name: str) -> RuntimeError:
    """The error for an equation that changes an attribute.

    It is no ``TypeError``, after which Python would try ``+`` in the place of a tensor's ``+=``.
    """
    return RuntimeError(
        f"{type(module).__name__}.trace changes {name}, but does not run at every call. Change it in a forward "
        "pre-hook, or outside the block."
    )


def _writes(function: str) -> bool:
    return function in _WRITES or (function.endswith("_") and not function.endswith("__"))


@cache
def _draws(function: str) -> bool:
    """Whether PyTorch's operator of this name draws random numbers."""
    operator: Any = None if function.startswith("__") else getattr(torch.ops.aten, function, None)
    overloads = operator.overloads() if hasattr(operator, "overloads") else ()
    return any(torch.Tag.nondeterministic_seeded in getattr(operator, name).tags for name in overloads)


def _leaves(nested: Any) -> list[Any]:
    found: list[Any] = []
    map_aggregate(nested, found.append)
    return found
