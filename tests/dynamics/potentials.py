"""Potentials as users write them, and structures to try them on."""

import numpy as np
import torch
from ase.build import bulk
from torch import nn

import equifuse
from equifuse import o3, trace

ELEMENTS = ["H", "O", "Mg", "Ca"]
CONSTANTS = {"H": -13.663181292231226, "O": -2041.8396277138045, "Mg": -5444.0345, "Ca": -70045.28385080204}


class Gated(equifuse.Potential):
    """Two convolutions, each followed by a GLU."""

    def __init__(self, width=4, cutoff=4.0, invariants="smooth", envelope=None, **info):
        super().__init__(ELEMENTS, cutoff, CONSTANTS, **info)
        hidden = f"{width}x0e+{width}x1o"
        self.embedding = nn.Embedding(len(ELEMENTS), width)
        self.harmonics = o3.SphericalHarmonics([0, 1, 2], normalize=True, normalization="component")
        self.basis, self.envelope = o3.BesselBasis(6, cutoff), envelope or o3.PolynomialCutoff(cutoff)
        self.first = o3.Convolution(f"{width}x0e", "0e+1o+2e", keep="0e+1o+2e", radial=[6, 4 * width])
        self.first_glu = o3.EquivariantGLU(self.first.irreps_out, hidden, invariants=invariants)
        self.second = o3.Convolution(hidden, "0e+1o+2e", keep="0e+1o", radial=[6, 4 * width])
        self.second_glu = o3.EquivariantGLU(self.second.irreps_out, "0e", invariants=invariants)

    def trace(self, species, vectors, edges):
        return self.network(trace(self.embedding, species), vectors, edges)

    def network(self, x, vectors, edges):
        lengths, harmonics = vectors.norms(), trace(self.harmonics, vectors)
        radial = trace(self.basis, lengths) * trace(self.envelope, lengths)
        x = trace(self.first_glu, trace(self.first, x, harmonics, radial, edges))
        return trace(self.second_glu, trace(self.second, x, harmonics, radial, edges))


class Charged(Gated):
    """It also reads a structure's charge and temperature, and subtracts a mean over the structure."""

    def __init__(self):
        super().__init__(charge=equifuse.Info(0, range(-2, 3)), heat=equifuse.Info(1.0, key="temperature"))
        self.charges = nn.Embedding(5, 4)

    def trace(self, species, vectors, edges, heat, batch, charge):
        energies = self.network(trace(self.embedding, species) * heat + trace(self.charges, charge), vectors, edges)
        return energies * (1 + batch.gather(batch.mean(energies.scalars())).apply("tanh"))


class Pairwise(equifuse.Potential):
    """A pair potential that reads both species, with a kink that depends on them. ``formula`` is the same in NumPy."""

    def __init__(self):
        super().__init__(ELEMENTS, 4.0, CONSTANTS)
        self.radii = nn.Parameter(torch.tensor([0.4, 0.7, 1.3, 1.5]))
        self.depths = nn.Parameter(torch.linspace(0.5, 2, 16))
        self.envelope = o3.CosineCutoff(4.0)

    def trace(self, species, vectors, edges):
        r = vectors.norms()
        radii = equifuse.Scalars.of(species.choose(equifuse.parameter(self, "radii")))
        reach = edges.source.gather(radii) + edges.target.gather(radii)
        pair = edges.source.gather(species).pair(edges.target.gather(species))
        well = (-((r - reach) ** 2)).apply("exp") * pair.choose(equifuse.parameter(self, "depths"))
        wall = (reach - r).apply("relu") ** 2 / r
        return edges.target.sum((wall - well) * trace(self.envelope, r))

    def formula(self, source, target, r):
        radii, depths = self.radii.detach().double().numpy(), self.depths.detach().double().numpy()
        reach = radii[source] + radii[target]
        well = np.exp(-((r - reach) ** 2)) * depths[4 * source + target]
        return (np.maximum(reach - r, 0) ** 2 / r - well) * (1 + np.cos(np.pi * r / 4)) / 2


def built(kind, **options):
    torch.manual_seed(0)
    return kind(**options).double()


def rattled(symbols="MgOCaOMgHCaO", repeat=1, seed=0):
    atoms = bulk("MgO", "rocksalt", a=4.4, cubic=True)
    atoms.symbols = symbols
    atoms = atoms.repeat(repeat)
    atoms.set_cell(atoms.cell @ [[1, 0.04, 0], [0, 0.98, 0.03], [0.02, 0, 1.03]], scale_atoms=True)
    atoms.rattle(0.15, seed=seed)
    return atoms
