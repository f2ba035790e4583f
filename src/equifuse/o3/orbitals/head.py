"""From features to the blocks of a Hermitian matrix."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from equifuse.block import Block
from equifuse.o3.features import Features, Layout
from equifuse.o3.irreps import EVEN, Irreps, IrrepsLike, as_irreps, distinct
from equifuse.o3.orbitals.basis import Coupling, Orbitals
from equifuse.o3.orbitals.matrix import Matrix, MatrixLayout
from equifuse.o3.species import SpeciesLinear
from equifuse.program import value as v
from equifuse.program.builtin import Builtin
from equifuse.runtime.steps import own_reverse
from equifuse.tracing.features import SymmetryError
from equifuse.tracing.indices import EdgeIndex, Edges, Index, Pointer, RowSpecies, Species
from equifuse.tracing.options import check_flag
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.state import current
from equifuse.tracing.tracer import parameter, trace

_LEAST_SCALE = 1e-3  # Of the largest among a block's copies, so that one which vanishes in the data can still learn.
_MOST_MISSED = 1e-2  # Of the data's norm. If a head cannot make more than this share, `fit` warns.


class OrbitalHead(Block):
    """``H[e] = (B[e] + B[reverse[e]]†) / 2``, called as ``layer(x, species, edges, reverse)`` with ``x`` on edges.

    ``B = scale ⊙ linear(x) + shift`` is coupled into a block whose rows are the source's orbitals. The linear map has
    weights for each pair of species. ``scale`` and ``shift`` start at 1 and 0, and :meth:`fit` sets them from data.
    Only an atom's own block, on an edge that is its own reverse, is shifted.

    Args:
        orbitals: an :class:`Orbitals`, or its argument. It says where each species' orbitals lie in a block. If it
            has spin, the result has a last axis for the real and the imaginary part.
        onsite: give each atom's own block, ``H = (B + B†) / 2``, called as ``layer(x, species)`` with ``x`` on nodes.
            The linear map then has a bias on ``0e``.
        two_centre: for a matrix whose blocks depend on their two atoms alone, as the overlap's do. Those hold no
            irreps but ``0e``, ``1o``, ``2e`` and so on, and an atom's own block only ``0e``.
    """

    scale: Tensor
    shift: Tensor
    two_centre = False  # For the pickles of releases without it.

    def __init__(
        self,
        irreps_in: IrrepsLike,
        orbitals: Orbitals | Iterable[str | Sequence[int]],
        *,
        onsite: bool = False,
        two_centre: bool = False,
    ) -> None:
        orbitals = orbitals if isinstance(orbitals, Orbitals) else Orbitals(orbitals)
        species, irreps_in = Species(len(orbitals.species)), as_irreps(irreps_in)
        if check_flag("onsite", onsite):
            super().__init__(x=Layout(irreps_in), species=species)
        else:
            reverse = Index(rows="edges", into="edges")
            super().__init__(x=Layout(irreps_in, rows="edges"), species=species, edges=EdgeIndex(), reverse=reverse)
        self.irreps_in, self.orbitals, self.onsite = irreps_in, orbitals, onsite
        self.two_centre = check_flag("two_centre", two_centre)
        needed = {coupling.ir for coupling in self.couplings if not (onsite and coupling.is_antihermitian)}
        if missing := sorted(needed - set(distinct(irreps_in))):
            remedy = "" if two_centre or orbitals.spin else " An overlap needs fewer: set two_centre for one."
            raise SymmetryError(
                f"These orbitals' blocks hold {', '.join(map(str, missing))}, which no map can make from {irreps_in}."
                + remedy
            )
        irreps = self._irreps
        self.kinds = species.count if onsite else species.count**2
        self.linear = SpeciesLinear(irreps_in, irreps, self.kinds)
        if onsite:
            self.bias = nn.Parameter(torch.empty(self.kinds, irreps.count(EVEN)))
        self.register_buffer("scale", torch.empty(self._cases, irreps.num_irreps))
        self.register_buffer("shift", torch.empty(self._cases, irreps.count(EVEN)))
        self.reset_parameters()

    @property
    def couplings(self) -> list[Coupling]:
        """The copies of a block that this head makes."""
        couplings = self.orbitals.couplings
        if not self.two_centre:
            return couplings
        natural = [x for x in couplings if not x.acts_on_spin and x.ir.p == (-1) ** x.ir.l]
        if self.onsite:
            return [x for x in natural if x.ir == EVEN]
        return natural

    @property
    def _irreps(self) -> Irreps:
        return Irreps([(1, coupling.ir) for coupling in self.couplings]).simplify()

    @property
    def _cases(self) -> int:
        """The rows of ``scale`` and ``shift``. On edges, each pair of species has a second one, for an atom's own."""
        return self.kinds if self.onsite else 2 * self.kinds

    def reset_parameters(self) -> None:
        if self.onsite:
            nn.init.zeros_(self.bias)
        self.scale.copy_(self._mask())
        self.shift.zero_()

    def _mask(self) -> Tensor:
        """1 on the copies between two shells that the species have, and else 0."""
        orbitals, couplings = self.orbitals, self.couplings
        places = map(orbitals.places, range(len(orbitals.species)))
        has = self.scale.new_tensor([[i in own for i in range(len(orbitals.shells))] for own in places])
        first, second = has[:, [x.row for x in couplings]], has[:, [x.column for x in couplings]]
        if self.onsite:
            return first * second
        by_pair = (first[:, None] * second).flatten(0, 1)
        return by_pair.repeat_interleave(2, 0)

    @torch.no_grad()
    def fit(self, blocks: Tensor, species: Tensor, edges: Tensor | None = None, reverse: Tensor | None = None) -> None:
        """Set ``shift`` and ``scale`` from the blocks that this head should give. Call it before training.

        ``shift`` becomes the mean of each element's own blocks, as far as it is invariant. ``scale`` becomes the root
        mean square of what is left, for each copy and pair of species. Pairs that do not occur stay as they are.
        """
        if self.onsite:
            cases = species
        elif edges is None or reverse is None:
            raise TypeError("A head on edges is fitted as it is called: fit(blocks, species, edges, reverse).")
        else:
            pairs = species[edges[0]] * len(self.orbitals.species) + species[edges[1]]
            cases = 2 * pairs + own_reverse(reverse, *edges)
        blocks = self.orbitals.as_blocks(blocks)
        if blocks.shape[:-2] != cases.shape:
            raise ValueError(f"OrbitalHead expects {len(cases)} blocks to fit, but got {tuple(blocks.shape)}.")
        if not blocks.isfinite().all():
            raise ValueError("OrbitalHead can only be fitted to finite blocks.")
        mask, missed = self._mask(), 0.0
        scalars = [i for i, coupling in enumerate(self.couplings) if coupling.ir == EVEN]
        for case in cases.unique().tolist():
            own = blocks[cases == case].to(torch.promote_types(blocks.dtype, torch.float64))
            copies = self._copies_of(own)
            missed += float(own.abs().square().sum() - sum(x.square().sum() for x in copies))
            if self.onsite or case % 2:
                for column, i in enumerate(scalars):
                    self.shift[case, column] = mean = copies[i].mean()
                    copies[i] = copies[i] - mean
            sizes = torch.stack([x.square().mean().sqrt() for x in copies]).to(mask)
            self.scale[case] = mask[case] * sizes.clamp(min=_LEAST_SCALE * float(sizes.max()))
        norm = float(torch.linalg.vector_norm(blocks))
        if missed > (_MOST_MISSED * norm) ** 2 > 0:
            cause = "depend on other atoms, or are in another convention" if self.two_centre else "break time reversal"
            warnings.warn(f"This head cannot make {missed**0.5 / norm:.0%} of the blocks: they {cause}.", stacklevel=3)

    def _copies_of(self, blocks: Tensor) -> list[Tensor]:
        """The components of each of ``couplings`` in these blocks."""
        every = self.orbitals.couplings
        found = dict(zip(every, self.orbitals.to_irreps(blocks).split([x.ir.dim for x in every], -1), strict=True))
        return [found[coupling] for coupling in self.couplings]

    def trace(
        self, x: Features, species: RowSpecies, edges: Edges | None = None, reverse: Pointer | None = None
    ) -> Matrix:
        if edges is None or reverse is None:
            half = self._half(x, species, species)
            return half.plus_adjoint(half)
        pairs = edges.source.gather(species).pair(edges.target.gather(species))
        half = self._half(x, pairs, pairs.pair(_is_own_reverse(edges, reverse)))
        return half.plus_adjoint(reverse.gather(half))

    def _half(self, x: Features, kinds: RowSpecies, cases: RowSpecies) -> Matrix:
        irreps = self._irreps
        scalars = irreps.count(EVEN)
        y = trace(self.linear, x, kinds, like=Layout(irreps, rows=kinds.layout.rows))
        if self.onsite:
            y = y.add_bias(kinds.choose(parameter(self, "bias", (self.kinds, scalars))))
        y *= Scalars.of(cases.choose(parameter(self, "scale", (self._cases, irreps.num_irreps))))
        y = y.add_bias(cases.choose(parameter(self, "shift", (self._cases, scalars))))
        copies = [v.take(block, [u]) for block in y.blocks for u in range(block.copies)]
        shares = enumerate(map(self.orbitals.entries, self.couplings))
        entries = [(position, copy, k, c / 2) for copy, share in shares for position, k, c in share]
        layout = MatrixLayout(self.orbitals.shell_irreps, self.orbitals.spin)
        return Matrix(layout.irreps, v.project(entries, copies, layout.argument.size), layout.spin)

    def extra_repr(self) -> str:
        return f"{self.orbitals}, onsite={self.onsite}{', two_centre=True' if self.two_centre else ''}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._upgrade(self._buffers, "")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self._upgrade(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _upgrade(self, tensors: dict[str, Any], prefix: str) -> None:
        """Turn the ``mask`` of ones and zeros that release 0.2 stored into a scale, with no shift."""
        if (mask := tensors.pop(f"{prefix}mask", None)) is not None:
            scale = tensors[f"{prefix}scale"] = mask if self.onsite else mask.repeat_interleave(2, 0)
            tensors[f"{prefix}shift"] = scale.new_zeros(len(scale), self._irreps.count(EVEN))


def _is_own_reverse(edges: Edges, reverse: Pointer) -> RowSpecies:
    """1 on an edge that is its own reverse, and else 0. A ``reverse`` that does not belong to the edges is refused."""
    sources = reverse.position, edges.source.position, edges.target.position
    rows = reverse.layout.rows
    return RowSpecies(current().symbols.integers(Builtin.REVERSE, sources, rows), Species(2, rows=rows))
