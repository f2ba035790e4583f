"""Converts a model's modules, and lists which are fused and why the others are not."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from equifuse.block import Block
from equifuse.hosts.adapter import Adapter, converted, give_back
from equifuse.hosts.calls import runs_kernels
from equifuse.hosts.check import likely_layouts
from equifuse.hosts.classes import host_type, load_adapters, retype, title
from equifuse.hosts.compiled import set_aside
from equifuse.hosts.refusals import Refusal, refusal_in
from equifuse.hosts.report import Entry
from equifuse.hosts.tapes import traced


def adapt(model: nn.Module) -> None:
    """Give each module that has an adapter its converted class."""
    for kind in set(map(type, model.modules())):
        load_adapters(kind)
    for module in model.modules():
        if adapted := converted(host_type(module)):
            if adapted.compiles_itself:
                set_aside(module)
            if "forward" not in vars(module):
                retype(module, adapted)


def survey(model: nn.Module, idle: Collection[nn.Module] = ()) -> tuple[Entry, ...]:
    """The largest fused modules, and what is left around them. The ``idle`` ones were seen to run their host's code."""
    return tuple(_entries(model, "", set(), idle))


def idle_device(model: nn.Module) -> str | None:
    """The model's device, if kernels do not run there."""
    x = next(model.parameters(), None)
    return None if x is None or x.is_cpu or runs_kernels(x) else x.device.type


def _entries(module: Any, name: str, seen: set[nn.Module], idle: Collection[nn.Module]) -> Iterator[Entry]:
    """The report's entries for a module and its descendants. Those that are refused get their own class back."""
    if module in seen:
        return
    seen.add(module)
    refusal, (library, kind) = _refusal(module), title(module)
    if refusal and isinstance(module, Adapter) and not refusal.is_for_child:
        give_back(module)
    reason = refusal.reason if refusal else None
    if not reason and module in idle and not (module.draws and not module.training):
        reason = "the example calls it in a way that runs its library's own code"
    if not reason and isinstance(module, Block | Adapter):
        yield Entry(name, kind, _size(module), True, None, library)
        return
    children = {key: child for key, child in module.named_children() if not _is_part(module, key, child)}
    own = _size(module) - _size(nn.ModuleList(children.values()))
    if reason or own or not (children or isinstance(module, nn.ModuleList | nn.ModuleDict)):
        yield Entry(name, kind, own, False, reason, library)
    for key, child in children.items():
        yield from _entries(child, f"{name}.{key}" if name else key, seen, idle)


def _refusal(module: nn.Module) -> Refusal | None:
    """Why a module is not fused, if it is one that users would expect to be."""
    if isinstance(module, torch.jit.ScriptModule):
        return Refusal("it is TorchScript: accelerate the model that it was compiled from")
    base = next(filter(converted, host_type(module).__mro__), None)
    if base is None:
        return None
    if base is not host_type(module):
        return Refusal(f"it is a subclass of {base.__name__}, and may compute anything")
    if "forward" in vars(module):
        return Refusal("its forward method was replaced")
    try:
        shapes = tuple(layout and layout.shape for layout in likely_layouts(module))
        return traced(module, shapes).refusal
    except Exception as error:
        return refusal_in(error, module)


def _is_part(parent: nn.Module, name: str, child: nn.Module) -> bool:
    """Whether a user thinks of a child as its parent's own code or weights."""
    return (
        isinstance(parent, torch.jit.ScriptModule)
        or name in (*vars(parent).get("__codegen__", ()), "parametrizations")
        or isinstance(child, torch.fx.GraphModule | nn.ParameterList | nn.ParameterDict)
    )


def _size(module: nn.Module) -> int:
    return sum(x.numel() for x in module.parameters() if not is_lazy(x))
