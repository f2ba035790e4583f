"""The shells of each element, and the ways between irreps, blocks and whole matrices."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from equifuse.o3.clebsch_gordan import wigner_3j
from equifuse.o3.irreps import Irrep, Irreps
from equifuse.o3.orbitals.conventions import from_e3nn
from equifuse.o3.orbitals.edges import edge_keys
from equifuse.tracing.options import check_count, check_flag

_LETTERS = "spdfghi"
_SPIN = Irrep(1, 1)  # How the three Pauli matrices turn.
_PAULI = np.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])


class Coupling(NamedTuple):
    """One copy of ``ir``, in the block between two shells. These are given by their positions.

    The two shells couple to the degree ``orbital``. If the copy ``acts_on_spin``, that degree couples with the Pauli
    matrices to ``ir``; otherwise it is the degree of ``ir``.
    """

    ir: Irrep
    acts_on_spin: bool
    row: int
    column: int
    orbital: int

    @property
    def is_antihermitian(self) -> bool:
        """Whether it vanishes in an atom's own block."""
        is_odd = self.orbital % 2 == 1
        return self.row == self.column and is_odd != self.acts_on_spin


def degrees_of(shells: str | Sequence[int]) -> tuple[int, ...]:
    if not isinstance(shells, str):
        return tuple(check_count("A shell's degree", degree, least=0) for degree in shells)
    if not re.fullmatch(f"([0-9]{{0,3}}[{_LETTERS}])*", text := shells.replace(" ", "")):
        raise ValueError(f"Shells are counts and letters such as '2s2p1d', or a list of degrees, but got {shells!r}.")
    terms = [(int(n or 1), _LETTERS.index(letter)) for n, letter in re.findall("([0-9]*)(.)", text)]
    degrees = [degree for _, degree in terms]
    could_be_names = len(set(terms)) == len(terms) > 1 and all(n > degree for n, degree in terms)
    if could_be_names and (" " in shells.strip() or len(set(degrees)) < len(degrees)):
        raise ValueError(
            f"The numbers in {shells!r} look like principal quantum numbers, but Orbitals reads counts: two s shells "
            f"and a p shell are '2s1p'. For these very shells, pass their degrees, {degrees}."
        )
    return tuple(degree for n, degree in terms for _ in range(n))


