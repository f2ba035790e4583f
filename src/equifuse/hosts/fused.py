"""What the converted classes are written with.

A converted class derives from the host's and adds no state, so converting a module only sets its ``__class__``.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from equifuse.hosts.libraries import untested
from equifuse.program.activations import Activation
from equifuse.tracing.activations import identify
from equifuse.tracing.rules import RULES, Equation, hook_tables
from equifuse.tracing.tracer import assume, watch

# What reading a module that is not as its constructor left it may raise. The message is the reason in the report.
NOT_UNDERSTOOD = (ValueError, TypeError, AttributeError)

# The converted class of each host class.
CLASSES: dict[type, type[Fused]] = {}

F = TypeVar("F", bound="type[Fused]")


class Fused:
    """Comes first among the bases of a converted class, and the host's class last."""

    ranks: tuple[int, ...] = (1,)  # The trailing rank of each input.
    broadcasts = False  # Whether the host broadcasts its inputs' leading axes as the runtime does.
    draws = False  # Whether it is a dropout.

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def equations(self) -> Sequence[Equation]:
        """One equation, or one on either side of an attention. Raises if an option is not understood."""
        raise NotImplementedError

    def assumptions(self) -> Sequence[Callable[[], bool]]:
        """Tests that what the equations now read from the values of tensors is still so."""
        return ()

    def __prepare_scriptable__(self) -> None:
        raise RuntimeError(
            f"TorchScript cannot compile an accelerated {type(self).__name__}. Call equifuse.restore(model) first."
        )


def converts(kind: F) -> F:
    """Register a converted class. Modules that keep the host's class are not affected."""
    CLASSES[kind.__bases__[-1]] = kind
    RULES[kind] = _as_child
    return kind


def trusted_equations(module: Any) -> Any:
    if reason := untested(type(module)):  # A pickle may be loaded beside another version of its host.
        raise ValueError(reason)
    for name, code in _generated(module):
        if any(hook_tables(code)):
            raise ChildError(name, code)
    return module.equations()


def _as_child(module: Any) -> Equation | None:
    """The equation that a parent may trace through."""
    try:
        first, *others = trusted_equations(module)
        return None if others else _watching(module, first)
    except NOT_UNDERSTOOD:
        return None


def _watching(module: Any, equation: Equation) -> Equation:
    def trace(*inputs: Any) -> Any:
        watch(*tree(module))
        assume(*assumptions(module))
        return equation.trace(*inputs)

    return Equation(trace, equation.layouts)


def written_type(module: nn.Module) -> type:
    """A module's class, below those that PyTorch generates for parametrizations and for FSDP."""
    kind: type = type(module)
    while kind.__module__.startswith(("torch.nn.utils.parametrize", "torch.distributed.fsdp")):
        kind = kind.__bases__[-1]
    return kind


def tree(module: nn.Module) -> Iterator[nn.Module]:
    """A module and its descendants, without the code that e3nn generates."""
    yield module
    for name, child in module.named_children():
        if name not in vars(module).get("__codegen__", ()) and not isinstance(child, torch.jit.ScriptModule):
            yield from tree(child)


def _generated(module: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((name, part._modules[name]) for part in tree(module) for name in vars(part).get("__codegen__", ()))


def assumptions(module: nn.Module) -> list[Callable[[], bool]]:
    """Tests of all that a guard on :func:`tree` does not see: values of tensors, and hooks on generated code."""
    tests = [test for part in tree(module) if isinstance(part, Fused) for test in part.assumptions()]
    hooks = [table for _, code in _generated(module) for table in hook_tables(code)]
    hooked = any(hooks)
    return [*tests, lambda: any(hooks) is hooked] if hooks else tests


def plain(parent: Any, name: str, *kinds: type) -> Any:
    """A child whose ``forward`` an equation stands in for. It must be of a host's own class, and have no hook."""
    child = parent.get_submodule(name)
    if type_before_parametrizations(child) not in (*kinds, *map(CLASSES.get, kinds)) or _is_wrapped(child):
        raise ChildError(name, child)
    return child


def known(given: Any) -> Activation:
    """The program of one of PyTorch's own activations. Anything else may compute anything, so it raises."""
    options = given.keywords if isinstance(given, partial) else getattr(given, "__dict__", {})
    name = getattr(given, "__name__", type(given).__name__)
    if options.get("inplace") or (isinstance(given, nn.Module) and _is_wrapped(given)):
        raise ValueError(f"its activation {name} is hooked or works in place")
    if (activation := identify(given)) is None:
        raise ValueError(f"its activation {name} is unknown")
    return activation


def _is_wrapped(module: nn.Module) -> bool:
    return "forward" in vars(module) or any(hook_tables(module))


class ChildError(ValueError):
    """A child has to be called, so its parent runs the host's code. That ends when the child is put back as it was."""

    def __init__(self, name: str, child: nn.Module) -> None:
        state = "is hooked" if any(hook_tables(child)) else f"({type(child).__name__}) is not fused"
        super().__init__(f"its child {name} {state}")
