"""Tells a refusal, after which a module runs its host's code, from a fault of ours, which must be raised.

Adapters, layers and the tracer all refuse what they do not support with a ``ValueError`` or a ``TypeError``. But Python
raises those types too, for a call with the wrong arguments or a failed unpacking. The difference is that someone wrote
a ``raise`` for the first kind, with words that a report can show.
"""

from __future__ import annotations

import dis
from types import TracebackType
from typing import Any, NamedTuple

from torch import nn

from equifuse.hosts.classes import library_of, title
from equifuse.tracing.rules import Equation, hook_tables
from equifuse.tracing.state import current

_RAISE = dis.opmap["RAISE_VARARGS"]


class Refusal(NamedTuple):
    """Why a module runs its host's code."""

    reason: str
    is_for_child: bool = False  # Then the module is fused again as soon as that child is put back as it was.


class ChildError(ValueError):
    """A child has to be called, so its parent runs the host's code."""

    def __init__(self, name: str, child: nn.Module) -> None:
        state = "is hooked" if any(hook_tables(child)) else f"({type(child).__name__}) is not fused"
        super().__init__(f"its child {name} {state}")


def refusal_in(error: Exception, module: nn.Module) -> Refusal:
    """The refusal that an error in reading or tracing a module stands for. Raises the error again if it is none."""
    if isinstance(error, ValueError | TypeError) and _is_deliberate(error):
        return Refusal(str(error) or type(error).__name__, isinstance(error, ChildError))
    if _is_missing_from_host(error, module):
        return Refusal(f"it lacks a part that its adapter reads ({error})")
    raise error


def naming_called_children(module: nn.Module, equation: Equation) -> Equation:
    """The same equation, but if it fails after a child that has to be called, that child is the reason.

    The layout of such a child's result is only a guess, so what follows it may fail in any way.
    """

    def trace(*inputs: Any) -> Any:
        called = current().called
        earlier = len(called)
        try:
            return equation.trace(*inputs)
        except Exception as error:
            for name, child in module.named_modules():
                if child in called[earlier:]:
                    raise ChildError(name, child) from error
            raise

    return Equation(trace, equation.layouts)


def is_our_fault(error: Exception) -> bool:
    """Whether an error in running a host's code arose by accident in a line of this library."""
    return _module_name(error).startswith("equifuse.") and not _is_deliberate(error)


def _is_missing_from_host(error: Exception, module: nn.Module) -> bool:
    """Whether the module lacks a child or an attribute that was asked for, as after an edit or in another version."""
    if isinstance(error, AttributeError | LookupError) and _module_name(error).startswith("torch.nn.modules."):
        return True
    library, _ = title(module)
    return isinstance(error, AttributeError) and library_of(type(error.obj)) == library


def _is_deliberate(error: Exception) -> bool:
    """Whether an error comes from a ``raise`` statement, and not from an operation that failed."""
    origin = _origin(error)
    return origin.tb_frame.f_code.co_code[origin.tb_lasti] == _RAISE


def _module_name(error: Exception) -> str:
    """The Python module in which an error arose."""
    return _origin(error).tb_frame.f_globals.get("__name__", "")


def _origin(error: Exception) -> TracebackType:
    """The innermost entry of a caught error's traceback."""
    entry = error.__traceback__
    assert entry is not None
    while entry.tb_next is not None:
        entry = entry.tb_next
    return entry
