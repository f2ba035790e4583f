"""What PyTorch is doing to a call: transforming, tracing or exporting it, or nothing.

The private parts of PyTorch that eager calls use are all looked up here. If a version lacks one, calls stay correct and
become slower.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.jit import is_tracing

F = TypeVar("F", bound=Callable[..., Any])

#: The private names that generated code cannot do without, and that this version of PyTorch lacks.
MISSING: list[str] = []

PLAIN = frozenset((Tensor, nn.Parameter))
_STAND_INS = ("FakeTensor", "FunctionalTensor")


def _private(name: str, otherwise: Any) -> Any:
    """The object of this name in PyTorch, or a substitute if this version lacks it."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return otherwise


def _needed(name: str) -> Any:
    """The object of this name in PyTorch. If it is missing, every call runs as ordinary operators."""
    if (found := _private(name, None)) is None:
        MISSING.append(name)
    return (lambda *_: True) if found is None else found


def _empty_on_cpu(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


_has_transforms = _needed("torch._C:_are_functorch_transforms_active")
_transforms = _needed("torch._C._functorch:get_interpreter_stack")
_has_dispatch_mode = _needed("torch.utils._python_dispatch:is_in_torch_dispatch_mode")
_below_autograd = _needed("torch._C:_AutoDispatchBelowAutograd")
_keys_below_autograd = _needed("torch._C:_after_autograd_keyset")
_saved_tensor_hooks = _private("torch._C._autograd:_top_saved_tensors_default_hooks", lambda _: True)
_no_transforms = _private("torch._C:_DisableFuncTorch", nullcontext)
_no_modes = _private("torch.utils._python_dispatch:_disable_current_modes", nullcontext)
_function_modes = _private("torch._C:_EnableTorchFunction", nullcontext)
_add_batch_axis = _needed("torch:_add_batch_dim")
_remove_batch_axis = _needed("torch:_remove_batch_dim")
_is_jit_tracing = _private("torch._C:_is_tracing", is_tracing)  # The same, in a third of the time.
_DUALS = vars(forward_ad)
_compiler = _private("torch._C._dynamo:eval_frame", None)

#: Whether a tensor has the hidden axis of ``is_grads_batched=True``, which is not that of ``torch.vmap``.
has_hidden_axis = _needed("torch._C._functorch:is_legacy_batchedtensor")
#: Whether a tensor belongs to a ``torch.func`` transform.
is_wrapped = _needed("torch._C._functorch:is_functorch_wrapped_tensor")
#: Whether a tensor is autograd's stand-in for zeros, which holds no memory.
is_symbolic_zero = _private("torch:Tensor._is_zerotensor", lambda _: False)
#: Whether the running backward pass needs this node of the graph. Raises for a leaf that ``autograd.grad`` returns.
will_execute = _private("torch._C:_will_engine_execute_node", lambda _: True)
#: An uninitialised CPU tensor of this shape, strides and dtype, in a third of the time that the dispatcher takes.
empty_on_cpu = _private("torch._C._dynamo.guards:_empty_strided_cpu", _empty_on_cpu)
#: Tells a tracer a fact about a number that it cannot see.
promise = _private("torch:_check", lambda _: None)
#: Has a recorded graph raise this message when it runs, unless the tensor is true.
assert_when_run = _private("torch:_assert_async", lambda *_: None)


def constant_when_compiled(function: F) -> F:
    """``torch.compiler.assume_constant_result``, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_a_frame(function: F) -> F:
    """Keep ``torch.compile`` from compiling a function, and all under it down to LLVM, after a graph break.

    Unlike ``torch.compiler.disable``, this lets compiled callers trace through it, and costs eager ones nothing.
    """
    if hasattr(_compiler, "_FrameExecStrategy"):
        skip = _compiler._FrameAction.SKIP
        _compiler.set_code_exec_strategy(function.__code__, _compiler._FrameExecStrategy(skip, skip))
    return function


def is_quiet() -> bool:
    """Whether nothing transforms or records the operations on plain tensors. Not for code that Dynamo traces."""
    return not (_has_transforms() or _DUALS.get("_current_level", 0) >= 0 or _has_dispatch_mode() or _is_jit_tracing())


def is_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether these tensors hold their own values, and only autograd may see what is done to them."""
    return not is_dynamo_compiling() and is_quiet() and PLAIN.issuperset(map(type, tensors))


def is_transformed() -> bool:
    """Whether a ``torch.func`` transform or forward-mode differentiation is active."""
    return _has_transforms() or getattr(forward_ad, "_current_level", 0) >= 0


def is_functionalized() -> bool:
    """Whether ``torch.func.functionalize`` is active, under which no ``autograd.Function`` runs."""
    return _has_transforms() and any(transform.key().name == "Functionalize" for transform in _transforms())


def is_traced(tensors: Sequence[Tensor]) -> bool:
    """Whether something sees each operator, so that the tensors may hold no values."""
    return is_dynamo_compiling() or _has_dispatch_mode() or is_tracing() or not PLAIN.issuperset(map(type, tensors))


def is_recorded() -> bool:
    """Whether a dispatch mode such as ``make_fx`` sees each operator, other than for the compiler."""
    return _has_dispatch_mode() and not torch.compiler.is_compiling()


@constant_when_compiled  # Inside a trace, torch 2.10 answers yes under `torch.compile` too.
def is_exporting() -> bool:
    return torch.compiler.is_exporting()


@constant_when_compiled  # The compiler of torch 2.10 cannot trace the question.
def _has_autocast(device: str) -> bool:
    return torch.amp.is_autocast_available(device)


def is_autocast(device: str) -> bool:
    return _has_autocast(device) and torch.is_autocast_enabled(device)


def hooks_saved_tensors() -> bool:
    """Whether hooks take over saved tensors, as a checkpoint's do. Autograd then misses a later write to one."""
    return _saved_tensor_hooks(False) is not None


def obstacle(tensors: Sequence[Tensor]) -> str | None:
    """Why only standard operators can serve a call on these tensors, if so."""
    if MISSING:
        return f"this version of PyTorch lacks {MISSING[0]}"
    if is_exporting():
        return "an export must hold standard operators only"
    if not is_dynamo_compiling() and is_tracing():
        return "a TorchScript trace must hold standard operators only"
    for kind in map(type, tensors):
        if kind is not Tensor and kind is not nn.Parameter and kind.__name__ not in _STAND_INS:
            return f"a tensor is a {kind.__name__}"
    if is_transformed() and is_traced(tensors):
        return "a transform is being traced"
    if is_functionalized():
        return "torch.func.functionalize is active"
    return None


@contextmanager
def unwatched() -> Iterator[None]:
    """Work on plain tensors that no transform or tracer should see."""
    with _no_modes(), _no_transforms():
        yield


@contextmanager
def function_modes_on() -> Iterator[None]:
    """Lets a ``TorchFunctionMode`` work inside Dynamo's guards, which turn those off."""
    with _function_modes():
        yield


def below_autograd(operator: Any, keys: torch.DispatchKeySet, *arguments: Any) -> Any:
    """Go on with the call of an operator whose derivative has been recorded."""
    with _below_autograd():
        return operator.redispatch(keys & _keys_below_autograd, *arguments)


def with_hidden_axis(x: Tensor) -> Tensor:
    """The tensor with its first axis hidden."""
    return _add_batch_axis(x, 0, 1)


def without_hidden_axis(x: Tensor) -> Tensor:
    """The tensor with its hidden axis first. If it has several, the others stay hidden."""
    return _remove_batch_axis(x, 1, 1, 0)
