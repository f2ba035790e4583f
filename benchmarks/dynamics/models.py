"""The files of the MACE models that are raced."""

from __future__ import annotations

from pathlib import Path

import torch

from references.hosts import mace
from references.pages import BUILD


def saved(name: str) -> Path:
    """The file of MACE ``medium``, or of its ``density`` variant."""
    path = BUILD / "models" / f"{name}.model"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(mace.model(**mace.DENSITY if name == "density" else {}), path)
    return path
