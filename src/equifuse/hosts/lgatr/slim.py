"""The layers of lgatr's slim network, which works on four-vectors and scalars alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from equifuse.hosts.adapter import Adapter, adapts, known, plain
from equifuse.hosts.calls import run
from equifuse.hosts.lgatr.attention import HeadLayout, Heads, block_equations, run_around_attention, split_heads
from equifuse.program import value as v
from equifuse.program.functions import absolute, rsqrt
from equifuse.program.program import Argument
from equifuse.program.value import Value
from equifuse.tracing.features import Features, Layout, ScalarLayout, Scalars
from equifuse.tracing.rules import Equation
from equifuse.tracing.tracer import dropout_mask, parameter, trace


@dataclass(frozen=True)
class VectorLayout(Layout):
    """``(..., 4, channels)`` four-vectors. With ``channels=None`` the input decides how many."""

    channels: int | None = None

    @property
    def shape(self) -> tuple[int, int | None]:
        return 4, self.channels

    @property
    def argument(self) -> Argument:
        assert self.channels is not None
        return Argument((4, self.channels), ((self.channels, 1),) * 4)

    def read(self, position: int) -> Vectors:
        return Vectors(v.stack(self.argument.read(position)))

    def accept(self, features: Any) -> Vectors | None:
        return features if isinstance(features, Vectors) and self.channels in (None, len(features)) else None

    def closed(self, shape: tuple[int, ...]) -> VectorLayout:
        return replace(self, channels=shape[1]) if self.channels is None else self

    def __str__(self) -> str:
        return "vector channels" if self.channels is None else f"{self.channels} vector channels"


@dataclass(frozen=True)
class Vectors(Features):
    value: Value  # Of shape (channels, 4).

    @property
    def layout(self) -> VectorLayout:
        return VectorLayout(len(self))

    @property
    def values(self) -> tuple[Value, ...]:
        return tuple(v.components(self.value, [k]) for k in range(4))

    def __len__(self) -> int:
        return self.value.copies

    def __getitem__(self, key: slice) -> Vectors:
        return Vectors(v.take(self.value, range(len(self))[key]))

    def __add__(self, other: Vectors) -> Vectors:
        return Vectors(self.value + other.value)


Pair = tuple[Vectors, Scalars]


def _layouts(vectors: int | None = None, scalars: int | None = None) -> dict[str, Layout]:
    return {"vectors": VectorLayout(vectors), "scalars": ScalarLayout(scalars)}


def _child(module: Any, x: Vectors, s: Scalars, vectors: int, scalars: int) -> Pair:
    """Apply a child, which must give these channels."""
    y, t = trace(module, x, s, like=(VectorLayout(vectors), ScalarLayout(scalars)))
    if (len(y), len(t)) != (vectors, scalars):
        raise ValueError(f"its {type(module).__name__} gives {y.layout} and {t.layout}, not {vectors} and {scalars}")
    return y, t


def _lowered(module: Any, x: Value) -> Value:
    """``g x``, with the diagonal metric ``g`` that the module holds."""
    metric = parameter(module, "metric", (4,))
    return x * v.stack([v.shared(metric[k : k + 1]) for k in range(4)])


class _Pair(Adapter):
    ranks = (2, 1)

    def forward(self, vectors: Tensor, scalars: Tensor) -> tuple[Tensor, Tensor]:
        return run(self, super().forward, vectors, scalars)


@adapts("lgatr.layers.SlimLinear")
class SlimLinear(_Pair):
    """``y = W x`` and ``s' = linear_s(s)``."""

    def equations(self) -> list[Equation]:
        def equation(x: Vectors, s: Scalars) -> Pair:
            y = Vectors(v.mix(parameter(self, "weight_v", (self._out_v_channels, len(x))).T, x.value))
            return y, Scalars(v.zeros(self._out_s_channels, 1)) if self.linear_s is None else trace(self.linear_s, s)

        return [Equation(equation, _layouts(self._in_v_channels, self._in_s_channels))]


@adapts("lgatr.layers.SlimRMSNorm")
class SlimRMSNorm(_Pair):
    """``(y, s') = (w x, w' s) / √(q + ε)``, where ``q`` is the mean over all channels of ``|x·x|`` and ``s²``."""

    def equations(self) -> list[Equation]:
        def equation(x: Vectors, s: Scalars) -> Pair:
            total = Scalars(absolute(v.dot(_lowered(self, x.value), x.value))).sum() + (s * s).sum()
            factor = rsqrt(total.value * (1 / max(len(x) + len(s), 1)) + self.epsilon)
            if not self.elementwise_affine:
                return Vectors(x.value * factor), s * Scalars(factor)
            y = x.value * (factor * v.shared(parameter(self, "weight_v", (len(x),))))
            return Vectors(y), s * Scalars(factor) * parameter(self, "weight_s", (len(s),))

        return [Equation(equation, _layouts())]


