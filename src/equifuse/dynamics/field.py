"""A force field ready to run: energies and their derivatives, from the pairs of any neighbour list."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from ase.data import chemical_symbols
from torch import Tensor, nn

from equifuse.dynamics.affine import BySpecies
from equifuse.dynamics.loading import Model, calling_host, read
from equifuse.dynamics.neighbours import Neighbours, Pairs
from equifuse.dynamics.network import Exact, Tabulated
from equifuse.dynamics.reading import UnsupportedModelError
from equifuse.dynamics.splines import FINEST
from equifuse.dynamics.tables import Tables
from equifuse.hosts.convert import accelerate

_DTYPES = {"float32": torch.float32, "float64": torch.float64}
_FLOAT32_TOLERANCE = 5e-7  # At which a table's error in the forces is below that of rounding.

_AGREEMENT = 1e-3  # With the host, of the largest energy. It is to catch another equation, not rounding.
_MOLECULE = np.array([[0, 0, 0], [0.41, 0.05, 0.1], [0.13, 0.47, -0.08], [-0.1, 0.22, 0.5], [0.6, 0.55, 0.3]])


class ForceField:
    """The arguments are those of :class:`equifuse.ase.Calculator`; ``exchange`` is that of the networks."""

    def __init__(
        self,
        model: Model,
        dtype: torch.dtype | str,
        head: str | None,
        tolerance: float | None,
        exchange: nn.Module | None = None,
    ) -> None:
        if dtype not in (*_DTYPES, *_DTYPES.values()):
            raise ValueError(f"dtype must be float32 or float64, but got {dtype!r}.")
        self.dtype = _DTYPES[dtype] if isinstance(dtype, str) else dtype
        if tolerance is None:
            tolerance = _FLOAT32_TOLERANCE if self.dtype is torch.float32 else 0.0
        if tolerance != 0 and not FINEST <= tolerance < 1:
            raise ValueError(f"tolerance must be 0, for no tables, or from {FINEST} to 1, but got {tolerance}.")
        with calling_host():
            self.potential = potential = read(model, head)
            self.weights = [module for module in potential.modules() if isinstance(module, BySpecies)]
            for module in self.weights:
                module.allocate(self.dtype)
            self.cutoff, self.count = potential.cutoff, len(potential.numbers)
            self.included: set[int] = set()
            self.tables = (
                Tables(potential.radial, self.cutoff, self.count, tolerance, self.dtype) if tolerance else None
            )
            self._build(None)
            self._compare_with_host(tolerance)
            if exchange is not None:
                self._build(exchange)

    def _build(self, exchange: nn.Module | None) -> None:
        self.exact, self.tabulated = Exact(self.potential, exchange, self.dtype), Tabulated(self.potential, exchange)

    def _compare_with_host(self, tolerance: float) -> None:
        """Names of classes can be shared by another version's code, and a hook can do anything."""
        positions = _MOLECULE * self.cutoff
        pairs = Neighbours(self.cutoff, 0.0)(positions, np.eye(3), np.zeros(3, bool))
        species = torch.full((len(positions),), int(np.argmax(np.array(self.potential.numbers) > 0)))
        offsets = self.potential.offsets[species]
        expected = self.potential.reference(torch.from_numpy(positions), species, pairs).detach() - offsets
        accelerate(self.potential.to(self.dtype))
        self.prepare(species)
        error = (self.energies(species, pairs, pairs.vectors.to(self.dtype)) - offsets - expected).abs().max()
        if not error <= (_AGREEMENT + 100 * tolerance) * expected.abs().max() + 1e-12 * offsets.abs().max():
            raise UnsupportedModelError(f"its own code gives other energies than its parts suggest, by {error:.2g}")

    def species_of(self, numbers: np.ndarray) -> Tensor:
        """The model's index of each atom's element."""
        present, inverse = np.unique(numbers, return_inverse=True)
        known = self.potential.numbers
        if missing := [number for number in present if number not in known]:
            lacks, has = (", ".join(chemical_symbols[z] for z in zs if z >= 0) for zs in (missing, known))
            raise ValueError(f"The model lacks the element {lacks}. It has {has}.")
        return torch.tensor([known.index(number) for number in present], dtype=torch.int64)[torch.from_numpy(inverse)]

    def prepare(self, species: Tensor) -> None:
        """Compute the weights and tables that these species need."""
        present = frozenset(species.unique().tolist())
        with calling_host():
            for new in sorted(present - self.included):
                for module in self.weights:
                    module.include(new)
                self.included.add(new)
            if self.tables is not None and present:
                self.tables.serve(present)

    def energies(
        self, species: Tensor, pairs: Pairs, vectors: Tensor, own: int | None = None, exact: bool = False
    ) -> Tensor:
        """Each atom's, in float64, from ``vectors`` in the model's dtype. Ghosts come after the ``own`` atoms."""
        ghosts = None if own is None else vectors.new_empty(len(species), 0)
        inputs: tuple[Any, ...] = (vectors, species[:own], pairs.senders, pairs.receivers, ghosts)
        if not exact and self.tables is not None and (table := self.tables.lookup(pairs, species)) is not None:
            energies = self.tabulated(*inputs, *table)
        else:
            lengths = torch.linalg.vector_norm(vectors.double(), dim=1, keepdim=True)
            hidden = self.potential.radial(lengths, species[pairs.senders], species[pairs.receivers])
            energies = self.exact(*inputs, *(h.to(self.dtype) for h in hidden))
        return energies[:, 0] + self.potential.offsets[species[:own]]

    def evaluate(self, species: Tensor, pairs: Pairs, own: int | None = None) -> tuple[Tensor, Tensor]:
        """Each atom's energy in float64, and their sum's gradient in each pair's vector."""
        with calling_host():
            vectors = pairs.vectors.to(self.dtype, copy=True).requires_grad_()
            energies = self.energies(species, pairs, vectors, own)
            (gradient,) = torch.autograd.grad(energies.sum(), vectors)
        return energies.detach(), gradient

    def hessian(self, species: Tensor, pairs: Pairs) -> np.ndarray:
        """``∂²E / ∂x ∂x`` of shape ``(3 atoms, 3 atoms)``, with no table."""
        hessian = np.zeros((len(species), 3, len(species), 3))
        with calling_host():
            vectors = pairs.vectors.to(self.dtype, copy=True).requires_grad_()
            energy = self.energies(species, pairs, vectors, exact=True).sum()
            (gradient,) = torch.autograd.grad(energy, vectors, create_graph=True)
            for atom in range(len(species) - 1):
                for axis in range(3):
                    move = torch.zeros_like(vectors)
                    move[:, axis] = (pairs.senders == atom).int() - (pairs.receivers == atom).int()
                    (change,) = torch.autograd.grad(gradient, vectors, move, retain_graph=True)
                    hessian[atom, axis] = pairs.on_atoms(change, len(species))
        hessian[-1:] = -hessian.sum(axis=0)  # Moving all atoms together changes no force.
        return hessian.reshape(3 * len(species), 3 * len(species))
