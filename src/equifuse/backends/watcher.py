"""What observes the operations of a call, which decides the operations that it may use."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

_PLAIN = frozenset((Tensor, nn.Parameter))


class Watcher(Enum):
    NOBODY = "Results may be written into tensors that exist already."
    AUTOGRAD = "An `autograd.Function` may hide such writes."
    TRANSFORM = "Only functional operations."
    TRACER = "Only functional operations, on what may be no real tensors."


def watcher_of(tensors: Sequence[Tensor]) -> Watcher:
    if (
        torch.compiler.is_dynamo_compiling()
        or is_in_torch_dispatch_mode()
        or torch.jit.is_tracing()
        or not _PLAIN.issuperset(map(type, tensors))
    ):
        return Watcher.TRACER
    if (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or any(map(torch._C._functorch.is_legacy_batchedtensor, tensors))
        or any(map(Tensor._is_zerotensor, tensors))  # Autograd's stand-in for zeros, whose products are immutable.
    ):
        return Watcher.TRANSFORM
    return Watcher.AUTOGRAD if torch.is_grad_enabled() and any(x.requires_grad for x in tensors) else Watcher.NOBODY
