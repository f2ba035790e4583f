"""The layers of Hamiltonian networks on e3nn, with the keys of their namesakes. Nothing here uses equifuse."""

import math
from itertools import product

import torch
from e3nn import o3
from torch import nn

from references.on_e3nn.glu import Terms, norm
from references.on_e3nn.layers import RMSNorm


def flat_parameter(shapes):
    return nn.Parameter(torch.randn(sum(map(math.prod, shapes))))


def views(flat, shapes):
    return [x.view(shape) for x, shape in zip(flat.split(list(map(math.prod, shapes))), shapes, strict=True)]


def table(*degrees, like):
    return o3.wigner_3j(*degrees, dtype=torch.float64, device="cpu").to(like)


class SO2Convolution(nn.Module):
    """No frame: each map along the pole is expanded in harmonics, which are then taken at the edge's direction."""

    def __init__(self, irreps_in, irreps_out, radial=0, *, mmax=None, reflections=True):
        super().__init__()
        self.source, self.target, self.reflections = Terms(irreps_in), Terms(irreps_out), reflections
        before, after = self.members(self.source.irreps_in), self.members(self.target.irreps_in)
        self.orders = sorted(key for key in before.keys() & after.keys() if mmax is None or key[0] <= mmax)
        self.terms = [(before[key], after[key]) for key in self.orders]
        self.shapes = [tuple(sum(mul for _, mul, _ in side) for side in pair) for pair in self.terms]
        self.turning = [
            shape if key[0] and not reflections else (0, 0) for key, shape in zip(self.orders, self.shapes, strict=True)
        ]
        self.weight = flat_parameter(self.shapes)
        self.imaginary_weight = torch.empty(0) if reflections else flat_parameter(self.turning)
        scales = torch.randn(radial, sum(w for _, w in self.shapes))
        self.radial_weight = nn.Parameter(scales) if radial else scales

    def is_pseudo(self, ir):
        return self.reflections and ir.p != (-1) ** ir.l

    def members(self, irreps):
        found = {}
        for i, (mul, ir) in enumerate(irreps):
            for m in range(ir.l + 1) if mul else ():
                found.setdefault((m, m == 0 and self.is_pseudo(ir)), []).append((i, mul, ir))
        return found

    def selector(self, ir, m):
        """The components of one order along the pole, as complex numbers."""
        unit = torch.eye(ir.dim, dtype=torch.complex128)
        return (unit[ir.l - m] + 1j * unit[ir.l + m]) * (-1j) ** self.is_pseudo(ir) if m else unit[ir.l]

    def carried(self, along_pole, vectors):
        """The matrix ``D(r)ᵀ along_pole D(r)``. Without a direction only scalars meet."""
        l1, l3 = (n // 2 for n in along_pole.shape)
        length = norm(vectors)[..., None]
        direction, total = vectors / length.masked_fill(length == 0, 1), 0
        for l2 in range(abs(l1 - l3), l1 + l3 + 1):
            coupling = table(l1, l2, l3, like=vectors)
            share = (2 * l2 + 1) * (coupling[:, l2] * along_pole.to(vectors)).sum()
            harmonics = o3.spherical_harmonics(l2, direction, False, "norm")
            total = total + share * torch.einsum("ijk,...j->...ik", coupling, harmonics)
        return total * (length[..., None] != 0) if l1 + l3 else total

    def forward(self, x, vectors, radial=None):
        xs, ys = self.source.split(x), [x.new_zeros(*x.shape[:-1], mul, ir.dim) for mul, ir in self.target.irreps_in]
        scales = (
            x.new_ones(self.radial_weight.shape[1])
            if radial is None
            else radial @ self.radial_weight / radial.shape[-1] ** 0.5
        )
        weights = zip(views(self.weight, self.shapes), views(self.imaginary_weight, self.turning), strict=True)
        scales = scales.split([w for _, w in self.shapes], -1)
        for (m, _), (before, after), parts, scale in zip(self.orders, self.terms, weights, scales, strict=True):
            parts = [(w, phase) for w, phase in zip(parts, (1, 1j), strict=True) if w.numel()]
            rows, columns = ([mul for _, mul, _ in side] for side in (before, after))
            for weight, phase in parts:
                weight = weight / (len(weight) * len(parts)) ** 0.5
                for (i, _, a), strip in zip(before, weight.split(rows), strict=True):
                    for (k, _, b), w, s in zip(after, strip.split(columns, 1), scale.split(columns, -1), strict=True):
                        matrix = self.carried(
                            torch.outer(phase * self.selector(a, m), self.selector(b, m).conj()).real, vectors
                        )
                        ys[k] = ys[k] + s[..., None] * (w.T @ xs[i] @ matrix)
        return self.target.join(ys)


class FactoredTensorProduct(nn.Module):
    """The factors are multiplied out at every call, as DeepH-E3 does it."""

    def __init__(self, irreps_in1, irreps_in2, irreps_out):
        super().__init__()
        first, second, out = map(o3.Irreps, (irreps_in1, irreps_in2, irreps_out))
        paths = [
            (i, j, k, "uvw", True)
            for (k, c), (i, a), (j, b) in product(enumerate(out), enumerate(first), enumerate(second))
            if c.ir in a.ir * b.ir and a.mul * b.mul * c.mul
        ]
        # Not as a child, whose constants would be in the state dict.
        vars(self)["product"] = o3.TensorProduct(first, second, out, paths, internal_weights=False, shared_weights=True)
        self.shapes = [
            [(path.path_shape[side], path.path_shape[2]) for path in self.product.instructions] for side in (0, 1)
        ]
        self.weight1, self.weight2 = map(flat_parameter, self.shapes)

    def forward(self, x, y):
        factors = zip(views(self.weight1, self.shapes[0]), views(self.weight2, self.shapes[1]), strict=True)
        return self.product(x, y, torch.cat([(a[:, None] * b).flatten() for a, b in factors]))


class GraphNorm(RMSNorm):
    def __init__(self, irreps, eps=1e-5, per_term=False):
        super().__init__(irreps, eps, per_term)

    def forward(self, x, batch):
        counts = torch.bincount(batch).clamp(min=1)

        def mean(term):
            sums = term.new_zeros(len(counts)).index_add(0, batch, term.mean((1, 2)))
            return (sums / counts)[batch, None, None]

        terms = []
        gains, biases = self.per_term(self.weight), self.per_term(self.bias, self.even)
        for term, kind, gain, bias in zip(self.split(x), self.kinds, gains, biases, strict=True):
            if term.shape[1]:
                if kind == "0e" and (self.is_per_term or term.shape[1] > 1):
                    term = term - mean(term)
                measured = term if self.is_per_term else x[..., None]
                term = term * (gain * (mean(measured.square()) + self.eps).rsqrt())
            terms.append(term + bias if kind == "0e" else term)
        return self.join(terms)


class OrbitalHead(nn.Module):
    """``orbitals`` lists each species' degrees. Each species, or pair of them, maps its own rows."""

    def __init__(self, irreps_in, orbitals, *, onsite=False):
        super().__init__()
        shells = [(degree, n) for degree in range(7) for n in range(max(own.count(degree) for own in orbitals))]
        ends = torch.tensor([0] + [2 * degree + 1 for degree, _ in shells]).cumsum(0).tolist()
        elements = []
        for (i, (a, _)), (j, (b, _)) in product(enumerate(shells), repeat=2):
            for degree in range(abs(a - b), a + b + 1):
                element = torch.zeros(ends[-1], ends[-1], 2 * degree + 1, dtype=torch.float64)
                element[ends[i] : ends[i + 1], ends[j] : ends[j + 1]] = table(a, b, degree, like=element)
                elements.append((o3.Irrep(degree, (-1) ** (a + b)), element * (2 * degree + 1) ** 0.5))
        elements.sort(key=lambda entry: entry[0])
        irreps = o3.Irreps([(1, ir) for ir, _ in elements]).simplify()
        self.basis = torch.cat([element for _, element in elements], -1)
        self.has = torch.tensor([[n < own.count(d) for d, n in shells for _ in range(2 * d + 1)] for own in orbitals])
        self.kinds = len(orbitals) if onsite else len(orbitals) ** 2
        self.linear = o3.FullyConnectedTensorProduct(irreps_in, f"{self.kinds}x0e", irreps)
        cases = self.kinds if onsite else 2 * self.kinds
        self.scale = nn.Buffer(torch.ones(cases, irreps.num_irreps))  # Without zeros: the blocks are masked instead.
        self.shift = nn.Buffer(torch.zeros(cases, irreps.count("0e")))
        self.dims = torch.tensor([ir.dim for ir, _ in elements])
        if onsite:
            self.bias = nn.Parameter(torch.zeros(self.kinds, irreps.count("0e")))

    def forward(self, x, species, edges=None, reverse=None):
        rows, columns = (species, species) if edges is None else species[edges]
        kinds = species if edges is None else rows * len(self.has) + columns
        y = self.linear(x, nn.functional.one_hot(kinds, self.kinds).to(x))
        if edges is None:
            y = y + nn.functional.pad(self.bias, (0, y.shape[1] - self.bias.shape[1]))[kinds]
        cases = kinds if edges is None else 2 * kinds + (reverse == torch.arange(len(reverse)))
        y = y * self.scale.repeat_interleave(self.dims, 1)[cases]
        y = y + nn.functional.pad(self.shift, (0, y.shape[1] - self.shift.shape[1]))[cases]
        blocks = torch.einsum("ijk,nk->nij", self.basis.to(x), y) * (self.has[rows, :, None] & self.has[columns, None])
        return (blocks + (blocks if reverse is None else blocks[reverse]).mT) / 2
