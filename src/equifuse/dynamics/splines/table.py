"""Any smooth function of one number as a step of an equation, looked up in splines."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from equifuse import modes
from equifuse.block import Block
from equifuse.dynamics.splines import fitting
from equifuse.dynamics.splines.fitting import ORDER, Pieces
from equifuse.dynamics.splines.lookup import Lookup, searched_count, searched_starts
from equifuse.tracing.scalars import ScalarLayout, Scalars
from equifuse.tracing.tracer import assume

_PROBES = 16  # The numbers at which each call looks whether the function has changed.


def _widened(x: Tensor) -> Tensor:
    return x.to("cpu", torch.float64 if x.is_floating_point() else x.dtype)


class _InFloat64(TorchFunctionMode):
    """Lets a function work on float64 numbers on the CPU, whatever its model has been cast or moved to."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, _widened, (args, kwargs or {}))
        return func(*args, **kwargs)


class _Fit:
    """A function and its splines in float64. It is no module, so the function's weights stay out of state dicts."""

    def __init__(self, function: Callable[[Tensor], Tensor] | None, bounds: Sequence[float], tolerance: float) -> None:
        self.function, self.bounds, self.tolerance = function, bounds, tolerance
        fractions = (torch.arange(_PROBES, dtype=torch.float64, device="cpu")[:, None] + 0.618) / _PROBES
        self.probes = bounds[0] + (bounds[-1] - bounds[0]) * fractions
        self.knots: list[np.ndarray] = []

    def evaluate(self, x: Tensor) -> Tensor:
        assert self.function is not None
        with _InFloat64():
            return self.function(x)

    @torch.inference_mode(False)
    def renew(self) -> None:
        """Fit the function as it is now. The knots stay if they are still good enough."""
        stretches = fitting.fit_stretches(self.evaluate, self.bounds, self.tolerance, first_knots=self.knots)
        if stretches is None:
            raise ValueError(
                f"No table reaches a tolerance of {self.tolerance:g} for this function. It must be finite and smooth: "
                "list its kinks among the bounds."
            )
        self.pieces, self.knots = fitting.as_pieces(stretches), [spline.knots for spline in stretches]
        self.all_knots = torch.from_numpy(np.concatenate(self.knots))[:, None]
        self.seen = self.evaluate(self.probes).detach()
        # The coefficients are this matrix times the function's values at the knots.
        matrices = [fitting.interpolated(knots, np.eye(len(knots))).c for knots in self.knots]
        self.matrix = torch.block_diag(*(torch.from_numpy(np.ascontiguousarray(x)) for x in matrices))

    def __getstate__(self) -> dict[str, Any]:
        """A lambda or a local function cannot be pickled. Its table then stays as it is."""
        is_local = "<" in getattr(self.function, "__qualname__", "")
        return vars(self) | ({"function": None} if is_local else {})

    def __deepcopy__(self, memo: dict[int, Any]) -> _Fit:
        twin = object.__new__(_Fit)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


