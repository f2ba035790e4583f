"""Features in an edge's frame, and the steps that keep their symmetry."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from equifuse.o3.features import Features
from equifuse.o3.irreps import Irrep, IrrepsLike, as_irreps
from equifuse.o3.so2.wigner import wigner_matrices
from equifuse.program import value as v
from equifuse.program.value import Value
from equifuse.program.view import View
from equifuse.tracing import features as tracing
from equifuse.tracing.features import SymmetryError
from equifuse.tracing.scalars import Scalars


class Order(NamedTuple):
    """How a copy transforms: ``m`` times as fast as the frame turns, and if ``odd``, with a sign under reflections.

    A copy of order 0 is one number, and any other a pair. A pair is never odd: a quarter turn makes it even.
    """

    m: int
    odd: bool = False

    @property
    def dim(self) -> int:
        return 2 if self.m else 1

    def __str__(self) -> str:
        return f"m{self.m}o" if self.odd else f"m{self.m}"


INVARIANT = Order(0)


class ComplexMatrix(NamedTuple):
    """``A + iB`` as ``A``, ``A + B`` and ``B − A``. With those, a complex product takes three real ones, not four."""

    real: View
    total: View
    difference: View

    @staticmethod
    def parts(real: Tensor, imaginary: Tensor) -> Tensor:
        """The three matrices, along a new first axis."""
        return torch.stack([real, real + imaginary, imaginary - real])

    def times(self, pairs: Value) -> Value:
        a, b = v.components(pairs, [0]), v.components(pairs, [1])
        both = v.mix(self.real, a + b)
        return v.stack([both - v.mix(self.total, b), both + v.mix(self.difference, a)])


def orders_of(irreps: IrrepsLike, reflections: bool = True) -> dict[Order, int]:
    """The number of copies of each order that these irreps have in a frame, sorted."""
    counts: Counter[Order] = Counter()
    for mul, ir in as_irreps(irreps):
        counts.update(dict.fromkeys(_components(ir, reflections), mul))
    return dict(sorted((+counts).items()))


def _components(ir: Irrep, reflections: bool) -> dict[Order, list[tuple[int, int]]]:
    """For each order of an irrep, the position and sign of its components."""
    is_pseudo, mid = reflections and ir.p != (-1) ** ir.l, ir.l
    found = {Order(0, is_pseudo): [(mid, 1)]}
    for m in range(1, ir.l + 1):
        found[Order(m)] = [(mid + m, 1), (mid - m, -1)] if is_pseudo else [(mid - m, 1), (mid + m, 1)]
    return found


class Frame:
    """Rotates features so that a vector, given as ``1x1o``, lies along the polar axis, and rotates them back.

    A vector of zero length lets only ``l = 0`` through. With ``reflections=False`` the result need only be equivariant
    under rotations. Then no copy is odd, and :meth:`FrameFeatures.turned` is allowed.
    """

    def __init__(self, vectors: Features, reflections: bool = True) -> None:
        self.vector, self.reflections = vectors.regroup("1x1o").blocks[0], reflections
        self._matrices: list[Value] = []

    def enter(self, x: Features | Scalars) -> FrameFeatures:
        """Rotate features into this frame. Each order lists its copies as ``x`` does."""
        parts = defaultdict(list)
        for ir, block in Features.of(x).terms:
            turned = self._rotated(block, back=False)
            if not block.copies:
                continue
            for order, components in _components(ir, self.reflections).items():
                entries = [(k, 0, i, sign) for k, (i, sign) in enumerate(components)]
                parts[order].append(v.project(entries, [turned], order.dim))
        return FrameFeatures(self, {order: v.concat(parts[order]) for order in sorted(parts)})

    def leave(self, x: FrameFeatures, irreps: IrrepsLike) -> Features:
        """Rotate features back. Each order must have the copies that ``irreps`` needs, or be absent and count as 0."""
        irreps, wanted = as_irreps(irreps), orders_of(irreps, self.reflections)
        self.check(x)
        if not x.orders.items() <= wanted.items():
            raise SymmetryError(
                f"A copy keeps its order: {irreps} is {_text(wanted)} in a frame, but got {x}. Use mix."
            )
        blocks, used = [], Counter[Order]()
        for mul, ir in irreps:
            parts, entries = [v.zeros(mul, 1)], []
            for order, components in _components(ir, self.reflections).items():
                if order in x.blocks:
                    entries += [(i, len(parts), k, sign) for k, (i, sign) in enumerate(components)]
                    parts.append(v.take(x.blocks[order], range(used[order], used[order] + mul)))
                    used[order] += mul
            blocks.append(self._rotated(v.project(entries, parts, ir.dim), back=True))
        return Features(irreps, tuple(blocks))

    def check(self, x: object) -> None:
        """Raise ``SymmetryError`` unless ``x`` holds features in this frame."""
        if not isinstance(x, FrameFeatures):
            raise SymmetryError(f"Expected features in an edge's frame, but got {type(x).__name__}. Use frame.enter.")
        if x.frame.vector is not self.vector or x.frame.reflections != self.reflections:
            raise SymmetryError("Features of different frames cannot meet. Leave one frame, and enter the other.")

    def _rotated(self, x: Value, back: bool) -> Value:
        dim = x.dim
        down, across = (1, dim) if back else (dim, 1)  # The way back reads the matrix transposed.
        entries = [(k, k * down + i * across, i, 1.0) for k in range(dim) for i in range(dim)]
        return v.product(entries, self._matrix(dim // 2, back), x, dim)

    def _matrix(self, degree: int, back: bool) -> Value:
        """The rotation into the frame, row after row. The way back applies its transpose."""
        if degree >= len(self._matrices):
            self._matrices = wigner_matrices(self.vector, degree)
        return self._matrices[degree]


class GivenFrame(Frame):
    """A frame whose Wigner matrices another library has computed: one for each degree, row after row in one copy.

    Features enter through ``entering``, and leave through the transposes of ``leaving``. It keeps rotations only.
    """

    def __init__(self, entering: Sequence[Value], leaving: Sequence[Value]) -> None:
        self.vector, self.reflections = leaving[-1], False  # The vector only tells frames apart.
        self.entering, self.leaving = entering, leaving

    def _matrix(self, degree: int, back: bool) -> Value:
        return (self.leaving if back else self.entering)[degree]


@dataclass(frozen=True, eq=False)
class FrameFeatures(tracing.Features):
    """Features in an edge's frame, as one value for each order.

    They depend on how the frame is turned about its axis, so a block cannot return them.
    """

    frame: Frame
    blocks: Mapping[Order, Value]

    @classmethod
    def concat(cls, parts: Sequence[FrameFeatures]) -> FrameFeatures:
        """In each order, the copies of all parts, one after another."""
        for part in parts:
            parts[0].frame.check(part)
        orders = sorted({order for part in parts for order in part.blocks})
        blocks = {}
        for order in orders:
            blocks[order] = v.concat([part.blocks[order] for part in parts if order in part.blocks])
        return cls(parts[0].frame, blocks)

    @property
    def orders(self) -> dict[Order, int]:
        return {order: x.copies for order, x in self.blocks.items()}

    @property
    def layout(self) -> NoReturn:
        raise SymmetryError(f"Features in an edge's frame ({self}) only have their own steps. Use frame.leave first.")

    @property
    def values(self) -> tuple[Value, ...]:
        return tuple(self.blocks.values())

    def map_blocks(self, function: Callable[[Value], Value]) -> FrameFeatures:
        return FrameFeatures(self.frame, {order: function(x) for order, x in self.blocks.items()})

    def scalars(self) -> Scalars:
        """The copies of order 0 that are not odd: the invariants."""
        return Scalars(self.blocks.get(INVARIANT, v.zeros(0, 1)))

    def dot(self, other: FrameFeatures) -> Scalars:
        """The inner product of each copy with its counterpart."""
        return Scalars.concat([Scalars(v.dot(a, b)) for a, b in self._paired(other)])

    def mix(self, matrices: Mapping[Order, View | ComplexMatrix]) -> FrameFeatures:
        """Mix each order's copies by its own ``(copies in, copies out)`` matrix. Orders without one are dropped."""
        if absent := matrices.keys() - self.blocks.keys():
            raise SymmetryError(f"A copy is only mixed within its order, but {self} has no {min(absent)}.")
        blocks = {}
        for order, matrix in sorted(matrices.items()):
            if not isinstance(matrix, ComplexMatrix):
                blocks[order] = v.mix(matrix, self.blocks[order])
            elif self.frame.reflections or not order.m:
                raise SymmetryError("A complex matrix turns pairs, so it needs an order above 0 and no reflections.")
            else:
                blocks[order] = matrix.times(self.blocks[order])
        return FrameFeatures(self.frame, blocks)

    def turned(self) -> FrameFeatures:
        """Multiply every pair, read as a complex number, by the imaginary unit. Order 0 is dropped."""
        if self.frame.reflections:
            raise SymmetryError("A reflection reverses a quarter turn. Give up reflections: Frame(vectors, False).")
        turn = [(0, 0, 1, -1.0), (1, 0, 0, 1.0)]
        return FrameFeatures(self.frame, {m: v.project(turn, [x], 2) for m, x in self.blocks.items() if m.m})

    def add_bias(self, bias: Scalars | View) -> FrameFeatures:
        """Add one invariant number to each invariant copy."""
        shifted = Features.of(self.scalars()).add_bias(bias).blocks[0]
        return FrameFeatures(self.frame, {m: shifted if m == INVARIANT else x for m, x in self.blocks.items()})

    def __mul__(self, factors: Scalars | View | float) -> FrameFeatures:
        """Each copy times its own invariant, order after order, or all times one."""
        parts: Sequence[Value | float]
        if isinstance(factors, int | float):
            parts = [factors] * len(self.blocks)
        else:
            numbers = Scalars.of(factors) if isinstance(factors, View) else factors.as_scalars()
            sizes = list(self.orders.values())
            if numbers is None or len(numbers) not in (1, sum(sizes)):
                raise SymmetryError(f"A scale is one invariant number per copy, so {self} takes {sum(sizes)} or 1.")
            parts = [numbers.value] * len(sizes) if len(numbers) == 1 else v.split(numbers.value, sizes)
        return FrameFeatures(self.frame, {m: x * parts[i] for i, (m, x) in enumerate(self.blocks.items())})

    def __add__(self, other: FrameFeatures) -> FrameFeatures:
        """An order that one side lacks counts as 0."""
        self.frame.check(other)
        blocks = {**self.blocks, **other.blocks}
        for order in self.blocks.keys() & other.blocks.keys():
            if self.orders[order] != other.orders[order]:
                raise SymmetryError(f"Copies are added to their counterparts, but got {self} and {other}. Use mix.")
            blocks[order] = self.blocks[order] + other.blocks[order]
        return FrameFeatures(self.frame, dict(sorted(blocks.items())))

    def __sub__(self, other: FrameFeatures) -> FrameFeatures:
        return self + other * -1.0

    __rmul__ = __mul__

    def __str__(self) -> str:
        return _text(self.orders)

    def _paired(self, other: FrameFeatures) -> list[tuple[Value, Value]]:
        self.frame.check(other)
        if self.orders != other.orders:
            raise SymmetryError(f"Inner products pair copies of the same order, but got {self} and {other}. Use mix.")
        return list(zip(self.values, other.values, strict=True))


def _text(orders: Mapping[Order, int]) -> str:
    return "+".join(f"{copies}x{order}" for order, copies in orders.items()) or "nothing"
