"""Runs a program on tensors, differentiably to any order.

An ``autograd.Function`` saves only the arguments, and runs the derived program backward. Eager calls enter it directly,
and recorded ones through the registered operator that ``torch.compile`` and ``make_fx`` need.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from operator import attrgetter
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from equifuse.program.program import Program
from equifuse.program.registry import PROGRAMS, derivative
from equifuse.runtime import checks, choice

Runner = Callable[[Sequence[Tensor]], Sequence[Tensor]]

_HALVES = (torch.float16, torch.bfloat16)
_requires_grad = attrgetter("requires_grad")
_will_execute, _is_batched = torch._C._will_engine_execute_node, torch._C._functorch.is_legacy_batchedtensor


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
        return _Fused.apply((key, backend, partial(_launch, key, backend)), *tensors)
    return _launch(key, backend, tensors)


def execute_on_cpu(key: str, tensors: Sequence[Tensor]) -> Sequence[Tensor] | None:
    """The same for tensors that nobody has checked, or ``None`` unless a CPU kernel takes them as they are."""
    if not choice.is_plain_cpu(tensors) or (kernel := _cpu_kernel(key, tensors[0].dtype)) is None:
        return None
    try:
        if torch.is_grad_enabled() and any(map(_requires_grad, tensors)):
            return _apply_untransformed((key, "cpu", kernel), *tensors)
        return kernel(tensors)
    except (ValueError, RuntimeError):  # Its own checks, or PyTorch's for a tensor that has no strides.
        return None


@cache
def _cpu_kernel(key: str, dtype: torch.dtype) -> Runner | None:
    return load("cpu").kernel_for(PROGRAMS[key], dtype) if dtype in (torch.float32, torch.float64) else None


def interpret(key: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The outputs of a program from ordinary operators, which PyTorch differentiates itself."""
    # Two cases need the derived program. Autocast would narrow the products of PyTorch's own backward pass, and
    # `make_fx` would record that pass with detached intermediates, so that forces in its graph could not be trained.
    recorded = is_in_torch_dispatch_mode() and not torch.compiler.is_compiling()
    if (recorded or checks.is_autocast(tensors[0])) and choice.obstacle(tensors) is None:
        return list(_Fused.apply((key, "torch", partial(_launch, key, "torch")), *tensors))
    return _launch(key, "torch", tensors)


def _launch(key: str, backend: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    run, dtype = load(backend).run, tensors[0].dtype
    if dtype in _HALVES and backend != "triton":
        return [y.to(dtype) for y in run(PROGRAMS[key], [x.float() if x.dtype is dtype else x for x in tensors])]
    return run(PROGRAMS[key], tensors)


def _verify_and_launch(key: str, backend: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    if backend != "cpu":  # Its kernels check every tensor themselves.
        checks.verify(PROGRAMS[key], tensors)
    return _launch(key, backend, tensors)


class _Fused(torch.autograd.Function):
    """Takes a program's key, its back end and a function that runs it; then the tensors."""

    @staticmethod
    def forward(ctx: Any, call: tuple[str, str, Runner], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple(call[2](tensors))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        key, backend, _ = ctx.call
        wanted = _awaited(PROGRAMS[key], ctx.next_functions)
        given = [_in_memory(g) for g in cotangents if g is not None]
        if not given or True not in wanted:
            return (None,) * (1 + len(wanted))
        key = derivative(key, tuple(wanted), tuple([g is not None for g in cotangents]))
        tensors = (*ctx.saved_tensors, *given)
        # Cotangents can be batched or dual even though the forward call saw plain tensors.
        if any(map(_is_batched, given)):
            backend = "torch"
        if backend != "cpu" or (results := execute_on_cpu(key, tensors)) is None:
            checks.verify(PROGRAMS[key], tensors)
            results = execute(key, "torch" if choice.obstacle(given) else backend, tensors)
        gradients = iter(results)
        return None, *[next(gradients) if flag else None for flag in wanted]


# Past the Python half of `apply`, which only serves `torch.func`.
_apply_untransformed = super(torch.autograd.Function, _Fused).apply


def _in_memory(g: Tensor) -> Tensor:
    """A cotangent may be sparse, or a kind of zero tensor that holds no memory."""
    if g._is_zerotensor():
        return g.new_zeros(g.shape)
    return g if g.layout is torch.strided else g.to_dense()


def _awaited(program: Program, edges: Sequence[tuple[Any, int]]) -> list[bool]:
    """The gradients that this backward pass may use. ``needs_input_grad`` holds for parameters even for forces.

    Asking about a leaf that ``autograd.grad`` returns raises, which takes 13 µs. So a lone edge is not asked about,
    and who wants one parameter is taken to want all.
    """
    nodes = [node for node, _ in edges]
    if nodes.count(None) == len(nodes) - 1:
        return [node is not None for node in nodes]
    wanted, all_shared = [], False
    for argument, node in zip(program.arguments, nodes, strict=True):
        try:
            wanted.append(node is not None and ((all_shared and argument.blocks is None) or _will_execute(node)))
        except RuntimeError:
            wanted.append(True)
            all_shared = all_shared or argument.blocks is None
    return wanted


def _run_differentiably(keys: torch.DispatchKeySet, key: str, backend: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    # A compiled graph ends here, with nothing left to record. Going on through the dispatcher would cost 10 µs.
    if backend == "cpu" and (results := execute_on_cpu(key, tensors)) is not None:
        return list(results)

    def below_autograd(tensors: Sequence[Tensor]) -> list[Tensor]:
        with torch._C._AutoDispatchBelowAutograd():
            return torch.ops.equifuse.run.default.redispatch(
                keys & torch._C._after_autograd_keyset, key, backend, list(tensors)
            )

    if torch.is_grad_enabled() and any(map(_requires_grad, tensors)):
        return list(_Fused.apply((key, backend, below_autograd), *tensors))
    return below_autograd(tensors)


def _run_fake(key: str, backend: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    shapes = PROGRAMS[key].shapes([x.shape for x in tensors])
    return [tensors[0].new_empty(shape) for shape in shapes[len(tensors) :]]


_LIBRARY = torch.library.Library("equifuse", "DEF")
_LIBRARY.define("run(str key, str backend, Tensor[] tensors) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag])
_LIBRARY.impl("run", _verify_and_launch, "CompositeExplicitAutograd")
_LIBRARY.impl("run", _run_differentiably, "Autograd", with_keyset=True)
torch.library.register_fake("equifuse::run", _run_fake, lib=_LIBRARY)
