"""Runs a program on bound tensors, differentiably to any order and under any transform.

An ``autograd.Function`` runs derived programs for both modes of differentiation. Eager calls enter it directly, and
recorded ones through the registered operator that ``torch.compile`` and ``make_fx`` need.
"""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from equifuse import modes
from equifuse.program import registry
from equifuse.program.program import Program
from equifuse.program.registry import Flags, Key
from equifuse.runtime import choice
from equifuse.runtime.batching import run_batch
from equifuse.runtime.binding import Binding, bind, check_and_run, recall

#: The most that one program keeps for its backward pass. A larger call computes those values again.
KEPT_BYTES = int(os.environ.get("EQUIFUSE_KEEP_MB", "64")) << 20

_requires_grad = attrgetter("requires_grad")


def execute(binding: Binding, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The outputs of a program, on the tensors that were bound."""
    if binding.is_direct:
        if not torch.is_grad_enabled():
            return binding.kernel(tensors)
        wanted = tuple(map(_requires_grad, tensors))
        if True not in wanted:
            return binding.kernel(tensors)
        if wanted not in binding.keepers:
            binding.keepers[wanted] = _keeper(binding, tensors, wanted)
        if keeper := binding.keepers[wanted]:
            return _apply_keeping(keeper, *tensors)[:-1]  # Its last output is only for the backward pass.
        return _apply_directly(binding, *tensors)
    if not choice.generates_code(binding.backend):
        return _as_operators(binding, tensors)
    if modes.is_traced(tensors):
        return torch.ops.equifuse.run(registry.pin(binding.key), binding.backend, list(tensors))
    return _Transformable.apply(binding, *tensors)


def run(backend: str, key: Key, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Bind and execute, on the back end where a computation began if that is possible."""
    return execute(_bound(key, backend, tensors), tensors)


def run_named(name: str, backend: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """What Dynamo puts in its graph. The next stage of the compiler records the operators that this runs."""
    return list(run(backend, registry.find(name), tensors))


def _bound(key: Key, backend: str, tensors: Sequence[Tensor]) -> Binding:
    """The binding of tensors that have no names, on this back end if it can run them."""
    return recall(key, tensors, backend) or bind(key, tensors, backend)


def _keeper(binding: Binding, tensors: Sequence[Tensor], wanted: Flags) -> Binding | None:
    """The program that also keeps values for its backward pass, if that saves time and takes little memory.

    The costs are a CPU's. Halves would round what is kept, where a kernel computes it again in float32.
    """
    program, first = binding.key.program, tensors[0]
    if binding.backend != "cpu" or first.itemsize < 4 or (key := registry.keeper(binding.key, wanted)) is None:
        return None
    rows = math.prod(program.leading(tensors[program.first_row_argument].shape))
    if rows * key.program.results[-1].size * first.itemsize > KEPT_BYTES:
        return None
    return _bound(key, binding.backend, tensors)


def _as_operators(binding: Binding, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Run a back end of ordinary operators. Autograd differentiates those, unless derived programs do better."""
    backend: Any = choice.load(binding.backend)
    needs_derived_programs = (
        modes.is_autocast(tensors[0].device.type)  # It would narrow the products of PyTorch's backward pass.
        or modes.is_recorded()  # `make_fx` would detach that pass's intermediates, so forces could not be trained.
        or backend.is_large(binding.key.program, tensors)  # Autograd would keep gigabytes of intermediates.
    )
    if needs_derived_programs and modes.obstacle(tensors) is None:
        return _Transformable.apply(binding, *tensors)
    return binding.kernel(tensors)


class _Fused(torch.autograd.Function):
    """Runs a program, and differentiates it by derived programs. It takes a binding, and then its tensors."""

    @staticmethod
    def forward(ctx: Any, binding: Binding, *tensors: Tensor) -> tuple[Tensor, ...]:
        _save(ctx, binding, tensors)
        return tuple(binding.kernel(tensors))

    @staticmethod
    @modes.never_a_frame
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        key = ctx.binding.key
        wanted = _awaited(key.program, ctx.next_functions)
        gradients: list[Tensor | None] = [None] * len(wanted)
        if derivative := registry.backward(key, wanted, tuple([g is not None for g in cotangents])):
            for i, gradient in enumerate(_differentiate(ctx.binding, derivative, ctx.saved_tensors, cotangents)):
                gradients[derivative.results[i]] = gradient
        return None, *gradients


class _Keeping(_Fused):
    """The same for a keeper. Its last output is saved as ``exp`` saves its result, so every order can be derived."""

    @staticmethod
    def forward(ctx: Any, binding: Binding, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = tuple(binding.kernel(tensors))
        _save(ctx, binding, tensors, outputs[-1])
        return outputs


class _Transformable(_Fused):
    """The same in the form that transforms need, which takes longer to call."""

    @staticmethod
    def forward(binding: Binding, *tensors: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return tuple(binding.kernel(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _save(ctx, inputs[0], inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        derivative = registry.forward(ctx.binding.key, tuple([t is not None for t in tangents]))
        return tuple(_differentiate(ctx.binding, derivative, ctx.saved_tensors, tangents))

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], binding: Binding, *tensors: Tensor) -> tuple[Any, int]:
        moved = [x if axis is None else x.movedim(axis, 0) for x, axis in zip(tensors, axes[1:], strict=True)]
        batched = [axis is not None for axis in axes[1:]]
        return tuple(run_batch(run, binding.backend, binding.key, moved, batched)), 0


# Past the Python half of `apply`, which only serves `torch.func`.
_apply_directly = super(torch.autograd.Function, _Fused).apply
_apply_keeping = super(torch.autograd.Function, _Keeping).apply


def _save(ctx: Any, binding: Binding, tensors: Sequence[Any], *kept: Tensor) -> None:
    """Save for the backward pass those tensors that it reads."""
    ctx.binding = binding
    is_saved = registry.saved(binding.key, ctx.needs_input_grad[1:])
    if False in is_saved:
        tensors = [x if is_saved[i] else None for i, x in enumerate(tensors)]
    ctx.save_for_backward(*tensors, *kept)
    ctx.set_materialize_grads(False)


def _differentiate(
    origin: Binding, derivative: registry.Derivative, arguments: Sequence[Any], seeds: Sequence[Tensor | None]
) -> Sequence[Tensor]:
    """Run a derived program. Its seeds can be batched or dual even though the call's own tensors were plain."""
    given = [_in_memory(seed) for seed in seeds if seed is not None]
    key, offered = derivative.key, [*arguments, *given]
    tensors = [offered[position] for position in derivative.taken]
    if any(map(modes.has_hidden_axis, given)):
        return _run_hidden_batch(key, origin.backend, tensors)
    binding = _bound(key, origin.backend, tensors)
    if binding.is_direct and not origin.is_direct:  # This unwraps what a transform saved before it ended.
        return _Transformable.apply(binding, *tensors)
    return execute(binding, tensors)


def _run_hidden_batch(key: Key, backend: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Run a program on tensors that have the hidden axis of ``is_grads_batched=True``.

    A kernel can be shown that axis if it is the only one, and if showing it drops no tangent.
    """
    if choice.generates_code(backend) and not modes.obstacle(tensors) and not any(map(_is_transformed, tensors)):
        batched = list(map(modes.has_hidden_axis, tensors))
        shown = [modes.without_hidden_axis(x) if flag else x for x, flag in zip(tensors, batched, strict=True)]
        if not any(map(modes.has_hidden_axis, shown)):
            outputs = run_batch(run, backend, key, shown, batched)
            return list(map(modes.with_hidden_axis, outputs))
    return check_and_run(key, choice.FALLBACK, tensors)


def _is_transformed(x: Tensor) -> bool:
    return modes.is_wrapped(x) or (not modes.has_hidden_axis(x) and unpack_dual(x).tangent is not None)


def _in_memory(seed: Tensor) -> Tensor:
    """A cotangent as a dense tensor. It may come sparse, or as a kind of zero tensor that holds no memory."""
    if modes.is_symbolic_zero(seed):
        return seed.new_zeros(seed.shape)
    return seed if seed.layout is torch.strided else seed.to_dense()


def _awaited(program: Program, edges: Sequence[tuple[Any, int]]) -> tuple[bool, ...]:
    """The gradients that this backward pass may use. ``needs_input_grad`` holds for parameters even for forces.

    Asking about a leaf that ``autograd.grad`` returns raises, which takes 13 µs. So a lone edge is not asked about,
    and who wants one parameter is taken to want all.
    """
    nodes = [node for node, _ in edges]
    if nodes.count(None) == len(nodes) - 1:
        return tuple([node is not None for node in nodes])
    wanted, all_shared = [], False
    for argument, node in zip(program.arguments, nodes, strict=True):
        is_shared = argument.blocks is None
        try:
            wanted.append(node is not None and ((all_shared and is_shared) or modes.will_execute(node)))
        except RuntimeError:
            wanted.append(True)
            all_shared = all_shared or is_shared
    return tuple(wanted)


def _operator(name: str, backend: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """``equifuse::run`` below autograd."""
    return list(_bound(registry.find(name), backend, tensors).kernel(tensors))


def _differentiable_operator(
    keys: torch.DispatchKeySet, name: str, backend: str, tensors: Sequence[Tensor]
) -> list[Tensor]:
    """``equifuse::run`` as autograd sees it."""
    binding = _bound(registry.find(name), backend, tensors)
    if binding.is_direct:  # A compiled graph ends here. Going on through the dispatcher would cost 10 µs.
        return list(execute(binding, tensors))

    def onward(tensors: Sequence[Tensor]) -> list[Tensor]:
        return modes.below_autograd(torch.ops.equifuse.run.default, keys, name, backend, list(tensors))

    if torch.is_grad_enabled() and any(map(_requires_grad, tensors)):
        return list(_Transformable.apply(Binding(binding.key, backend, binding.reason, onward, False), *tensors))
    return onward(tensors)


def _fake_operator(name: str, backend: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """``equifuse::run`` for tensors that have shapes but no values."""
    shapes = registry.find(name).program.shapes([x.shape for x in tensors])
    return [tensors[0].new_empty(shape) for shape in shapes[len(tensors) :]]


_LIBRARY = torch.library.Library("equifuse", "DEF")
_LIBRARY.define("run(str key, str backend, Tensor[] tensors) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag])
_LIBRARY.impl("run", _operator, "CompositeExplicitAutograd")
_LIBRARY.impl("run", _differentiable_operator, "Autograd", with_keyset=True)
torch.library.register_fake("equifuse::run", _fake_operator, lib=_LIBRARY)
