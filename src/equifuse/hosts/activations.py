"""The activation functions that host modules hold."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import nn

from equifuse.hosts.fused import is_wrapped
from equifuse.program.activations import Activation
from equifuse.runtime.activations import identify


def known(given: Any) -> Activation:
    """The program of one of PyTorch's own activations. Anything else may compute anything, so it raises."""
    options = given.keywords if isinstance(given, partial) else getattr(given, "__dict__", {})
    name = getattr(given, "__name__", type(given).__name__)
    if options.get("inplace") or (isinstance(given, nn.Module) and is_wrapped(given)):
        raise ValueError(f"its activation {name} is hooked or works in place")
    if (activation := identify(given)) is None:
        raise ValueError(f"its activation {name} is unknown")
    return activation
