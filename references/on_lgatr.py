"""The GLU, which lgatr lacks, written plainly on lgatr, to compare results and speed with.

It has the arguments and the state dict of its equifuse namesake.
"""

import torch
from lgatr import PrimitivesConfig
from lgatr.layers import EquiLayerNorm, EquiLinear
from lgatr.primitives import grade_project, inner_product
from torch import Tensor, nn


class EquivariantGLU(nn.Module):
    """y = [x +] value(x) ⊙ sigmoid(gate(ι(x))), with one invariant and one gate per channel and grade."""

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
        self.primitives = PrimitivesConfig.cast(primitives)
        self.mv_skip = in_mv_channels == out_mv_channels
        self.s_skip = in_s_channels == out_s_channels
        self.sizes = [5 * out_mv_channels, out_s_channels]
        self.value = EquiLinear(in_mv_channels, out_mv_channels, self.primitives, in_s_channels, out_s_channels, False)
        self.gate = nn.Sequential(
            nn.Linear(5 * in_mv_channels + in_s_channels, hidden), nn.SiLU(), nn.Linear(hidden, sum(self.sizes))
        )
        masks = grade_project(torch.ones(16))
        self.register_buffer("masks", masks, persistent=False)
        self.register_buffer("metric", (inner_product(torch.eye(16), torch.eye(16)) * masks[1:4].T), persistent=False)

    def forward(self, multivectors: Tensor, scalars: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        x, s = multivectors, scalars
        odd = x[..., 15:] if self.primitives.subgroup else x[..., 15:] ** 2
        features = torch.cat([x[..., :1], torch.asinh((x * x) @ self.metric), odd], -1).flatten(-2)
        if s is not None:
            features = torch.cat([features, s], -1)
        mv_gates, s_gates = torch.sigmoid(self.gate(features)).split(self.sizes, -1)
        y, t = self.value(x, s)
        y = y * (mv_gates.unflatten(-1, (y.shape[-2], 5)) @ self.masks)
        if t is not None:
            t = s + t * s_gates if self.s_skip else t * s_gates
        return (x + y if self.mv_skip else y), t


class PairSequential(nn.Sequential):
    """nn.Sequential for layers that take and return (multivectors, scalars)."""

    def forward(self, multivectors: Tensor, scalars: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        for layer in self:
            multivectors, scalars = layer(multivectors, scalars)
        return multivectors, scalars


def unrounded(module: nn.Module, epsilon: float = 0.01, gain: float = 1.0) -> nn.Module:
    """Give the module's layer norms their constants in float64. lgatr rounds them, which can move a result by 1e-8."""
    for norm in module.modules():
        if isinstance(norm, EquiLayerNorm):
            norm.epsilon, norm.gain = torch.tensor([epsilon, gain], dtype=torch.float64).unbind()
    return module
