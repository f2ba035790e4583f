"""Oracles on lgatr: the GLU, which lgatr lacks, and its layer norm with unrounded constants."""

import torch
from lgatr.layers import EquiLayerNorm

from examples.lgatr_peer import EquivariantGLU

__all__ = ["EquivariantGLU", "unrounded"]


def unrounded(module, epsilon=0.01, gain=1.0):
    """lgatr holds each layer norm's constants in float32, which moves a float64 result on the floor by 1e-8."""
    for norm in module.modules():
        if isinstance(norm, EquiLayerNorm):
            norm.epsilon, norm.gain = torch.tensor([epsilon, gain], dtype=torch.float64).unbind()
    return module
