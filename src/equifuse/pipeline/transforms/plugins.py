"""Running a user's factory on a recipe's options."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from equifuse.pipeline import limits
from equifuse.pipeline.errors import OptionError, RecipeError, brief, counted
from equifuse.pipeline.specs import Spec, check_irreps, is_spec, parse_irreps
from equifuse.pipeline.transforms.registry import Factory
from equifuse.pipeline.transforms.sizes import Size

_CONSTRUCTORS = {torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn}


def run_factory(
    factory: Factory, options: dict[str, Any], inputs: list[Spec], mapper: object, parameters: int
) -> tuple[nn.Module, Sequence[Spec], Size]:
    """A plugin's module, outputs and size, when the other stages have this many parameters.

    It is not tried on the meta device first, which would run it twice and break e3nn's cached tables for good.
    """
    _check_layouts(options)
    try:
        with _Budget(parameters):
            result = factory(options, inputs, mapper)
    except (RecipeError, OptionError):
        raise
    except Exception as error:
        cause = f"Its factory failed on {counted(len(inputs), 'input')}. {type(error).__name__}: {error}"
        raise RecipeError(cause) from error
    match result:
        case [nn.Module() as module, [*outputs]] if all(map(is_spec, outputs)):
            weights = [x for x in module.parameters() if not isinstance(x, nn.UninitializedParameter)]
            return module, outputs, Size(sum(x.numel() for x in weights), 1)
    raise ValueError(f"A factory returns (module, [output specs]), but this one returned {brief(result)}.")


def _check_layouts(options: dict[str, Any]) -> None:
    """Apply the limits on layouts to options that are named and written like one. The plugin judges all others."""
    for name, x in options.items():
        try:
            irreps = parse_irreps(x if name.startswith("irreps") and isinstance(x, str) else "")
        except ValueError:
            continue
        try:
            check_irreps(irreps)
        except ValueError as error:
            raise OptionError(f"{name}: {error}", (name,)) from None


class _Budget(TorchFunctionMode):
    """Refuses the tensor that would take the numbers allocated past the parameter limit."""

    def __init__(self, spent: int) -> None:
        super().__init__()
        self.spent = spent

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _CONSTRUCTORS:
            shape = kwargs.get("size", args[0] if args and isinstance(args[0], Sequence) else args)
            if all(isinstance(length, int) for length in shape):
                self.spent += math.prod(shape)
            if self.spent > limits.PARAMETERS.most:
                raise RecipeError(limits.PARAMETERS.refusal())
        return func(*args, **kwargs)
