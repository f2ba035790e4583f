"""The layers of eSEN on e3nn, with the keys of their namesakes. Nothing here uses equifuse."""

import math
from itertools import pairwise

import numpy as np
import torch
from e3nn import o3
from torch import nn

from references.on_e3nn.glu import Terms, norm
from references.on_e3nn.hamiltonians import SO2Convolution, flat_parameter, views

EVEN = o3.Irrep("0e")


class DegreeNorm(nn.Module):
    """On the flat vector, with one number for each of its components."""

    def __init__(self, irreps, eps=1e-5, *, centre=True):
        super().__init__()
        irreps, self.eps, self.centre = o3.Irreps(irreps), eps, centre
        self.weight, self.bias = (
            nn.Parameter(torch.ones(irreps.num_irreps)),
            nn.Parameter(torch.zeros(irreps.count(EVEN))),
        )
        copies = [ir for mul, ir in irreps for _ in range(mul)]
        self.copy_of = [copy for copy, ir in enumerate(copies) for _ in range(ir.dim)]
        self.even = [i for i, copy in enumerate(self.copy_of) if copies[copy] == EVEN]
        filled = [term for term in irreps if term.mul]
        self.shares = [1 / term.dim / len(filled) for term in filled for _ in range(term.dim)]

    def forward(self, x):
        placed = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)[self.even]
        if self.centre and len(self.even) > 1:
            x = x - x[..., self.even].mean(-1, keepdim=True) * placed.sum(0)
        square = (x * x * x.new_tensor(self.shares)).sum(-1, keepdim=True)
        return x * self.weight[self.copy_of] / (square + self.eps).sqrt() + self.bias @ placed


class GridActivation(nn.Module):
    """The areas solve the equations that ask for the harmonics' exact integrals."""

    def __init__(self, irreps, activation="silu", *, resolution=None):
        super().__init__()
        self.terms, lmax = Terms(irreps), o3.Irreps(irreps).lmax
        self.function = torch.square if activation == "square" else getattr(nn.functional, activation)
        rings, spokes = resolution or (3 * lmax + 1, 3 * lmax + 1)
        beta = (torch.arange(rings, dtype=torch.float64, device="cpu") + 0.5) * math.pi / rings
        alpha = torch.arange(spokes, dtype=torch.float64, device="cpu") * 2 * math.pi / spokes
        points = o3.angles_to_xyz(alpha, beta[:, None]).flatten(0, 1)
        self.harmonics = o3.spherical_harmonics(list(range(lmax + 1)), points, True, "integral").tolist()
        legendre = np.polynomial.legendre.legvander(beta.cos().numpy(), rings - 1)
        self.areas = np.repeat(np.linalg.solve(legendre.T, 4 * np.pi * np.eye(rings)[0]) / spokes, spokes).tolist()

    def at_points(self, values):
        return self.function(values)

    def forward(self, x):
        blocks, harmonics = self.terms.split(x), x.new_tensor(self.harmonics)
        values = self.at_points(harmonics @ torch.cat(blocks, -1).mT)
        y = values.mT @ (harmonics * x.new_tensor(self.areas)[:, None])
        return self.terms.join(y.split([block.shape[-1] for block in blocks], -1))


class GridMLP(GridActivation):
    def __init__(self, irreps, hidden, activation="silu", *, resolution=None):
        super().__init__(irreps, activation, resolution=resolution)
        channels = o3.Irreps(irreps)[0].mul
        self.shapes = list(pairwise([channels, *hidden, channels]))
        self.weight = flat_parameter(self.shapes)

    def at_points(self, values):
        *matrices, last = views(self.weight, self.shapes)
        for matrix in matrices:
            values = self.function(values @ matrix)
        return values @ last


class _OrderLinear(SO2Convolution):
    """With scales on the input, and a bias, which acts as weights for a further scalar that is 1."""

    def __init__(self, irreps_in, irreps_out, mmax, reflections):
        super().__init__(irreps_in, irreps_out, mmax=mmax, reflections=reflections)
        self.sizes = self.weight.numel(), self.imaginary_weight.numel(), self.shapes[0][1]

    def forward(self, xs, vectors, scales, real, imaginary, biases):
        ys = [xs[0].new_zeros(*xs[0].shape[:-2], mul, ir.dim) for mul, ir in self.target.irreps_in]
        weights = zip(views(real, self.shapes), views(imaginary, self.turning), strict=True)
        scales = scales.split([u for u, _ in self.shapes], -1)
        for (m, _), (before, after), parts, scale in zip(self.orders, self.terms, weights, scales, strict=True):
            parts = [(w, phase) for w, phase in zip(parts, (1, 1j), strict=True) if w.numel()]
            rows, columns = ([mul for _, mul, _ in side] for side in (before, after))
            for weight, phase in parts:
                for (i, _, a), strip, s in zip(before, weight.split(rows), scale.split(rows, -1), strict=True):
                    for (k, _, b), w in zip(after, strip.split(columns, 1), strict=True):
                        along_pole = torch.outer(phase * self.selector(a, m), self.selector(b, m).conj()).real
                        ys[k] = ys[k] + w.T @ (s[..., None] * xs[i]) @ self.carried(along_pole, vectors)
        invariants = self.terms[0][1]
        for (k, _, b), bias in zip(invariants, biases.split([mul for _, mul, _ in invariants]), strict=True):
            ys[k] = ys[k] + bias[:, None] * self.carried(self.selector(b, 0).real[None], vectors)
        return ys


class SO2GatedConvolution(nn.Module):
    """No frame: a gate scales whole copies, so it can be applied between two maps of global features."""

    def __init__(self, irreps_in, irreps_hidden, irreps_out, radial=0, *, mmax=None, reflections=True):
        super().__init__()
        self.hidden = o3.Irreps(irreps_hidden)
        self.gates = [0 if ir == EVEN else mul for mul, ir in self.hidden]
        first = _OrderLinear(irreps_in, o3.Irreps([(sum(self.gates), EVEN)]) + self.hidden, mmax, reflections)
        second = _OrderLinear(self.hidden, irreps_out, mmax, reflections)
        vars(self).update(first=first, second=second)  # Not as children: their own weights are not used.
        self.sizes = list(zip(first.sizes, second.sizes, strict=True))
        self.weight = flat_parameter([(sum(self.sizes[0]),)])
        self.imaginary_weight = torch.empty(0) if reflections else flat_parameter([(sum(self.sizes[1]),)])
        self.bias = nn.Parameter(torch.zeros(sum(self.sizes[2])))
        if radial:
            self.radial_weight = nn.Parameter(torch.randn(radial, sum(u for u, _ in self.first.shapes)))

    def forward(self, x, vectors, radial=None):
        present = norm(vectors)[..., None] != 0
        vectors = torch.where(present, vectors, 1)

        def with_direction(blocks):
            return [block * present[..., None] if block.shape[-1] > 1 else block for block in blocks]

        def ones(layer):
            return x.new_ones(sum(u for u, _ in layer.shapes))

        scales = ones(self.first) if radial is None else radial @ self.radial_weight
        flat = self.weight, self.imaginary_weight, self.bias
        first, second = zip(*(w.split(sizes) for w, sizes in zip(flat, self.sizes, strict=True)), strict=True)
        gates, *hidden = self.first(with_direction(self.first.source.split(x)), vectors, scales, *first)
        gates = zip(self.hidden, hidden, gates.split(self.gates, -2), strict=True)
        hidden = [block * (block if ir == EVEN else gate).sigmoid() for (_, ir), block, gate in gates]
        return self.second.target.join(with_direction(self.second(hidden, vectors, ones(self.second), *second)))