class Orbitals:
    """A basis of atomic orbitals, with the maps between a matrix, its blocks between atoms, and their irreps.

    All blocks have one size, ``(size, size)``. For each degree, they hold as many shells as any species has, and
    ``self.shells`` lists those, sorted. What a species lacks is zero. Within a shell, the orbitals are e3nn's
    harmonics, so a p shell is (x, y, z).

    Args:
        shells: those of each species, as counts such as ``"2s2p1d"`` or as degrees such as ``[0, 1, 0, 1, 2]``.
        spin: whether the blocks are complex, with all ``dim`` orbitals for spin up along z and then again for spin
            down. Every method also takes such blocks as layers give them, with a last axis for the two parts.
    """

    spin = False  # For the pickles of releases without it.

    def __init__(self, shells: Iterable[str | Sequence[int]], *, spin: bool = False) -> None:
        if isinstance(shells, str):
            raise TypeError(f"Orbitals takes a list with the shells of each species, such as [{shells!r}].")
        self.species, self.spin = tuple(map(degrees_of, shells)), check_flag("spin", spin)
        most: Counter[int] = Counter()
        for degrees in self.species:
            most |= Counter(degrees)
        if not most:
            raise ValueError("Orbitals needs at least one species with a shell.")
        self.shells = tuple(sorted(most.elements()))
        *self.starts, self.dim = accumulate((2 * degree + 1 for degree in self.shells), initial=0)

    @property
    def size(self) -> int:
        """The rows of a block."""
        return 2 * self.dim if self.spin else self.dim

    @property
    def shell_irreps(self) -> Irreps:
        """How the orbitals along either axis of a block transform."""
        return Irreps([(1, (degree, (-1) ** degree)) for degree in self.shells]).simplify()

    @property
    def couplings(self) -> list[Coupling]:
        """The copies that make up a block, in the order of ``irreps``."""
        shells = [(i, Irrep(degree, (-1) ** degree)) for i, degree in enumerate(self.shells)]
        found = []
        for (row, a), (column, b) in product(shells, shells):
            for orbital in a * b:
                found.append(Coupling(orbital, False, row, column, orbital.l))
                if self.spin:
                    found += [Coupling(ir, True, row, column, orbital.l) for ir in orbital * _SPIN]
        return sorted(found)

    @property
    def irreps(self) -> Irreps:
        """The ``size²`` real numbers that make up a block, as irreps."""
        return Irreps([(1, coupling.ir) for coupling in self.couplings]).simplify()

    def places(self, species: int) -> list[int]:
        """The position in ``shells`` of each of a species' own."""
        own = self.species[species]
        return [self.shells.index(degree) + own[:i].count(degree) for i, degree in enumerate(own)]

    def rows(self, species: int) -> list[int]:
        """The row of a block that holds each of a species' own orbitals."""
        up = [self.starts[i] + m for i in self.places(species) for m in range(2 * self.shells[i] + 1)]
        return up + [self.dim + row for row in up] if self.spin else up

    def entries(self, coupling: Coupling) -> list[tuple[int, int, float]]:
        """One copy's share of a block, as (position in the flat block, component, coefficient). It keeps norms.

        With spin, the flat block holds each entry's real part and then its imaginary part.
        """
        ir, acts_on_spin, row, column, orbital = coupling
        table = wigner_3j(self.shells[row], self.shells[column], orbital) * (2 * orbital + 1) ** 0.5
        top, left = self.starts[row], self.starts[column]
        if not self.spin:
            return [((top + i) * self.dim + left + j, k, table[i, j, k]) for i, j, k in np.argwhere(table).tolist()]
        # Time reversal keeps exactly the real combinations of 1 and of i times the Pauli matrices.
        if acts_on_spin:
            spin_table = wigner_3j(orbital, 1, ir.l) * ir.dim**0.5
            table = np.einsum("ijm,mak,ast->sitjk", table, spin_table, 1j * _PAULI)
        else:
            table = np.einsum("ijk,st->sitjk", table, np.eye(2))
        parts = np.stack([table.real, table.imag]) / 2**0.5
        entries = []
        for part, s, i, t, j, k in np.argwhere(abs(parts) > 1e-14).tolist():
            position = (s * self.dim + top + i) * self.size + t * self.dim + left + j
            entries.append((2 * position + part, k, parts[part, s, i, t, j, k]))
        return entries

    def to_blocks(self, x: Tensor) -> Tensor:
        """Couple features of shape ``(..., irreps.dim)`` into blocks of shape ``(..., size, size)``."""
        _expect("x", x, (self.size**2,))
        flat = x @ torch.from_numpy(_basis(self)).to(x)
        if self.spin:
            return torch.view_as_complex(flat.unflatten(-1, (self.size, self.size, 2)))
        return flat.unflatten(-1, (self.size, self.size))

    def to_irreps(self, blocks: Tensor) -> Tensor:
        """The inverse of :meth:`to_blocks`. With spin, it drops whatever breaks time reversal."""
        blocks = self.as_blocks(blocks)
        flat = torch.view_as_real(blocks.resolve_conj()).flatten(-3) if self.spin else blocks.flatten(-2)
        return flat @ torch.from_numpy(_basis(self)).to(flat).T

    def as_blocks(self, blocks: Tensor, name: str = "blocks") -> Tensor:
        """Check the blocks' shape. With spin, also view a last axis of real and imaginary parts as complex numbers."""
        if self.spin and not blocks.is_complex():
            _expect(f"{name}, unless complex,", blocks, (self.size, self.size, 2))
            return torch.view_as_complex(blocks.contiguous())
        if blocks.is_complex() and not self.spin:
            raise TypeError(f"Only orbitals with spin have complex {name}.")
        _expect(name, blocks, (self.size, self.size))
        return blocks

    def convert(self, blocks: Tensor, source: str = "e3nn", target: str = "e3nn") -> Tensor:
        """Convert blocks from one code's order and signs of orbitals to another's. The axes stay (x, y, z)."""
        blocks = self.as_blocks(blocks)
        shells = [torch.from_numpy(from_e3nn(target, degree) @ from_e3nn(source, degree).T) for degree in self.shells]
        if source == target:
            return blocks
        if self.spin:
            shells += shells
        change = torch.block_diag(*shells).to(blocks)
        return change @ blocks @ change.T

    def assemble(
        self, onsite: Tensor | None, offsite: Tensor, species: Tensor, edge_index: Tensor, convention: str = "e3nn"
    ) -> Tensor:
        """One structure's dense matrix, with each atom's orbitals in its species' own order. Periodic images add up.

        ``onsite`` is ``None`` if the edges include one from each atom to itself.
        """
        parts = [(self.as_blocks(offsite, "offsite"), edge_index)]
        if onsite is not None:
            parts.append((self.as_blocks(onsite, "onsite"), _to_themselves(species)))
        starts, total = self._starts(species)
        matrix = parts[0][0].new_zeros(total, total)
        for blocks, pairs in parts:
            if blocks.shape[:-2] != pairs.shape[1:]:
                raise ValueError(f"Orbitals expects {pairs.shape[1]} blocks, but got the shape {tuple(blocks.shape)}.")
            blocks = self.convert(blocks, target=convention)
            for in_blocks, in_matrix in self._entries_by_pair(species, starts, pairs):
                matrix.index_put_(in_matrix, blocks[in_blocks], accumulate=True)
        return matrix

    def split(
        self, matrix: Tensor, species: Tensor, edge_index: Tensor, convention: str = "e3nn"
    ) -> tuple[Tensor, Tensor]:
        """The blocks on the atoms and on the edges of a molecule's matrix, which may have leading axes."""
        starts, total = self._starts(species)
        _expect("matrix", matrix, (total, total))
        if len(edge_keys(edge_index).unique()) < edge_index.shape[1]:
            raise ValueError(
                "Two edges join the same atoms, as a crystal's do, but one matrix holds only the sum over their "
                "periodic images. Take a crystal's blocks from equifuse.matrices."
            )
        if self.spin and not matrix.is_complex():
            matrix = torch.complex(matrix, torch.zeros_like(matrix))

        def blocks_of(pairs: Tensor) -> Tensor:
            blocks = matrix.new_zeros(*matrix.shape[:-2], pairs.shape[1], self.size, self.size)
            for (chosen, rows, columns), (down, across) in self._entries_by_pair(species, starts, pairs):
                blocks[..., chosen, rows, columns] = matrix[..., down, across]
            return self.convert(blocks, source=convention)

        return blocks_of(_to_themselves(species)), blocks_of(edge_index)

    def _starts(self, species: Tensor) -> tuple[Tensor, int]:
        """Each atom's first row in a whole matrix, and the number of rows."""
        if unknown := set(species.tolist()) - set(range(len(self.species))):
            raise IndexError(f"A species is a number from 0 to {len(self.species) - 1}, but got {min(unknown)}.")
        counts = species.new_tensor([len(self.rows(kind)) for kind in range(len(self.species))])[species]
        return counts.cumsum(0) - counts, int(counts.sum())

    def _entries_by_pair(
        self, species: Tensor, starts: Tensor, pairs: Tensor
    ) -> Iterator[tuple[tuple[Tensor, ...], tuple[Tensor, ...]]]:
        """For each pair of species, where its entries lie in the blocks of these pairs, and in a whole matrix."""
        kinds = species[pairs[0]] * len(self.species) + species[pairs[1]]
        for kind in kinds.unique().tolist():
            chosen = (kinds == kind).nonzero()[:, :, None]
            rows, columns = (starts.new_tensor(self.rows(own)) for own in divmod(kind, len(self.species)))
            down, across = (torch.arange(len(own), device=starts.device) for own in (rows, columns))
            tops, lefts = starts[pairs[:, chosen]]
            yield (chosen, rows[:, None], columns), (tops + down[:, None], lefts + across)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Orbitals) and (self.species, self.spin) == (other.species, other.spin)

    def __hash__(self) -> int:
        return hash((self.species, self.spin))

    def __repr__(self) -> str:
        return f"Orbitals({[list(degrees) for degrees in self.species]}{', spin=True' if self.spin else ''})"


@lru_cache(maxsize=4)
def _basis(orbitals: Orbitals) -> np.ndarray:
    """The matrix whose rows are the flat blocks of each component of ``orbitals.irreps``."""
    count, start = orbitals.size**2, 0
    basis = np.zeros((count, 2 * count if orbitals.spin else count))
    for coupling in orbitals.couplings:
        for position, k, coefficient in orbitals.entries(coupling):
            basis[start + k, position] = coefficient
        start += coupling.ir.dim
    return basis


def _to_themselves(species: Tensor) -> Tensor:
    return torch.arange(len(species), device=species.device).expand(2, -1)


def _expect(name: str, x: Tensor, shape: tuple[int, ...]) -> None:
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"Orbitals expects {name} to end in the shape {shape}, but got {tuple(x.shape)}.")
