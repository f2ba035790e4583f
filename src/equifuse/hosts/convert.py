"""Converts the modules of a model in place, and back."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from equifuse.hosts.adapter import Adapter, give_back
from equifuse.hosts.calls import witnessing
from equifuse.hosts.classes import load_adapters
from equifuse.hosts.compiled import set_aside
from equifuse.hosts.profile import profile, seconds
from equifuse.hosts.report import Report
from equifuse.hosts.stock import watching, with_added_keywords
from equifuse.hosts.survey import adapt, idle_device, survey
from equifuse.hosts.trial import TOLERANCES, MismatchError, Trial, compare

# In ASE's units. The forces in a perfect crystal are rounding noise, so they cannot be the measure of a difference.
_LEAST_FORCE = 0.1


def accelerate(
    model: Any,
    example_inputs: Any = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
) -> Report:
    """Run the layers of a model, or of an ASE calculator, on fused kernels, in place. Print the result to see which.

    Parameters, their names, attributes and ``isinstance`` stay as they are. :func:`restore` undoes it.

    Args:
        example_inputs: a tuple of the model's arguments, or its only argument; for a calculator, ``atoms``. With it,
            outputs and gradients are compared before and after. If they differ, the model is restored and
            ``MismatchError`` is raised. The report then also says where the time goes.
        example_kwargs: the example's keyword arguments.
        tolerance: the difference allowed, relative to a tensor's largest entry. By default it follows the dtype.
    """
    name, module = type(model).__name__, _as_module("accelerate", model)
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"The tolerance must be at least 0, but got {tolerance}.")
    if module is not model and example_inputs is not None:
        if not hasattr(example_inputs, "get_positions"):
            raise TypeError(f"The example for a calculator is an ase.Atoms, but got {type(example_inputs).__name__}.")
        example_inputs = example_inputs.copy()  # Without its own calculator.

    kinds = {part: type(part) for part in module.modules()}
    try:
        if example_inputs is None and example_kwargs is None:
            adapt(module)
            report = Report(name, survey(module), idle_device(module))
        else:
            report = _tried(model, Trial(module, example_inputs, example_kwargs or {}), tolerance)
    except MismatchError as error:
        restore(module)
        raise MismatchError(
            f"The accelerated model must match the original on the example, but {error}. The model was restored. "
            "If the model amplifies rounding, try it in float64 or pass a tolerance."
        ) from None
    except BaseException:
        restore(module)
        for part, kind in kinds.items():
            if issubclass(kind, Adapter) and kind.compiles_itself:
                set_aside(part)
            part.__class__ = kind
        raise
    if not report.fused:
        why = next((f" {entry.kind} is left alone, since {entry.reason}." for entry in report.skipped), "")
        warnings.warn(f"accelerate fused nothing in this {name}.{why} Print its result to see more.", stacklevel=2)
    return report


def _tried(whole: Any, trial: Trial, tolerance: float | None) -> Report:
    """Convert the trial's model, and compare and time its example before and after. ``whole`` is what was given."""
    model = trial.model
    restore(model)
    for kind in set(map(type, model.modules())):  # The stock run asks the adapters about keywords.
        load_adapters(kind)
    with torch.compiler.set_stance("force_eager"):
        with with_added_keywords(model):
            with watching(model) as seen:
                expected = trial.run()
            before = seconds(trial)
        adapt(model)
        survey(model)  # This gives back the modules that are refused.
        with witnessing() as played:
            results = trial.run()
        if tolerance is None:  # Under autocast the host rounds more than its results' dtypes show.
            tolerance = max([expected.tolerance, *(TOLERANCES[dtype] for dtype in seen.dtypes)])
        least = _LEAST_FORCE if isinstance(model, _Calculation) else 0.0
        agreement = compare(expected, results, tolerance, least)
        device = idle_device(model)
        entries = survey(model, idle=() if device else seen.modules - played)
        shares = profile(trial, entries, whole)
        return Report(type(whole).__name__, entries, device, agreement, shares, (before, seconds(trial)))


@contextmanager
def accelerated(model: nn.Module) -> Iterator[None]:
    """Meanwhile, each module of the model that has an adapter is converted."""
    stock = [module for module in model.modules() if not isinstance(module, Adapter)]
    try:
        adapt(model)
        yield
    finally:
        for module in stock:
            if isinstance(module, Adapter):
                give_back(module)


def restore(model: Any) -> None:
    """Give every module that :func:`accelerate` converted its own class back. Nothing of equifuse stays in it."""
    for module in _as_module("restore", model).modules():
        if isinstance(module, Adapter):
            give_back(module)


def _as_module(caller: str, model: Any) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    if hasattr(model, "calculate") and list((module := _Calculation(model)).children()):
        return module
    raise TypeError(f"{caller} expects an nn.Module, or an ASE calculator with one, but got {type(model).__name__}.")


class _Calculation(nn.Module):
    """An ASE calculator as a module, whose children are the models that it holds."""

    def __init__(self, calculator: Any) -> None:
        super().__init__()
        self.calculator = calculator
        for name, held in vars(calculator).items():
            if isinstance(held, nn.Module):
                self.add_module(name, held)
            elif isinstance(held, list | tuple) and held and all(isinstance(x, nn.Module) for x in held):
                self.add_module(name, nn.ModuleList(held))
        for number, term in enumerate(map(_Calculation, _terms_of(calculator))):
            if list(term.children()):
                self.add_module(f"calculator{number}", term)

    def forward(self, atoms: Any) -> dict[str, Tensor]:
        calculator = _without_results(self.calculator)
        calculator.calculate(atoms, ["energy", "forces"], ["positions", "numbers", "cell", "pbc"])
        results = calculator.results.items()
        return {name: torch.tensor(x) for name, x in results if isinstance(x, float) or hasattr(x, "dtype")}


def _terms_of(calculator: Any) -> list[Any]:
    """The calculators inside one of ASE's sums or averages."""
    return calculator.mixer.calcs if hasattr(calculator, "mixer") else []


def _without_results(calculator: Any) -> Any:
    """A copy that shares the models, so that the user's calculator keeps its atoms and results."""
    twin = copy.copy(calculator)
    twin.results, twin.atoms = {}, None
    if terms := _terms_of(calculator):
        twin.mixer = copy.copy(calculator.mixer)
        twin.mixer.calcs = list(map(_without_results, terms))
    return twin
