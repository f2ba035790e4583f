"""The equivariant linear map."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from equifuse.o3.features import Features, Layout
from equifuse.o3.irreps import EVEN, Irreps, IrrepsLike, as_irreps
from equifuse.o3.weights import Shape, Weighted, Weights, split_weights, weight_layout, weight_modes
from equifuse.program import value as v
from equifuse.tracing import features as tracing
from equifuse.tracing.features import SymmetryError
from equifuse.tracing.options import check_choice, check_flag, check_index

BIAS = -1


class Instruction(NamedTuple):
    """A path from an input term to an output term, or with ``i_in = -1``, a bias. The fields are e3nn's."""

    i_in: int
    i_out: int
    path_shape: Shape
    path_weight: float


def linear(layer: Any, x: Features, weight: Weights, bias: Weights) -> Features:
    """The equation of :class:`Linear`, for any module with its attributes and parameters."""
    sums = [[v.zeros(mul, ir.dim)] for mul, ir in layer.irreps_out]
    matrices, biases = _paths_and_biases(layer.instructions)
    for name, given, paths in (("weight", weight, matrices), ("bias", bias, biases)):
        shapes = [ins.path_shape for ins in paths]
        for ins, w in zip(paths, split_weights(layer, name, given, shapes), strict=True):
            if w.view.size:
                y = w.vector() if ins.i_in == BIAS else w.mix(w.view, x.blocks[ins.i_in])
                sums[ins.i_out].append(y * ins.path_weight)
    return Features(layer.irreps_out, tuple(v.add(*terms) for terms in sums))


def linear_layouts(
    irreps_in: Irreps, instructions: Sequence[Instruction], shared: bool, internal: bool
) -> dict[str, tracing.Layout]:
    """The inputs of a linear layer, under e3nn's names."""
    weight, bias = (
        weight_layout([ins.path_shape for ins in paths], shared, internal) for paths in _paths_and_biases(instructions)
    )
    return {"features": Layout(irreps_in), "weight": weight, "bias": bias}


class Linear(Weighted):
    """``y[w] = Σ_u W[u, w] x[u] / √fan_in [+ b[w]]``, over the copies ``u`` that have the irrep of copy ``w``.

    It is e3nn's ``o3.Linear``, with the same initial distribution and state dict. An input irrep that the output
    lacks is ignored, and an output irrep that the input lacks is zero.

    Args:
        biases: ``True`` for a bias on every ``0e`` term, or one flag per output term.
        instructions: the pairs ``(i_in, i_out)`` of terms to connect; by default all that have the same irrep.
        path_normalization: ``"element"`` gives every input copy an equal share, ``"path"`` every path.
        internal_weights: if false, the layer is called as ``layer(x, weight, bias)``.
        shared_weights: if false, those weights have the leading axes of ``x``.
    """

    bias: Tensor

    def __init__(
        self,
        irreps_in: IrrepsLike,
        irreps_out: IrrepsLike,
        *,
        biases: bool | Sequence[bool] | None = False,
        instructions: Iterable[tuple[int, int]] | None = None,
        path_normalization: str = "element",
        internal_weights: bool | None = None,
        shared_weights: bool | None = None,
    ) -> None:
        irreps_in, irreps_out = as_irreps(irreps_in), as_irreps(irreps_out)
        internal, shared = weight_modes(internal_weights, shared_weights)
        paths, shifts = _paths(irreps_in, irreps_out, instructions, path_normalization), _biases(irreps_out, biases)
        super().__init__(**linear_layouts(irreps_in, paths + shifts, shared, internal))
        self.irreps_in, self.irreps_out, self.instructions = irreps_in, irreps_out, paths + shifts
        self.internal_weights, self.shared_weights = internal, shared
        self.weight_numel = sum(math.prod(ins.path_shape) for ins in paths)
        self.bias_numel = sum(math.prod(ins.path_shape) for ins in shifts)
        self._hold("weight", self.weight_numel)
        self._hold("bias", self.bias_numel)
        self.register_buffer("output_mask", torch.empty(irreps_out.dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.zeros_(self.bias)

    def trace(self, features: Features, weight: Weights = None, bias: Weights = None) -> Features:
        return linear(self, features, weight, bias)

    def _weighted(self) -> list[int]:
        return [i for i, ins in enumerate(self.instructions) if ins.i_in != BIAS]

    def extra_repr(self) -> str:
        return f"{self.irreps_in} -> {self.irreps_out} | {self.weight_numel} weights"


def _paths_and_biases(instructions: Sequence[Instruction]) -> tuple[list[Instruction], list[Instruction]]:
    paths = [ins for ins in instructions if ins.i_in != BIAS]
    biases = [ins for ins in instructions if ins.i_in == BIAS]
    return paths, biases


def _paths(
    irreps_in: Irreps, irreps_out: Irreps, pairs: Iterable[tuple[int, int]] | None, normalization: str
) -> list[Instruction]:
    check_choice("path_normalization", normalization, ("element", "path"))
    if pairs is None:
        pairs = [(i, o) for i, (_, a) in enumerate(irreps_in) for o, (_, b) in enumerate(irreps_out) if a == b]
    pairs = [(check_index("irreps_in", i, irreps_in), check_index("irreps_out", o, irreps_out)) for i, o in pairs]
    fans: list[list[int]] = [[] for _ in irreps_out]
    for i, o in pairs:
        if irreps_in[i].ir != irreps_out[o].ir:
            raise SymmetryError(
                f"A copy is only mixed with copies of its own irrep, but instruction {(i, o)} "
                f"connects {irreps_in[i]} to {irreps_out[o]}."
            )
        fans[o].append(irreps_in[i].mul)
    paths = []
    for i, o in pairs:
        fan_in = sum(fans[o]) if normalization == "element" else len(fans[o]) * irreps_in[i].mul
        paths.append(Instruction(i, o, (irreps_in[i].mul, irreps_out[o].mul), max(fan_in, 1) ** -0.5))
    return paths


def _biases(irreps_out: Irreps, flags: bool | Sequence[bool] | None) -> list[Instruction]:
    if flags is None or isinstance(flags, bool):
        flags = [bool(flags) and ir == EVEN for _, ir in irreps_out]
    if not isinstance(flags, Sequence) or len(flags) != len(irreps_out):
        raise ValueError(f"biases must be True, False or one flag for each term of {irreps_out}, but got {flags!r}.")
    chosen = [(o, irreps_out[o]) for o, flag in enumerate(flags) if check_flag("biases", flag)]
    for _, term in chosen:
        if term.ir != EVEN:
            raise SymmetryError(f"Constants are added to 0e only, but biases asks for one on {term}.")
    return [Instruction(BIAS, o, (term.mul,), 1.0) for o, term in chosen]
