"""From features to the blocks of a Hermitian matrix."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from equifuse.block import Block
from equifuse.o3.features import Features, Layout
from equifuse.o3.irreps import EVEN, IrrepsLike, as_irreps, distinct
from equifuse.o3.orbitals.basis import Orbitals
from equifuse.o3.orbitals.matrix import Matrix
from equifuse.o3.species import SpeciesLinear
from equifuse.program import value as v
from equifuse.tracing.features import SymmetryError
from equifuse.tracing.indices import EdgeIndex, Edges, Index, Pointer, RowSpecies, Species, stored
from equifuse.tracing.options import check_flag
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.tracer import parameter, trace


class OrbitalHead(Block):
    """``H[e] = (B[e] + B[reverse[e]]ᵀ) / 2``, called as ``layer(x, species, edges, reverse)`` with ``x`` on edges.

    ``B`` is a linear map of ``x`` for each pair of species, coupled into a block whose rows are the source's orbitals.
    With ``onsite`` it is ``H = (B + Bᵀ) / 2``, called as ``layer(x, species)`` on nodes, with a bias on ``0e``.

    Args:
        orbitals: an :class:`Orbitals`, or its argument. It says where each species' orbitals lie in a block.
    """

    mask: Tensor

    def __init__(
        self, irreps_in: IrrepsLike, orbitals: Orbitals | Iterable[str | Sequence[int]], *, onsite: bool = False
    ) -> None:
        orbitals = orbitals if isinstance(orbitals, Orbitals) else Orbitals(orbitals)
        species, irreps_in = Species(len(orbitals.species)), as_irreps(irreps_in)
        if check_flag("onsite", onsite):
            super().__init__(x=Layout(irreps_in), species=species)
        else:
            reverse = Index(rows="edges", into="edges")
            super().__init__(x=Layout(irreps_in, rows="edges"), species=species, edges=EdgeIndex(), reverse=reverse)
        # Within one shell of one atom, an odd degree is antisymmetric.
        needed = {ir for ir, row, column in orbitals.couplings if not (onsite and row == column and ir.l % 2)}
        if missing := sorted(needed - set(distinct(irreps_in))):
            listed = ", ".join(map(str, missing))
            raise SymmetryError(f"These orbitals' blocks hold {listed}, which no map can make from {irreps_in}.")
        self.irreps_in, self.orbitals, self.onsite = irreps_in, orbitals, onsite
        self.kinds = species.count if onsite else species.count**2
        self.linear = SpeciesLinear(irreps_in, orbitals.irreps, self.kinds)
        if onsite:
            self.bias = nn.Parameter(torch.empty(self.kinds, orbitals.irreps.count(EVEN)))
        self.register_buffer("mask", torch.empty(self.kinds, orbitals.irreps.num_irreps))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """``mask`` is 1 on the copies between two shells that the species have."""
        if self.onsite:
            nn.init.zeros_(self.bias)
        orbitals = self.orbitals
        places = map(orbitals.places, range(len(orbitals.species)))
        has = self.mask.new_tensor([[i in own for i in range(len(orbitals.shells))] for own in places])
        _, rows, columns = zip(*orbitals.couplings, strict=True)
        first, second = has[:, list(rows)], has[:, list(columns)]
        self.mask.copy_(first * second if self.onsite else (first[:, None] * second).flatten(0, 1))

    def trace(
        self, x: Features, species: RowSpecies, edges: Edges | None = None, reverse: Pointer | None = None
    ) -> Matrix:
        if edges is None or reverse is None:
            half = self._half(x, species)
            return half.plus_transposed(half)
        half = stored(self._half(x, edges.source.gather(species).pair(edges.target.gather(species))))
        return half.plus_transposed(reverse.gather(half))

    def _half(self, x: Features, species: RowSpecies) -> Matrix:
        orbitals, irreps = self.orbitals, self.orbitals.irreps
        mask = species.choose(parameter(self, "mask", (self.kinds, irreps.num_irreps)))
        y = trace(self.linear, x, species, like=Layout(irreps, rows=species.layout.rows))
        if self.onsite:
            y = y.add_bias(species.choose(parameter(self, "bias", (self.kinds, irreps.count(EVEN)))))
        y *= Scalars.of(mask)
        copies = [v.take(block, [u]) for block in y.blocks for u in range(block.copies)]
        shares = enumerate(map(orbitals.entries, orbitals.couplings))
        entries = [(position, copy, k, c / 2) for copy, share in shares for position, k, c in share]
        return Matrix(orbitals.shell_irreps, v.project(entries, copies, orbitals.dim**2))

    def extra_repr(self) -> str:
        return f"{self.orbitals}, onsite={self.onsite}"
