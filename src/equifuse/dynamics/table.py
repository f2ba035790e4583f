"""Any smooth function of one number as a step of an equation, looked up in splines."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from equifuse.block import Block
from equifuse.dynamics import splines
from equifuse.dynamics.lookup import OUTSIDE, chosen_coefficients, chosen_polynomials, evaluate_splines, search
from equifuse.tracing.scalars import ScalarLayout, Scalars
from equifuse.tracing.tracer import parameter

_ROUNDING = 2.0**-22  # So that the bounds themselves are inside, also in float32.


class Table(Block):
    """``y ≈ function(x)`` for ``x`` of shape ``(..., 1)``. As a child, its results are computed where they are used.

    The function is called only here. So the table is frozen, has no weights, and adds nothing to a state dict.

    Args:
        function: from ``(n, 1)`` to ``(n, channels)``, row by row, in float64 and in differentiable PyTorch.
        bounds: the least ``x``, any at which the function is not smooth, and the greatest. Other ``x`` are refused.
        tolerance: the error of values and slopes, relative to their size at ``x`` plus their mean size.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], bounds: Sequence[float], tolerance: float = 5e-7) -> None:
        super().__init__(x=ScalarLayout(1))
        self.bounds = tuple(map(float, bounds))
        if len(self.bounds) < 2 or not all(-math.inf < a < b < math.inf for a, b in pairwise(self.bounds)):
            raise ValueError(f"bounds must be two or more finite numbers in rising order, but got {bounds}.")
        if not splines.FINEST <= tolerance < 1:
            raise ValueError(f"tolerance must be from {splines.FINEST:g} to below 1, but got {tolerance}.")
        sample = function(torch.tensor(self.bounds, dtype=torch.float64)[:, None])
        if sample.ndim != 2 or len(sample) != len(self.bounds) or sample.dtype != torch.float64:
            raise ValueError(
                f"For {len(self.bounds)} numbers, function must give float64 of shape ({len(self.bounds)}, channels), "
                f"but gave {sample.dtype} of shape {tuple(sample.shape)}."
            )
        if (pieces := splines.fit(lambda x: (function(x),), self.bounds, tolerance)) is None:
            raise ValueError(
                f"No table reaches a tolerance of {tolerance:g} for this function. It must be finite and smooth: list "
                "its kinks among the bounds."
            )
        self.out_features = sample.shape[1]
        margin = _ROUNDING * max(map(abs, self.bounds))
        self.starts = (self.bounds[0] - margin, *pieces.starts[1:].tolist(), self.bounds[-1] + margin)
        self.first_rows = (*pieces.rows.tolist(), OUTSIDE)
        self.exact = {"polynomials": pieces.polynomials, "coefficients": pieces.coefficients[0]}
        for name, x in self.exact.items():
            self.register_buffer(name, x.to(torch.get_default_dtype()), persistent=False)

    def _apply(self, *args: Any, **kwargs: Any) -> Table:
        """A cast starts from the float64 numbers, so that ``.double()`` does not keep float32's rounding."""
        super()._apply(*args, **kwargs)
        for name, x in self.exact.items():
            setattr(self, name, x.to(getattr(self, name)))
        return self

    def trace(self, x: Scalars) -> Scalars:
        count, table = len(self.starts) - 1, parameter(self, "coefficients")
        refusal = f"Table expects x from {self.bounds[0]:g} to {self.bounds[-1]:g}"
        piece = search(x, self.starts, (*range(count), OUTSIDE), count, refusal)
        row = search(x, self.starts, self.first_rows, table.shape[0] - splines.ORDER + 1, refusal)
        polynomials = chosen_polynomials(piece, parameter(self, "polynomials"))
        ((y,),) = evaluate_splines(x.value, polynomials, [chosen_coefficients(row, table, [self.out_features])])
        return Scalars(y)

    def extra_repr(self) -> str:
        return f"{self.out_features} channels on {self.bounds} | {len(self.starts) - 1} pieces"
