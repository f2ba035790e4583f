"""What the layers share: each takes and returns the pair ``(multivectors, scalars)``."""

from __future__ import annotations

from typing import Any

from torch import nn

from equifuse.lorentz.features import Layout, Multivectors
from equifuse.tracing import features as tracing
from equifuse.tracing.rules import equation_of
from equifuse.tracing.scalars import ScalarLayout, Scalars
from equifuse.tracing.tracer import Like, trace

Pair = tuple[Multivectors, Scalars | None]


def pair_layouts(mv_channels: int | None = None, s_channels: int | None = None) -> dict[str, tracing.Layout]:
    """A layer's inputs. ``None`` takes any number of channels; scalars may be absent unless some are asked for."""
    return {"multivectors": Layout(mv_channels), "scalars": ScalarLayout(s_channels, optional=not s_channels)}


def trace_pair(child: nn.Module, x: Multivectors, s: Scalars | None, mv_channels: int, s_channels: int) -> Pair:
    """Apply a child, which is expected to give these channels if it has no equation that says otherwise."""
    return trace_like(child, pair_like(x, mv_channels, s_channels), x, s)


def trace_like(child: nn.Module, like: Like, *inputs: Any) -> Any:
    """Apply a child, which is expected to give the layouts ``like`` if it has no equation that says otherwise."""
    return trace(child, *inputs, like=None if equation_of(child) else like)


def pair_like(x: Multivectors, mv_channels: int, s_channels: int) -> Like:
    """The layouts of a result with these channels, in the group of ``x``."""
    return Layout(mv_channels, subgroup=x.subgroup), ScalarLayout(s_channels) if s_channels else None


def layouts_of(*features: tracing.Features | None) -> Like:
    return tuple(None if x is None else x.layout for x in features)
