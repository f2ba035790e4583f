"""The blocks that e3nn and lgatr lack, written plainly on those libraries, to compare results and speed with.

Each takes the constructor arguments of its equifuse namesake and has the same state dict.
"""

import torch
from e3nn import o3
from lgatr import PrimitivesConfig
from lgatr.layers.linear import EquiLinear
from torch import Tensor, nn


def gate_mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), nn.Linear(hidden, outputs))


class E3nnGLU(nn.Module):
    """y = [x +] value(x) ⊙ sigmoid(gate(ι(x))), with ι one invariant per copy of an irrep."""

    def __init__(
        self, irreps_in: o3.Irreps, irreps_out: o3.Irreps | None = None, hidden: int = 32, *, invariants: str = "norm"
    ) -> None:
        super().__init__()
        self.irreps_in = o3.Irreps(irreps_in)
        self.irreps_out = self.irreps_in if irreps_out is None else o3.Irreps(irreps_out)
        self.smooth = {"norm": False, "smooth": True}[invariants]
        self.value = o3.Linear(self.irreps_in, self.irreps_out)
        self.gate = gate_mlp(self.irreps_in.num_irreps, hidden, self.irreps_out.num_irreps)
        dims = torch.tensor([ir.dim for mul, ir in self.irreps_out for _ in range(mul)])
        self.register_buffer("copy_of_component", torch.repeat_interleave(dims), persistent=False)

    def invariant(self, copies: Tensor, ir: o3.Irrep) -> Tensor:
        if ir.l == 0:
            return copies[..., 0] if ir.p == 1 else copies[..., 0].square()
        return (1 + copies.square().sum(-1)).sqrt() - 1 if self.smooth else copies.norm(dim=-1)

    def forward(self, x: Tensor) -> Tensor:
        terms = zip(x.split([term.dim for term in self.irreps_in], -1), self.irreps_in, strict=True)
        invariants = [self.invariant(term.unflatten(-1, (mul, ir.dim)), ir) for term, (mul, ir) in terms]
        gates = self.gate(torch.cat(invariants, -1)).sigmoid()
        y = self.value(x) * gates.index_select(-1, self.copy_of_component)
        return x + y if self.irreps_in == self.irreps_out else y


class LgatrGLU(nn.Module):
    """The same block on multivectors and scalars, with one invariant and one gate per channel and grade."""

    def __init__(
        self,
        in_mv_channels: int,
        out_mv_channels: int,
        primitives: PrimitivesConfig,
        in_s_channels: int = 0,
        out_s_channels: int = 0,
        hidden: int = 32,
    ) -> None:
        super().__init__()
        self.subgroup = primitives.subgroup
        self.value = EquiLinear(in_mv_channels, out_mv_channels, primitives, in_s_channels, out_s_channels, bias=False)
        self.gate = gate_mlp(5 * in_mv_channels + in_s_channels, hidden, 5 * out_mv_channels + out_s_channels)
        grade_of_slot = torch.repeat_interleave(torch.tensor([1, 4, 6, 4, 1]))
        in_grade = nn.functional.one_hot(grade_of_slot).T.float()
        # A blade's Minkowski square is -1 to the number of its spatial directions.
        signs = torch.tensor([1, 1, -1, -1, -1, -1, -1, -1, 1, 1, 1, 1, 1, 1, -1, -1])
        self.register_buffer("in_grade", in_grade, persistent=False)
        self.register_buffer("metric", (in_grade * signs)[1:4].T, persistent=False)

    def forward(self, multivectors: Tensor, scalars: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        scalar, pseudoscalar = multivectors[..., :1], multivectors[..., 15:]
        squares = (multivectors.square() @ self.metric).asinh()
        invariants = torch.cat([scalar, squares, pseudoscalar if self.subgroup else pseudoscalar.square()], -1)
        invariants = invariants.flatten(-2)
        gates = self.gate(invariants if scalars is None else torch.cat([invariants, scalars], -1)).sigmoid()

        y, s = self.value(multivectors, scalars)
        grade_gates = 5 * y.shape[-2]
        y = y * (gates[..., :grade_gates].unflatten(-1, (-1, 5)) @ self.in_grade)
        if y.shape[-2] == multivectors.shape[-2]:
            y = y + multivectors
        if s is not None:
            s = s * gates[..., grade_gates:]
            if scalars is not None and s.shape[-1] == scalars.shape[-1]:
                s = s + scalars
        return y, s


class PairSequential(nn.Sequential):
    """nn.Sequential for layers that take and return (multivectors, scalars)."""

    def forward(self, multivectors: Tensor, scalars: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        for layer in self:
            multivectors, scalars = layer(multivectors, scalars)
        return multivectors, scalars
