"""Crystals and molecules to run force fields on."""

import numpy as np
from ase import Atoms
from ase.build import bulk

Repeat = int | tuple[int, int, int]  # How many cells lie along each axis.


def crystal(repeat: Repeat = 2, symbols: str = "MgO") -> Atoms:
    """Rattled magnesium oxide or silicon, with ``8 · repeat³`` atoms."""
    atoms = bulk("MgO", "rocksalt", a=4.21, cubic=True) if symbols == "MgO" else bulk(symbols, cubic=True)
    atoms = atoms.repeat(repeat)
    atoms.rattle(0.05, seed=0)
    return atoms


def alloy(repeat: Repeat = 2) -> Atoms:
    """The crystal, with calcium on one in four of magnesium's sites."""
    atoms = crystal(repeat)
    atoms.numbers[::8] = 20
    return atoms


def perovskite() -> Atoms:
    """The five atoms of cubic SrTiO₃."""
    sites = [(0, 0, 0), (0.5, 0.5, 0.5), (0.5, 0.5, 0), (0.5, 0, 0.5), (0, 0.5, 0.5)]
    return Atoms("SrTiO3", scaled_positions=sites, cell=[3.905] * 3, pbc=True)


def molecules(repeat: int = 3) -> Atoms:
    """A gas of ``4 · repeat³`` MgO molecules, in which an atom has a few neighbours."""
    atoms = crystal(repeat)
    atoms.set_cell(2 * atoms.cell, scale_atoms=True)
    atoms.positions[1::2] = atoms.positions[::2] + 0.4 * (atoms.positions[1::2] - atoms.positions[::2])
    return atoms


def mixture(repeat: int = 3) -> Atoms:
    """The crystal, with the elements up to bismuth on its sites in turn."""
    atoms = crystal(repeat)
    atoms.numbers = 1 + np.arange(len(atoms)) % 83
    return atoms


def hexadecane() -> Atoms:
    """A straight chain, rattled: 50 atoms."""
    sides = np.array([1, -1] * 8)
    carbons = np.stack([1.27 * np.arange(16), 0.43 * sides, np.zeros(16)], axis=1)
    hydrogens = [carbons + np.stack([0 * sides, 0.63 * sides, np.full(16, z)], axis=1) for z in (0.89, -0.89)]
    ends = carbons[[0, -1]] + [[-0.89, -0.63, 0], [0.89, 0.63, 0]]
    atoms = Atoms("C16H34", np.vstack([carbons, *hydrogens, ends]))
    atoms.rattle(0.03, seed=0)
    return atoms
