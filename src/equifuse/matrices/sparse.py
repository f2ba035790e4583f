"""From blocks to a sparse matrix, a few atoms at a time, so that little memory is needed beside the result."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
import torch
from scipy.sparse import bsr_array, csr_array
from torch import Tensor

from equifuse.o3.orbitals import Orbitals

_CHUNK = 2**18  # Entries of blocks that are worked on together. They stay in the processor's cache.


class Pattern:
    """Where each edge's block lies in the whole matrix. Edges that join the same two atoms are one *pair*."""

    def __init__(self, orbitals: Orbitals, species: np.ndarray, edges: np.ndarray) -> None:
        self.orbitals, atoms = orbitals, len(species)
        own = [np.array(orbitals.rows(kind), int) for kind in range(len(orbitals.species))]
        sizes = np.array([len(rows) for rows in own])[species]
        self.starts = np.concatenate([[0], sizes.cumsum()])
        # For each row of the result, its row in a matrix where every atom has a whole block.
        self.padded = np.concatenate([own[kind] + atom * orbitals.size for atom, kind in enumerate(species)])
        self.is_padded = not np.array_equal(self.padded, np.arange(atoms * orbitals.size))

        keys = edges[0] * atoms + edges[1]
        self.order = np.argsort(keys, kind="stable")
        keys = keys[self.order]
        self.first_edge = np.flatnonzero(np.diff(keys, prepend=-1, append=atoms**2))  # Of each pair, and the end.
        sources, self.targets = np.divmod(keys[self.first_edge[:-1]], atoms)
        self.first_pair = np.searchsorted(sources, np.arange(atoms + 1))  # Of each atom, and the end.

        row_lengths = np.bincount(sources, sizes[self.targets], atoms).astype(np.int64).repeat(sizes)
        index_type = np.int32 if row_lengths.sum() < 2**31 else np.int64
        self.first_entry = np.concatenate([[0], row_lengths.cumsum()]).astype(index_type)  # Of each row, and the end.

    def fill(self, blocks: Tensor, phases: np.ndarray, convention: str) -> csr_array:
        """The sum of the edges' blocks times their phases."""
        dtype = blocks.numpy().dtype
        phases = phases.astype(np.promote_types(dtype, np.complex64) if np.iscomplexobj(phases) else dtype)
        count, size = self.first_entry[-1], self.starts[-1]
        data, columns = np.empty(count, phases.dtype), np.empty(count, self.first_entry.dtype)
        chunk_of_atom = self.first_edge[self.first_pair] * self.orbitals.size**2 // _CHUNK
        bounds = np.flatnonzero(np.diff(chunk_of_atom[:-1], prepend=-1, append=-1))
        for first, stop in pairwise(bounds.tolist()):
            rows = self._rows(first, stop, blocks, phases, convention)
            place = slice(self.first_entry[self.starts[first]], self.first_entry[self.starts[stop]])
            data[place], columns[place] = rows.data, rows.indices
        return csr_array((data, columns, self.first_entry.copy()), shape=(size, size))

    def _rows(self, first: int, stop: int, blocks: Tensor, phases: np.ndarray, convention: str) -> csr_array:
        """The rows of the atoms from ``first`` to ``stop``."""
        size, first_pair = self.orbitals.size, self.first_pair[first : stop + 1]
        first_edge = self.first_edge[first_pair[0] : first_pair[-1] + 1]
        edges = self.order[first_edge[0] : first_edge[-1]]
        own = torch.from_numpy(blocks.numpy().take(edges, axis=0))
        terms = self.orbitals.convert(own, target=convention).numpy().reshape(len(edges), size * size)
        shape = len(first_edge) - 1, len(edges)
        sums = csr_array((phases[edges], np.arange(len(edges)), first_edge - first_edge[0]), shape=shape) @ terms

        targets = self.targets[first_pair[0] : first_pair[-1]].astype(np.int32)
        layout = sums.reshape(-1, size, size), targets, (first_pair - first_pair[0]).astype(np.int32)
        rows = bsr_array(layout, shape=((stop - first) * size, (len(self.starts) - 1) * size)).tocsr()
        if not self.is_padded:
            return rows
        own_rows = self.padded[self.starts[first] : self.starts[stop]] - first * size
        return rows[own_rows][:, self.padded]
