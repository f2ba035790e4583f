"""The hosts' models, built by their own code. Each function imports its library, since no environment has them all."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

BLOCKS = 2  # Time is proportional to it on both sides, and so is the time that compiling the peers takes.


class Size(NamedTuple):
    mv_channels: int
    s_channels: int
    events: int
    particles: int


SIZES = {"tagging": Size(16, 32, 128, 50), "amplitude": Size(32, 32, 256, 6)}


def lgatr(size: Size, sparse_linear: bool = False, sparse_gp: bool = True) -> nn.Module:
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


def crystal(repeat: int = 2, symbols: str = "MgO") -> Any:
    """Rattled magnesium oxide or silicon, with ``8 · repeat³`` atoms."""
    from ase.build import bulk

    atoms = bulk("MgO", "rocksalt", a=4.21, cubic=True) if symbols == "MgO" else bulk(symbols, cubic=True)
    atoms = atoms.repeat(repeat)
    atoms.rattle(0.05, seed=0)
    return atoms


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        torch.set_default_dtype(previous)


def sevennet(folder: str = "SevenNet_0__11Jul2024", **options: Any) -> Any:
    """An ASE calculator with weights from SevenNet's wheel. By their path, since a name may start a download."""
    from sevenn.calculator import SevenNetCalculator

    (path,) = (files("sevenn") / "pretrained_potentials" / folder).iterdir()
    with default_dtype(torch.float32):
        return SevenNetCalculator(str(path), device="cpu", **options)
