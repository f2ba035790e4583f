"""Weighted Clebsch–Gordan products, with e3nn's constructors and state dicts."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from equifuse.o3.features import COUPLING_RULE, Features
from equifuse.o3.irreps import Irreps, IrrepsLike, as_irreps
from equifuse.o3.products.paths import MODES, Instruction, product_layouts, tensor_product
from equifuse.o3.products.saved_tables import SavedTables
from equifuse.o3.products.signs import right_reads_table
from equifuse.o3.weights import Weighted, Weights, weight_modes
from equifuse.runtime.call import call
from equifuse.tracing.features import SymmetryError
from equifuse.tracing.options import check_choice, check_index

Variances = Sequence[float] | Tensor | None
#: ``(i_in1, i_in2, i_out, mode, has_weight)``, and optionally ``path_weight``.
InstructionLike = tuple[int, int, int, str, bool] | tuple[int, int, int, str, bool, float]


class TensorProduct(Weighted):
    """``z[w, k] = Σ_paths path_weight Σ_uv W[u, v, w] Σ_ij C[i, j, k] x[u, i] y[v, j]``, called as ``layer(x, y)``.

    It is e3nn's ``o3.TensorProduct``. ``C`` is a Clebsch–Gordan table, with the sign that it has in the last
    checkpoint loaded, and otherwise e3nn 0.6's.

    Args:
        instructions: tuples ``(i_in1, i_in2, i_out, mode, has_weight[, path_weight])``. The mode says which copies
            meet: ``uvw``, ``uvu``, ``uvv``, ``uuw``, ``uuu``, ``uvuv``, ``uvu<v`` or ``u<vw``.
        in1_var, in2_var, out_var: the variance of each term, for the normalisation. The default is 1.
        irrep_normalization: ``"component"``, ``"norm"`` or ``"none"``.
        path_normalization: ``"element"``, ``"path"`` or ``"none"``.
        internal_weights: if false, the layer is called as ``layer(x, y, weight)``.
        shared_weights: if false, those weights have leading axes, like ``x`` and ``y``.
        compile_right: also save the tables that e3nn saves with this option. :meth:`right` works either way.
    """

    def __init__(
        self,
        irreps_in1: IrrepsLike,
        irreps_in2: IrrepsLike,
        irreps_out: IrrepsLike,
        instructions: Iterable[InstructionLike],
        in1_var: Variances = None,
        in2_var: Variances = None,
        out_var: Variances = None,
        irrep_normalization: str | None = None,
        path_normalization: str | None = None,
        internal_weights: bool | None = None,
        shared_weights: bool | None = None,
        *,
        compile_right: bool = False,
    ) -> None:
        irreps = as_irreps(irreps_in1), as_irreps(irreps_in2), as_irreps(irreps_out)
        variances = list(map(_variances, ("in1_var", "in2_var", "out_var"), (in1_var, in2_var, out_var), irreps))
        paths = _normalized(
            [_instruction(ins, irreps) for ins in instructions],
            irreps,
            variances,
            check_choice("irrep_normalization", irrep_normalization or "component", ("component", "norm", "none")),
            check_choice("path_normalization", path_normalization or "element", ("element", "path", "none")),
        )
        internal, shared = weight_modes(internal_weights, shared_weights)
        if internal_weights is None and not any(ins.has_weight for ins in paths):
            internal = False
        super().__init__(**product_layouts(irreps[0], irreps[1], paths, shared, internal))
        self.irreps_in1, self.irreps_in2, self.irreps_out = irreps
        self.instructions, self.internal_weights, self.shared_weights = paths, internal, shared
        self.weight_numel = sum(math.prod(ins.path_shape) for ins in paths if ins.has_weight)
        self._hold("weight", self.weight_numel)
        self.register_buffer("output_mask", torch.empty(self.irreps_out.dim))
        self._compiled_main_left_right = SavedTables(*irreps, paths)
        if compile_right:
            self._compiled_main_right = SavedTables(*irreps, paths, right_reads_table)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._compiled_main_left_right.reset_parameters()

    def forward(self, x: Tensor, y: Tensor, weight: Tensor | list[Tensor] | None = None) -> Tensor:
        return call(self, (x, y, self._flat(weight)))

    def trace(self, x: Features, y: Features, weight: Weights = None) -> Features:
        return tensor_product(self, x, y, weight, self._compiled_main_left_right.path_signs())

    def right(self, y: Tensor, weight: Tensor | list[Tensor] | None = None) -> Tensor:
        """The matrices ``M`` of shape ``(..., irreps_in1.dim, irreps_out.dim)`` with ``layer(x, y) = x M``."""
        basis = torch.eye(self.irreps_in1.dim, dtype=y.dtype, device=y.device)
        weight = self._flat(weight)
        if weight is not None and not self.shared_weights:
            weight = weight.unsqueeze(-2)
        return self(basis, y.unsqueeze(-2), weight)

    def _flat(self, weight: Tensor | list[Tensor] | None) -> Tensor | None:
        """One vector from a list with a tensor of shape ``(..., *path_shape)`` for each weighted path."""
        if not isinstance(weight, list):
            return weight
        shapes = [ins.path_shape for ins in self.instructions if ins.has_weight]
        if others := [type(w).__name__ for w in weight if not isinstance(w, Tensor)]:
            raise TypeError(
                f"{type(self).__name__} expects weight to be a tensor, or a list with a tensor for each path, but got "
                f"a list that holds a {others[0]}. Use torch.tensor(weight)."
            )
        if len(weight) != len(shapes) or any(w.shape[-len(s) :] != s for w, s in zip(weight, shapes, strict=True)):
            got = [tuple(w.shape) for w in weight]
            raise ValueError(f"{type(self).__name__} expects a list of weights that end in {shapes}, but got {got}.")
        return torch.cat([w.flatten(-len(s)) for w, s in zip(weight, shapes, strict=True)], -1) if weight else None

    def _weighted(self) -> list[int]:
        return [i for i, ins in enumerate(self.instructions) if ins.has_weight]

    def __repr__(self) -> str:
        layouts = f"{self.irreps_in1} x {self.irreps_in2} -> {self.irreps_out}"
        return f"{type(self).__name__}({layouts} | {self.weight_numel} weights)"


class FullyConnectedTensorProduct(TensorProduct):
    """``z[w] = Σ_paths Σ_uv W[u, v, w] x[u] ⊗ y[v]``: a :class:`TensorProduct` with every allowed ``uvw`` path."""

    def __init__(
        self,
        irreps_in1: IrrepsLike,
        irreps_in2: IrrepsLike,
        irreps_out: IrrepsLike,
        irrep_normalization: str | None = None,
        path_normalization: str | None = None,
        **options: Any,
    ) -> None:
        irreps = as_irreps(irreps_in1), as_irreps(irreps_in2), as_irreps(irreps_out)
        super().__init__(
            *irreps,
            [(*terms, "uvw", True) for terms in allowed_paths(*irreps)],
            irrep_normalization=irrep_normalization,
            path_normalization=path_normalization,
            **options,
        )


def scaling_product(irreps_in1: Irreps, irreps_in2: Irreps) -> TensorProduct:
    """``z[u] = x[u] y[u]``, where one of each pair of copies is a scalar. Terms end wherever either input's do."""
    first = [ir for mul, ir in irreps_in1 for _ in range(mul)]
    second = [ir for mul, ir in irreps_in2 for _ in range(mul)]
    runs = [(len(list(run)), a, b) for (a, b), run in groupby(zip(first, second, strict=True))]
    return TensorProduct(
        [(mul, a) for mul, a, _ in runs],
        [(mul, b) for mul, _, b in runs],
        [(mul, (a.l + b.l, a.p * b.p)) for mul, a, b in runs],
        [(i, i, i, "uuu", False) for i in range(len(runs))],
    )


