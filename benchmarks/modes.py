"""The three ways in which a layer is used."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

MODES = ("forward", "training", "forces")

Step = Callable[[], Sequence[Tensor]]


def outputs(result: Any) -> list[Tensor]:
    return [y for y in (result if isinstance(result, tuple) else (result,)) if y is not None]


def parameters(module: nn.Module) -> list[Tensor]:
    """By name, since peers may register them in another order."""
    return [p for _, p in sorted(module.named_parameters()) if p.numel()]


def step(mode: str, module: nn.Module, inputs: Sequence[Tensor | None], cotangents: Sequence[Tensor]) -> Step:
    """One use of a module. It returns the outputs, then any gradients of the inputs, then those of the parameters.

    *forward* has no gradients. *training* has those of the inputs and all parameters. *forces* takes the inputs'
    gradient with ``create_graph=True``, then the parameters' gradient of its square.
    """
    arguments = [x if x is None else x.detach() for x in inputs]
    leaves = [x.requires_grad_(mode != "forward") for x in outputs(tuple(arguments)) if x.is_floating_point()]
    weights = parameters(module)

    def forward() -> Sequence[Tensor]:
        with torch.no_grad():
            return outputs(module(*arguments))

    def training() -> Sequence[Tensor]:
        ys = outputs(module(*arguments))
        return *ys, *torch.autograd.grad(ys, leaves + weights, cotangents, materialize_grads=True)

    def forces() -> Sequence[Tensor]:
        ys = outputs(module(*arguments))
        slopes = torch.autograd.grad(ys, leaves, cotangents, create_graph=True, materialize_grads=True)
        loss = torch.stack([slope.square().sum() for slope in slopes]).sum()
        return *ys, *slopes, *torch.autograd.grad(loss, weights or leaves, materialize_grads=True)

    return {"forward": forward, "training": training, "forces": forces}[mode]


def random_cotangents(module: nn.Module, inputs: Sequence[Tensor | None]) -> list[Tensor]:
    with torch.no_grad():
        return [torch.randn_like(y) for y in outputs(module(*inputs))]
