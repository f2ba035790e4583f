"""Runs a program on tensors, differentiably to any order.

Eager calls use an ``autograd.Function``, which is several times cheaper to enter than the registered operator that
``torch.compile`` and ``make_fx`` need. Both save only the arguments, and run the derived program backward.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from operator import attrgetter
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from equifuse.program.program import Program, Rows
from equifuse.runtime import checks, choice
from equifuse.runtime.registry import PROGRAMS, derivative

_HALVES = (torch.float16, torch.bfloat16)
_requires_grad = attrgetter("requires_grad")
_will_execute = torch._C._will_engine_execute_node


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
    if torch.is_grad_enabled() and any(map(_requires_grad, tensors)):
        return _Fused.apply((key, backend), *tensors)
    return _launch(key, backend, tensors)


def execute_on_cpu(key: str, tensors: Sequence[Tensor]) -> Sequence[Tensor] | None:
    """The same for plain CPU tensors that nobody has checked, or ``None`` if the back end's own checks refuse them."""
    if tensors[0].dtype in _HALVES:
        return None
    try:
        if torch.is_grad_enabled() and any(map(_requires_grad, tensors)):
            return _apply_untransformed((key, "cpu"), *tensors)
        return load("cpu").run(PROGRAMS[key], tensors)
    except (ValueError, TypeError, RuntimeError):
        return None


def interpret(key: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The outputs of a program from ordinary operators, which PyTorch differentiates itself."""
    # Two cases need the derived program. Autocast would narrow the products of PyTorch's own backward pass, and
    # `make_fx` would record that pass with detached intermediates, so that forces in its graph could not be trained.
    recorded = is_in_torch_dispatch_mode() and not torch.compiler.is_compiling()
    if (recorded or checks.is_autocast(tensors[0])) and choice.obstacle(tensors) is None:
        return list(_Fused.apply((key, "torch"), *tensors))
    return _launch(key, "torch", tensors)


def _launch(key: str, backend: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    run, dtype = load(backend).run, tensors[0].dtype
    if dtype in _HALVES and backend != "triton":
        return [y.to(dtype) for y in run(PROGRAMS[key], [x.float() for x in tensors])]
    return run(PROGRAMS[key], tensors)


def _verify(key: str, backend: str, tensors: Sequence[Tensor]) -> None:
    if backend != "cpu":  # Its kernels check every tensor themselves.
        checks.verify(PROGRAMS[key], tensors)


def _pull_back(ctx: Any, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
    key, backend = ctx.call
    wanted = _awaited(PROGRAMS[key], ctx.next_functions)
    given = [g if g.layout is torch.strided else g.to_dense() for g in cotangents if g is not None]
    if not given or True not in wanted:
        return [None] * len(wanted)
    # Cotangents can be batched or dual even though the forward call saw plain tensors.
    if choice.obstacle(given) or any(map(torch._C._functorch.is_legacy_batchedtensor, given)):
        backend = "torch"
    key = derivative(key, tuple(wanted), tuple([g is not None for g in cotangents]))
    tensors = (*ctx.saved_tensors, *given)
    _verify(key, backend, tensors)
    gradients = iter(execute(key, backend, tensors))
    return [next(gradients) if flag else None for flag in wanted]


def _awaited(program: Program, edges: Sequence[tuple[Any, int]]) -> list[bool]:
    """The gradients that this backward pass may use. ``needs_input_grad`` holds for parameters even for forces."""
    wanted, all_shared = [], False
    for argument, (node, _) in zip(program.arguments, edges, strict=True):
        try:
            wanted.append(node is not None and ((all_shared and argument.blocks is None) or _will_execute(node)))
        except RuntimeError:  # Raised for exactly the leaves whose gradient `autograd.grad` returns.
            wanted.append(True)
            # Raising takes 13 µs, and who asks for one parameter mostly asks for all.
            all_shared = all_shared or argument.blocks is None
    return wanted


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


# Past the Python half of `apply`, which only serves `torch.func`.
_apply_untransformed = super(torch.autograd.Function, _Fused).apply


def _run(key: str, backend: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    _verify(key, backend, tensors)
    return _launch(key, backend, tensors)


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
