"""Which modules have an equation, and what it is."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules import module as torch_module
from torch.nn.utils.parametrize import type_before_parametrizations

from equifuse.tracing.features import Layout


class Equation(NamedTuple):
    """``trace`` maps symbolic inputs to outputs. ``layouts`` names and describes the inputs, if it constrains them."""

    trace: Callable[..., Any]
    layouts: Mapping[str, Layout] | None = None


class Traceable(nn.Module):
    """A module that states its own equation."""

    layouts: Mapping[str, Layout]
    trace: Callable[..., Any]
    is_checkpointed = False  # Whether, in training, its call keeps only its inputs for the backward pass.

    def equation(self, *part: int) -> Equation | None:
        """The whole equation. Containers that fuse only runs of their members also take the run's bounds."""
        return Equation(self.trace, self.layouts)


# Equations for other libraries' modules, by exact type: a subclass may compute anything.
# A rule returns None for an instance that it does not understand.
RULES: dict[type, Callable[[Any], Equation | None]] = {}


def rule(*types: type) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register ``function(module, *features)`` as the equation of every instance of these types."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(types, lambda module: Equation(partial(function, module))))
        return function

    return register


def equation_of(module: nn.Module) -> Equation | None:
    """What the module's ``forward`` computes, or ``None`` if that is unknown."""
    if "forward" in vars(module):
        return None
    kind = type_before_parametrizations(module)
    if kind in RULES:
        return RULES[kind](module)
    if not isinstance(module, Traceable):
        return None
    # A subclass that overrides the call alone no longer computes the equation that it inherits.
    nearest = next(vars(base) for base in kind.__mro__ if not _CALL_OR_EQUATION.isdisjoint(vars(base)))
    return module.equation() if "trace" in nearest or "equation" in nearest else None


def trimmed(inputs: Sequence[Any], count: int) -> Sequence[Any]:
    """The first ``count`` inputs, if all the others are ``None``. Otherwise all of them.

    So ``(multivectors, None)`` can go to a block that takes no scalars.
    """
    return inputs[:count] if all(x is None for x in inputs[count:]) else inputs


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """The hooks that a call of this module runs."""
    own = [module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks]
    return [*own, *_GLOBAL_HOOKS]


def is_fusable(module: nn.Module) -> bool:
    """Whether a parent may trace through this module instead of calling it."""
    if isinstance(module, Traceable) and module.is_checkpointed and module.training:
        return False
    return not any(hook_tables(module)) and equation_of(module) is not None


_CALL_OR_EQUATION = {"__call__", "forward", "trace", "equation"}
_GLOBAL_HOOKS = (
    torch_module._global_forward_hooks,
    torch_module._global_forward_pre_hooks,
    torch_module._global_backward_hooks,
    torch_module._global_backward_pre_hooks,
)
