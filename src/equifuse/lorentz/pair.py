"""What the layers share: each takes and returns the pair ``(multivectors, scalars)``."""

from __future__ import annotations

from typing import Any

from torch import nn

from equifuse.lorentz.features import Layout, Multivectors
from equifuse.tracing.features import ScalarLayout, Scalars
from equifuse.tracing.rules import equation_of
from equifuse.tracing.tracer import trace

Pair = tuple[Multivectors, Scalars | None]


def pair_layouts(mv_channels: int | None = None, s_channels: int | None = None) -> dict[str, Any]:
    """A layer's inputs. ``None`` takes any number of channels; scalars may be absent unless some are asked for."""
    return {"multivectors": Layout(mv_channels), "scalars": ScalarLayout(s_channels, optional=not s_channels)}


def trace_pair(child: nn.Module, x: Multivectors, s: Scalars | None, mv_channels: int, s_channels: int) -> Pair:
    """Apply a child, which is expected to give these channels if it has no equation that says otherwise."""
    like = Layout(mv_channels, subgroup=x.subgroup), ScalarLayout(s_channels) if s_channels else None
    return trace(child, x, s, like=None if equation_of(child) else like)
