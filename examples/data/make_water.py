"""Write water.npz: Kohn-Sham Fock matrices (PBE/def2-SVP) of distorted, randomly rotated water molecules.

Needs PySCF (`pip install pyscf`), which the examples themselves do not.
"""

from pathlib import Path

import numpy as np
from pyscf import dft, gto
from scipy.spatial.transform import Rotation

GEOMETRIES = 400
SEED = 0

Range = tuple[float, float]


def random_water(rng: np.random.Generator, lengths: Range = (0.85, 1.15), angles: Range = (90, 120)) -> np.ndarray:
    """Positions of O, H, H in ångström, with the oxygen at the origin."""
    first, second = rng.uniform(*lengths, size=2)
    angle = np.radians(rng.uniform(*angles))
    flat = np.array([[0, 0, 0], [first, 0, 0], [second * np.cos(angle), second * np.sin(angle), 0]])
    return Rotation.from_quat(rng.normal(size=4)).apply(flat)


def fock_matrix(positions: np.ndarray) -> np.ndarray:
    """The converged Fock matrix in hartree, with every shell ordered m = -l, ..., l."""
    molecule = gto.M(atom=list(zip("OHH", positions, strict=True)), basis="def2-svp", verbose=0)
    scf = dft.RKS(molecule, xc="pbe")
    scf.conv_tol = 1e-10
    scf.kernel()
    if not scf.converged:
        raise RuntimeError(f"The SCF did not converge for\n{positions}")

    # PySCF orders all shells by m except p, which it keeps as (x, y, z) instead of (y, z, x).
    order = np.arange(molecule.nao)
    for px in molecule.search_ao_label("px"):
        order[px : px + 3] = px + 1, px + 2, px
    return scf.get_fock()[np.ix_(order, order)]


def main() -> None:
    rng = np.random.default_rng(SEED)
    positions = np.stack([random_water(rng) for _ in range(GEOMETRIES)])
    fock = np.stack([fock_matrix(molecule) for molecule in positions])
    np.savez_compressed(Path(__file__).with_name("water.npz"), positions=positions, fock=fock.astype(np.float32))


if __name__ == "__main__":
    main()
