"""The hosts' models, built by their own code. Each function imports its library, since no environment has them all."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

BLOCKS = 2  # Time is proportional to it on both sides, and so is the time that compiling the peers takes.
SPECIES = {"Mg": 12, "O": 8}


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


def sevennet() -> Any:
    """SevenNet-0 with its published weights, as an ASE calculator. By its path, since a name may start a download."""
    from sevenn.calculator import SevenNetCalculator

    path = files("sevenn") / "pretrained_potentials" / "SevenNet_0__11Jul2024" / "checkpoint_sevennet_0.pth"
    with default_dtype(torch.float32):
        return SevenNetCalculator(str(path), device="cpu")


def nequip(dtype: torch.dtype = torch.float32, features: int = 32, layers: int = 4) -> nn.Module:
    import e3nn
    from nequip.model import NequIPGNNModel
    from nequip.utils.global_state import set_global_state

    options = e3nn.get_optimization_defaults()
    with default_dtype(torch.float64):
        set_global_state()
        e3nn.set_optimization_defaults(jit_mode="eager")  # NequIP sets this only once in a process.
        try:
            return NequIPGNNModel(
                seed=0,
                model_dtype=str(dtype).removeprefix("torch."),
                r_max=4.0,
                type_names=list(SPECIES),
                num_layers=layers,
                l_max=2,
                num_features=features,
                avg_num_neighbors=26.0,
            )
        finally:
            e3nn.set_optimization_defaults(**options)


def nequip_graph(atoms: Any) -> dict[str, Tensor]:
    from nequip.data import compute_neighborlist_, from_ase

    with default_dtype(torch.float64):
        graph = compute_neighborlist_(from_ase(atoms), r_max=4.0)
    return graph | {"atom_types": torch.tensor([list(SPECIES).index(symbol) for symbol in atoms.symbols])}


def mace(dtype: torch.dtype = torch.float32, features: int = 64) -> nn.Module:
    from mace import modules  # isort: skip  (first, since it lets e3nn 0.4.4 load)
    from e3nn.o3 import Irreps

    with default_dtype(dtype):
        return modules.MACE(
            r_max=4.0,
            num_bessel=8,
            num_polynomial_cutoff=5,
            max_ell=3,
            interaction_cls=modules.RealAgnosticResidualInteractionBlock,
            interaction_cls_first=modules.RealAgnosticInteractionBlock,
            num_interactions=2,
            num_elements=len(SPECIES),
            hidden_irreps=Irreps(f"{features}x0e+{features}x1o"),
            MLP_irreps=Irreps("16x0e"),
            atomic_energies=np.zeros(len(SPECIES)),
            avg_num_neighbors=26.0,
            atomic_numbers=sorted(SPECIES.values()),
            correlation=3,
            gate=nn.functional.silu,
        )


def mace_graph(atoms: Any, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    from mace import data, tools

    with default_dtype(dtype):
        table = tools.AtomicNumberTable(sorted(SPECIES.values()))
        graph = data.AtomicData.from_config(data.config_from_atoms(atoms), z_table=table, cutoff=4.0)
        return tools.torch_geometric.Batch.from_data_list([graph]).to_dict()
