"""The files of the models, and a crystal of three elements."""

from __future__ import annotations

from importlib.resources import files
from pathlib import Path
from typing import Any

import torch

from benchmarks.hosts import mace
from benchmarks.hosts.models import crystal
from benchmarks.report import BUILD

DENSITY = {"first": "Density", "later": "DensityResidual", "distance_transform": "Agnesi", "pair_repulsion": True}


def alloy(repeat: Any = 2) -> Any:
    """The crystal, with calcium on one in four of magnesium's sites."""
    atoms = crystal(repeat)
    atoms.numbers[::8] = 20
    return atoms


def perovskite() -> Any:
    """The five atoms of cubic SrTiO₃."""
    from ase import Atoms

    sites = [(0, 0, 0), (0.5, 0.5, 0.5), (0.5, 0.5, 0), (0.5, 0, 0.5), (0, 0.5, 0.5)]
    return Atoms("SrTiO3", scaled_positions=sites, cell=[3.905] * 3, pbc=True)


def saved(name: str) -> Path:
    """The file of MACE ``medium``, or of its ``density`` variant."""
    path = BUILD / "models" / f"{name}.model"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(mace.model(**DENSITY if name == "density" else {}), path)
    return path


def sevennet_0() -> str:
    return str(files("sevenn") / "pretrained_potentials" / "SevenNet_0__11Jul2024" / "checkpoint_sevennet_0.pth")
