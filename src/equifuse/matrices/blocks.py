"""One matrix of one structure, as blocks between atoms."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from ase import Atoms
from numpy.typing import ArrayLike
from scipy.sparse import csr_array
from torch import Tensor

from equifuse.matrices.sparse import Pattern
from equifuse.o3.orbitals import Orbitals
from equifuse.o3.orbitals.basis import degrees_of
from equifuse.o3.orbitals.edges import edge_keys, find_edges
from equifuse.structures import Graph
from equifuse.structures.elements import species_of, symbols_of

OrbitalsLike = Orbitals | Mapping[str, str | Sequence[int]] | Iterable[str | Sequence[int]]

_SAME_PLACE = 1e-4  # Å. Text files round positions.
_MOST_ASYMMETRY = 1e-3  # Of the largest entry. A DFT code's integration grid leaves far less.


@dataclass(frozen=True, eq=False, repr=False)
class BlockMatrix:
    """``M(R)``: a block for each of some pairs of atoms, and zero for all other pairs.

    ``blocks[e]`` has rows for the orbitals of atom ``edges[0, e]``, and columns for those of atom ``edges[1, e]`` in
    the cell ``shifts[e]``. An atom's own block is among them. They are laid out as ``orbitals`` says, so they turn as
    a network's features do, whichever code they came from.

    Attributes:
        elements: the atomic number of each species of ``orbitals``.
    """

    atoms: Atoms
    elements: tuple[int, ...]
    orbitals: Orbitals
    edges: Tensor
    shifts: Tensor
    blocks: Tensor
    _atoms_at_first: Atoms = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_atoms_at_first", self.atoms.copy())
        check_species(self.orbitals, self.elements)
        count, size = len(self.blocks), self.orbitals.size
        shapes = [tuple(x.shape) for x in (self.edges, self.shifts, self.blocks)]
        expected = [(2, count), (count, 3), (count, size, size)]
        if shapes != expected:
            raise ValueError(f"The edges, shifts and blocks need the shapes {expected}, but got {shapes}.")
        if count and not 0 <= self.edges.min() <= self.edges.max() < len(self.atoms):
            raise ValueError(f"A block names an atom that is not among the structure's {len(self.atoms)}.")

    @classmethod
    def of(
        cls,
        graph: Graph,
        orbitals: OrbitalsLike,
        on_atoms: Tensor | None,
        on_edges: Tensor,
        structure: int | None = None,
    ) -> BlockMatrix:
        """The matrix that a network's heads give for a graph, or for one ``structure`` of a batch.

        ``on_atoms`` is ``None`` if the graph has on-site edges. The blocks are then not copied.
        """
        orbitals = orbitals_for(graph, orbitals)
        if structure is None and len(graph) > 1:
            raise ValueError(f"A matrix belongs to one structure, but the graph has {len(graph)}. Pass structure=.")
        graph = graph.to("cpu")
        edges, shifts = graph.edges, graph.shifts
        blocks = _on_cpu(orbitals, on_edges, "on_edges", len(shifts))
        if has_onsite_edges(graph) and on_atoms is not None:
            raise ValueError("The graph has on-site edges, which hold the atoms' own blocks. Pass on_atoms=None.")
        if on_atoms is not None:
            count = len(graph.species)
            edges = torch.cat([torch.arange(count).expand(2, -1), edges], 1)
            shifts = torch.cat([shifts.new_zeros(count, 3), shifts])
            blocks = torch.cat([_on_cpu(orbitals, on_atoms, "on_atoms", count), blocks])
        elif not has_onsite_edges(graph):
            raise ValueError("The atoms' own blocks are missing. Pass on_atoms, or build the graph with onsite=True.")
        structure = range(len(graph))[structure or 0]
        if len(graph) > 1:
            kept, earlier = graph.batch[edges[0]] == structure, (graph.batch < structure).sum()
            edges, shifts, blocks = edges[:, kept] - earlier, shifts[kept], blocks[kept]
        return cls(graph.atoms(structure), graph.elements, orbitals, edges, shifts, blocks)

    @classmethod
    def from_dense(
        cls, atoms: Atoms, basis: Mapping[str, str | Sequence[int]], matrix: ArrayLike, convention: str
    ) -> BlockMatrix:
        """A molecule's matrix without spin, whose rows go atom by atom. ``basis`` has each symbol's shells."""
        if atoms.pbc.any():
            raise ValueError("One matrix holds only the sum over a crystal's periodic images, so it gives no blocks.")
        if missing := set(atoms.symbols) - basis.keys():
            raise ValueError(f"The basis has no shells for {sorted(missing)}.")
        elements, orbitals = orbitals_of(atoms, [degrees_of(basis[symbol]) for symbol in atoms.symbols], spin=False)
        species, dense = torch.from_numpy(species_of(atoms.numbers, elements)), torch.tensor(np.asarray(matrix))
        edges = torch.cartesian_prod(*[torch.arange(len(atoms))] * 2).T
        _, blocks = orbitals.split(
            dense.to(torch.promote_types(dense.dtype, torch.float64)), species, edges, convention
        )
        return cls(atoms.copy(), elements, orbitals, edges, edges.new_zeros(edges.shape[1], 3), blocks)

    @cached_property
    def species(self) -> Tensor:
        """The position of each atom's element in ``elements``."""
        return torch.from_numpy(species_of(self.atoms.numbers, self.elements))

    @property
    def basis(self) -> dict[str, tuple[int, ...]]:
        """The degrees of the shells of each element in the structure, in the order of the matrix's rows."""
        symbols = symbols_of(self.elements)
        return {symbols[kind]: self.orbitals.species[kind] for kind in self.species.unique().tolist()}

    @property
    def starts(self) -> np.ndarray:
        """Each atom's first row in the whole matrix, and at the end the number of rows."""
        return self._pattern.starts

    def at(self, k: ArrayLike = (0, 0, 0), convention: str = "e3nn") -> csr_array:
        """``M(k) = Σ_R exp(2πi k·R) M(R)`` for ``k`` in fractions of the reciprocal cell, in the blocks' precision.

        The rows go atom by atom, each with its shells in the order of ``basis``; with spin, an atom has all its
        orbitals for spin up and then again for spin down. Without spin it is real if ``2k`` is whole.
        """
        k = np.asarray(k, float)
        if k.shape != (3,) or not np.isfinite(k).all():
            raise ValueError(f"k is three fractions of the reciprocal cell, but got {k.tolist()}.")
        phases = np.exp(2j * np.pi * (self.shifts.numpy() @ k))
        is_real = (2 * k % 1 == 0).all()
        return self._pattern.fill(self.blocks, phases.real if is_real else phases, convention)

    def block(self, first: int, second: int, shift: Sequence[int] = (0, 0, 0), convention: str = "e3nn") -> np.ndarray:
        """The block between two atoms, with the rows and columns that it has in the whole matrix."""
        count = len(self.atoms)
        if not all(-count <= atom < count for atom in (first, second)):
            raise IndexError(f"There are {count} atoms, counted from 0, but got {first} and {second}.")
        first, second = first % count, second % count
        padded = self.on(torch.tensor([[first], [second]]), torch.tensor([shift]))
        (block,) = self.orbitals.convert(padded, "e3nn", convention)
        rows, columns = (self.orbitals.rows(int(self.species[atom])) for atom in (first, second))
        return block[rows][:, columns].numpy()

    def on(self, edges: Tensor, shifts: Tensor) -> Tensor:
        """The blocks on these edges, with zeros for those that the matrix does not list."""
        found = find_edges(self.edges, self.shifts, edges, shifts)
        return self.blocks[found].masked_fill_((found < 0)[:, None, None], 0)

    def within(self, cutoff: float) -> BlockMatrix:
        """The same matrix without the blocks between atoms that are farther apart than this, in Å."""
        self.check_unmoved()
        (sources, targets), positions = self.edges.numpy(), self.atoms.positions
        vectors = positions[targets] - positions[sources] + self.shifts.numpy() @ self.atoms.cell.array
        kept = torch.from_numpy(np.linalg.norm(vectors, axis=1) <= cutoff)
        return replace(self, edges=self.edges[:, kept], shifts=self.shifts[kept], blocks=self.blocks[kept])

    def check(self) -> None:
        """Raise ``ValueError`` unless the matrix is finite, Hermitian, and lists each pair once and every atom."""
        if len(edge_keys(self.edges, self.shifts).unique()) < len(self.blocks):
            raise ValueError("A pair of atoms has two blocks in the same cell.")
        is_own = (self.edges[0] == self.edges[1]) & ~self.shifts.any(1)
        if missing := set(range(len(self.atoms))) - set(self.edges[0, is_own].tolist()):
            raise ValueError(f"Atom {min(missing)}, counted from 0, has no block of its own.")
        self.check_hermitian()

    def check_hermitian(self, name: str = "The matrix") -> None:
        """Raise ``ValueError`` unless the matrix is finite, and Hermitian to a thousandth of its largest entry."""
        if not self.blocks.isfinite().all():
            raise ValueError(f"{name} has entries that are not finite.")
        errors = (self.on(self.edges.flip(0), -self.shifts).mH - self.blocks).abs().amax((1, 2))
        if len(errors) and errors.max() > _MOST_ASYMMETRY * self.blocks.abs().max():
            worst = errors.argmax()
            raise ValueError(
                f"{name} is not Hermitian: the block of atoms {self.edges[:, worst].tolist()}, counted from 0, in "
                f"cell {self.shifts[worst].tolist()} differs from its reverse by {errors[worst]:.3g}."
            )

    def check_unmoved(self) -> None:
        """Raise ``ValueError`` if ``atoms`` was changed in place, as by ``wrap``: the blocks do not follow it."""
        if not is_same_structure(self.atoms, self._atoms_at_first):
            raise ValueError(
                "The matrix's atoms were changed in place, so its blocks no longer belong to them. "
                "Wrap, turn or rattle atoms.copy() instead."
            )

    @cached_property
    def _pattern(self) -> Pattern:
        return Pattern(self.orbitals, self.species.numpy(), self.edges.numpy())

    def __repr__(self) -> str:
        formula, spin = self.atoms.get_chemical_formula(), ", spin=True" if self.orbitals.spin else ""
        return f"BlockMatrix({formula}, basis={self.basis}, blocks={len(self.blocks)}{spin})"


