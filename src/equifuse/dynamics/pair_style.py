"""What LAMMPS's ``pair_style mliap unified`` loads and calls."""

from __future__ import annotations

import pickle
import tempfile
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ase.data import chemical_symbols

from equifuse.dynamics.exchange import Exchange
from equifuse.dynamics.field import ForceField
from equifuse.dynamics.neighbours import Pairs

_CONNECT = 'python connect input 1 SELF format p here "from equifuse.lammps import connect"\npython connect invoke'

connected: list[Any] = []


def prepare(
    model: Path, output: Path, dtype: str = "float32", head: str | None = None, tolerance: float | None = None
) -> str:
    """Write the file that ``pair_style`` reads, and return the lines that load it. The options are the calculator's."""
    if output.suffix != ".pkl":
        raise ValueError(f"LAMMPS reads a file by its suffix, which must be .pkl, but got {output}.")
    built = ForceField(model, dtype, head, tolerance)
    elements = [chemical_symbols[max(number, 0)] for number in built.potential.numbers]
    style = PairStyle(model.name, model.read_bytes(), (dtype, head, tolerance), elements, built.cutoff / 2)
    output.write_bytes(pickle.dumps(style))
    return f'{_CONNECT}\npair_style mliap unified "{output}" 0\npair_coeff * * <the element of each atom type>'


@dataclass
class PairStyle:
    """A model's file, with the attributes and methods that ML-IAP asks for. The cutoff is twice ``rcutfac``."""

    name: str
    contents: bytes = field(repr=False)
    options: tuple[str, str | None, float | None]
    element_types: list[str]
    rcutfac: float
    ndescriptors: int = 1
    nparams: int = 1

    def compute_descriptors(self, data: Any) -> None:
        return

    def compute_gradients(self, data: Any) -> None:
        return

    def compute_forces(self, data: Any) -> None:
        if not connected:
            raise RuntimeError(f"The input script must call connect first:\n{_CONNECT}")
        (lammps,) = connected
        world = lammps.get_mpi_comm()
        try:
            if not hasattr(self, "field"):
                self._start(lammps, world)
            self._compute(lammps, data)
        except Exception:
            if world.size > 1:  # The other ranks would wait for this one for ever.
                traceback.print_exc()
                world.Abort(1)
            raise

    def _start(self, lammps: Any, world: Any) -> None:
        if (units := lammps.extract_global("units")) != "metal":
            raise ValueError(f"The model works in eV and Å, so units must be metal, but they are {units}.")
        self.exchange = Exchange(world)
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, Path(self.name).name)).write_bytes(self.contents)
            self.field = ForceField(path, *self.options, self.exchange)

    def _compute(self, lammps: Any, data: Any) -> None:
        own, total = data.nlistatoms, data.ntotal
        if own != lammps.extract_setting("nlocal"):
            raise ValueError("The model must cover all atoms: it cannot be one part of a hybrid pair style.")
        tags = lammps.numpy.extract_atom("id", nelem=total)[:total] if total else np.empty(0, np.int64)
        if not tags.all():
            raise ValueError("Atoms need IDs: remove atom_modify id no.")
        self.exchange.update(tags, own)
        rows = self.exchange.rows
        species = torch.zeros(own + int(self.exchange.received.sum()), dtype=torch.int64)
        species[rows] = _integers(data, "elems", total)
        self.field.prepare(species)
        vectors = torch.from_numpy(data.rij) if data.npairs else torch.empty(0, 3, dtype=torch.float64)
        senders, receivers = rows[_integers(data, "pair_j", data.npairs)], _integers(data, "pair_i", data.npairs)
        pairs = Pairs(senders, receivers, vectors, torch.linalg.vector_norm(vectors, dim=1))
        energies, gradient = self.field.evaluate(species, pairs, own)
        data.energy = float(energies.sum())
        if own:
            data.eatoms = energies.numpy()[data.iatoms[:own]]
        if data.npairs:
            data.update_pair_forces(gradient.double().numpy())


def _integers(data: Any, name: str, count: int) -> torch.Tensor:
    """ML-IAP cannot make an empty array."""
    return torch.tensor(getattr(data, name)[:count] if count else [], dtype=torch.int64)
