"""The O(3) layers that work on one row at a time."""

from collections import OrderedDict
from itertools import pairwise

import torch
from e3nn.nn import Gate
from e3nn.o3 import Irreps, Linear, TensorProduct
from torch import nn

from references.on_e3nn import glu
from references.on_e3nn.glu import CopyInvariants, Terms, dense, norm

ACTIVATIONS = {
    "silu": nn.SiLU,
    "relu": nn.ReLU,
    "leakyrelu": nn.LeakyReLU,
    "gelu": nn.GELU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "softplus": nn.Softplus,
    "softsign": nn.Softsign,
}


def chain(**steps):
    return nn.Sequential(OrderedDict(steps))


class SelfProduct(nn.Module):
    def __init__(self, irreps_in, wanted, width):
        super().__init__()
        present = sorted({ir for mul, ir in irreps_in if mul})
        reached = {ir for a in present for b in present for ir in a * b}
        made = sorted(reached & {ir for mul, ir in wanted if mul})
        factors, self.irreps_out = (Irreps([(width, ir) for ir in irs]) for irs in (present, made))
        paths = [
            (i, j, k, "uuu", True)
            for i in range(len(present))
            for j in range(i, len(present))
            for k, ir in enumerate(made)
            if ir in present[i] * present[j]
        ]
        self.left, self.right = Linear(irreps_in, factors), Linear(irreps_in, factors)
        self.product = TensorProduct(factors, factors, self.irreps_out, paths)

    def forward(self, x):
        return self.product(self.left(x), self.right(x))


class EquivariantGLU(glu.EquivariantGLU):
    def __init__(self, *args, bilinear=False, bilinear_width=8, **options):
        super().__init__(*args, **options)
        self.bilinear = None
        if bilinear:
            product = SelfProduct(self.irreps_in, self.irreps_out, bilinear_width)
            self.bilinear = nn.Sequential(product, Linear(product.irreps_out, self.irreps_out))

    def ungated(self, x):
        return self.value(x) if self.bilinear is None else self.value(x) + self.bilinear(x)


class GLUFeedForward(nn.Module):
    def __init__(self, irreps, irreps_hidden=None, hidden=32, **options):
        super().__init__()
        self.irreps_in = self.irreps_out = Irreps(irreps)
        wide = [(2 * mul, ir) for mul, ir in self.irreps_in] if irreps_hidden is None else irreps_hidden
        self.up = EquivariantGLU(irreps, wide, hidden, **options)
        self.down = EquivariantGLU(wide, irreps, hidden, **options)

    def forward(self, x):
        return x + self.down(self.up(x))


class RMSNorm(Terms):
    def __init__(self, irreps, eps=1e-6, per_term=False):
        super().__init__(irreps)
        self.eps, self.even, self.is_per_term = eps, self.count("0e"), per_term
        if not per_term:
            self.register_buffer("whole_row", torch.empty(0))
        self.weight = nn.Parameter(torch.ones(sum(self.muls)))
        self.bias = nn.Parameter(torch.zeros(sum(self.even)))

    def forward(self, x):
        terms = []
        gains, biases = self.per_term(self.weight), self.per_term(self.bias, self.even)
        for term, kind, gain, bias in zip(self.split(x), self.kinds, gains, biases, strict=True):
            if term.shape[-2]:
                measured = term if self.is_per_term else x[..., None]
                term = term * (gain * (measured.square().mean((-2, -1), keepdim=True) + self.eps).rsqrt())
            terms.append(term + bias if kind == "0e" else term)
        return self.join(terms)


class Dropout(Terms):
    def __init__(self, irreps, p):
        super().__init__(irreps)
        self.p = p

    def forward(self, x):
        return self.scale_copies(
            x, nn.functional.dropout(x.new_ones(*x.shape[:-1], sum(self.muls)), self.p, self.training)
        )


class Radial(Terms):
    """R on every copy, or given ``f``: f on 0e, tanh on 0o and R on the rest."""

    def __init__(self, irreps, phi, f=None):
        super().__init__(irreps)
        self.phi = ACTIVATIONS[phi]()
        self.on_scalars = nn.ModuleDict({"0e": ACTIVATIONS[f](), "0o": nn.Tanh()} if f else {})
        just_above_zero = torch.tensor(1e-300, dtype=torch.float64, device="cpu")
        self.slope = torch.func.grad(self.phi)(just_above_zero).item()

    def radial(self, term):
        r = norm(term).unsqueeze(-1)
        safe = r.masked_fill(r == 0, 1)
        return term * (self.phi(safe) / safe).masked_fill(r == 0, self.slope)

    def forward(self, z):
        terms = zip(self.split(z), self.kinds, strict=True)
        return self.join([self.on_scalars[k](t) if k in self.on_scalars else self.radial(t) for t, k in terms])


class GateByScalars(Terms):
    def __init__(self, irreps, f, g, hidden):
        super().__init__(irreps)
        self.f, self.g = ACTIVATIONS[f](), ACTIVATIONS[g]()
        self.others = [mul - even for mul, even in zip(self.muls, self.count("0e"), strict=True)]
        self.mlp = dense(sum(self.count("0e")), hidden, sum(self.others), ACTIVATIONS[f])

    def forward(self, z):
        terms = list(zip(self.split(z), self.kinds, strict=True))
        even = torch.cat([z[..., :0], *(term[..., 0] for term, kind in terms if kind == "0e")], -1)
        gates = self.per_term(self.g(self.mlp(even)), self.others)
        return self.join([self.f(t) if kind == "0e" else t * g for (t, kind), g in zip(terms, gates, strict=True)])


