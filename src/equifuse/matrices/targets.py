"""A DFT code's blocks, lined up with a graph for training."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from equifuse.matrices.blocks import BlockMatrix, OrbitalsLike, check_species, is_same_structure, orbitals_for
from equifuse.o3.orbitals import OrbitalHead, Orbitals
from equifuse.o3.orbitals.edges import find_edges
from equifuse.structures import Graph
from equifuse.structures.elements import symbols_of


@dataclass(frozen=True, eq=False, repr=False)
class Targets:
    """The blocks that a network's heads should give for a graph. Build them with :meth:`of`.

    Attributes:
        on_atoms: ``(atoms, size, size)``, each atom's own block.
        on_edges: ``(edges, size, size)``. An edge that the matrix does not list has zeros, which is its true block.
        left_out: the largest entry of the blocks that lie beyond the graph's cutoff, which no network can then give.
    """

    graph: Graph
    orbitals: Orbitals
    on_atoms: Tensor
    on_edges: Tensor
    left_out: float

    @classmethod
    def of(cls, matrices: BlockMatrix | Iterable[BlockMatrix], graph: Graph, orbitals: OrbitalsLike) -> Targets:
        """The blocks of one matrix for each of the graph's structures, in the dtype and on the device of its vectors.

        Args:
            matrices: each structure's ``H``, or each one's ``S``.
            orbitals: those of the network's heads, with the shells of each of the graph's elements: in their
                order, or by symbol, as a ``basis`` has them.
        """
        matrices = list(matrices) if isinstance(matrices, Iterable) else [matrices]
        orbitals = orbitals_for(graph, orbitals)
        check_species(orbitals, graph.elements)
        if len(matrices) != len(graph):
            raise ValueError(f"The graph has {len(graph)} structures, but got {len(matrices)} matrices.")
        here, structures = graph.to("cpu"), torch.arange(len(graph) + 1)
        first_atom = torch.searchsorted(here.batch, structures).tolist()
        first_edge = torch.searchsorted(here.batch[here.edges[0]], structures).tolist()
        on_atoms, on_edges, left_out = [], [], 0.0
        for i, matrix in enumerate(matrices):
            _check_fit(matrix, here, i, orbitals)
            count, own = len(matrix.atoms), slice(first_edge[i], first_edge[i + 1])
            edges, shifts = here.edges[:, own] - first_atom[i], here.shifts[own]
            edges = torch.cat([torch.arange(count).expand(2, -1), edges], 1)
            shifts = torch.cat([shifts.new_zeros(count, 3), shifts])
            blocks = _in_dtype(_padded_as(orbitals, matrix.on(edges, shifts), matrix.orbitals), graph)
            on_atoms.append(blocks[:count])
            on_edges.append(blocks[count:])
            is_left_out = torch.ones(len(matrix.blocks), dtype=torch.bool)
            found = find_edges(matrix.edges, matrix.shifts, edges, shifts)
            is_left_out[found[found >= 0]] = False
            left_out = max(left_out, float(abs(matrix.blocks[is_left_out].numpy()).max(initial=0)))
        return cls(graph, orbitals, torch.cat(on_atoms), torch.cat(on_edges), left_out)

    @classmethod
    def join(cls, parts: Iterable[Targets]) -> Targets:
        """Several as one batch, with their graphs. This is a ``DataLoader``'s ``collate_fn``."""
        parts = list(parts)
        graph = Graph.join(part.graph for part in parts)
        if len(kinds := {part.orbitals for part in parts}) > 1:
            raise ValueError(f"The targets of a batch need the same orbitals, but got {kinds}.")
        on_atoms, on_edges = torch.cat([x.on_atoms for x in parts]), torch.cat([x.on_edges for x in parts])
        return cls(graph, parts[0].orbitals, on_atoms, on_edges, max(part.left_out for part in parts))

    def to(self, *args: Any, **kwargs: Any) -> Targets:
        """Move the blocks and the graph as ``Tensor.to`` would. Complex blocks stay complex."""
        graph = self.graph.to(*args, **kwargs)
        return replace(
            self, graph=graph, on_atoms=_in_dtype(self.on_atoms, graph), on_edges=_in_dtype(self.on_edges, graph)
        )

    @property
    def atom_mask(self) -> Tensor:
        """True for the entries of ``on_atoms`` that lie between two orbitals, and false for the padding."""
        has = self._has_row()
        return has[:, :, None] & has[:, None, :]

    @property
    def edge_mask(self) -> Tensor:
        """True for the entries of ``on_edges`` that lie between two orbitals, and false for the padding."""
        sources, targets = self._has_row()[self.graph.edges]
        return sources[:, :, None] & targets[:, None, :]

    def errors(self, on_atoms: Tensor | None, on_edges: Tensor | None) -> Tensor:
        """The prediction minus the target, for each entry but the padding. ``.abs().mean()`` makes it a loss.

        Either may be ``None``, as ``on_atoms`` is for a graph with on-site edges.
        """
        errors = []
        if on_atoms is not None:
            errors.append(self._difference(on_atoms, self.on_atoms, "on_atoms"))
        if on_edges is not None:
            errors.append(self._difference(on_edges, self.on_edges, "on_edges"))
        if not errors:
            raise ValueError("errors needs a prediction on the atoms, on the edges or on both.")
        return torch.cat(errors)

    def fit_heads(self, *modules: nn.Module) -> None:
        """Fit the shift and the scale of every :class:`~equifuse.o3.OrbitalHead` in the modules to these blocks."""
        graph = self.graph
        heads = [x for x in nn.ModuleList(modules).modules() if isinstance(x, OrbitalHead)]
        if len({head.onsite for head in heads}) < len(heads):
            raise ValueError("These modules have heads for several matrices. Pass only the heads that give this one.")
        if not heads:
            raise ValueError("fit_heads needs a module that holds an OrbitalHead.")
        for head in heads:
            if _shells_of(head.orbitals) != _shells_of(self.orbitals):
                raise ValueError(f"A head has {head.orbitals}, but the targets have {self.orbitals}.")
            if head.onsite:
                head.fit(self.on_atoms, graph.species)
            else:
                head.fit(self.on_edges, graph.species, graph.edges, graph.reverse)

    def _difference(self, predicted: Tensor, target: Tensor, name: str) -> Tensor:
        predicted = self.orbitals.as_blocks(predicted, name)
        if predicted.shape != target.shape:
            raise ValueError(f"{name} needs the shape {tuple(target.shape)}, but got {tuple(predicted.shape)}.")
        if all(len(own) == len(self.orbitals.shells) for own in self.orbitals.species):  # There is no padding.
            return (predicted - target).flatten()
        return (predicted - target).masked_select(self.atom_mask if name == "on_atoms" else self.edge_mask)

    def _has_row(self) -> Tensor:
        """For each atom, which rows of a block are its orbitals."""
        has = torch.zeros(len(self.orbitals.species), self.orbitals.size, dtype=torch.bool)
        for kind in range(len(has)):
            has[kind, self.orbitals.rows(kind)] = True
        return has.to(self.graph.species.device)[self.graph.species]

    def __repr__(self) -> str:
        return f"Targets({self.graph}, {self.orbitals}, left_out={self.left_out:.2g})"


