"""The words of a :class:`Model`, for this process or for an object file."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from equifuse.dynamics.compiling.interface import ATOMIC_NUMBERS, Model
from equifuse.dynamics.compiling.network import ScriptedNetwork
from equifuse.dynamics.freezing import Frozen
from equifuse.potential import InfoValue, Potential

NO_NETWORK = (0, 0, 0)


def bits(x: float) -> int:
    """A word that holds a float64."""
    return struct.unpack("q", struct.pack("d", x))[0]


def encoded(potential: Potential, info: Mapping[str, InfoValue]) -> np.ndarray:
    """The number of each info, in order. One that is not given takes its default, and without one, NaN."""
    if unknown := [name for name in info if name not in potential.info]:
        raise ValueError(f"The model has no input {unknown[0]!r}. It has {', '.join(potential.info) or 'none'}.")
    values = [(entry, info.get(name, entry.default)) for name, entry in potential.info.items()]
    return np.array([math.nan if value is None else entry.encode(value) for entry, value in values], np.float64)


def model_words(
    frozen: Frozen,
    network: ScriptedNetwork,
    numbers: Sequence[int],
    defaults: np.ndarray,
    composition: np.ndarray | None,
    store: Callable[[np.ndarray], Any],
    tables: Mapping[str, Sequence[Any]],
) -> list[Any]:
    """``numbers`` are the elements that it accepts. ``store`` keeps an array, and gives the word of its address.

    ``tables`` has the words of each :class:`Network` that is built. ``network`` is any of those.
    """
    potential, ghosts = frozen.potential, network.ghosts
    species = np.full(ATOMIC_NUMBERS, -1, np.int64)
    species[list(numbers)] = [potential.numbers.index(number) for number in numbers]
    fields = {
        "cutoff": bits(potential.cutoff),
        "shortest": bits(frozen.shortest if frozen.tabulated is not None else 0.0),
        "species": store(species),
        "any_species": int(species[numbers[0]]),
        "constants": store(potential.constants.numpy()),
        "composition": 0 if composition is None else store(composition),
        "n_info": len(defaults),
        "defaults": store(defaults),
        "n_choices": store(np.array([len(entry.choices or ()) for entry in potential.info.values()], np.int64)),
        "needs_callbacks": int(ghosts.widest_row > 0 or ghosts.sums_structure or composition is not None),
        "needs_one_rank": int(ghosts.obstacle is not None),
        "sums_structure": int(ghosts.sums_structure),
    }
    words = [fields[name] for name, *_ in Model._fields_ if name in fields]
    return [*words, *tables.get("tabulated", NO_NETWORK), *tables.get("exact", NO_NETWORK)]