@adapts("lgatr.layers.SlimGLU")
class SlimGLU(_Pair):
    """``y = φ(b·c / 2) a`` and ``s' = ψ(u) t``, where ``(a, b, c)`` and ``(t, u)`` split ``linear(x, s)``."""

    def equations(self) -> list[Equation]:
        linear, phi, psi = (
            plain(self, "linear", "lgatr.layers.SlimLinear"),
            known(self.nonlinearity_v),
            known(self.nonlinearity),
        )

        def equation(x: Vectors, s: Scalars) -> Pair:
            x, s = trace(linear, x, s)
            (a, b, c), (t, u) = v.split(x.value, [len(x) // 3] * 3), s.split([len(s) // 2] * 2)
            return Vectors(a * phi(v.dot(_lowered(self, b), c) * 0.5)), t * u.apply(psi)

        return [Equation(equation, _layouts(linear._in_v_channels, linear._in_s_channels))]


@adapts("lgatr.layers.SlimDropout")
class SlimDropout(_Pair):
    """Drops whole vectors, and single scalars."""

    draws = True

    def equations(self) -> list[Equation]:
        def equation(x: Vectors, s: Scalars) -> Pair:
            if not (self.training and (p := self._dropout_prob)):
                return x, s
            return Vectors(x.value * dropout_mask(p, len(x)).value), s * dropout_mask(p, len(s))

        return [Equation(equation, _layouts())]


@adapts("lgatr.layers.SlimMLP")
class SlimMLP(_Pair):
    def equations(self) -> list[Equation]:
        first = plain(self, "layers.0.linear", "lgatr.layers.SlimLinear")

        def equation(x: Vectors, s: Scalars) -> Pair:
            for layer in self.layers:
                x, s = trace(layer, x, s)
            return x, s

        return [Equation(equation, _layouts(first._in_v_channels, first._in_s_channels))]


def _attention_equations(attention: Any) -> list[Equation]:
    """The halves of a ``SlimSelfAttention``: up to the queries, keys and values, and on from the attended values."""
    linear_in, linear_out = (plain(attention, name, "lgatr.layers.SlimLinear") for name in ("linear_in", "linear_out"))
    heads, hidden_v, hidden_s = attention.num_heads, attention.hidden_v_channels, attention.hidden_s_channels

    def before(x: Vectors, s: Scalars) -> tuple[Heads, ...]:
        parts = split_heads(*_child(linear_in, x, s, 3 * heads * hidden_v, 3 * heads * hidden_s), 3, heads)
        q, k, values = ([trace(attention.norm, *head) for head in part] for part in parts)
        return _packed([(Vectors(_lowered(attention, y.value)), t) for y, t in q]), _packed(k), _packed(values)

    def after(attended: Heads) -> Pair:
        *components, s = (v.concat(parts) for parts in zip(*attended.heads, strict=True))
        y, t = trace(linear_out, Vectors(v.stack(components)), Scalars(s))
        return (y, t) if attention.dropout is None else trace(attention.dropout, y, t)

    attended = HeadLayout(heads, ((hidden_v, 1),) * 4 + ((hidden_s, 1),))
    layouts = _layouts(linear_in._in_v_channels, linear_in._in_s_channels)
    return [Equation(before, layouts), Equation(after, {"attended": attended})]


def _packed(heads: Sequence[Pair]) -> Heads:
    return Heads([x.values + s.values for x, s in heads])


class _Attending(Adapter):
    ranks = (2, 1)

    def forward(self, vectors: Tensor, scalars: Tensor, **attn_kwargs: Any) -> tuple[Tensor, Tensor]:
        return run_around_attention(self, super().forward, (vectors, scalars), attn_kwargs)


@adapts("lgatr.layers.SlimSelfAttention")
class SlimSelfAttention(_Attending):
    def equations(self) -> list[Equation]:
        return _attention_equations(self)


@adapts("lgatr.layers.SlimBlock")
class SlimBlock(_Attending):
    def equations(self) -> list[Equation]:
        return block_equations(self, *_attention_equations(plain(self, "attention", "lgatr.layers.SlimSelfAttention")))
