"""e3nn's flat weight vectors: held by the layer, passed in, or passed in for every row."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from equifuse.block import Block
from equifuse.o3.irreps import Irreps
from equifuse.program import value as v
from equifuse.program.ops import Mix, Product, Shared, Sum
from equifuse.program.program import Argument
from equifuse.program.value import Value
from equifuse.program.view import View
from equifuse.tracing.features import Features, Layout, SharedLayout
from equifuse.tracing.options import check_flag
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.tracer import parameter

Shape = tuple[int, ...]


@dataclass(frozen=True)
class RowWeightLayout(Layout):
    """``(..., Σ sizes)`` weights. Each path's are a block of their own, so that they are loaded just before use."""

    sizes: tuple[int, ...]

    @property
    def shape(self) -> tuple[int]:
        return (sum(self.sizes),)

    @property
    def argument(self) -> Argument:
        return Argument(self.shape, tuple((size, 1) for size in self.sizes))

    def read(self, position: int) -> RowWeights:
        return RowWeights(self.argument.read(position))

    def accept(self, features: object) -> RowWeights | None:
        if isinstance(features, Scalars | RowWeights) and features.layout.shape == self.shape:
            whole = v.concat([v.zeros(0, 1), *features.values])
            return RowWeights(tuple(part_of(whole, span) for span in spans([(size,) for size in self.sizes])))
        return None

    def __str__(self) -> str:
        return f"{sum(self.sizes)} weights per row"


@dataclass(frozen=True)
class RowWeights(Features):
    blocks: tuple[Value, ...]

    @property
    def layout(self) -> RowWeightLayout:
        return RowWeightLayout(tuple(x.copies for x in self.blocks))

    @property
    def values(self) -> tuple[Value, ...]:
        return self.blocks

    def map_blocks(self, function: Callable[[Value], Value]) -> RowWeights:
        return RowWeights(tuple(map(function, self.blocks)))


def part_of(x: Value, span: slice) -> Value:
    """Take a span of a value's copies. Of a dense layer only those are computed, so its whole result never exists."""
    match x.op:
        case Mix(matrix):
            return v.mix(matrix[:, span], x.args[0])
        case Shared(vector):
            return v.shared(vector[span])
        case Sum(coefficients):
            return v.combine([(c, part_of(y, span)) for c, y in zip(coefficients, x.args, strict=True)])
        case Product(table):
            return v.product(table, part_of(x.args[0], span), part_of(x.args[1], span), x.dim)
    return v.take(x, range(x.copies)[span])


Weights = View | RowWeights | None  # None stands for the layer's own.


def weight_layout(shapes: Sequence[Shape], shared: bool, internal: bool) -> Layout:
    """The layout of the input that holds the weights of paths of these shapes."""
    sizes = tuple(map(math.prod, shapes))
    optional = internal or not sum(sizes)
    return SharedLayout((sum(sizes),), optional=optional) if shared else RowWeightLayout(sizes, optional=optional)


@dataclass(frozen=True)
class PathWeights:
    """One path's weights. ``view`` indexes a shared argument, or the copies of ``row`` if that is given."""

    view: View
    row: Value | None = None

    def vector(self) -> Value:
        """All of them, one per copy."""
        return v.shared(self.view.reshape(self.view.size)) if self.row is None else self.row

    def mix(self, matrix: View, x: Value) -> Value:
        """``y[v] = Σ_u matrix[u, v] x[u]``, for a matrix derived from ``view``."""
        if self.row is None:
            return v.mix(matrix, x)
        pairs = itertools.product(*map(range, matrix.shape))
        down, across = matrix.strides
        order = sorted((matrix.offset + i * down + j * across, i, j) for i, j in pairs)
        positions, sources, targets = zip(*order, strict=True)
        return v.put([(targets, v.take(self.row, positions) * v.take(x, sources))], matrix.shape[1])


