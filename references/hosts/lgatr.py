"""L-GATr and L-GATr-slim, built by lgatr, and particles to feed them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

BLOCKS = 2  # Time is proportional to it on both sides, and so is the time that compiling the peers takes.


class Size(NamedTuple):
    mv_channels: int
    s_channels: int
    events: int
    particles: int


SIZES = {"tagging": Size(16, 32, 128, 50), "amplitude": Size(32, 32, 256, 6)}


def full(size: Size, sparse_linear: bool = False, sparse_gp: bool = True) -> nn.Module:
    from lgatr import LGATr

    return LGATr(
        num_blocks=BLOCKS,
        in_mv_channels=1,
        out_mv_channels=1,
        hidden_mv_channels=size.mv_channels,
        in_s_channels=8,
        out_s_channels=1,
        hidden_s_channels=size.s_channels,
        attention={"num_heads": 8, "attn_ratio": 2},
        mlp={"mlp_ratio": 2},
        primitives={"sparse_linear": sparse_linear, "sparse_gp": sparse_gp},
    )


def slim() -> nn.Module:
    from lgatr import LGATrSlim

    return LGATrSlim(
        num_blocks=BLOCKS,
        in_v_channels=1,
        out_v_channels=1,
        hidden_v_channels=32,
        in_s_channels=8,
        out_s_channels=1,
        hidden_s_channels=96,
        num_heads=8,
    )


def particles(size: Size, components: int) -> list[Tensor]:
    return [torch.randn(size.events, size.particles, 1, components), torch.randn(size.events, size.particles, 8)]
