"""A small molecule of a potential's own elements, to check the potential on."""

from __future__ import annotations

import numpy as np

from equifuse.potential import Potential
from equifuse.structures import Graph

_LEAST_ATOMS = 5


def sample_graph(potential: Potential, most_species: int) -> Graph:
    """A molecule with no symmetry, of up to this many species from across the potential's list."""
    from ase import Atoms

    real = [number for number in potential.numbers if number] or [0]  # Some models list a dummy element first.
    chosen = np.unique(np.linspace(0, len(real) - 1, most_species).round().astype(int))
    numbers = np.resize(np.array(real)[chosen], max(len(chosen), _LEAST_ATOMS))
    sites = np.array(list(np.ndindex(len(numbers), 2, 2)))[: len(numbers)]
    positions = 0.42 * sites + np.random.default_rng(0).uniform(-0.06, 0.06, sites.shape)
    info = {}
    for entry in potential.info.values():
        if entry.default is None:
            info[entry.key] = entry.choices[0] if entry.choices else 1.0
    return potential.graph(Atoms(numbers, positions * potential.cutoff, info=info))
