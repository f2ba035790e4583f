"""Make silicon/: the Hamiltonians of small, rattled cells of silicon and of the perfect crystal, as DeepH folders."""

from pathlib import Path

import numpy as np
from ase import Atoms
from ase.build import bulk
from pyscf.pbc import dft, gto

from equifuse import matrices

FOLDER = Path(__file__).parent / "silicon"
CUTOFF = 7.0  # Å. No entry beyond it reaches 1 meV.
PERFECT = bulk("Si", a=5.43)
# Each kind of cell, its mesh of k-points, and how many to make. All meshes are about equally fine.
CELLS = [
    (PERFECT, [4, 4, 4], 12),
    (PERFECT * (2, 1, 1), [2, 4, 4], 12),
    (bulk("Si", a=5.43, cubic=True), [3, 3, 3], 9),
]


def rattled(atoms: Atoms, random: np.random.Generator) -> Atoms:
    """Strained by about 1%, with each coordinate moved by a spread of 0.02 to 0.08 Å."""
    atoms, strain = atoms.copy(), random.normal(0, 0.01, (3, 3))
    atoms.set_cell(atoms.cell @ (np.eye(3) + (strain + strain.T) / 2), scale_atoms=True)
    atoms.positions += random.normal(0, random.uniform(0.02, 0.08), atoms.positions.shape)
    return atoms


def compute(atoms: Atoms, mesh: list[int], folder: Path) -> None:
    cell = gto.Cell(atom=[(atom.symbol, atom.position) for atom in atoms], a=atoms.cell.array, verbose=0)
    # Without its widest Gaussian, the basis is about as confined as those of SIESTA and OpenMX.
    cell.set(basis="gth-szv", pseudo="gth-pade", exp_to_discard=0.1, ke_cutoff=30, precision=1e-7).build()
    calculation = dft.KRKS(cell, cell.make_kpts(mesh), xc="lda,pz").multigrid_numint().run(conv_tol=1e-8)
    whole = matrices.from_pyscf(calculation)
    near = matrices.Hamiltonian(whole.H.within(CUTOFF), whole.S.within(CUTOFF), whole.fermi_energy)
    matrices.write(folder, near, dtype=np.float32, overwrite=True)
    error = abs(near.bands(cell.get_scaled_kpts(calculation.kpts)) - 27.211386 * np.array(calculation.mo_energy))
    print(f"{folder.name}: {near}; its levels are within {1e3 * error.max():.1f} meV of PySCF's", flush=True)


if __name__ == "__main__":
    random = np.random.default_rng(0)
    compute(PERFECT, [4, 4, 4], FOLDER / "perfect")
    for atoms, mesh, count in CELLS:
        for i in range(count):
            split = "train" if i < count - 2 else "test"
            compute(rattled(atoms, random), mesh, FOLDER / split / f"Si{len(atoms)}-{i:02}")