class Table(Block):
    """``y ≈ function(x)`` for ``x`` of shape ``(..., 1)``. As a child, its results are computed where they are used.

    The table follows the function: it is fitted again when that changes, and passes gradients to its weights. It has
    no weights of its own, and adds nothing to a state dict.

    Args:
        function: from ``(n, 1)`` to ``(n, channels)``, row by row, in differentiable PyTorch. It runs in float64.
        bounds: the least ``x``, any at which the function is not smooth, and the greatest. Other ``x`` are refused.
        tolerance: the error of values and slopes, relative to their size at ``x`` plus their mean size.
    """

    spans: Tensor
    fitted: Tensor

    def __init__(self, function: Callable[[Tensor], Tensor], bounds: Sequence[float], tolerance: float = 5e-7) -> None:
        super().__init__(x=ScalarLayout(1))
        self.bounds = tuple(map(float, bounds))
        if len(self.bounds) < 2 or not all(-math.inf < a < b < math.inf for a, b in pairwise(self.bounds)):
            raise ValueError(f"bounds must be two or more finite numbers in rising order, but got {bounds}.")
        if not fitting.FINEST <= tolerance < 1:
            raise ValueError(f"tolerance must be from {fitting.FINEST:g} to below 1, but got {tolerance}.")
        self.fit = _Fit(function, self.bounds, tolerance)
        sample = self.fit.evaluate(self.fit.probes)
        if sample.ndim != 2 or len(sample) != _PROBES or sample.dtype != torch.float64:
            raise ValueError(
                f"For {_PROBES} numbers, function must give float64 of shape ({_PROBES}, channels), "
                f"but gave {sample.dtype} of shape {tuple(sample.shape)}."
            )
        self.out_features = sample.shape[1]
        self.fit.renew()
        self._cast(torch.empty(0))

    def _cast(self, like: Tensor) -> None:
        """Make the buffers from the float64 numbers, so that ``.double()`` does not keep float32's rounding."""
        pieces = self.fit.pieces
        buffers = {
            "spans": torch.tensor([[0, searched_count(pieces)]]),
            "starts": searched_starts(pieces),
            "polynomials": pieces.polynomials,
            "fitted": pieces.coefficients,
        }
        with torch.inference_mode(False):
            for name, x in buffers.items():
                self.register_buffer(name, x.to(like), persistent=False)

    def _apply(self, *args: Any, **kwargs: Any) -> Table:
        super()._apply(*args, **kwargs)
        self._cast(self.spans)
        return self

    @modes.function_modes_on()
    def _refreshed(self) -> int:
        """Fit again if the function has changed, and give the table's number of rows."""
        if self.fit.function is not None and modes.is_quiet():
            with torch.no_grad():
                now = self.fit.evaluate(self.fit.probes)
            if modes.is_plain([now]) and not (now - self.fit.seen).abs().max() <= 1e-13 * now.abs().max():
                self.fit.renew()
                self._cast(self.spans)
        return len(self.fit.pieces.starts)

    @property
    def coefficients(self) -> Tensor:
        """Where a derivative may be wanted, they are computed from the function at every call."""
        fit = self.fit
        if fit.function is None or (modes.is_plain([]) and not torch.is_grad_enabled()):
            return self.fitted
        return (fit.matrix @ fit.evaluate(fit.all_knots)).to(self.spans)

    @modes.function_modes_on()
    def trace(self, x: Scalars) -> Scalars:
        rows = self._refreshed()
        assume(lambda: self._refreshed() == rows)
        refusal = f"Table expects x from {self.bounds[0]:g} to {self.bounds[-1]:g}"
        return Scalars(Lookup(self, x, refusal=refusal).columns(0, self.out_features))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.2 kept no function, and numbered a table's pieces apart from its rows."""
        super().__setstate__(state)
        if "exact" not in state:
            return
        old = {name: vars(self).pop(name) for name in ("exact", "starts", "first_rows")}
        coefficients, rows = old["exact"]["coefficients"], torch.tensor(old["first_rows"][:-1])
        polynomials = coefficients.new_zeros(len(coefficients), 1 + ORDER * (ORDER - 1))
        starts = torch.cat([old["exact"]["polynomials"][:, 0], coefficients.new_tensor(self.bounds[-1:])])
        polynomials[:, 0] = starts[torch.searchsorted(rows, torch.arange(len(coefficients)))]
        polynomials[rows] = old["exact"]["polynomials"]
        self.fit = _Fit(None, self.bounds, 0.0)
        self.fit.pieces = Pieces(polynomials, coefficients)
        like = self._buffers.pop("coefficients")
        assert like is not None
        self._cast(like)

    def extra_repr(self) -> str:
        return f"{self.out_features} channels on {self.bounds} | {len(self.fit.pieces.starts)} rows"