def allowed_paths(irreps_in1: Irreps, irreps_in2: Irreps, irreps_out: Irreps) -> list[tuple[int, int, int]]:
    """The positions of all terms that the selection rules let couple."""
    return [
        (i, j, k)
        for i, (_, a) in enumerate(irreps_in1)
        for j, (_, b) in enumerate(irreps_in2)
        for k, (_, c) in enumerate(irreps_out)
        if a.p * b.p == c.p and abs(a.l - b.l) <= c.l <= a.l + b.l
    ]


def _instruction(given: Sequence[Any], irreps: Sequence[Irreps]) -> Instruction:
    if len(given) not in (5, 6):
        raise ValueError(f"An instruction is (i_in1, i_in2, i_out, mode, has_weight[, path_weight]), but got {given}.")
    i, j, k = map(check_index, ("irreps_in1", "irreps_in2", "irreps_out"), given, irreps)
    (u, a), (v, b), (w, c) = irreps[0][i], irreps[1][j], irreps[2][k]
    name, has_weight = given[3], bool(given[4])
    path_weight = float(given[5]) if len(given) == 6 else 1.0
    mode = MODES[check_choice("connection mode", name, MODES)]
    got = f"instruction {tuple(given)} couples {u}x{a} and {v}x{b} to {w}x{c}"
    if c not in a * b:
        raise SymmetryError(f"{COUPLING_RULE}, but {got}.")
    if not mode.fits(u, v, w):
        raise ValueError(f"Mode {name} needs multiplicities with {mode.rule}, but {got}.")
    if not has_weight and (name in ("uvw", "u<vw") or (name == "uuw" and w != 1)):
        raise ValueError(f"Mode {name} needs weights to tell its output copies apart, but {got} without.")
    if not 0 <= path_weight < math.inf:
        raise ValueError(f"A path weight scales a variance, so it is finite and not negative, but got {path_weight}.")
    return Instruction(i, j, k, name, has_weight, path_weight, mode.shape(u, v, w))


def _variances(option: str, given: Variances, irreps: Irreps) -> list[float]:
    variances = [1.0] * len(irreps) if given is None else [float(x) for x in given]
    if len(variances) != len(irreps) or not all(0 <= x < math.inf for x in variances):
        raise ValueError(f"{option} must hold one variance for each term of {irreps}, but got {variances}.")
    return variances


def _normalized(
    paths: Sequence[Instruction],
    irreps: Sequence[Irreps],
    variances: Sequence[Sequence[float]],
    per_irrep: str,
    per_path: str,
) -> list[Instruction]:
    """The paths with the factors that give each output term its variance."""

    def variance(ins: Instruction) -> float:
        summands = MODES[ins.connection_mode].summands(irreps[0][ins.i_in1].mul, irreps[1][ins.i_in2].mul)
        return variances[0][ins.i_in1] * variances[1][ins.i_in2] * summands

    arriving: list[list[float]] = [[] for _ in irreps[2]]
    for ins in paths:
        arriving[ins.i_out].append(variance(ins))
    scaled = []
    for ins in paths:
        d1, d2, d3 = (layout[i].ir.dim for layout, i in zip(irreps, ins[:3], strict=True))
        gain = {"component": d3, "norm": d1 * d2, "none": 1}[per_irrep] * variances[2][ins.i_out] * ins.path_weight
        shares = arriving[ins.i_out]
        total = {"element": sum(shares), "path": variance(ins) * len(shares), "none": 1}[per_path]
        scaled.append(ins._replace(path_weight=math.sqrt(gain / (total or 1))))
    return scaled
