"""Opens the ``.pkl`` files that equifuse 0.2 wrote for LAMMPS. Each holds a model's own file, and three options."""

from __future__ import annotations

import pickle
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple


class Stored(NamedTuple):
    model: Path
    dtype: str
    head: str | None
    tolerance: float | None


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != ("equifuse.dynamics.pair_style", "PairStyle"):
            raise pickle.UnpicklingError(f"it holds a {module}.{name}")
        return SimpleNamespace


def unpacked(path: Path, folder: Path) -> Stored:
    """Write the model's own file into ``folder``."""
    with path.open("rb") as file:
        try:
            style = _Reader(file).load()
            stored = Stored(folder / Path(style.name).name, *style.options)
        except (pickle.UnpicklingError, EOFError, AttributeError) as error:
            raise ValueError(f"{path} is not a file that 'equifuse lammps' wrote: {error}.") from None
    stored.model.write_bytes(style.contents)
    return stored
