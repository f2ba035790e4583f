"""Opens a path with the reader for its format."""

from __future__ import annotations

import os
from pathlib import Path

from equifuse.matrices import deeph, siesta
from equifuse.matrices.blocks import BlockMatrix
from equifuse.matrices.hamiltonian import Hamiltonian


def read(path: str | os.PathLike[str]) -> Hamiltonian:
    """Read the Hamiltonian in a DeepH folder of either layout, or in a SIESTA file (``.HSX``, ``.nc`` or ``.fdf``)."""
    path = Path(path)
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing.")
    if path.is_dir():
        return deeph.read(path)
    if path.suffix == ".h5":
        raise ValueError(f"{path} is one matrix. Pass its folder to read, or the file to read_matrix.")
    if path.suffix.lower() not in siesta.SUFFIXES:
        raise ValueError(f"{path} is neither a DeepH folder nor a SIESTA file ({', '.join(siesta.SUFFIXES)}).")
    return siesta.read(path)


def read_matrix(path: str | os.PathLike[str]) -> BlockMatrix:
    """Read one ``.h5`` file of a DeepH folder, such as the ``overlap.h5`` of a cell that has no Hamiltonian yet."""
    path = Path(path)
    if path.is_dir() or path.suffix.lower() in siesta.SUFFIXES:
        raise ValueError(f"read_matrix takes one .h5 file of a DeepH folder. For {path}, use read(...).H or .S.")
    return deeph.read_matrix(path, deeph.read_description(path.parent))
