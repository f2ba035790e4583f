"""Runs a model's example on its hosts' own code, and sees what it does there."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from equifuse import modes
from equifuse.hosts.adapter import converted
from equifuse.hosts.classes import host_type


@dataclass
class Seen:
    """The modules with an adapter that were called, and the dtypes that autocast had meanwhile."""

    modules: set[nn.Module] = field(default_factory=set)
    dtypes: set[torch.dtype] = field(default_factory=set)


@contextmanager
def watching(model: nn.Module) -> Iterator[Seen]:
    """Meanwhile, the calls of the modules that have an adapter are noted."""
    seen = Seen()

    def note(module: nn.Module, _: Any) -> None:
        seen.modules.add(module)
        seen.dtypes.update(torch.get_autocast_dtype(device) for device in ("cpu", "cuda") if modes.is_autocast(device))

    with ExitStack() as hooks:
        for module in model.modules():
            if converted(host_type(module)):
                hooks.enter_context(module.register_forward_pre_hook(note))
        yield seen


@contextmanager
def with_added_keywords(model: nn.Module) -> Iterator[None]:
    """Meanwhile, the host's code takes the keywords that its adapters add, such as an attention's ``offsets``."""
    with ExitStack() as hooks:
        for module in model.modules():
            kind = converted(host_type(module))
            if translate := kind and kind.host_keywords():
                hooks.enter_context(module.register_forward_pre_hook(translate, with_kwargs=True))
        yield
