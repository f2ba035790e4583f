"""One structure or a batch of them, as tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from equifuse.structures.elements import Cutoff, Element, atomic_numbers_of, cutoff_table, species_of, symbols_of
from equifuse.structures.search import find_pairs

if TYPE_CHECKING:
    from ase import Atoms

#: The names of values to keep in a graph, or a default for each name. A default of ``None`` means that there is none.
Names = Iterable[str] | Mapping[str, ArrayLike | None]


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """The atoms of one or more structures, and an edge each way between every two that are within the cutoff.

    Build one with :meth:`of`. The edges are sorted by their sources.

    Attributes:
        elements: the atomic number of each species.
        cutoff: in Å, or ``None`` if it differs between pairs of elements or between the structures.
        onsite: whether any structure has edges of length 0 from its atoms to themselves.
        species: ``(atoms,)``, the position of each atom's element in ``elements``.
        edges: ``(2, edges)``, sources first.
        vectors: ``(edges, 3)``, ``positions[target] - positions[source] + shifts @ cell``.
        shifts: ``(edges, 3)`` integers, the cell in which the target lies.
        reverse: ``(edges,)``, the number of the edge that runs back.
        batch: ``(atoms,)``, the number of each atom's structure.
        positions: ``(atoms, 3)``, in float64.
        cells: ``(structures, 3, 3)``, in float64, with the cell vectors as rows.
        periodic: ``(structures, 3)`` booleans.
        info: the values that were asked for, each with one row for every structure.
        arrays: the same, with one row for every atom.
    """

    elements: tuple[int, ...]
    cutoff: float | None
    onsite: bool
    species: Tensor
    edges: Tensor
    vectors: Tensor
    shifts: Tensor
    reverse: Tensor
    batch: Tensor
    positions: Tensor
    cells: Tensor
    periodic: Tensor
    info: dict[str, Tensor]
    arrays: dict[str, Tensor]

    @classmethod
    def of(
        cls,
        structures: Atoms | Iterable[Atoms],
        elements: Iterable[Element],
        cutoff: Cutoff,
        *,
        onsite: bool = False,
        info: Names = (),
        arrays: Names = (),
        dtype: torch.dtype | None = None,
    ) -> Graph:
        """The graph of an ASE ``Atoms``, or of a list of them as one batch.

        Args:
            elements: symbols or atomic numbers, in the order of the model's species.
            cutoff: a distance in Å; or each element's radius, ``{"Mo": 3.7, "Te": 4.2}``, which joins two atoms
                whose spheres overlap; or each pair's distance, ``{("Mo", "Te"): 7.9, ...}``.
            onsite: whether each atom also has an edge of length 0 to itself.
            info: names in ``atoms.info`` or in its calculator's results, such as ``"charge"`` or ``"energy"``.
                A dictionary also gives the value to use where a structure has none. Real numbers stay in float64.
            arrays: the same for ``atoms.arrays``, such as ``"forces"``.
            dtype: that of ``vectors``, which are computed in float64 and then cast. PyTorch's default if ``None``.
        """
        from ase import Atoms

        numbers = atomic_numbers_of(elements)
        cutoffs = cutoff_table(cutoff, numbers)
        info, arrays = _with_defaults(info), _with_defaults(arrays)
        graphs = []
        for atoms in [structures] if isinstance(structures, Atoms) else structures:
            if not isinstance(atoms, Atoms):
                raise TypeError(f"Graph.of takes an ase.Atoms or a list of them, but got a {type(atoms).__name__}.")
            species = species_of(atoms.numbers, numbers)
            edges, shifts, reverse = _edges_of(atoms, species, cutoffs, onsite)
            positions, cell = np.array(atoms.positions), np.array(atoms.cell)
            vectors = positions.take(edges[1], axis=0)
            vectors -= positions.take(edges[0], axis=0)
            vectors += shifts.astype(float) @ cell
            graph = cls(
                elements=numbers,
                cutoff=_shared(cutoffs.ravel().tolist()),
                onsite=onsite,
                species=torch.from_numpy(species),
                edges=torch.from_numpy(edges),
                vectors=torch.from_numpy(vectors).to(dtype or torch.get_default_dtype()),
                shifts=torch.from_numpy(shifts),
                reverse=torch.from_numpy(reverse),
                batch=torch.from_numpy(np.zeros(len(atoms), np.int64)),
                positions=torch.from_numpy(positions),
                cells=torch.from_numpy(cell[None]),
                periodic=torch.from_numpy(np.array([atoms.pbc])),
                info={name: _value(atoms, "info", name, default)[None] for name, default in info.items()},
                arrays={name: _value(atoms, "arrays", name, default) for name, default in arrays.items()},
            )
            graphs.append(graph)
        return cls.join(graphs)

    @classmethod
    def join(cls, graphs: Iterable[Graph]) -> Graph:
        """Several graphs as one batch. This is a ``DataLoader``'s ``collate_fn``."""
        graphs = list(graphs)
        if not graphs:
            raise ValueError("A graph needs at least one structure, but got none.")
        first = graphs[0]
        if len(graphs) == 1:
            return first
        for graph in graphs:
            if graph.elements != first.elements:
                ours, theirs = symbols_of(first.elements), symbols_of(graph.elements)
                raise ValueError(f"The graphs of a batch number their species alike, but got {ours} and {theirs}.")
            if graph.info.keys() != first.info.keys() or graph.arrays.keys() != first.arrays.keys():
                ours, theirs = [*first.info, *first.arrays], [*graph.info, *graph.arrays]
                raise ValueError(f"The graphs of a batch hold the same values, but got {ours} and {theirs}.")

        def renumbered(name: str, counted: str) -> Tensor:
            starts = accumulate((len(getattr(graph, counted)) for graph in graphs), initial=0)
            return torch.cat([getattr(graph, name) + start for graph, start in zip(graphs, starts, strict=False)], -1)

        unchanged = ("species", "vectors", "shifts", "positions", "cells", "periodic")
        return cls(
            elements=first.elements,
            cutoff=_shared(graph.cutoff for graph in graphs),
            onsite=any(graph.onsite for graph in graphs),
            edges=renumbered("edges", counted="species"),
            reverse=renumbered("reverse", counted="vectors"),
            batch=renumbered("batch", counted="cells"),
            info={name: _joined(name, [graph.info[name] for graph in graphs]) for name in first.info},
            arrays={name: _joined(name, [graph.arrays[name] for graph in graphs]) for name in first.arrays},
            **{name: torch.cat([getattr(graph, name) for graph in graphs]) for name in unchanged},
        )

    def __len__(self) -> int:
        """The number of structures."""
        return len(self.cells)

    def to(self, *args: Any, **kwargs: Any) -> Graph:
        """Move the graph as ``Tensor.to`` would. Every tensor goes to the device; only ``vectors`` take the dtype."""
        vectors = self.vectors.to(*args, **kwargs)
        return replace(self._map(lambda x: x.to(vectors.device)), vectors=vectors)

    def pin_memory(self) -> Graph:
        """Copy every tensor to pinned memory. A ``DataLoader`` with ``pin_memory=True`` calls this."""
        return self._map(Tensor.pin_memory)

    def vectors_at(self, positions: Tensor, strain: Tensor | None = None) -> Tensor:
        """The same edges' vectors at these positions, differentiably, in the dtype of ``vectors``.

        ``strain`` has the shape ``(structures, 3, 3)``. It carries each vector ``r`` to ``r + r @ strain``, so an
        energy's gradient at a strain of zero is the stress times the volume.
        """
        if positions.shape != self.positions.shape:
            raise ValueError(
                f"The positions have the shape {tuple(self.positions.shape)}, not {tuple(positions.shape)}."
            )
        if strain is not None and strain.shape != self.cells.shape:
            raise ValueError(f"A strain has the shape {tuple(self.cells.shape)}, but got {tuple(strain.shape)}.")
        positions, (sources, targets) = positions.double(), self.edges
        structures = self.batch[sources]
        vectors = positions[targets] - positions[sources] + _rows_times(self.shifts, self.cells[structures])
        if strain is not None:
            vectors = vectors + _rows_times(vectors, strain[structures])
        return vectors.to(self.vectors.dtype)

    def atoms(self, structure: int = 0) -> Atoms:
        """One structure's elements, positions and cell, as an ASE ``Atoms``."""
        from ase import Atoms

        own = self.batch == range(len(self))[structure]
        numbers = np.array(self.elements)[self.species[own].numpy(force=True)]
        positions, cell = self.positions[own].numpy(force=True), self.cells[structure].numpy(force=True)
        return Atoms(numbers, positions, cell=cell, pbc=self.periodic[structure].tolist())

    def _map(self, function: Callable[[Tensor], Tensor]) -> Graph:
        changed: dict[str, Any] = {}
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, Tensor):
                changed[field.name] = function(value)
            elif isinstance(value, dict):
                changed[field.name] = {name: function(x) for name, x in value.items()}
        return replace(self, **changed)

    def __repr__(self) -> str:
        sizes = f"structures={len(self)}, atoms={len(self.species)}, edges={len(self.vectors)}"
        return f"Graph({sizes}, elements={symbols_of(self.elements)})"


