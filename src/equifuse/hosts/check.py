"""Compares a converted module with its host's own code on a few random rows.

An adapter reads attributes, while the host may run generated code, a patched method or another version's formula.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from equifuse.hosts.classes import host_type, retype
from equifuse.hosts.refusals import is_our_fault, naming_called_children
from equifuse.hosts.trial import MismatchError, Trial, compare
from equifuse.runtime.choice import backend
from equifuse.tracing.guard import MEMO
from equifuse.tracing.tracer import result_layouts

T = TypeVar("T")

_ROWS = 5
_IS_APART = ContextVar("is_apart", default=False)  # True in the thread that runs a copy of a module.
# In float64, against hosts whose constants were rounded to float32, or to the halves that their buffers now have.
_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 1e-1}
_TOLERANCE = 2e-5


def can_check(module: nn.Module) -> bool:
    """Whether a module can be compared now: its tensors hold data of their own, and it is not itself the copy."""
    plain = all(type(x) in (Tensor, nn.Parameter) and not x.is_meta for x in (*module.parameters(), *module.buffers()))
    return plain and not _IS_APART.get()


def objection(module: nn.Module) -> str:
    """Why the adapter cannot stand in for the host's code, if so. The module and its caller notice nothing."""
    return apart(lambda: _objection(module))


def apart(function: Callable[[], T]) -> T:
    """Call a function in a new thread, which is free of the caller's gradients, autocast, transforms and compilers."""

    def marked() -> T:
        _IS_APART.set(True)
        return function()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(marked).result()


def likely_layouts(module: Any) -> list[Any]:
    """Layouts of inputs that fit. An open axis is as wide as the module's weights for it, if it has any."""
    widths = [*(len(x) for x in module.parameters(recurse=False) if x.ndim), 2, 2]
    layouts = []
    for i, layout in enumerate(module.equation().layouts.values()):
        shape = tuple(widths[i] if length is None else length for length in layout.shape)
        layouts.append(None if layout.optional and shape == layout.shape else layout.closed(shape))
    return layouts


@backend("torch")  # It builds no kernel.
@torch.jit.optimized_execution(False)
def _objection(module: Any) -> str:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64).requires_grad_()

    twins: dict[int, Any] = {}
    twin = twin_of(module, twins, lambda x: _perturbed(x, random))
    trial = Trial(twin, twin.example(random), {})
    kinds = {part: (type(part), host_type(part)) for part in twins.values()}
    for part, (_, host) in kinds.items():
        retype(part, host)
    try:
        expected = trial.run()
    except Exception as error:  # A host's code may raise anything.
        if is_our_fault(error):
            raise
        return f"its own code fails on the inputs that its attributes describe ({type(error).__name__})"
    for part, (kind, _) in kinds.items():
        part.__class__ = kind
    tolerance = max([_TOLERANCE, *(_TOLERANCES.get(x.dtype, 0.0) for x in (*module.parameters(), *module.buffers()))])
    try:
        if not compare(expected, trial.run(), tolerance).difference:
            equation = naming_called_children(twin, twin.equation())
            result_layouts(twin, equation, likely_layouts(twin))  # Raises if the host's code stood in.
    except MismatchError as error:
        return f"it computes something other than its attributes say: on random rows, {error}"
    return ""


def twin_of(x: Any, twins: dict[int, Any], change: Callable[[Any], Any]) -> Any:
    """A copy of a module with no hooks, in which ``change`` has replaced each tensor, setting and scripted part."""
    if isinstance(x, nn.Module) and not isinstance(x, torch.jit.ScriptModule):
        if id(x) not in twins:
            is_fx = isinstance(x, torch.fx.GraphModule)  # Its own class prints whatever its code raises.
            kind: Any = type("Code", (nn.Module,), {"forward": type(x).forward}) if is_fx else type(x)
            twins[id(x)] = twin = object.__new__(kind)
            state = {name: item for name, item in vars(x).items() if name not in (MEMO, "_compiled_call_impl")}
            state |= {name: empty for name, empty in vars(nn.Module()).items() if "hook" in name}
            vars(twin).update(tree_map(lambda item: twin_of(item, twins, change), state))
        return twins[id(x)]
    return change(x)


def _perturbed(x: Any, random: Callable[..., Tensor]) -> Any:
    """A copy in float64 on the CPU. Weights are moved a little at random, since zeros would hide a path."""
    if isinstance(x, torch.jit.ScriptModule):
        return copy.deepcopy(x).to("cpu", torch.float64)
    if isinstance(x, Tensor):
        y = x.detach().to("cpu", torch.float64 if x.is_floating_point() else x.dtype, copy=True)
        is_weight = isinstance(x, nn.Parameter) and x.is_floating_point()
        return nn.Parameter(y + 0.03 * random(*x.shape), requires_grad=False) if is_weight else y
    return torch.float64 if isinstance(x, torch.dtype) and x.is_floating_point else x


def random_inputs(module: nn.Module, random: Callable[..., Tensor]) -> tuple[Tensor | None, ...]:
    """Random inputs for a module's equation, with equally many rows of every kind."""

    def rows(layout: Any) -> Tensor:
        expected = layout.expected("")
        if expected.into is None:
            return random(_ROWS, *layout.shape) if expected.per_row else random(*layout.shape)
        count = expected.into if isinstance(expected.into, int) else _ROWS
        return (100 * random(*expected.ends, _ROWS)).long() % count

    return tuple(layout and rows(layout) for layout in likely_layouts(module))
