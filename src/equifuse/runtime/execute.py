"""Runs a program on tensors, differentiably to any order.

Eager calls use an ``autograd.Function``, which is several times cheaper to enter than the registered operator that
``torch.compile`` and ``make_fx`` need. Both save only the arguments, and run the derived program backward.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from equifuse.program.program import Rows
from equifuse.runtime import checks, choice
from equifuse.runtime.registry import PROGRAMS, derivative

_HALVES = (torch.float16, torch.bfloat16)


@cache
def load(backend: str) -> ModuleType:
    """A back end: a module with ``run(program, tensors)`` and ``kernel_count(program, dtype)``."""
    return import_module(f"equifuse.backends.{backend}")


def execute(key: str, backend: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The outputs of a program on checked tensors of one dtype and device."""
    if backend == "torch":
        return interpret(key, tensors)
    if choice.is_traced(tensors):
        return torch.ops.equifuse.run(key, backend, list(tensors))
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return _Fused.apply((key, backend), *tensors)
    return _launch(key, backend, tensors)


def interpret(key: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The outputs of a program from ordinary operators, which PyTorch differentiates itself."""
    # Autocast would narrow PyTorch's own backward products, both for forces and under `torch.compile`.
    if checks.is_autocast(tensors[0]) and choice.obstacle(tensors) is None:
        return list(_Fused.apply((key, "torch"), *tensors))
    return _launch(key, "torch", tensors)


def _launch(key: str, backend: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    run, dtype = load(backend).run, tensors[0].dtype
    if dtype in _HALVES and backend != "triton":
        return [y.to(dtype) for y in run(PROGRAMS[key], [x.float() for x in tensors])]
    return run(PROGRAMS[key], tensors)


def _pull_back(ctx: Any, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
    key, backend = ctx.call
    wanted = [node is not None and _is_awaited(node) for node, _ in ctx.next_functions]
    given = [g if g.layout is torch.strided else g.to_dense() for g in cotangents if g is not None]
    if not given or True not in wanted:
        return [None] * len(wanted)
    # Cotangents can be batched or dual even though the forward call saw plain tensors.
    if choice.obstacle(given) or any(map(torch._C._functorch.is_legacy_batchedtensor, given)):
        backend = "torch"
    key = derivative(key, tuple(wanted), tuple([g is not None for g in cotangents]))
    tensors = (*ctx.saved_tensors, *given)
    checks.verify(PROGRAMS[key], tensors)
    gradients = iter(execute(key, backend, tensors))
    return [next(gradients) if flag else None for flag in wanted]


def _is_awaited(node: Any) -> bool:
    """Whether this backward pass uses a gradient. ``needs_input_grad`` holds for every parameter, even for forces."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # Raised for exactly the leaves whose gradient `autograd.grad` returns.
        return True


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[str, str], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple(_launch(*call, tensors))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_pull_back(ctx, cotangents)


def _run(key: str, backend: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    checks.verify(PROGRAMS[key], tensors)
    return [y.contiguous() for y in _launch(key, backend, tensors)]


def _run_fake(key: str, backend: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    position, rank = PROGRAMS[key].first_row_argument
    like = tensors[position]
    leading = like.shape[: like.ndim - rank]
    return [like.new_empty((*leading, *y.shape) if isinstance(y, Rows) else y.shape) for y in PROGRAMS[key].outputs]


def _run_setup(ctx: Any, inputs: tuple[str, str, list[Tensor]], output: list[Tensor]) -> None:
    ctx.call = inputs[:2]
    ctx.save_for_backward(*inputs[2])
    ctx.set_materialize_grads(False)


def _run_backward(ctx: Any, cotangents: list[Tensor | None]) -> tuple[None, None, list[Tensor | None]]:
    return None, None, _pull_back(ctx, cotangents)


torch.library.define(
    "equifuse::run", "(str key, str backend, Tensor[] tensors) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag]
)
torch.library.impl("equifuse::run", "default", _run)
torch.library.register_fake("equifuse::run", _run_fake)
torch.library.register_autograd("equifuse::run", _run_backward, setup_context=_run_setup)