def _check_fit(matrix: BlockMatrix, graph: Graph, structure: int, orbitals: Orbitals) -> None:
    if not isinstance(matrix, BlockMatrix):
        raise TypeError(f"Targets are made from a Hamiltonian's .H or .S, but got a {type(matrix).__name__}.")
    matrix.check_unmoved()
    if not is_same_structure(matrix.atoms, graph.atoms(structure)):
        raise ValueError(f"Matrix {structure} belongs to other atoms, positions or cell than the graph's structure.")
    if matrix.orbitals.spin != orbitals.spin:
        raise ValueError(f"Matrix {structure} needs orbitals with spin={matrix.orbitals.spin}, but got {orbitals}.")
    ours = dict(zip(symbols_of(graph.elements), orbitals.species, strict=True))
    for symbol, shells in matrix.basis.items():
        if sorted(shells) != sorted(ours[symbol]):
            raise ValueError(
                f"Matrix {structure} has the shells {shells} on {symbol}, but the orbitals have {ours[symbol]}."
            )


def _padded_as(orbitals: Orbitals, blocks: Tensor, own: Orbitals) -> Tensor:
    """Pad blocks for all of a model's elements. They come padded for those of one structure, as ``own`` says."""
    if own.shells == orbitals.shells:
        return blocks
    shared = tuple(
        degree for i, degree in enumerate(own.shells) if own.shells[:i].count(degree) < orbitals.shells.count(degree)
    )
    before, after = (torch.tensor(Orbitals([shared, x.shells], spin=x.spin).rows(0)) for x in (own, orbitals))
    padded = blocks.new_zeros(len(blocks), orbitals.size, orbitals.size)
    padded[:, after[:, None], after] = blocks[:, before[:, None], before]
    return padded


def _shells_of(orbitals: Orbitals) -> tuple[list[list[int]], bool]:
    """What decides the layout of the blocks."""
    return [sorted(own) for own in orbitals.species], orbitals.spin


def _in_dtype(blocks: Tensor, graph: Graph) -> Tensor:
    dtype = graph.vectors.dtype
    if blocks.is_complex():
        dtype = torch.promote_types(dtype, torch.complex64)
    return blocks.to(graph.vectors.device, dtype)
