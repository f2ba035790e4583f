"""Real spherical harmonics, with e3nn's basis, signs and options."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from equifuse.block import Block
from equifuse.o3.clebsch_gordan import couple, factor, wigner_3j
from equifuse.o3.features import Features, Layout
from equifuse.o3.irreps import Irreps, IrrepsLike, as_irreps
from equifuse.program import functions as f
from equifuse.program import value as v
from equifuse.program.value import Value
from equifuse.tracing.features import SymmetryError
from equifuse.tracing.options import check_choice, check_count, check_flag

# The norm of the harmonics of one degree on the unit sphere, from their number.
_NORMS: dict[str, Callable[[int], float]] = {
    "integral": lambda dim: math.sqrt(dim / (4 * math.pi)),
    "component": math.sqrt,
    "norm": lambda dim: 1.0,
}
# A shorter vector has no direction. Second derivatives pass through 1 / length³, which must fit float32.
_SHORTEST = 1e-10


def spherical_harmonics(x: Features, irreps_out: IrrepsLike, normalize: bool, normalization: str) -> Features:
    """The equation of :class:`SphericalHarmonics`. Degree ``l + 1`` is the top part of degree ``l`` times ``x``."""
    irreps_out = _checked(x.irreps, as_irreps(irreps_out))
    vector = v.concat([block for block in x.blocks if block.copies])
    if normalize:
        vector = _direction(vector)
    degrees = [v.fill(1.0), vector]
    for n in range(1, max((ir.l for _, ir in irreps_out), default=0)):
        # On the polar axis only the middle component is not zero, and it is 1.
        on_axis = wigner_3j(n, 1, n + 1)[n, 1, n + 1]
        degrees.append(couple((n, 1, n + 1), degrees[n], vector) * factor((n, 1, n + 1), 1 / on_axis))
    norm = _NORMS[check_choice("normalization", normalization, _NORMS)]
    return Features.from_terms([(ir, v.take(degrees[ir.l] * norm(ir.dim), [0] * mul)) for mul, ir in irreps_out])


class SphericalHarmonics(Block):
    """``Y_l(x)`` or ``Y_l(x / |x|)`` for each degree ``l``. It is e3nn's ``o3.SphericalHarmonics``, for any degree.

    Args:
        irreps_out: a degree, a list of degrees, or irreps such as ``"0e+1o+2e"``.
        normalize: whether to take the direction of ``x``. That of a vector shorter than 1e-10 is zero, and so are its
            derivatives of every order.
        normalization: on the unit sphere, each degree has the norm 1 (``"norm"``), ``√(2l + 1)`` (``"component"``),
            or ``√((2l + 1) / 4π)`` (``"integral"``).
        irreps_in: ``"1o"``, or ``"1e"`` for a pseudovector. By default ``irreps_out`` decides.
    """

    def __init__(
        self,
        irreps_out: int | Iterable[int] | IrrepsLike,
        normalize: bool,
        normalization: str = "integral",
        irreps_in: IrrepsLike | None = None,
    ) -> None:
        if not isinstance(irreps_out, str | Irreps):
            parity = 1 if irreps_in is not None and as_irreps(irreps_in) == Irreps("1e") else -1
            given = irreps_out if isinstance(irreps_out, Iterable) else [irreps_out]
            degrees = [check_count("A degree", n, least=0) for n in given]
            irreps_out = [(1, (n, parity**n)) for n in degrees]
        irreps_out = as_irreps(irreps_out).simplify()
        if irreps_in is None:
            is_pseudovector = any(ir.l % 2 == 1 and ir.p == 1 for _, ir in irreps_out)
            irreps_in = "1e" if is_pseudovector else "1o"
        super().__init__(x=Layout(irreps_in))
        self.irreps_in = as_irreps(irreps_in)
        self.irreps_out = _checked(self.irreps_in, irreps_out)
        self.normalize = check_flag("normalize", normalize)
        self.normalization = check_choice("normalization", normalization, _NORMS)

    def trace(self, x: Features) -> Features:
        return spherical_harmonics(x, self.irreps_out, self.normalize, self.normalization)

    def extra_repr(self) -> str:
        return f"{self.irreps_in} -> {self.irreps_out}"


def _direction(vector: Value) -> Value:
    square = v.dot(vector, vector)
    return vector * f.where(square - _SHORTEST**2, f.rsqrt(f.maximum(square, _SHORTEST**2)), 0)


def _checked(irreps_in: Irreps, irreps_out: Irreps) -> Irreps:
    if irreps_in.simplify() not in (Irreps("1o"), Irreps("1e")):
        raise SymmetryError(f"Spherical harmonics are functions of one vector, 1x1o or 1x1e, but got {irreps_in}.")
    parity = irreps_in.simplify()[0].ir.p
    for _, ir in irreps_out:
        if ir.p != parity**ir.l:
            raise SymmetryError(f"Degree l has the parity of the vector's l-th power, so {irreps_in} cannot give {ir}.")
    return irreps_out