class FiLM(Terms):
    def __init__(self, irreps, f, hidden, invariants):
        super().__init__(irreps)
        self.f, self.invariants = ACTIVATIONS[f](), CopyInvariants(irreps, invariants)
        self.even, self.odd = self.count("0e"), self.count("0o")
        self.sizes = [sum(self.muls), sum(self.even), sum(self.odd)]
        self.mlp = dense(self.sizes[0], hidden, sum(self.sizes), ACTIVATIONS[f])

    def forward(self, z):
        a, b_even, b_odd = self.mlp(self.invariants(z)).split(self.sizes, -1)
        shares = self.per_term(2 * a.sigmoid()), self.per_term(b_even, self.even), self.per_term(b_odd, self.odd)
        terms = []
        for term, kind, gamma, even, odd in zip(self.split(z), self.kinds, *shares, strict=True):
            if kind == "0e":
                terms.append(self.f(gamma * term + even))
            else:
                terms.append(torch.tanh((gamma + odd) * term) if kind == "0o" else gamma * term)
        return self.join(terms)


class GateInto(nn.Module):
    def __init__(self, irreps, f, g):
        super().__init__()
        terms = irreps.remove_zero_multiplicities()
        scalars_first = sorted(range(len(terms)), key=lambda i: terms[i].ir.l > 0)
        scalars = Irreps([term for term in terms if term.ir.l == 0])
        gated = Irreps([term for term in terms if term.ir.l > 0])
        acts = [ACTIVATIONS[f if ir.p == 1 else "tanh"]() for _, ir in scalars]
        gates = Irreps([(gated.num_irreps, "0e")]).remove_zero_multiplicities()
        self.gate = Gate(scalars, acts, gates, [ACTIVATIONS[g]()] * len(gates), gated)
        self.irreps_in = self.gate.irreps_in
        self.widths = [terms[i].dim for i in scalars_first]
        self.order = [scalars_first.index(i) for i in range(len(terms))]
        self.moves = self.order != sorted(self.order)

    def forward(self, z):
        y = self.gate(z)
        if not self.moves:
            return y
        terms = y.split(self.widths, -1)
        return torch.cat([terms[i] for i in self.order], -1)


class Residual(Terms):
    def __init__(self, irreps_in, irreps_out, branch, scale):
        super().__init__(irreps_out)
        self.skip = nn.Identity() if irreps_in == irreps_out else Linear(irreps_in, irreps_out)
        self.branch = branch
        self.scale = nn.Parameter(torch.full((irreps_out.num_irreps,), scale))

    def forward(self, x):
        u = self.skip(x)
        return u + self.scale_copies(self.branch(u), self.scale)


class E3MLP(nn.Module):
    def __init__(
        self,
        irreps_in,
        irreps_hidden=None,
        irreps_out=None,
        *,
        variant="film",
        layers=2,
        activate_last=False,
        pre_norm=False,
        nonlinearity="normact",
        scalar_activation="silu",
        gate_activation="sigmoid",
        norm_activation="silu",
        biases=False,
        residual_scale=0.25,
        film_hidden=64,
        gate_hidden=32,
        bilinear_width=8,
        invariants="norm",
    ):
        super().__init__()
        self.irreps_in = Irreps(irreps_in)
        hidden, self.irreps_out = (Irreps(irreps_in if x is None else x) for x in (irreps_hidden, irreps_out))
        f, g, phi = scalar_activation, gate_activation, norm_activation

        def steps(kind, a, b):
            match kind:
                case "basic":
                    return steps(nonlinearity, a, b)
                case "glu":
                    return {"glu": EquivariantGLU(a, b, gate_hidden, invariants=invariants)}
                case "resnormact" | "resgatemagnitudes":
                    return {"residual": Residual(a, b, chain(**steps(kind.removeprefix("res"), b, b)), residual_scale)}
                case "bilinear":
                    product = SelfProduct(b, b, bilinear_width)
                    middle = product.irreps_out
                    branch = chain(product=product, activation=Radial(middle, phi), linear=Linear(middle, b))
                    return {"residual": Residual(a, b, branch, residual_scale)}
                case "normact":
                    activation = Radial(b, phi)
                case "gatemagnitudes" | "gate_magnitudes":
                    activation = Radial(b, phi, f)
                case "gate_scalars_mlp":
                    activation = GateByScalars(b, f, g, gate_hidden)
                case "gate":
                    activation = GateInto(b, f, g)
                case "film":
                    activation = FiLM(b, f, film_hidden, invariants)
            return {"linear": Linear(a, activation.irreps_in, biases=biases), "activation": activation}

        def block(a, b):
            return chain(**({"norm": RMSNorm(a)} if pre_norm else {}), **steps(variant, a, b))

        layouts = [self.irreps_in, *[hidden] * (layers - 1)]
        blocks = [*(block(a, b) for a, b in pairwise(layouts)), Linear(layouts[-1], self.irreps_out, biases=biases)]
        self.blocks = nn.Sequential(*blocks, *([block(self.irreps_out, self.irreps_out)] if activate_last else []))

    def forward(self, x):
        return self.blocks(x)
