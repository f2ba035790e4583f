"""The shells of each element, and the ways between irreps, blocks and whole matrices."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from equifuse.o3.clebsch_gordan import wigner_3j
from equifuse.o3.irreps import Irrep, Irreps
from equifuse.tracing.options import check_count

_LETTERS = "spdfghi"


class Coupling(NamedTuple):
    """One copy of ``ir``, in the block between two shells. These are given by their positions."""

    ir: Irrep
    row: int
    column: int


def degrees_of(shells: str | Sequence[int]) -> tuple[int, ...]:
    if not isinstance(shells, str):
        return tuple(check_count("A shell's degree", degree, least=0) for degree in shells)
    if not re.fullmatch(f"([0-9]{{0,3}}[{_LETTERS}])*", text := shells.replace(" ", "")):
        raise ValueError(f"Shells are counts and letters such as '2s2p1d', or a list of degrees, but got {shells!r}.")
    return tuple(_LETTERS.index(letter) for n, letter in re.findall("([0-9]*)(.)", text) for _ in range(int(n or 1)))


class Orbitals:
    """The shells of each species, as counts such as ``"2s2p1d"`` or as degrees such as ``[0, 1, 0, 1, 2]``.

    All blocks have one size, ``(dim, dim)``. They hold ``shells``: of each degree as many as any species has, sorted.
    What a species lacks is zero. Within a shell, the orbitals are e3nn's harmonics, so a p shell is (x, y, z).
    """

    def __init__(self, shells: Iterable[str | Sequence[int]]) -> None:
        if isinstance(shells, str):
            raise TypeError(f"Orbitals takes a list with the shells of each species, such as [{shells!r}].")
        self.species = tuple(map(degrees_of, shells))
        most: Counter[int] = Counter()
        for degrees in self.species:
            most |= Counter(degrees)
        if not most:
            raise ValueError("Orbitals needs at least one species with a shell.")
        self.shells = tuple(sorted(most.elements()))
        *self.starts, self.dim = accumulate((2 * degree + 1 for degree in self.shells), initial=0)

    @property
    def shell_irreps(self) -> Irreps:
        """How either axis of a block transforms."""
        return Irreps([(1, (degree, (-1) ** degree)) for degree in self.shells]).simplify()

    @property
    def couplings(self) -> list[Coupling]:
        """The copies that make up a block, in the order of ``irreps``."""
        shells = list(enumerate(Irrep(degree, (-1) ** degree) for degree in self.shells))
        return sorted(Coupling(ir, row, column) for (row, a), (column, b) in product(shells, shells) for ir in a * b)

    @property
    def irreps(self) -> Irreps:
        """The ``dim²`` numbers of a block, as irreps."""
        return Irreps([(1, coupling.ir) for coupling in self.couplings]).simplify()

    def places(self, species: int) -> list[int]:
        """The position in ``shells`` of each of a species' own."""
        own = self.species[species]
        return [self.shells.index(degree) + own[:i].count(degree) for i, degree in enumerate(own)]

    def entries(self, coupling: Coupling) -> list[tuple[int, int, float]]:
        """One copy's share of a block, as (position in the flat block, component, coefficient). It keeps norms."""
        ir, row, column = coupling
        table = wigner_3j(self.shells[row], self.shells[column], ir.l) * ir.dim**0.5
        corner = self.starts[row] * self.dim + self.starts[column]
        return [(corner + i * self.dim + j, k, table[i, j, k]) for i, j, k in np.argwhere(table).tolist()]

    def to_blocks(self, x: Tensor) -> Tensor:
        """``(..., irreps.dim)`` to ``(..., dim, dim)``."""
        _expect("x", x, (self.dim**2,))
        return (x @ self._basis(x)).unflatten(-1, (self.dim, self.dim))

    def to_irreps(self, blocks: Tensor) -> Tensor:
        """The inverse of :meth:`to_blocks`."""
        _expect("blocks", blocks, (self.dim, self.dim))
        return blocks.flatten(-2) @ self._basis(blocks).T

    def assemble(self, onsite: Tensor, offsite: Tensor, species: Tensor, edge_index: Tensor) -> Tensor:
        """One structure's matrix, with each atom's orbitals in its species' own order. Periodic images add up."""
        atoms = torch.arange(len(species), device=species.device)
        pairs = torch.cat([atoms.expand(2, -1), edge_index], 1)
        padded = onsite.new_zeros(len(atoms), len(atoms), self.dim, self.dim)
        padded = padded.index_put(tuple(pairs), torch.cat([onsite, offsite]), accumulate=True)
        kept = self._kept(species)
        return padded.transpose(1, 2).flatten(2).flatten(0, 1)[kept[:, None], kept]

    def split(self, matrix: Tensor, species: Tensor, edge_index: Tensor) -> tuple[Tensor, Tensor]:
        """The blocks on the atoms and on the edges of a molecule's matrix, which may have leading axes."""
        kept, atoms = self._kept(species), torch.arange(len(species), device=species.device)
        _expect("matrix", matrix, (len(kept), len(kept)))
        padded = matrix.new_zeros(*matrix.shape[:-2], len(atoms) * self.dim, len(atoms) * self.dim)
        padded[..., kept[:, None], kept] = matrix
        blocks = padded.unflatten(-1, (-1, self.dim)).unflatten(-3, (-1, self.dim)).transpose(-3, -2)
        return blocks[..., atoms, atoms, :, :], blocks[..., edge_index[0], edge_index[1], :, :]

    def _kept(self, species: Tensor) -> Tensor:
        """Where the atoms' orbitals lie along a padded matrix."""
        own = {
            kind: [self.starts[i] + m for i in self.places(kind) for m in range(2 * self.shells[i] + 1)]
            for kind in range(len(self.species))
        }
        if unknown := set(kinds := species.tolist()) - own.keys():
            raise IndexError(f"A species is a number from 0 to {len(own) - 1}, but got {min(unknown)}.")
        kept = [atom * self.dim + i for atom, kind in enumerate(kinds) for i in own[kind]]
        return torch.tensor(kept, dtype=torch.int64, device=species.device)

    def _basis(self, like: Tensor) -> Tensor:
        basis, start = np.zeros((self.dim**2, self.dim**2)), 0
        for coupling in self.couplings:
            for position, k, coefficient in self.entries(coupling):
                basis[start + k, position] = coefficient
            start += coupling.ir.dim
        return torch.from_numpy(basis).to(like)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Orbitals) and self.species == other.species

    def __hash__(self) -> int:
        return hash(self.species)

    def __repr__(self) -> str:
        return f"Orbitals({[list(degrees) for degrees in self.species]})"


def reverse_edges(edge_index: Tensor, shifts: Tensor | None = None) -> Tensor:
    """For each edge, the number of the one that runs back. ``shifts`` are a crystal's ``(edges, 3)`` cells."""
    cells = edge_index.new_zeros(edge_index.shape[1], 0) if shifts is None else shifts.to(edge_index.dtype)
    forward, backward = torch.cat([edge_index.T, cells], 1), torch.cat([edge_index.flip(0).T, -cells], 1)
    names, wanted = torch.unique(torch.cat([forward, backward]), dim=0, return_inverse=True)[1].view(2, -1)
    if len(names.unique()) < len(names):
        raise ValueError("Two edges join the same atoms in the same cell. For a crystal, pass shifts.")
    if not (found := torch.isin(wanted, names)).all():
        raise ValueError(
            f"A Hermitian matrix needs each edge both ways, but edge {int(found.int().argmin())} has no reverse."
        )
    return names.argsort()[wanted]


def _expect(name: str, x: Tensor, shape: tuple[int, ...]) -> None:
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"Orbitals expects {name} to end in the shape {shape}, but got {tuple(x.shape)}.")
