"""Which modules of a converted model are fused, and why the others are not."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from equifuse.block import Block
from equifuse.hosts.adapter import Adapter
from equifuse.hosts.calls import plan, runs_kernels
from equifuse.hosts.names import written_type
from equifuse.hosts.report import Entry
from equifuse.runtime.call import Shapes


def survey(model: nn.Module, reasons: Mapping[nn.Module, str | None]) -> tuple[Entry, ...]:
    """The largest fused modules, and what is left around them. ``reasons`` says why a module was not converted."""
    return tuple(_entries(model, "", reasons, set()))


def idle_device(model: nn.Module) -> str | None:
    """The model's device, if kernels do not run there."""
    x = next(model.parameters(), None)
    return None if x is None or x.is_cpu or runs_kernels(x) else x.device.type


def _entries(module: Any, name: str, reasons: Mapping[nn.Module, str | None], seen: set[nn.Module]) -> Iterator[Entry]:
    if module in seen:
        return
    seen.add(module)
    reason, kind = reasons[module], written_type(module).__name__
    if isinstance(module, Block):
        yield Entry(name, kind, _size(module), fused=True)
        return
    if reason is None and isinstance(module, Adapter):
        reason = plan(module, _likely_shapes(module)).obstacle or None
        if reason is None:
            yield Entry(name, kind, _size(module), fused=True)
            return
    children = {key: child for key, child in module.named_children() if not _is_part(module, key, child)}
    own = _size(module) - _size(nn.ModuleList(children.values()))
    if reason or own or not (children or isinstance(module, nn.ModuleList | nn.ModuleDict)):
        yield Entry(name, kind, own, False, reason)
    for key, child in children.items():
        yield from _entries(child, f"{name}.{key}" if name else key, reasons, seen)


def _likely_shapes(module: Any) -> Shapes:
    """Trailing shapes of inputs that fit. An open axis is as wide as the module's weights for it, if it has any."""
    widths = [len(x) for x in module.parameters(recurse=False) if x.ndim]
    return tuple(
        None if layout.optional else tuple([*widths, 1, 1][i] if n is None else n for n in layout.shape)
        for i, layout in enumerate(module.equations()[0].layouts.values())
    )


def _is_part(parent: nn.Module, name: str, child: nn.Module) -> bool:
    """Whether a user thinks of a child as its parent's own code or weights."""
    return (
        isinstance(parent, torch.jit.ScriptModule)
        or name in (*vars(parent).get("__codegen__", ()), "parametrizations")
        or isinstance(child, torch.fx.GraphModule | nn.ParameterList | nn.ParameterDict)
    )


def _size(module: nn.Module) -> int:
    return sum(x.numel() for x in module.parameters() if not is_lazy(x))
