"""Oracles on lgatr: the GLU, which lgatr lacks, and its layer norm with unrounded constants."""

import lgatr
import torch
from lgatr.layers import EquiLayerNorm, EquiLinear
from lgatr.primitives import grade_project, inner_product
from torch import nn


class EquivariantGLU(nn.Module):
    """Takes the arguments of its equifuse namesake, with lgatr's `PrimitivesConfig`, and has the same keys."""

    def __init__(self, in_mv_channels, out_mv_channels, primitives, in_s_channels=0, out_s_channels=0, hidden=32):
        super().__init__()
        self.primitives = lgatr.PrimitivesConfig.cast(primitives)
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

    def forward(self, multivectors, scalars=None):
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


def unrounded(module, epsilon=0.01, gain=1.0):
    """lgatr holds each layer norm's constants in float32, which moves a float64 result on the floor by 1e-8."""
    for norm in module.modules():
        if isinstance(norm, EquiLayerNorm):
            norm.epsilon, norm.gain = torch.tensor([epsilon, gain], dtype=torch.float64).unbind()
    return module
