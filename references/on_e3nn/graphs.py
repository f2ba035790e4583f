"""The layers of message passing in plain PyTorch and e3nn, with the constructors and state dicts of their namesakes."""

import itertools
import math

import torch
from e3nn.o3 import FullyConnectedTensorProduct, Irreps, TensorProduct, wigner_3j
from torch import nn


class Basis(nn.Module):
    def __init__(self, numbers, cutoff, trainable):
        super().__init__()
        self.cutoff = cutoff
        self.weight = nn.Parameter(numbers) if trainable else numbers


class BesselBasis(Basis):
    def __init__(self, count, cutoff, trainable=False):
        super().__init__(torch.arange(1, count + 1) * math.pi / cutoff, cutoff, trainable)

    def forward(self, r):
        return math.sqrt(2 / self.cutoff) * torch.sin(self.weight * r) / r


class GaussianBasis(Basis):
    def __init__(self, count, cutoff, trainable=False):
        super().__init__(torch.linspace(0, cutoff, count), cutoff, trainable)

    def forward(self, r):
        return torch.exp(-0.5 * ((r - self.weight) * (len(self.weight) - 1) / self.cutoff) ** 2)


class Cutoff(nn.Module):
    def __init__(self, cutoff, option=None):
        super().__init__()
        self.cutoff, self.option = cutoff, option

    def forward(self, r):
        return torch.where(r < self.cutoff, self.inside(r), 0)


class PolynomialCutoff(Cutoff):
    def inside(self, r):
        x, p = r / self.cutoff, self.option
        return 1 - (p + 1) * (p + 2) / 2 * x**p + p * (p + 2) * x ** (p + 1) - p * (p + 1) / 2 * x ** (p + 2)


class CosineCutoff(Cutoff):
    def inside(self, r):
        return (1 + torch.cos(math.pi * r / self.cutoff)) / 2


class XPLORCutoff(Cutoff):
    def inside(self, r):
        square, end, start = r**2, self.cutoff**2, self.option**2
        return torch.where(
            r < self.option, 1, (end - square) ** 2 * (end + 2 * square - 3 * start) / (end - start) ** 3
        )


class SpeciesLinear(FullyConnectedTensorProduct):
    def __init__(self, irreps_in, irreps_out, species):
        super().__init__(irreps_in, f"{species}x0e", irreps_out)

    def forward(self, x, species):
        return super().forward(x, nn.functional.one_hot(species, self.irreps_in2.dim).to(x.dtype))


class Convolution(nn.Module):
    def __init__(self, irreps_in, irreps_edge, keep, radial):
        super().__init__()
        pairs = itertools.product(enumerate(Irreps(irreps_in)), enumerate(Irreps(irreps_edge)))
        paths = [(i, j, (a.mul, ir)) for (i, a), (j, b) in pairs for ir in a.ir * b.ir if ir in Irreps(keep)]
        irreps_out, places, _ = Irreps([term for *_, term in paths]).sort()
        instructions = [(i, j, k, "uvu", True) for (i, j, _), k in zip(paths, places, strict=True)]
        instructions.sort(key=lambda ins: ins[2])
        self.hidden = nn.Sequential()
        for a, b in itertools.pairwise(radial):
            self.hidden.extend([nn.Linear(a, b, bias=False), nn.SiLU()])
        self.weights = nn.Linear(radial[-1], irreps_out.num_irreps, bias=False)
        self.product = TensorProduct(irreps_in, irreps_edge, irreps_out, instructions, shared_weights=False)

    def forward(self, x, harmonics, radial, edge_index):
        messages = self.product(x[edge_index[0]], harmonics, self.weights(self.hidden(radial)))
        return messages.new_zeros(len(x), messages.shape[1]).index_add(0, edge_index[1], messages)


def symmetric_paths(irreps, target, order):
    """Dense tensors ``[k, i_1, ..., i_order]``: each chain of couplings, averaged over all orders of its factors."""
    selectors = torch.eye(irreps.dim, dtype=torch.float64).split([ir.dim for _, ir in irreps])
    kept = []
    for first, *others in itertools.combinations_with_replacement(range(len(irreps)), order):
        chains = [(irreps[first].ir, selectors[first])]
        for term in others:
            last, selector = irreps[term].ir, selectors[term]
            chains = [
                (ir, torch.einsum("i...,ijk,jn->k...n", x, wigner_3j(left.l, last.l, ir.l, dtype=x.dtype), selector))
                for left, x in chains
                for ir in left * last
            ]
        for x in (x for ir, x in chains if ir == target):
            x = sum(x.permute(0, *axes) for axes in itertools.permutations(range(1, order + 1)))
            if torch.linalg.matrix_rank(torch.stack([*kept, x]).flatten(1), atol=1e-8) > len(kept):
                kept.append(x * target.dim**0.5 / x.norm())
    return kept


class SymmetricContraction(nn.Module):
    def __init__(self, irreps_in, irreps_out, correlation, species=1, fractional=False):
        super().__init__()
        self.irreps_in, single = Irreps(irreps_in), Irreps([ir for _, ir in Irreps(irreps_in)])
        orders = range(1, correlation + 1)
        self.paths = [[x for n in orders for x in symmetric_paths(single, ir, n)] for _, ir in Irreps(irreps_out)]
        self.weight = nn.Parameter(torch.zeros(species, sum(map(len, self.paths)), self.irreps_in[0].mul))
        self.dims = [ir.dim for _, ir in Irreps(irreps_out)]

    def forward(self, x, species=None):
        terms = zip(self.irreps_in.slices(), self.irreps_in, strict=True)
        x = torch.cat([x[..., span].unflatten(-1, (mul, ir.dim)) for span, (mul, ir) in terms], -1)
        results, parts = [], self.weight.split(list(map(len, self.paths)), 1)
        for paths, weights, dim in zip(self.paths, parts, self.dims, strict=True):
            if species is not None:
                weights = torch.tensordot(species, weights, 1) if species.is_floating_point() else weights[species]
            y = x.new_zeros(*x.shape[:-1], dim)
            for path, weight in zip(paths, weights.unbind(-2), strict=True):
                factors = [operand for n in range(1, path.ndim) for operand in (x, [..., n])]
                y = y + weight[..., None] * torch.einsum(*factors, path, list(range(path.ndim)), [..., 0])
            results.append(y.flatten(-2))
        return torch.cat(results, -1)


class IrMul(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        y = self.layer(swapped(x, [(ir.dim, mul) for mul, ir in self.layer.irreps_in]))
        return swapped(y, [(mul, ir.dim) for mul, ir in self.layer.irreps_out])


def swapped(x, shapes):
    terms = x.split([a * b for a, b in shapes], -1)
    return torch.cat([term.unflatten(-1, shape).mT.flatten(-2) for term, shape in zip(terms, shapes, strict=True)], -1)
