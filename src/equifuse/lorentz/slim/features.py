"""Symbolic four-vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from equifuse.lorentz.algebra import METRIC
from equifuse.program import value as v
from equifuse.program.program import Argument
from equifuse.program.value import Value
from equifuse.tracing.features import Features, Layout
from equifuse.tracing.scalars import ScalarLayout, Scalars

Metric = Sequence[Value | float]  # Its diagonal.


@dataclass(frozen=True)
class VectorLayout(Layout):
    """``(..., 4, channels)`` four-vectors, or ``(..., channels, 4)``. With ``channels=None``, any number."""

    channels: int | None = None
    channels_last: bool = field(default=True, kw_only=True)

    @property
    def shape(self) -> tuple[int | None, ...]:
        return (4, self.channels) if self.channels_last else (self.channels, 4)

    @property
    def argument(self) -> Argument:
        assert self.channels is not None
        if self.channels_last:
            return Argument((4, self.channels), ((self.channels, 1),) * 4)
        return Argument((self.channels, 4), ((self.channels, 4),))

    def read(self, position: int) -> Vectors:
        return Vectors(v.stack(self.argument.read(position)), self.channels_last)

    def accept(self, features: Any) -> Vectors | None:
        fits = isinstance(features, Vectors) and self.channels in (None, len(features))
        return Vectors(features.value, self.channels_last) if fits else None

    def closed(self, shape: tuple[int, ...]) -> VectorLayout:
        return replace(self, channels=shape[self.channels_last]) if self.channels is None else self

    def __str__(self) -> str:
        return "vector channels" if self.channels is None else f"{self.channels} vector channels"


@dataclass(frozen=True, eq=False)
class Vectors(Features):
    value: Value  # Of shape (channels, 4).
    channels_last: bool = True  # In a tensor that holds them.

    @property
    def layout(self) -> VectorLayout:
        return VectorLayout(len(self), channels_last=self.channels_last)

    @property
    def values(self) -> tuple[Value, ...]:
        return tuple(v.components(self.value, [k]) for k in range(4)) if self.channels_last else (self.value,)

    def map_blocks(self, function: Callable[[Value], Value]) -> Vectors:
        return replace(self, value=function(self.value))

    def lowered(self, metric: Metric = METRIC) -> Vectors:
        """``g x``, whose plain dot product with a vector is their Minkowski product."""
        return Vectors(v.stack([v.components(self.value, [k]) * g for k, g in enumerate(metric)]))

    def dot(self, other: Vectors, metric: Metric = METRIC) -> Scalars:
        return Scalars(v.dot(self.lowered(metric).value, other.value))

    def __len__(self) -> int:
        return self.value.copies

    def __getitem__(self, key: slice) -> Vectors:
        return Vectors(v.take(self.value, range(len(self))[key]))

    def __add__(self, other: Vectors) -> Vectors:
        return Vectors(self.value + other.value)

    def __mul__(self, factor: Scalars) -> Vectors:
        return Vectors(self.value * factor.value)


Pair = tuple[Vectors, Scalars]
Channels = tuple[int, int]  # Of vectors and of scalars.


def pair_layouts(vectors: int | None = None, scalars: int | None = None, channels_last: bool = True) -> dict[str, Any]:
    """A layer's inputs. ``None`` takes any number of channels."""
    return {"vectors": VectorLayout(vectors, channels_last=channels_last), "scalars": ScalarLayout(scalars)}


def pair_like(channels: Channels) -> tuple[Layout, ...]:
    return tuple(pair_layouts(*channels).values())
