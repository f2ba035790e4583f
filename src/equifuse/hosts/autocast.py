"""Under autocast a converted module computes in float32, and gives the dtypes that its host's code would."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from equifuse.hosts.check import apart, twin_of
from equifuse.hosts.classes import host_type, retype
from equifuse.tracing.state import as_tuple
from equifuse.tracing.tape import Expected, Tape

Dtypes = tuple[torch.dtype | None, ...]  # With ``None`` for what is no tensor.


def widened(inputs: Sequence[Any]) -> list[Any]:
    return [x.float() if isinstance(x, Tensor) and x.dtype in (torch.float16, torch.bfloat16) else x for x in inputs]


def narrowed(result: Any, dtypes: Dtypes) -> Any:
    results = [y if y is None else y.to(dtype) for y, dtype in zip(as_tuple(result), dtypes, strict=True)]
    return tuple(results) if isinstance(result, tuple) else results[0]


def host_dtypes(module: Any, tape: Tape, given: Dtypes, device: torch.device, narrow: torch.dtype) -> Dtypes:
    """The dtypes of the host's results under autocast to ``narrow``, or none if the host refuses the ``given`` ones.

    Each host has rules of its own, so a copy of the module runs the host's code on two rows of zeros.
    """
    has_attention = any(expected and expected.is_opaque for expected in tape.inputs)
    rows = (1, 2) if has_attention else (2,)

    def zeros(expected: Expected, dtype: torch.dtype | None) -> Tensor:
        shape = (*rows, *expected.shape) if expected.per_row else expected.shape
        return torch.zeros(shape, dtype=dtype, device=device)

    def probe() -> Dtypes:
        twins: dict[int, Any] = {}
        twin = twin_of(module, twins, lambda x: x)
        for part in twins.values():
            retype(part, host_type(part))
            part.training = False  # A dropout would draw from the user's generator.
        inputs = [
            expected and zeros(expected, dtype)
            for expected, dtype in zip(tape.inputs, given, strict=True)
            if not (expected and expected.is_opaque)
        ]
        try:
            with torch.no_grad(), torch.autocast(device.type, narrow):
                return tuple(getattr(y, "dtype", None) for y in as_tuple(twin(*inputs)))
        except RuntimeError:  # Some of e3nn's products cannot run under the CPU's autocast. Ours then give float32.
            return ()

    return apart(probe)