def split_weights(layer: nn.Module, name: str, given: Weights, shapes: Sequence[Shape]) -> list[PathWeights]:
    """Each path's part of the weights that were passed in, or else of the layer's own."""
    if isinstance(given, RowWeights):
        return [PathWeights(View.whole(0, shape), row) for shape, row in zip(shapes, given.blocks, strict=True)]
    size = sum(map(math.prod, shapes))
    flat = given
    if flat is None:
        flat = parameter(layer, name, (size,)) if size else View.whole(0, (0,))
    return [PathWeights(flat[span].reshape(*shape)) for shape, span in zip(shapes, spans(shapes), strict=True)]


def spans(shapes: Sequence[Shape]) -> list[slice]:
    ends = itertools.accumulate(map(math.prod, shapes), initial=0)
    return [slice(*bounds) for bounds in itertools.pairwise(ends)]


def weight_modes(internal: bool | None, shared: bool | None) -> tuple[bool, bool]:
    """``(internal_weights, shared_weights)`` with their defaults filled in."""
    shared = shared is None or check_flag("shared_weights", shared)
    if internal and not shared:
        raise ValueError(
            "A layer's own weights are shared by all rows. For per-row weights set internal_weights=False."
        )
    internal = shared if internal is None else check_flag("internal_weights", internal)
    return internal, shared


class Weighted(Block):
    """What ``Linear`` and ``TensorProduct`` share: e3nn's ``weight`` and ``output_mask``, and views of the paths."""

    irreps_out: Irreps
    instructions: list[Any]
    internal_weights: bool
    shared_weights: bool
    weight_numel: int
    weight: Tensor
    output_mask: Tensor

    def _weighted(self) -> list[int]:
        """The positions of the instructions that have a part of ``weight``."""
        raise NotImplementedError

    def _hold(self, name: str, size: int) -> None:
        """Register a parameter, or the empty buffer that e3nn saves in its place."""
        if self.internal_weights and size:
            self.register_parameter(name, nn.Parameter(torch.empty(size)))
        else:
            self.register_buffer(name, torch.empty(0))

    def reset_parameters(self) -> None:
        """Standard normal weights. ``output_mask`` is 1 on the components that a path reaches."""
        nn.init.normal_(self.weight)
        reached = {ins.i_out for ins in self.instructions if ins.path_weight and 0 not in ins.path_shape}
        mask = [i in reached for i, term in enumerate(self.irreps_out) for _ in range(term.dim)]
        self.output_mask.copy_(torch.tensor(mask, device=self.output_mask.device))

    @overload
    def weight_views(
        self, weight: Tensor | None = None, yield_instruction: Literal[False] = False
    ) -> Iterator[Tensor]: ...
    @overload
    def weight_views(self, weight: Tensor | None = None, yield_instruction: bool = ...) -> Iterator[Any]: ...
    def weight_views(self, weight: Tensor | None = None, yield_instruction: bool = False) -> Iterator[Any]:
        """A view of each weighted path's part of ``weight``, or triples ``(index, instruction, view)``."""
        if weight is None and self.weight_numel and not self.internal_weights:
            raise ValueError(f"This {type(self).__name__} has no weights of its own. Pass them as weight.")
        flat = self.weight if weight is None else weight
        paths = [(i, self.instructions[i]) for i in self._weighted()]
        for (i, ins), span in zip(paths, spans([ins.path_shape for _, ins in paths]), strict=True):
            view = flat[..., span].view(*flat.shape[:-1], *ins.path_shape)
            yield (i, ins, view) if yield_instruction else view

    def weight_view_for_instruction(self, instruction: int, weight: Tensor | None = None) -> Tensor:
        """The view for one instruction, given by its position."""
        position = range(len(self.instructions))[instruction]
        for i, _, view in self.weight_views(weight, yield_instruction=True):
            if i == position:
                return view
        raise ValueError(f"Instruction {instruction} has no weights. Those that have are {self._weighted()}.")
