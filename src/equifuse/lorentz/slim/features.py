"""Symbolic four-vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from equifuse.lorentz.algebra import METRIC
from equifuse.lorentz.features import Multivectors
from equifuse.program import functions
from equifuse.program import value as v
from equifuse.program.program import Argument
from equifuse.program.value import Value
from equifuse.program.view import View
from equifuse.tracing.features import Features, Indices, Layout, SymmetryError, refuse_array
from equifuse.tracing.options import check_count, check_flag
from equifuse.tracing.scalars import ScalarLayout, Scalars

Metric = Sequence[Value | float]  # Its diagonal.


@dataclass(frozen=True)
class VectorLayout(Layout):
    """``(..., channels, 4)`` four-vectors, each as ``(E, px, py, pz)``. With ``channels=None``, any number.

    With ``channels_last=True`` they are ``(..., 4, channels)``, as inside L-GATr-slim.
    """

    channels: int | None = None
    channels_last: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        check_flag("channels_last", self.channels_last)
        if self.channels is not None:
            object.__setattr__(self, "channels", check_count("channels", self.channels, least=0))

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

    def accept(self, features: object) -> Vectors | None:
        """Multivectors count too if they hold nothing but grade 1, as those of ``x.grade(1)`` do."""
        if isinstance(features, Multivectors) and all(x.is_zero for k, x in enumerate(features.grades) if k != 1):
            features = Vectors(features.grades[1])
        if not isinstance(features, Vectors) or self.channels not in (None, len(features)):
            return None
        return Vectors(features.value, self.channels_last)

    def closed(self, shape: tuple[int, ...]) -> VectorLayout:
        if self.channels is not None:
            return self
        return replace(self, channels=shape[1] if self.channels_last else shape[0])

    def __str__(self) -> str:
        return "vector channels" if self.channels is None else f"{self.channels} vector channels"


@dataclass(frozen=True, eq=False)
class Vectors(Features):
    """The four-vectors of one particle or jet, as a block's ``trace`` gets them.

    ``x * s`` and ``x / s`` scale whole channels by a number, by scalars or by a parameter.
    """

    value: Value  # Of shape (channels, 4).
    channels_last: bool = False  # In a tensor that holds them.

    @classmethod
    def concat(cls, parts: Sequence[Vectors]) -> Vectors:
        """The channels of one or more four-vectors, one after another."""
        return replace(parts[0], value=v.concat([x.value for x in parts]))

    @property
    def layout(self) -> VectorLayout:
        return VectorLayout(len(self), channels_last=self.channels_last)

    @property
    def values(self) -> tuple[Value, ...]:
        return tuple(v.components(self.value, [k]) for k in range(4)) if self.channels_last else (self.value,)

    def map_blocks(self, function: Callable[[Value], Value]) -> Vectors:
        return replace(self, value=function(self.value))

    def lowered(self, metric: Metric = METRIC) -> Vectors:
        """``g x``, whose plain dot product with a vector is their Minkowski product. It is no four-vector itself."""
        return replace(self, value=v.stack([v.components(self.value, [k]) * g for k, g in enumerate(metric)]))

    def dot(self, other: Vectors, metric: Metric = METRIC) -> Scalars:
        """Each channel's Minkowski product. A single channel broadcasts."""
        return Scalars(v.dot(self.lowered(metric).value, other.value))

    def square(self) -> Scalars:
        """Each channel's Minkowski square: for a four-momentum, its mass squared."""
        return self.dot(self)

    def mix(self, weight: View) -> Vectors:
        """``y_j = Σ_i W[j,i] x_i``, for a parameter of shape ``(out, in)``."""
        refuse_array(weight)
        return replace(self, value=v.mix(weight.T, self.value))

    def __len__(self) -> int:
        return self.value.copies

    def __getitem__(self, key: int | slice) -> Vectors:
        if isinstance(key, Indices):
            raise TypeError("Inside trace, x[index] is written index.gather(x).")
        if not isinstance(key, int | slice):
            raise SymmetryError(
                f"Four-vectors are indexed by channel only, since boosts mix their components, but got {key!r}. To "
                "break the symmetry on purpose, use lorentz.lab.components(x)."
            )
        chosen = range(len(self))[key]
        return replace(self, value=v.take(self.value, [chosen] if isinstance(chosen, int) else chosen))

    def __add__(self, other: Vectors) -> Vectors:
        if isinstance(other, int | float) and other == 0:  # As `sum` starts.
            return self
        refuse_array(other)
        if not isinstance(other, Vectors) or len(other) != len(self):
            got = other.layout if isinstance(other, Features) else type(other).__name__
            raise SymmetryError(
                f"Only {self.layout} add to {self.layout}, but got {got}. For a constant, see lorentz.lab."
            )
        return replace(self, value=self.value + other.value)

    def __sub__(self, other: Vectors) -> Vectors:
        return self + (-other if isinstance(other, Vectors) else other)

    def __neg__(self) -> Vectors:
        return self * -1.0

    def __mul__(self, factor: Scalars | View | float) -> Vectors:
        return replace(self, value=self.value * self._per_channel(factor))

    def __truediv__(self, divisor: Scalars | View | float) -> Vectors:
        x = self._per_channel(divisor)
        return replace(self, value=self.value * (functions.reciprocal(x) if isinstance(x, Value) else 1 / x))

    __radd__ = __add__
    __rmul__ = __mul__

    def _per_channel(self, x: Scalars | View | float) -> Value | float:
        refuse_array(x)
        if isinstance(x, int | float):
            return x
        if isinstance(x, Scalars | View):
            factor = Scalars.of(x)
            if len(factor) in (1, len(self)) or len(self) == 1:
                return factor.value
        if isinstance(x, Vectors):
            raise SymmetryError("Four-vectors are scaled by invariants only. Their Minkowski product is p.dot(q).")
        got = x.layout if isinstance(x, Features) else x
        raise SymmetryError(f"A factor is one invariant for each of the {self.layout}, or one for all, but got {got}.")


Pair = tuple[Vectors, Scalars]
Channels = tuple[int, int]  # Of vectors and of scalars.


def pair_layouts(
    vectors: int | None = None, scalars: int | None = None, channels_last: bool = True
) -> dict[str, Layout]:
    """A layer's inputs. ``None`` takes any number of channels."""
    return {"vectors": VectorLayout(vectors, channels_last=channels_last), "scalars": ScalarLayout(scalars)}


def pair_like(channels: Channels) -> tuple[Layout, ...]:
    return tuple(pair_layouts(*channels).values())