def _edges_of(
    atoms: Atoms, species: np.ndarray, cutoffs: np.ndarray, onsite: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The edges, shifts and reverse edges. Each pair is found once and mirrored, so its reverse is known."""
    present = np.unique(species)
    reach = cutoffs[np.ix_(present, present)].max(initial=cutoffs.min())
    first, second, shifts, lengths = find_pairs(atoms.positions, atoms.cell.array, atoms.pbc, reach, both_ways=False)
    if cutoffs.min() < reach:
        kept = lengths < cutoffs[species[first], species[second]]
        first, second, shifts = first[kept], second[kept], shifts[kept]
    loops, pairs = np.arange(len(atoms) if onsite else 0), np.arange(len(first))
    edges = np.stack([np.concatenate([loops, first, second]), np.concatenate([loops, second, first])])
    shifts = np.concatenate([np.zeros((len(loops), 3), shifts.dtype), shifts, -shifts])
    reverse = np.concatenate([loops, len(loops) + len(pairs) + pairs, len(loops) + pairs])

    order = np.argsort(edges[0], kind="stable")
    new_number = np.empty_like(order)
    new_number[order] = np.arange(len(order))
    return edges.take(order, axis=1), shifts.take(order, axis=0).astype(np.int64), new_number[reverse[order]]


def _shared(cutoffs: Iterable[float | None]) -> float | None:
    """The one cutoff that they all are, or ``None``."""
    first, *others = set(cutoffs)
    return None if others else first


def _joined(name: str, values: list[Tensor]) -> Tensor:
    first, *others = sorted({tuple(value.shape[1:]) for value in values})
    if others:
        raise ValueError(
            f"{name!r} needs one shape throughout a batch, and so does its default, but got {first} and {others[0]}."
        )
    return torch.cat(values)


def _rows_times(rows: Tensor, matrices: Tensor) -> Tensor:
    return (rows[:, :, None] * matrices).sum(1)


def _with_defaults(names: Names) -> dict[str, Any]:
    if isinstance(names, Mapping):
        return dict(names)
    return dict.fromkeys([names] if isinstance(names, str) else names)


def _value(atoms: Atoms, place: str, name: str, default: Any) -> Tensor:
    """A value of ``atoms.info`` or ``atoms.arrays``. ASE's readers move energies and forces into a calculator."""
    value = getattr(atoms, place).get(name)
    if value is None and name in getattr(atoms.calc, "results", {}):
        if not (changes := atoms.calc.check_state(atoms)):
            value = atoms.calc.results[name]
        elif default is None:
            raise KeyError(
                f"{atoms.get_chemical_formula()} has no {name!r}: its calculator's result is for a structure with "
                f"other {', '.join(changes)}. Compute it again, and give each structure a calculator of its own."
            )
    if value is None and default is None:
        raise KeyError(f"{atoms.get_chemical_formula()} has no {name!r} in its {place} or in its calculator's results.")
    if value is None:
        value = [default] * len(atoms) if place == "arrays" else default
    array = np.array(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name!r} must hold numbers, but it is {value!r} in {atoms.get_chemical_formula()}.")
    if place == "arrays" and array.shape[:1] != (len(atoms),):
        raise ValueError(f"{name!r} needs a row for each of {len(atoms)} atoms, but has the shape {array.shape}.")
    return torch.from_numpy(array.astype(np.float64 if array.dtype.kind == "f" else np.int64))
