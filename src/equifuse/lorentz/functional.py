"""The linear map and the geometric product as functions of tensors."""

from __future__ import annotations

from torch import Tensor

from equifuse.block import Block
from equifuse.lorentz.config import ConfigLike, PrimitivesConfig
from equifuse.lorentz.features import Layout, Multivectors
from equifuse.lorentz.interface import checked
from equifuse.runtime.call import call
from equifuse.runtime.checks import trailing_shape
from equifuse.tracing.features import SharedLayout
from equifuse.tracing.rules import Equation, Traceable


class LinearMap(Traceable):
    """One equation for each shape of the coefficients, all remembered by one module that ``torch.compile`` can name."""

    def equation(self, *shape: int) -> Equation:
        return Equation(Multivectors.mix, {"x": Layout(shape[1]), "coeffs": SharedLayout(shape)})


class GeometricProduct(Block):
    def trace(self, x: Multivectors, y: Multivectors) -> Multivectors:
        return x * y


_MAP = LinearMap()
_PRODUCT = GeometricProduct(x=Layout(1), y=Layout(1))


def equi_linear(x: Tensor, coeffs: Tensor, *, config: PrimitivesConfig | ConfigLike | None = None) -> Tensor:
    """``y_j = Σ_i Σ_k coeffs[j,i,k] ⟨x_i⟩_k + coeffs[j,i,5+k] ⟨x_i⟩_k I``, for ``x`` of shape ``(..., in, 16)``.

    ``coeffs`` is ``(out, in, 10)`` for the connected group and ``(out, in, 5)`` for the full one. It must fit the
    group of ``config``, if that is given.
    """
    maps = (10, 5) if config is None else (PrimitivesConfig.cast(config).num_pin_linear_basis_elements,)
    shape = trailing_shape("equi_linear", "coeffs", 3, coeffs)
    if shape is None or coeffs.ndim != 3 or shape[2] not in maps:
        got = None if shape is None else tuple(coeffs.shape)
        raise ValueError(
            f"equi_linear expects coeffs of shape (out, in, {' or '.join(map(str, maps))}), but got {got}."
        )
    return call(_MAP, (x, coeffs), shape)


def geometric_product(x: Tensor, y: Tensor, *, config: PrimitivesConfig | ConfigLike | None = None) -> Tensor:
    """``x y`` for multivectors of shape ``(..., 16)``, whose leading axes broadcast. No ``config`` changes it."""
    # Every multivector is a row of its own, so one kernel serves all channel counts.
    x, y = checked("geometric_product", "x", x, 16), checked("geometric_product", "y", y, 16)
    return call(_PRODUCT, (x.unsqueeze(-2), y.unsqueeze(-2))).squeeze(-2)
