"""Write clusters.npz: Fock matrices (Hartree-Fock/STO-3G) of random clusters of distorted water molecules.

Needs PySCF (`pip install pyscf`), which the examples themselves do not.
"""

from pathlib import Path

import numpy as np
from make_water import random_water
from pyscf import gto, scf
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

SPLITS = {"train": {1: 100, 2: 900, 3: 1600}, "validation": {2: 50, 3: 100}, "test": {5: 50, 6: 50}}
CLOSEST = np.array([[2.6, 1.7, 1.7], [1.7, 1.9, 1.9], [1.7, 1.9, 1.9]])  # between the O, H, H of two molecules, in Å
LENGTHS, ANGLES = (0.92, 1.02), (98, 111)  # within a molecule, in Å and degrees
SEED = 0


def random_cluster(rng: np.random.Generator, size: int) -> np.ndarray:
    """Each molecule lies next to an earlier one. In small clusters some lie further off, as they do in large ones."""
    molecules = [random_water(rng, LENGTHS, ANGLES)]
    while len(molecules) < size:
        furthest = 8.0 if size <= 3 and rng.random() < 0.25 else 3.2
        step = Rotation.from_quat(rng.normal(size=4)).apply([rng.uniform(2.6, furthest), 0, 0])
        new = random_water(rng, LENGTHS, ANGLES) + molecules[rng.integers(len(molecules))][0] + step
        if all((cdist(new, old) >= CLOSEST).all() for old in molecules):
            molecules.append(new)
    return np.concatenate(molecules)


def matrices(positions: np.ndarray) -> np.ndarray:
    """The upper triangles of the Fock and overlap matrices. A p shell is ordered (x, y, z), as in e3nn."""
    molecule = gto.M(atom=list(zip("OHH" * (len(positions) // 3), positions, strict=True)), basis="sto-3g", verbose=0)
    solver = scf.RHF(molecule)
    solver.conv_tol, solver.chkfile = 1e-10, None
    solver.kernel()
    if not solver.converged:
        raise RuntimeError(f"The SCF did not converge for\n{positions}")
    return np.triu([solver.get_fock(), solver.get_ovlp()]).astype(np.float32)


def main() -> None:
    rng, arrays = np.random.default_rng(SEED), {}
    for split, counts in SPLITS.items():
        for size, count in counts.items():
            positions = np.stack([random_cluster(rng, size) for _ in range(count)]).astype(np.float32)
            fock, overlap = np.stack([matrices(cluster.astype(float)) for cluster in positions], 1)
            arrays |= {f"{split}_{size}_positions": positions, f"{split}_{size}_fock": fock}
            if split == "test":
                arrays[f"{split}_{size}_overlap"] = overlap
            print(f"{split}: {count} clusters of {size}", flush=True)
    np.savez_compressed(Path(__file__).with_name("clusters.npz"), **arrays)


if __name__ == "__main__":
    main()
