"""Random group elements and their action on tensors, in float64. Nothing here uses the layers' own tables."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

_RAPIDITY = 0.5  # Of each boost component. Rounding errors grow exponentially with it.
_METRIC = (1.0, -1.0, -1.0, -1.0)
_INVERSIONS = {
    "": (1.0, 1.0, 1.0, 1.0),
    " with parity": _METRIC,
    " with time reversal": (-1.0, 1.0, 1.0, 1.0),
    " with parity and time reversal": (-1.0, -1.0, -1.0, -1.0),
}


def normal(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")


@dataclass(frozen=True)
class GroupElement:
    """One element of O(3) and one of the Lorentz group, so that a model may hold features of both."""

    rotation: Tensor
    reflects: bool
    lorentz: Tensor
    inversion: str

    def on_irreps(self, x: Tensor, irreps: Any, ir_mul: bool = False) -> Tensor:
        parts = x.split([mul * ir.dim for mul, ir in irreps], -1) if len(irreps) else ()
        moved = []
        for part, (mul, ir) in zip(parts, irreps, strict=True):
            matrix = self._wigner(ir.l) * (ir.p if self.reflects else 1)
            y = matrix @ part.unflatten(-1, (ir.dim, mul)) if ir_mul else part.unflatten(-1, (mul, ir.dim)) @ matrix.T
            moved.append(y.flatten(-2))
        return torch.cat(moved, -1) if moved else x

    def on_spinor_blocks(self, x: Tensor, irreps: Any) -> Tensor:
        """Blocks of a matrix with spin, whose last axis holds the real and the imaginary part."""
        pauli = torch.tensor([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]], dtype=torch.complex128)
        # U σ U† = Rᵀ σ, so this sum is U times a number. A reflection leaves spins as they are.
        spinor = torch.eye(2) + torch.einsum("ab,aij,bjk->ik", self.rotation.to(pauli), pauli, pauli)
        orbitals = self.on_irreps(torch.eye(irreps.dim, dtype=torch.float64), irreps).T
        matrix = torch.kron(spinor / torch.linalg.det(spinor).sqrt(), orbitals.contiguous())
        return torch.view_as_real(matrix @ torch.view_as_complex(x.contiguous()) @ matrix.mH)

    def on_multivectors(self, x: Tensor) -> Tensor:
        """Transform multivectors. A blade is a wedge of vectors, so each grade takes minors of the vectors' matrix."""
        blocks = []
        for grade in range(5):
            blades = [list(blade) for blade in combinations(range(4), grade)]
            minors = [self.lorentz[row][:, column].det() for row in blades for column in blades]
            blocks.append(torch.stack(minors).reshape(len(blades), len(blades)))
        return x @ torch.block_diag(*blocks).T

    def _wigner(self, degree: int) -> Tensor:
        """The matrix with ``Y(R r) = D Y(r)``, fitted to spherical harmonics."""
        from e3nn.o3 import spherical_harmonics

        points = normal(torch.Generator().manual_seed(degree), 4 * degree + 8, 3)
        before, after = (spherical_harmonics(degree, r, normalize=True) for r in (points, points @ self.rotation.T))
        return torch.linalg.lstsq(before, after, driver="gels").solution.T  # The default does not repeat exactly.


def elements(generator: torch.Generator, subgroup: bool) -> list[GroupElement]:
    """Four elements, which cover both components of O(3) and, unless ``subgroup``, all four of the Lorentz group."""
    drawn = []
    for i, inversion in enumerate([""] * 4 if subgroup else _INVERSIONS):
        spin, spacetime = normal(generator, 3, 3), normal(generator, 4, 4).triu(1)
        spacetime[0] *= _RAPIDITY
        metric, flips = (spin.new_tensor(signs).diag() for signs in (_METRIC, _INVERSIONS[inversion]))
        lorentz = flips @ torch.matrix_exp((spacetime - spacetime.T) @ metric)
        drawn.append(GroupElement(torch.matrix_exp(spin - spin.T), i % 2 == 1, lorentz, inversion))
    return drawn
