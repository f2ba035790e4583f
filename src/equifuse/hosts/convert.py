"""Converts the modules of a model in place, and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from equifuse.hosts.adapter import NOT_UNDERSTOOD, Adapter, ChildError, converted, host_type
from equifuse.hosts.names import load_adapters, written_type
from equifuse.hosts.profile import profile
from equifuse.hosts.report import Entry, Report
from equifuse.hosts.survey import idle_device, survey
from equifuse.hosts.trial import Trial, compare
from equifuse.tracing.guard import MEMO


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
        load_adapters(kind)
    if example_inputs is None and example_kwargs is None:
        return Report(type(model).__name__, _convert(model), idle_device(model))

    trial = Trial(model, example_inputs, example_kwargs or {})
    was_fused = {module: type(module) for module in model.modules() if isinstance(module, Adapter)}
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
        return Report(type(model).__name__, entries, idle_device(model), agreement, profile(trial, entries))
    except BaseException:
        restore(model)
        raise


def restore(model: nn.Module) -> None:
    """Give every module that :func:`accelerate` converted its own class back. Nothing of equifuse stays in it."""
    _check_module("restore", model)
    for module in model.modules():
        if isinstance(module, Adapter):
            _restore(module)


def _check_module(caller: str, model: Any) -> None:
    if not isinstance(model, nn.Module):
        hint = " Pass its .model." if isinstance(getattr(model, "model", None), nn.Module) else ""
        raise TypeError(f"{caller} expects a torch.nn.Module, but got {type(model).__name__}.{hint}")


def _restore(module: Any) -> None:
    module.__class__ = _rebased(type(module), written_type(module), host_type(module))
    vars(module).pop(MEMO, None)


def _rebased(kind: type, old: type, new: type) -> type:
    """The class, with ``new`` in the place of its ancestor ``old``."""
    if kind is old or not issubclass(kind, old):
        return new if kind is old else kind
    return type(kind.__name__, tuple(_rebased(base, old, new) for base in kind.__bases__), dict(vars(kind)))


def _convert(model: nn.Module) -> tuple[Entry, ...]:
    reasons = {module: _convert_one(module) for module in model.modules()}
    return survey(model, reasons)


def _convert_one(module: Any) -> str | None:
    """Convert a module if it is understood. Returns why not, if it is one that users would expect to be."""
    if isinstance(module, torch.jit.ScriptModule):
        return "it is TorchScript: accelerate the model that it was compiled from"
    host = host_type(module)
    if (kind := converted(host)) is None:
        base = next(filter(converted, host.__mro__), None)
        return None if base is None else f"it is a subclass of {base.__name__}, and may compute anything"
    if "forward" in vars(module):
        return "its forward method was replaced"
    if written_type(module) is not kind:
        module.__class__ = _rebased(type(module), written_type(module), kind)
    try:
        module.equations()
    except ChildError as error:
        return str(error)
    except NOT_UNDERSTOOD as error:
        _restore(module)
        return str(error)
    return None
