"""Converts the modules of a model in place, and back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from equifuse.block import Block
from equifuse.hosts import fused, libraries
from equifuse.hosts.fused import CLASSES, NOT_UNDERSTOOD, ChildError, Fused
from equifuse.hosts.report import Entry, Report
from equifuse.hosts.trial import Trial, compare, profile
from equifuse.runtime.call import Shapes
from equifuse.runtime.guard import MEMO


def accelerate(
    model: nn.Module,
    example_inputs: Any = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
) -> Report:
    """Run the point-wise e3nn and lgatr layers of a model on fused kernels, in place. Print the result to see which.

    Parameters, their names, attributes and ``isinstance`` stay as they are. :func:`restore` undoes it.

    Args:
        example_inputs: a tuple of the model's arguments, or its only argument. With it, outputs and gradients are
            compared before and after. If they differ, the model is restored and ``MismatchError`` is raised. The report
            then also says where the time goes.
        example_kwargs: the example's keyword arguments.
        tolerance: the difference allowed, relative to a tensor's largest entry. By default it follows the dtype.
    """
    _check_module("accelerate", model)
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"The tolerance must be at least 0, but got {tolerance}.")
    for kind in set(map(type, model.modules())):
        libraries.load(kind)
    if example_inputs is None and example_kwargs is None:
        return Report(type(model).__name__, _convert(model), _idle_device(model))

    trial = Trial(model, example_inputs, example_kwargs or {})
    was_fused = {module: type(module) for module in model.modules() if isinstance(module, Fused)}
    restore(model)
    try:
        before = trial.run()
    except BaseException:
        for module, kind in was_fused.items():
            module.__class__ = kind
        raise
    try:
        entries = _convert(model)
        agreement = compare(before, trial.run(), tolerance)
        return Report(type(model).__name__, entries, _idle_device(model), agreement, profile(trial, entries))
    except BaseException:
        restore(model)
        raise


def restore(model: nn.Module) -> None:
    """Give every module that :func:`accelerate` converted its own class back. Nothing of equifuse stays in it."""
    _check_module("restore", model)
    for module in model.modules():
        if isinstance(module, Fused):
            _restore(module)


def _idle_device(model: nn.Module) -> str | None:
    """The model's device, if kernels do not run there."""
    x = next(model.parameters(), None)
    return None if x is None or x.is_cpu or fused.runs_kernels(x) else x.device.type


def _check_module(caller: str, model: Any) -> None:
    if not isinstance(model, nn.Module):
        hint = " Pass its .model." if isinstance(getattr(model, "model", None), nn.Module) else ""
        raise TypeError(f"{caller} expects a torch.nn.Module, but got {type(model).__name__}.{hint}")


def _restore(module: Any) -> None:
    kind = next(base for base in type(module).__mro__ if base in CLASSES.values())
    module.__class__ = _rebased(type(module), kind, kind.__bases__[-1])
    vars(module).pop(MEMO, None)


def _written_type(module: nn.Module) -> type:
    """A module's class, below those that PyTorch generates for parametrizations and for FSDP."""
    kind: type = type(module)
    while kind.__module__.startswith(("torch.nn.utils.parametrize", "torch.distributed.fsdp")):
        kind = kind.__bases__[-1]
    return kind


def _rebased(kind: type, old: type, new: type) -> type:
    """The class, with ``new`` in the place of its ancestor ``old``."""
    if kind is old or not issubclass(kind, old):
        return new if kind is old else kind
    return type(kind.__name__, tuple(_rebased(base, old, new) for base in kind.__bases__), dict(vars(kind)))


def _convert(model: nn.Module) -> tuple[Entry, ...]:
    reasons = {module: _convert_one(module) for module in model.modules()}
    return tuple(_entries(model, "", reasons, set()))


def _convert_one(module: Any) -> str | None:
    """Convert a module if it is understood. Returns why not, if it is one that users would expect to be."""
    if isinstance(module, torch.jit.ScriptModule):
        return "it is TorchScript: accelerate the model that it was compiled from"
    kind = _written_type(module)
    if reason := libraries.untested(kind):
        return reason
    if kind not in CLASSES and kind not in CLASSES.values():
        base = next((base for base in kind.__mro__ if base in CLASSES), None)
        return None if base is None else f"it is a subclass of {base.__name__}, and may compute anything"
    if "forward" in vars(module):
        return "its forward method was replaced"
    if kind in CLASSES:
        module.__class__ = _rebased(type(module), kind, CLASSES[kind])
    try:
        module.equations()
    except ChildError as error:
        return str(error)
    except NOT_UNDERSTOOD as error:
        _restore(module)
        return str(error)
    return None


def _entries(module: Any, name: str, reasons: Mapping[nn.Module, str | None], seen: set[nn.Module]) -> Iterator[Entry]:
    """The largest fused modules, and what is left around them."""
    if module in seen:
        return
    seen.add(module)
    reason, kind = reasons[module], _written_type(module).__name__
    if isinstance(module, Block):
        yield Entry(name, kind, _size(module), fused=True)
        return
    if reason is None and issubclass(type(module), Fused):
        reason = fused.plan(module, _likely_shapes(module)).obstacle or None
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
