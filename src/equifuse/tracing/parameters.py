"""A parameter as an equation sees it."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from equifuse.program.activations import Activation
from equifuse.program.view import View
from equifuse.tracing.features import Features, Indices
from equifuse.tracing.scalars import Scalars


def _as_scalars(operation: Callable[[Any, Any], Any]) -> Callable[[Weight, Any], Any]:
    def method(self: Weight, other: Any) -> Any:
        return NotImplemented if isinstance(other, Features) else operation(Scalars.of(self), other)

    return method


class Weight(View):
    """A view that also takes part in arithmetic, as invariants, if it has at most one axis."""

    def __getitem__(self, key: Any) -> Any:
        keys = key if isinstance(key, tuple) else (key,)
        if not all(isinstance(item, slice | None) or hasattr(item, "__index__") for item in keys):
            got = key.layout if isinstance(key, Features | Indices) else repr(key)
            raise TypeError(
                f"A parameter is indexed by numbers and slices, but got {got}. To choose by row, declare an "
                "equifuse.Species input and write species.choose(weight)."
            )
        return super().__getitem__(key)

    def apply(self, function: str | Activation) -> Scalars:
        return Scalars.of(self).apply(function)

    def __neg__(self) -> Scalars:
        return -Scalars.of(self)

    def __matmul__(self, other: Any) -> Scalars:
        if isinstance(other, Features):
            return other @ self.T
        return Scalars.of(self) @ other

    __add__ = __radd__ = _as_scalars(operator.add)
    __mul__ = __rmul__ = _as_scalars(operator.mul)
    __sub__ = _as_scalars(operator.sub)
    __rsub__ = _as_scalars(lambda a, b: b - a)
    __truediv__ = _as_scalars(operator.truediv)
    __rtruediv__ = _as_scalars(lambda a, b: b / a)
    __pow__ = _as_scalars(operator.pow)
    __array_ufunc__ = None
