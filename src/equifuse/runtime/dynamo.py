"""Lets ``torch.compile`` treat what is derived from a module tree as a constant, and guard on it.

``assume_constant_result`` would miss a changed child, hook or mode, and would compile once for each instance. Here the
compiled code is instead valid for any module from which an equal constant is derived. Importing the compiler takes a
second, so only traced code imports this file.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.guards import GuardBuilder, _get_closure_vars, get_verbose_code_parts, install_guard
from torch._dynamo.source import LocalSource, NNModuleSource
from torch._dynamo.variables.builder import SourcelessBuilder

from equifuse.program import registry
from equifuse.runtime import choice, execute

torch.compiler.allow_in_graph(execute.run_named)


def derived(function: Callable[..., Any], module: nn.Module, *arguments: Any, guarded: bool = True) -> Any:
    """``function(module, *arguments)`` as nested tuples.

    It is ``None`` if it cannot be known before running, and ``False`` if the function raises.
    """
    result = None
    comptime(_evaluate)
    return result


@torch.compiler.disable(reason="the inputs do not fit the block, or it was built or changed inside the compiled code")
def eagerly(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function outside the compiled graph."""
    return function(*arguments)


def _evaluate(context: ComptimeContext) -> None:
    """While :func:`derived` is compiled: set its ``result``, and add the guard that the result stays the same."""
    tx: Any = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    variable = tx.symbolic_locals["module"].realize()
    if variable.source is None:
        return
    function = tx.symbolic_locals["function"].get_function()
    arguments = tx.symbolic_locals["arguments"].as_python_constant()
    if _has_pending_change(tx.output.side_effects, variable.value):
        return

    is_grad_enabled = torch.is_grad_enabled()  # Here, which need not be as it is where the guards run.

    def evaluate(module: nn.Module) -> Any:
        try:
            with torch.set_grad_enabled(is_grad_enabled):
                return choice.for_graph(function, module, *arguments)
        except Exception:  # The caller has it raised again outside the compiler, with its own type and message.
            return False

    result = evaluate(variable.value)  # The guard keeps this very object, which is the quickest to compare.
    tx.symbolic_locals["result"] = SourcelessBuilder.create(tx, _pinned(result))
    if result and not tx.symbolic_locals["guarded"].as_python_constant():
        return

    def SAME_EQUATION(builder: GuardBuilder, guard: Any) -> None:
        code = [f"___same_equation({builder.arg_ref(guard)})"]
        names = {**_get_closure_vars(), "___same_equation": lambda module: evaluate(module) == result}
        builder.add_python_lambda_leaf_guard_to_root(code, get_verbose_code_parts(code, guard), names)

    install_guard(variable.source.make_guard(SAME_EQUATION))
    # All blocks share one `forward`. Dynamo counts recompilations per module, not in all, if `self` is matched by id.
    source = variable.source.base if isinstance(variable.source, NNModuleSource) else variable.source
    if isinstance(source, LocalSource) and source.local_name == "self":
        install_guard(source.make_guard(GuardBuilder.ID_MATCH))


def _pinned(x: Any) -> Any:
    """Nested tuples, with the bare name in the place of each program's key."""
    if isinstance(x, registry.Key):
        return registry.pin(x)
    if not isinstance(x, tuple):
        return x
    return getattr(x, "_make", tuple)(map(_pinned, x))


def _has_pending_change(effects: Any, root: nn.Module) -> bool:
    """Whether the traced code has changed the tree, other than its tensors. The real objects do not show that yet."""
    for module in root.modules():
        if module._modules in effects and effects.is_modified(effects[module._modules]):
            return True
        changes = effects.store_attr_mutations.get(effects[module], {}) if module in effects else {}
        for name, new in changes.items():
            same = new.is_python_constant() and new.as_python_constant() is vars(module).get(name)
            if not same and not issubclass(new.python_type(), torch.Tensor):
                return True
    return False
