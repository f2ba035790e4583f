"""The GLU, which e3nn lacks, written plainly on e3nn, to compare results and speed with.

It has the state dict of its equifuse namesake. `layers.py` adds the bilinear option.
"""

import torch
from e3nn.o3 import Irreps, Linear
from torch import Tensor, nn


def norm(copies: Tensor) -> Tensor:
    """The norm over the last axis, with derivatives of every order 0 at 0."""
    square = copies.square().sum(-1)
    vanishes = square == 0
    return square.masked_fill(vanishes, 1).sqrt().masked_fill(vanishes, 0)


def dense(inputs: int, hidden: int, outputs: int, activation: type[nn.Module] = nn.SiLU) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), activation(), nn.Linear(hidden, outputs))


class Terms(nn.Module):
    """A module that works term by term. It keeps the layout as plain numbers, which torch.compile can trace."""

    def __init__(self, irreps: Irreps) -> None:
        super().__init__()
        self.irreps_in = self.irreps_out = Irreps(irreps)
        self.kinds = [str(ir) for _, ir in self.irreps_in]
        self.muls = [mul for mul, _ in self.irreps_in]
        self.dims = [ir.dim for _, ir in self.irreps_in]
        self.widths = [term.dim for term in self.irreps_in]

    def count(self, kind: str) -> list[int]:
        return [mul if name == kind else 0 for mul, name in zip(self.muls, self.kinds, strict=True)]

    def split(self, x: Tensor) -> list[Tensor]:
        parts = zip(x.split(self.widths, -1), self.muls, self.dims, strict=True)
        return [part.unflatten(-1, (mul, dim)) for part, mul, dim in parts]

    def join(self, terms: list[Tensor]) -> Tensor:
        return torch.cat([term.flatten(-2) for term in terms], -1)

    def per_term(self, numbers: Tensor, sizes: list[int] | None = None) -> tuple[Tensor, ...]:
        return numbers.unsqueeze(-1).split(sizes or self.muls, -2)

    def scale_copies(self, x: Tensor, factors: Tensor) -> Tensor:
        return self.join([term * s for term, s in zip(self.split(x), self.per_term(factors), strict=True)])


class CopyInvariants(Terms):
    """ι(x): one invariant per copy of an irrep."""

    def __init__(self, irreps: Irreps, invariants: str = "norm") -> None:
        super().__init__(irreps)
        self.smooth = {"norm": False, "smooth": True}[invariants]

    def invariant(self, term: Tensor, kind: str) -> Tensor:
        if kind in ("0e", "0o"):
            return term[..., 0] if kind == "0e" else term[..., 0].square()
        return (1 + term.square().sum(-1)).sqrt() - 1 if self.smooth else norm(term)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.invariant(*pair) for pair in zip(self.split(x), self.kinds, strict=True)], -1)


class EquivariantGLU(nn.Module):
    """y = [x +] value(x) ⊙ sigmoid(gate(ι(x)))."""

    def __init__(
        self, irreps_in: Irreps, irreps_out: Irreps | None = None, hidden: int = 32, *, invariants: str = "norm"
    ) -> None:
        super().__init__()
        self.irreps_in = Irreps(irreps_in)
        self.irreps_out = self.irreps_in if irreps_out is None else Irreps(irreps_out)
        self.residual = self.irreps_in == self.irreps_out
        self.invariants, self.terms = CopyInvariants(irreps_in, invariants), Terms(self.irreps_out)
        self.value = Linear(self.irreps_in, self.irreps_out)
        self.gate = dense(self.irreps_in.num_irreps, hidden, self.irreps_out.num_irreps)

    def ungated(self, x: Tensor) -> Tensor:
        return self.value(x)

    def forward(self, x: Tensor) -> Tensor:
        y = self.terms.scale_copies(self.ungated(x), self.gate(self.invariants(x)).sigmoid())
        return x + y if self.residual else y
