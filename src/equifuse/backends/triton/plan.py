"""A plan: the launches of a call, the steps of each kernel, and the tables that they read."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from equifuse.backends.triton.fusion import Formula


class RoutineCall(NamedTuple):
    """One step of a kernel: a routine, where its tables start, and its own arguments.

    ``width`` is fixed when the routine is compiled.
    """

    routine: str | Formula
    integers: int
    numbers: int
    length: int
    width: int = 0
    position: int = 0  # The tensor of a load or store; the first partial sum of a weight gradient.


class Kernel(NamedTuple):
    """One launch: the steps of each level. Those of a level are independent, and a barrier separates levels."""

    levels: list[list[RoutineCall]]


class Span(NamedTuple):
    """``length`` lines: consecutive from ``start``, or if ``listed``, those in the integer table from ``start``."""

    start: int
    length: int
    listed: bool


class MatrixProduct(NamedTuple):
    """``result (+)= weights @ operand``, with the weights packed from ``offset``."""

    result: Span
    operand: Span
    offset: int
    shape: tuple[int, int]
    adds: bool


class MatrixGradient(NamedTuple):
    """``sums[offset:] += coefficient a @ bᵀ``."""

    a: Span
    b: Span
    offset: int
    shape: tuple[int, int]
    coefficient: float


class Pack(NamedTuple):
    """The launch that packs ``length`` numbers from the arguments at the positions ``shared``.

    The first ``constants`` of them fill the lines that all rows share.
    """

    integers: int
    numbers: int
    length: int
    shared: list[int]
    constants: int


class Reduce(NamedTuple):
    """The launch that adds up the partial sums of the weight gradients.

    In their buffer, the sums that cuBLAS makes come first, once. Those of the kernels follow, once for each block.
    """

    integers: int
    programs: int
    outputs: list[int]  # The positions of those that it writes.
    library_sums: int
    block_sums: int


Stage = Kernel | MatrixProduct | MatrixGradient


class LaunchPlan(NamedTuple):
    """A call packs the weights, runs the stages in turn, and reduces the partial sums."""

    lines: int
    integers: NDArray[np.int32]
    numbers: NDArray[np.float64]
    #: The coefficients of each formula. ``None`` stands for one that differs among its uses, and is in the table.
    literals: dict[Formula, list[float | None]]
    pack: Pack
    stages: list[Stage]
    reduce: Reduce

    @property
    def resident(self) -> bool:
        """Whether a tile stays with one block from start to end, so that each block can reuse its own scratch."""
        return all(isinstance(stage, Kernel) for stage in self.stages)
