"""The symmetric contraction: channel by channel, an equivariant polynomial whose weights depend on the species."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from equifuse.block import Block, freeze_empty
from equifuse.o3.features import Features, Layout
from equifuse.o3.irreps import Irrep, IrrepsLike, as_irreps
from equifuse.o3.polynomials import Polynomial, independent
from equifuse.o3.weights import spans
from equifuse.program import value as v
from equifuse.program.value import Value
from equifuse.program.view import View
from equifuse.tracing.indices import RowSpecies, Species
from equifuse.tracing.options import check_count, check_flag
from equifuse.tracing.scalars import ScalarLayout, Scalars
from equifuse.tracing.tracer import parameter

# Each row's species, or its fraction of every species, or None where there is only one.
Composition = RowSpecies | Scalars | None


def contract(x: Features, ir: Irrep, polynomials: Sequence[Polynomial], weight: View, species: Composition) -> Features:
    """``y[u] = Σ_p weight[species, p, u] path_p(x[u])``, for paths to ``ir`` that the polynomials span.

    The weights are first summed into one coefficient for each polynomial, which costs little beside the polynomial.
    """
    terms = [v.zeros(weight.shape[-1], ir.dim)]
    for polynomial in polynomials:
        coefficient = v.combine([(share, _of_species(weight[:, p], species)) for p, share in polynomial.shares])
        terms.append(polynomial(x.blocks, ir.dim) * coefficient)
    return Features.from_terms([(ir, v.add(*terms))])


def _of_species(weight: View, species: Composition) -> Value:
    if isinstance(species, Scalars):
        return v.mix(weight, species.value)
    return v.shared(weight[0] if species is None else species.choose(weight))


class SymmetricContraction(Block):
    """``y[u] = Σ_p W[s, p, u] path_p(x[u], ..., x[u])`` in a row of species ``s``, called as ``layer(x, species)``.

    The paths are a basis of all equivariant polynomials of degree 1 to ``correlation``, as in MACE's product basis.
    ``paths`` counts those of each output term. Every term of the input and the output has the same multiplicity.

    Args:
        correlation: the highest degree of the polynomials.
        species: the number of species. Without it the layer is called as ``layer(x)``.
        fractional: whether ``species`` is a matrix ``(rows, species)`` of fractions, in the place of an index.
    """

    def __init__(
        self,
        irreps_in: IrrepsLike,
        irreps_out: IrrepsLike,
        correlation: int,
        species: int | None = None,
        *,
        fractional: bool = False,
    ) -> None:
        irreps_in, irreps_out = as_irreps(irreps_in), as_irreps(irreps_out)
        count = 1 if species is None else check_count("species", species)
        kinds = ScalarLayout(count) if check_flag("fractional", fractional) else Species(count)
        if species is None:
            super().__init__(x=Layout(irreps_in))
        else:
            super().__init__(x=Layout(irreps_in), species=kinds)
        if len({mul for mul, _ in irreps_in + irreps_out}) > 1:
            raise ValueError(
                f"A contraction works channel by channel, so all terms need one multiplicity, but got {irreps_in} and "
                f"{irreps_out}. Bring them to one width with o3.Linear."
            )
        self.irreps_in, self.irreps_out = irreps_in, irreps_out
        self.correlation = check_count("correlation", correlation)
        most = _most_factors([ir.dim for _, ir in irreps_in])
        if correlation > most:
            raise ValueError(
                f"A contraction of {irreps_in} takes a correlation of at most {most}, but got {correlation}."
            )
        self.paths = [len(self._polynomials(ir)) for _, ir in irreps_out]
        self.weight_shape = (count, sum(self.paths), irreps_out[0].mul if irreps_out else 0)
        self.weight = nn.Parameter(torch.empty(self.weight_shape))
        self.reset_parameters()
        freeze_empty(self)

    def _polynomials(self, target: Irrep) -> tuple[Polynomial, ...]:
        return independent(tuple(ir for _, ir in self.irreps_in), target, self.correlation)

    def reset_parameters(self) -> None:
        for part in self.weight.detach().split(self.paths, dim=1):
            nn.init.normal_(part, std=1 / max(part.shape[1], 1))

    def trace(self, x: Features, species: Composition = None) -> Features:
        weight = parameter(self, "weight", self.weight_shape)
        terms = zip(self.irreps_out, spans([(count,) for count in self.paths]), strict=True)
        return Features.concat(
            [contract(x, ir, self._polynomials(ir), weight[:, part], species) for (_, ir), part in terms]
        )

    def extra_repr(self) -> str:
        return f"{self.irreps_in} -> {self.irreps_out} | correlation {self.correlation}"


def _most_factors(dims: Sequence[int]) -> int:
    """The highest correlation allowed. Past it, one path's table or the monomials would take minutes and gigabytes."""
    return max(n for n in range(7) if max(dims, default=1) ** n <= 7**5 and sum(dims) ** n <= 2**20)
