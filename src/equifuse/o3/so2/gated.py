"""The message of eSEN and UMA: two linear maps in an edge's frame, with a gate between them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from equifuse.block import freeze_empty
from equifuse.o3.features import Features
from equifuse.o3.irreps import EVEN, Irreps, IrrepsLike, as_irreps
from equifuse.o3.so2.convolution import InFrame, matrix_shapes
from equifuse.o3.so2.frame import INVARIANT, ComplexMatrix, Frame, FrameFeatures, Order, orders_of
from equifuse.o3.weights import split_weights
from equifuse.program import value as v
from equifuse.program.view import View
from equifuse.tracing.indices import stored
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.tracer import parameter

# From this many copies in, a map's result is cheaper to read back than to compute again for each derivative.
_WIDE = 48

Shapes = dict[Order, tuple[int, int]]


class OrderMap(NamedTuple):
    """A linear map in a frame: a matrix for each order, and a bias on the invariants."""

    matrices: Mapping[Order, View | ComplexMatrix]
    bias: View

    def __call__(self, x: FrameFeatures) -> FrameFeatures:
        y = x.mix(self.matrices)
        if INVARIANT in y.blocks:
            y = y.add_bias(self.bias)
        return stored(y) if max(x.orders.values(), default=0) >= _WIDE else y


def gated_message(
    x: FrameFeatures, scales: Scalars | float, first: OrderMap, hidden: Irreps, second: OrderMap
) -> FrameFeatures:
    """``second(gate(first(scales ⊙ x)))``, with one scale for each copy of each order that ``first`` reads.

    ``first`` gives the gates as its first invariants, and then the orders of ``hidden``.
    """
    x = FrameFeatures(x.frame, {order: x.blocks[order] for order in first.matrices})
    return second(_gated(first(x * scales), hidden))


def gate_count(hidden: Irreps) -> int:
    return hidden.num_irreps - hidden.count(EVEN)


def _gated(x: FrameFeatures, hidden: Irreps) -> FrameFeatures:
    """Each copy of ``hidden``, in all its orders, times the sigmoid of its gate. A ``0e`` is its own gate."""
    invariants, gates = x.scalars(), gate_count(hidden)
    factors: dict[Order, list[Scalars]] = {}
    next_gate, next_invariant = 0, gates
    for mul, ir in hidden:
        if ir == EVEN:
            logits = invariants[next_invariant : next_invariant + mul]
        else:
            logits = invariants[next_gate : next_gate + mul]
            next_gate += mul
        orders = orders_of([(mul, ir)], x.frame.reflections)
        next_invariant += orders.get(INVARIANT, 0)
        for order in orders:
            factors.setdefault(order, []).append(logits.apply("sigmoid"))
    blocks = {**x.blocks, INVARIANT: invariants[gates:].value}
    gated = {order: blocks[order] * Scalars.concat(factors[order]).value for order in sorted(factors.keys() & blocks)}
    return FrameFeatures(x.frame, gated)


class SO2GatedConvolution(InFrame):
    """``y = Dᵀ W₂ gate(W₁ (s ⊙ D x))``, called as ``layer(x, vectors)``, or as ``layer(x, vectors, radial)``.

    ``D`` rotates into the frame of each edge's vector. ``W₁`` and ``W₂`` mix the copies of each order ``|m|``, and add
    a bias to the invariants. ``s`` is a linear map of the radial features to one number for each copy and order of
    ``x``. The gate applies SiLU to the ``0e`` of ``irreps_hidden``, and scales each other copy by the sigmoid of a
    further invariant that ``W₁`` gives. Because of the biases, multiply the result by a cutoff function.

    Args:
        radial: the number of radial features. With 0, ``s`` is 1.
        mmax: the highest order to keep; by default all.
        reflections: if false, the matrices are complex, as in eSEN, and the layer keeps rotations only.
    """

    def __init__(
        self,
        irreps_in: IrrepsLike,
        irreps_hidden: IrrepsLike,
        irreps_out: IrrepsLike,
        radial: int = 0,
        *,
        mmax: int | None = None,
        reflections: bool = True,
    ) -> None:
        super().__init__(irreps_in, irreps_out, radial, mmax, reflections)
        self.irreps_hidden = as_irreps(irreps_hidden)
        self.maps = gated_shapes(self.irreps_in, self.irreps_hidden, self.irreps_out, self.mmax, reflections)
        matrices = self._matrices()
        self.weight = nn.Parameter(torch.empty(sum(u * w for _, (u, w) in matrices)))
        if not reflections:
            imaginary = sum(u * w for order, (u, w) in matrices if self._is_complex(order))
            self.imaginary_weight = nn.Parameter(torch.empty(imaginary))
        invariants = sum(w for order, (_, w) in matrices if order == INVARIANT)
        self.bias = nn.Parameter(torch.empty(invariants))
        if radial:
            self.radial_weight = nn.Parameter(torch.empty(radial, sum(u for u, _ in self.maps[0].values())))
        self.reset_parameters()
        freeze_empty(self)

    def reset_parameters(self) -> None:
        """Normal weights that keep the variance of the features, and no bias."""
        nn.init.zeros_(self.bias)
        if self.radial:
            nn.init.normal_(self.radial_weight, std=self.radial**-0.5)
        with torch.no_grad():
            for parts in self._weights():
                for part in parts:
                    nn.init.normal_(part, std=(len(parts) * len(part)) ** -0.5)

    @property
    def complex_matrices(self) -> Tensor:
        """The three parts of each complex matrix, one after another."""
        stacks = [ComplexMatrix.parts(*parts).flatten() for parts in self._weights() if len(parts) == 2]
        return torch.cat(stacks)

    def trace(self, x: Features, vectors: Features, radial: Scalars | None = None) -> Features:
        frame = Frame(vectors, self.reflections)
        scales: Scalars | float = 1.0
        if self.radial and radial is not None:
            weight = parameter(self, "radial_weight", (self.radial, sum(u for u, _ in self.maps[0].values())))
            scales = Scalars(v.mix(weight, radial.value))
        first, second = self._order_maps()
        return frame.leave(gated_message(frame.enter(x), scales, first, self.irreps_hidden, second), self.irreps_out)

    def _order_maps(self) -> list[OrderMap]:
        real = split_weights(self, "weight", None, [shape for _, shape in self._matrices()])
        triples = [(3, *shape) for order, shape in self._matrices() if self._is_complex(order)]
        stacks = (weights.view for weights in split_weights(self, "complex_matrices", None, triples))
        matrices: list[View | ComplexMatrix] = []
        for (order, _), weights in zip(self._matrices(), real, strict=True):
            if self._is_complex(order):
                stack = next(stacks)
                matrices.append(ComplexMatrix(stack[0], stack[1], stack[2]))
            else:
                matrices.append(weights.view)
        first, second = self.maps
        middle = first[INVARIANT][1]
        bias = parameter(self, "bias", (middle + second.get(INVARIANT, (0, 0))[1],))
        return [
            OrderMap(dict(zip(first, matrices[: len(first)], strict=True)), bias[:middle]),
            OrderMap(dict(zip(second, matrices[len(first) :], strict=True)), bias[middle:]),
        ]

    def _weights(self) -> Iterator[list[Tensor]]:
        """Each matrix, followed by its imaginary part if it has one."""
        real = imaginary = 0
        for order, (u, w) in self._matrices():
            parts = [self.weight[real : real + u * w]]
            real += u * w
            if self._is_complex(order):
                parts.append(self.imaginary_weight[imaginary : imaginary + u * w])
                imaginary += u * w
            yield [part.view(u, w) for part in parts]

    def _matrices(self) -> list[tuple[Order, tuple[int, int]]]:
        """The order and shape of each matrix: those of ``W₁``, then those of ``W₂``."""
        return [entry for orders in self.maps for entry in orders.items()]

    def _is_complex(self, order: Order) -> bool:
        return order.m > 0 and not self.reflections

    def extra_repr(self) -> str:
        return f"{self.irreps_in} -> {self.irreps_hidden} -> {self.irreps_out}, radial={self.radial}"


def gated_shapes(
    source: Irreps, hidden: Irreps, target: Irreps, mmax: int | None, reflections: bool
) -> tuple[Shapes, Shapes]:
    """The copies in and out of each order, for the first map and for the second."""
    first = matrix_shapes(source, Irreps([(gate_count(hidden), EVEN)]) + hidden, mmax, reflections)
    if INVARIANT not in first:
        raise ValueError(
            f"The gates are invariants in the edge's frame, but {source} and {hidden} have none in common."
        )
    second = matrix_shapes(hidden, target, mmax, reflections)
    return first, {order: shape for order, shape in second.items() if order in first}
