"""A host's network that has compiled its own ``forward``, as lgatr's do with ``compile=True``."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from equifuse.hosts.classes import host_type
from equifuse.tracing.guard import MEMO, memo_of

_ASIDE = "compiled forward"  # Its key in the module's memo, which no copy or pickle holds.


def set_aside(module: nn.Module) -> None:
    """Remove a ``forward`` that is nothing but the module's own under ``torch.compile``, and remember it."""
    function: Any = vars(module).get("forward")
    while inspect.isfunction(function) and _is_the_compilers(function):
        function = getattr(function, "__wrapped__", None)
    host: Any = host_type(module)
    if inspect.ismethod(function) and function.__self__ is module and function.__func__ is host.forward:
        memo: Any = memo_of(module)
        memo[_ASIDE] = module, vars(module).pop("forward")


def compiled_forward(module: nn.Module) -> Callable[..., Any] | None:
    """The ``forward`` that was set aside, if any."""
    owner, forward = vars(module).get(MEMO, {}).get(_ASIDE, (None, None))
    return forward if owner is module else None  # A shallow copy shares the memo.


def _is_the_compilers(wrapper: Any) -> bool:
    """Whether a wrapper compiles, or changes the compiler's settings. Any other may compute anything."""
    home = wrapper.__globals__.get("__name__", "")
    if home == "contextlib":
        managers = [cell.cell_contents for cell in wrapper.__closure__ if not inspect.isroutine(cell.cell_contents)]
        return all(type(x).__module__ == "torch.utils._config_module" for x in managers)
    return home.startswith("torch._dynamo.")