def orbitals_for(graph: Graph, orbitals: OrbitalsLike) -> Orbitals:
    """The orbitals of a graph's species. A basis by symbol is put in the order of its elements."""
    if not isinstance(graph, Graph):
        raise TypeError(f"Blocks lie on a graph from equifuse.Graph.of, but got a {type(graph).__name__}.")
    if isinstance(orbitals, Mapping):
        symbols = symbols_of(graph.elements)
        if missing := set(symbols) - orbitals.keys():
            raise ValueError(f"The basis has no shells for {sorted(missing)}.")
        return Orbitals([orbitals[symbol] for symbol in symbols])
    return orbitals if isinstance(orbitals, Orbitals) else Orbitals(orbitals)


def orbitals_of(atoms: Atoms, shells: Sequence[Sequence[int]], spin: bool) -> tuple[tuple[int, ...], Orbitals]:
    """The elements in order of atomic number and their orbitals, from the degrees of each atom's shells."""
    if len(shells) != len(atoms) or not len(atoms):
        raise ValueError(f"There are {len(atoms)} atoms, and shells for {len(shells)}.")
    basis: dict[int, tuple[int, ...]] = {}
    for number, own in zip(atoms.numbers.tolist(), map(tuple, shells), strict=True):
        if basis.setdefault(number, own) != own:
            raise ValueError(
                f"All atoms of {symbols_of([number])[0]} need one basis, but have {basis[number]} and {own}."
            )
    elements = tuple(sorted(basis))
    return elements, Orbitals([basis[number] for number in elements], spin=spin)


def check_species(orbitals: Orbitals, elements: tuple[int, ...]) -> None:
    if len(orbitals.species) != len(elements):
        raise ValueError(f"{orbitals} must list the shells of each of the elements {symbols_of(elements)}.")


def is_same_structure(first: Atoms, second: Atoms) -> bool:
    periodic = first.pbc & second.pbc
    return (
        np.array_equal(first.numbers, second.numbers)
        and np.allclose(first.positions, second.positions, rtol=0, atol=_SAME_PLACE)
        and np.allclose(first.cell.array[periodic], second.cell.array[periodic], rtol=0, atol=_SAME_PLACE)
    )


def has_onsite_edges(graph: Graph) -> bool:
    return bool((graph.reverse == torch.arange(len(graph.reverse), device=graph.reverse.device)).any())


def _on_cpu(orbitals: Orbitals, blocks: Tensor, name: str, count: int) -> Tensor:
    blocks = blocks.detach().to("cpu", torch.promote_types(blocks.dtype, torch.float32))
    blocks = orbitals.as_blocks(blocks, name)
    if blocks.shape[:-2] != (count,):
        raise ValueError(f"The graph needs {count} blocks in {name}, but got the shape {tuple(blocks.shape)}.")
    return blocks
