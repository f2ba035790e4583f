"""Runs a model on an example without changing it, and compares the results before and after."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map

from equifuse.hosts.report import Agreement

# A .double() e3nn model keeps tables that were rounded to float32, and lgatr rounds some constants in any model.
TOLERANCES = {torch.float64: 1e-5, torch.float32: 2e-3, torch.float16: 5e-2, torch.bfloat16: 2e-1}

# A gradient that is zero in exact arithmetic holds rounding noise from the others, up to this share of the largest.
_NOISE_FLOOR = 1e-3


class MismatchError(RuntimeError):
    """The accelerated model differs from the original on the example. It has been restored."""


class Results(NamedTuple):
    outputs: dict[str, Tensor]
    gradients: dict[str, Tensor | None]
    tolerance: float  # For the least precise dtype among the weights and the outputs.


class Trial:
    """A model with its example."""

    def __init__(self, model: nn.Module, inputs: Any, named: Mapping[str, Any]) -> None:
        self.model = model
        if type(inputs) is not tuple:
            inputs = () if inputs is None else (inputs,)
        self.example = inputs, dict(named)

    def inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A copy of the example, since graph networks write into theirs."""
        return tree_map(_copied, self.example)

    @contextmanager
    def harmless(self) -> Iterator[None]:
        """Meanwhile, calls of the model leave no trace in its buffers or in the random generators.

        Dropouts are off, since a GPU would draw other masks.
        """
        modules = [module for module in self.model.modules() if not isinstance(module, torch.jit.ScriptModule)]
        tables = [(module._buffers, dict(module._buffers.items())) for module in modules]
        buffers = [(x, x.clone()) for x in self.model.buffers()]
        dropouts = [module for module in modules if module.training and "Dropout" in type(module).__name__]
        gpus = {x.device.index for x in self.model.parameters() if x.is_cuda}
        try:
            for module in dropouts:
                module.eval()
            with torch.random.fork_rng(gpus), torch.enable_grad():
                yield
        finally:
            for module in dropouts:
                module.train()
            for table, entries in tables:
                for name, buffer in entries.items():
                    table[name] = buffer
            for buffer, saved in buffers:
                if not torch.equal(buffer, saved):
                    buffer.data.copy_(saved)

    def run(self) -> Results:
        """The outputs, and the gradients of a fixed random sum of them for whatever requires one."""
        args, kwargs = inputs = self.inputs()
        leaves = dict(self.model.named_parameters()) | tensors_in("input", inputs)
        leaves = {name: x for name, x in leaves.items() if x.requires_grad}
        with self.harmless():
            outputs = tensors_in("output", self.model(*args, **kwargs))
            if not outputs:
                raise ValueError(f"{type(self.model).__name__} returned no tensor on the example, so none is compared.")
            gradients = _gradients([y for _, y in sorted(outputs.items()) if y.requires_grad], leaves)
            dtypes = {x.dtype for x in (*outputs.values(), *self.model.parameters())}
            tolerance = max(TOLERANCES.get(dtype, 0.0) for dtype in dtypes)
            return Results({name: y.detach().clone() for name, y in outputs.items()}, gradients, tolerance)


def _copied(x: Any) -> Any:
    return x.detach().clone().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else copy.deepcopy(x)


def tensors_in(name: str, nest: Any) -> dict[str, Tensor]:
    """The tensors in containers, in graph objects such as PyTorch Geometric's, and in dataclasses."""
    found = {}
    for path, x in tree_leaves_with_path(nest):
        if isinstance(x, Tensor):
            found[name + keystr(path)] = x
        elif isinstance(x, Mapping):
            found |= tensors_in(name + keystr(path), dict(x))
        elif hasattr(x, "to_dict"):
            found |= tensors_in(name + keystr(path), x.to_dict())
        elif hasattr(x, "__dataclass_fields__"):
            found |= tensors_in(name + keystr(path), vars(x))
    return found


def _gradients(outputs: Sequence[Tensor], leaves: Mapping[str, Tensor]) -> dict[str, Tensor | None]:
    """The leaves' gradients of a fixed random sum of the outputs."""
    if not outputs or not leaves:
        return {}
    generator = torch.Generator().manual_seed(0)
    cotangents = [torch.randn(y.shape, generator=generator, device="cpu").to(y) for y in outputs]
    try:
        gradients = torch.autograd.grad(outputs, list(leaves.values()), cotangents, allow_unused=True)
    except RuntimeError as error:
        # A force field in evaluation mode has used up its graph. Its forces, which are outputs, are the gradients.
        # PyTorch has no type for that error, and no way to ask beforehand.
        if "a second time" not in str(error):
            raise
        return {}
    return {f"the gradient of {name}": g for name, g in zip(leaves, gradients, strict=True)}


def compare(before: Results, after: Results, tolerance: float | None, least: float = 0.0) -> Agreement:
    """Raise unless the results agree. An output's size counts as at ``least`` this, and a missing gradient as zero."""
    if before.outputs.keys() != after.outputs.keys():
        raise MismatchError(f"it returns {', '.join(after.outputs)} instead of {', '.join(before.outputs)}")
    allowed = before.tolerance if tolerance is None else tolerance
    floor = _NOISE_FLOOR * max((_size(g) for g in before.gradients.values() if g is not None), default=0.0)
    pairs = [(name, x, after.outputs[name], least) for name, x in before.outputs.items()]
    for name, x in before.gradients.items():
        if x is not None:
            new = after.gradients.get(name)
            pairs.append((name, x, torch.zeros_like(x) if new is None else new, floor))
    worst = 0.0
    for name, x, y, size in pairs:
        if (x.shape, x.dtype) != (y.shape, y.dtype):
            raise MismatchError(f"{name} is {y.dtype} {tuple(y.shape)} instead of {x.dtype} {tuple(x.shape)}")
        # Where the original has no finite number there is nothing to match: lgatr and e3nn give NaN at zero norms.
        finite = x.isfinite()
        error = _size(y[finite].double() - x[finite].double()) if y[finite].isfinite().all() else float("inf")
        difference = error / (max(_size(x), size) or 1.0)
        if difference > (allowed if x.is_floating_point() else 0.0):
            raise MismatchError(f"{name} differs by {difference:.1e} of its size, and the tolerance is {allowed:.0e}")
        worst = max(worst, difference)
    return Agreement(len(before.outputs), len(pairs) - len(before.outputs), worst)


def _size(x: Tensor) -> float:
    """The largest finite magnitude."""
    return float(x.double().nan_to_num(0, 0, 0).abs().max()) if x.numel() else 0.0
