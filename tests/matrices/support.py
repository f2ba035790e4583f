"""Random matrices as plain dictionaries of blocks, and what follows from those by the definitions."""

from typing import NamedTuple

import numpy as np
import scipy.linalg
import torch
from ase import Atoms
from ase.neighborlist import neighbor_list

from equifuse import matrices, o3

BASIS = {"Mo": [0, 2, 0, 1], "S": [1, 0], "H": [0]}
KPOINTS = np.array([[0, 0, 0], [0.5, 0, 0.5], [0.1, -0.23, 0.37]])


def size_of(shells):
    return sum(2 * degree + 1 for degree in shells)


def crystal(symbols="SMoSH", seed=0):
    """A skewed cell, with some atoms outside it."""
    random = np.random.default_rng(seed)
    atoms = Atoms(symbols, cell=3.5 * np.eye(3) + random.normal(0, 0.3, (3, 3)), pbc=True)
    atoms.set_scaled_positions(random.uniform(-0.5, 1.5, (len(atoms), 3)))
    return atoms


class Plain(NamedTuple):
    """``H`` and ``S`` map ``(*cell, first atom, second atom)`` to a block without padding."""

    atoms: Atoms
    H: dict
    S: dict
    spin: bool

    @classmethod
    def drawn(cls, atoms, spin=False, cutoff=4.0, seed=0):
        random, sizes = np.random.default_rng(seed), [size_of(BASIS[symbol]) for symbol in atoms.symbols]
        first, second, cells = neighbor_list("ijS", atoms, cutoff, self_interaction=True)
        keys = [tuple(key) for key in np.column_stack([cells, first, second]).tolist()]

        def hermitian(spin):
            blocks = {}
            for key in keys:
                real, imaginary = random.normal(size=(2, *[sizes[atom] * (1 + spin) for atom in key[3:]]))
                blocks[key] = real + 1j * imaginary if spin else real
            return {(a, b, c, i, j): x + blocks[-a, -b, -c, j, i].conj().T for (a, b, c, i, j), x in blocks.items()}

        overlap = {key: x / 300 for key, x in hermitian(False).items()}
        for atom, size in enumerate(sizes):
            overlap[0, 0, 0, atom, atom] += np.eye(size)
        return cls(atoms, hermitian(spin), overlap, spin)

    def at(self, k):
        atoms = range(len(self.atoms))
        overlap = {key: np.kron(np.eye(1 + self.spin), x) for key, x in self.S.items()}
        sizes = [len(self.H[0, 0, 0, atom, atom]) for atom in atoms]
        found = []
        for blocks in (self.H, overlap):
            sums = [[np.zeros((sizes[i], sizes[j]), complex) for j in atoms] for i in atoms]
            for (*cell, i, j), block in blocks.items():
                sums[i][j] += block * np.exp(2j * np.pi * np.dot(cell, k))
            found.append(np.block(sums))
        return found

    def bands(self, kpoints):
        return np.array([scipy.linalg.eigvalsh(*self.at(k)) for k in kpoints])

    def hamiltonian(self):
        """Takes the blocks to be in e3nn's convention."""
        return matrices.Hamiltonian(self._matrix(self.H, self.spin), self._matrix(self.S, False), 1.5)

    def _matrix(self, blocks, spin):
        symbols = list(dict.fromkeys(self.atoms.symbols))
        orbitals, keys = o3.Orbitals([BASIS[symbol] for symbol in symbols], spin=spin), torch.tensor(list(blocks))
        padded = np.zeros((len(keys), orbitals.size, orbitals.size), complex if spin else float)
        for place, (key, block) in zip(padded, blocks.items(), strict=True):
            place[np.ix_(*[orbitals.rows(symbols.index(self.atoms.symbols[atom])) for atom in key[3:]])] = block
        elements = tuple(Atoms(symbols).numbers.tolist())
        return matrices.BlockMatrix(self.atoms, elements, orbitals, keys[:, 3:].T, keys[:, :3], torch.tensor(padded))


def share_beyond_two_centres(overlap):
    """The share that no function of the edge's vector can fit: each copy's part that is not along its harmonic."""
    from e3nn.o3 import spherical_harmonics

    (sources, targets), atoms, couplings = overlap.edges.numpy(), overlap.atoms, overlap.orbitals.couplings
    vectors = atoms.positions[targets] - atoms.positions[sources] + overlap.shifts.numpy() @ atoms.cell.array
    x, left = overlap.orbitals.to_irreps(overlap.blocks), []
    for (ir, *_), copy in zip(couplings, x.split([coupling.ir.dim for coupling in couplings], 1), strict=True):
        harmonic = spherical_harmonics(ir.l, torch.tensor(vectors), True, "norm") * (ir.p == (-1) ** ir.l)
        left.append(copy - harmonic * (harmonic * copy).sum(1, keepdim=True))
    return float(torch.cat(left, 1).norm() / x.norm())
