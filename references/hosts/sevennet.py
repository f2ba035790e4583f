"""SevenNet with the trained weights that come in its wheel."""

from importlib.resources import files
from typing import Any

import torch

from references.precision import host_dtype

SEVENNET_0 = "SevenNet_0__11Jul2024"


def checkpoint(folder: str = SEVENNET_0) -> str:
    """The path of the weights. SevenNet may start a download if it is given their name instead."""
    (path,) = (files("sevenn") / "pretrained_potentials" / folder).iterdir()
    return str(path)


def calculator(folder: str = SEVENNET_0, **options: Any) -> Any:
    """SevenNet's own ASE calculator."""
    from sevenn.calculator import SevenNetCalculator

    with host_dtype(torch.float32):
        return SevenNetCalculator(checkpoint(folder), device="cpu", **options)
