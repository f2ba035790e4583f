"""The few levels of ``H c = E S c`` nearest an energy, by block Lanczos on ``T = (H - energy S)⁻¹ S``.

The nearest levels are the largest eigenvalues of ``T``. A block of vectors finds every member of a degenerate level,
of which a crystal has many; ARPACK's single vector can miss some.
"""

from __future__ import annotations

import numpy as np
import scipy.linalg
from scipy.sparse import csr_array

from equifuse.matrices.dissection import Dissection, Sites

_NUDGE = 1e-5 * 2**0.5  # eV. A round energy is often exactly a level, of the structure or of a part of it.
_TOLERANCE = 1e-6  # eV, for the residual. A level's error is usually near its square.
_SPARE = 8  # Vectors in a block beside those asked for.
_BLOCKS, _KEPT_BLOCKS = 20, 5  # The most in the basis, and how many of the best start it again.
_MOST_ROUNDS = 300


def nearest_states(
    hamiltonian: csr_array, overlap: csr_array, energy: float, count: int, sites: Sites
) -> tuple[np.ndarray, np.ndarray]:
    shifted = Dissection(hamiltonian - (energy + _NUDGE) * overlap, sites)
    size, width = overlap.shape[0], count + _SPARE
    # The basis is orthonormal under S. Beside it stand S times it, and T times it.
    basis = weighted = images = np.empty((size, 0), shifted.matrix.dtype)
    new = np.random.default_rng(0).standard_normal((size, width))
    for _ in range(_MOST_ROUNDS):
        for _ in range(2):
            new = np.linalg.qr(_without(new, basis, weighted))[0]
        new_weighted = overlap @ new
        normaliser = np.linalg.inv(np.linalg.cholesky(new.conj().T @ new_weighted)).conj().T
        new, new_weighted = new @ normaliser, new_weighted @ normaliser
        basis, weighted = np.hstack([basis, new]), np.hstack([weighted, new_weighted])
        images = np.hstack([images, shifted.solve(new_weighted)])

        projected = weighted.conj().T @ images
        values, mixes = np.linalg.eigh((projected + projected.conj().T) / 2)
        best = np.argsort(-abs(values))
        values, mixes = values[best], mixes[:, best]
        improved = images @ mixes[:, :width]
        new = _without(improved, basis, weighted)
        if (np.linalg.norm(new[:, :count], axis=0) <= _TOLERANCE * values[:count] ** 2).all():
            levels, states = _best_within(improved[:, :count] / values[:count], hamiltonian, overlap)
            residuals = hamiltonian @ states - overlap @ states * levels
            if np.linalg.norm(residuals, axis=0).max() <= 10 * _TOLERANCE:  # This trusts nothing of the factors.
                return levels, states
        if basis.shape[1] + width > min(_BLOCKS * width, size):
            basis, weighted, images = (x @ mixes[:, : _KEPT_BLOCKS * width] for x in (basis, weighted, images))
    raise RuntimeError(f"The levels nearest {energy} eV did not converge. An energy closer to them helps.")


def _without(vectors: np.ndarray, basis: np.ndarray, weighted: np.ndarray) -> np.ndarray:
    """The vectors less their parts along the basis."""
    return vectors - basis @ (vectors.conj().T @ weighted).conj().T


def _best_within(vectors: np.ndarray, hamiltonian: csr_array, overlap: csr_array) -> tuple[np.ndarray, np.ndarray]:
    levels, mixes = scipy.linalg.eigh(*(vectors.conj().T @ (x @ vectors) for x in (hamiltonian, overlap)))
    return levels, vectors @ mixes
