"""SO(2) convolutions with the weights of an ``o3.SO2Convolution`` that has complex ones."""

from __future__ import annotations

import torch
from e3nn.o3 import wigner_D, xyz_to_angles
from torch import Tensor, nn

from equifuse import o3
from references.hosts.deeptb import import_deeptb


def matrices(layer: o3.SO2Convolution) -> list[Tensor]:
    """Each order's ``(in, out)`` weights with their normalisation, as complex numbers."""
    sizes = [sum(mul for mul, ir in layer.irreps_in if ir.l >= m) for m in range(layer.irreps_in.lmax + 1)]
    imaginary = torch.cat([torch.zeros(sizes[0] ** 2), layer.imaginary_weight])
    parts = torch.complex(layer.weight, imaginary).detach().split([n * n for n in sizes])
    return [w.view(n, n) / (2 * n if m else n) ** 0.5 for m, (w, n) in enumerate(zip(parts, sizes, strict=True))]


class Tidy(nn.Module):
    """Batched rotations around one matrix product for each order. Its rotations are computed beforehand, for free."""

    def __init__(self, layer: o3.SO2Convolution, vectors: Tensor) -> None:
        super().__init__()
        self.mul, self.dims = layer.irreps_in[0].mul, [ir.dim for _, ir in layer.irreps_in]
        degrees, (alpha, beta) = range(len(self.dims)), xyz_to_angles(vectors)
        rotations = vectors.new_zeros(len(vectors), sum(self.dims), sum(self.dims))
        for n in degrees:
            rotations[:, n**2 : (n + 1) ** 2, n**2 : (n + 1) ** 2] = wigner_D(n, alpha, beta, 0 * alpha).mT
        by_order = [n * n + n + side for m in degrees for side in sorted({-m, m}) for n in degrees[m:]]
        self.rotations = rotations[:, by_order]
        first, *others = matrices(layer)
        pairs = [torch.cat([torch.cat([w.real, w.imag], 1), torch.cat([-w.imag, w.real], 1)]) for w in others]
        self.weights = nn.ParameterList([first.real.clone(), *pairs])

    def forward(self, x: Tensor, vectors: Tensor) -> Tensor:
        terms = x.split([self.mul * dim for dim in self.dims], 1)
        local = self.rotations @ torch.cat([term.unflatten(1, (self.mul, -1)).mT for term in terms], 1)
        orders = local.flatten(1).split([len(weight) for weight in self.weights], 1)
        mixed = torch.cat([part @ weight for part, weight in zip(orders, self.weights, strict=True)], 1)
        y = self.rotations.mT @ mixed.unflatten(1, (-1, self.mul))
        return torch.cat([term.mT.flatten(1) for term in y.split(self.dims, 1)], 1)


class DeePTB(nn.Module):
    def __init__(self, layer: o3.SO2Convolution) -> None:
        super().__init__()
        self.layer = import_deeptb().nn.tensor_product.SO2_Linear(layer.irreps_in, layer.irreps_out)
        first, *others = matrices(layer)
        self.layer.fc_m0.weight.data = first.real.T.contiguous()
        self.layer.fc_m0.bias.data.zero_()
        for mixer, w in zip(self.layer.m_linear, others, strict=True):
            mixer.fc.weight.data = torch.cat([w.real.T, w.imag.T])

    def forward(self, x: Tensor, vectors: Tensor) -> Tensor:
        return self.layer(x, vectors[:, [2, 0, 1]])
