"""Refuses a potential whose energy or forces would jump when a pair crosses the cutoff."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch

from equifuse.dynamics.samples import sample_graph
from equifuse.potential import Potential
from equifuse.runtime.choice import backend
from equifuse.structures import Graph

_MOST_SPECIES = 12  # Of a model that has more, a spread of this many is tried.
_LARGEST_JUMP = 1e-6  # Of the energies and forces in a molecule.


def check_cutoff(potential: Potential) -> None:
    """Join every atom of a molecule to every atom of a distant copy, by edges as long as the cutoff.

    A potential reads vectors and not positions, so such a graph need not fit into space.
    """
    molecule = sample_graph(potential, _MOST_SPECIES)
    apart = Graph.join([molecule, molecule])
    apart = replace(apart, batch=0 * apart.batch, cells=molecule.cells, periodic=molecule.periodic, info=molecule.info)
    count, edges = len(molecule.species), len(apart.vectors)
    across = torch.cartesian_prod(torch.arange(count), count + torch.arange(count)).T
    directions = torch.from_numpy(np.random.default_rng(0).normal(size=(count**2, 3)))
    vectors = directions / directions.norm(dim=1, keepdim=True) * potential.cutoff * (1 - 1e-10)
    added = edges + torch.arange(count**2)
    joined = replace(
        apart,
        edges=torch.cat([apart.edges, across, across.flip(0)], dim=1),
        vectors=torch.cat([apart.vectors, vectors, -vectors]),
        reverse=torch.cat([apart.reverse, added + count**2, added]),
    )
    with backend("torch"), torch.no_grad():  # Two calls do not pay for kernels.
        before, after = potential(apart), potential(joined)
    constants = potential.constants[apart.species]
    size = (before.energies - constants).abs().max() + before.forces.abs().max()
    allowed = _LARGEST_JUMP * size + 1e-14 * constants.abs().max()
    for name, unit in ("energies", "eV"), ("forces", "eV/Å"):
        jump = (getattr(after, name) - getattr(before, name)).abs().max()
        if not jump.isfinite():
            raise ValueError(f"{type(potential).__name__} gives {name} that are not finite, on a small molecule.")
        if jump > allowed:
            raise ValueError(
                f"In {type(potential).__name__}, pairs at the cutoff of {potential.cutoff:g} Å still change the "
                f"{name}, by {jump:.2g} {unit}, so those would jump during dynamics. Multiply whatever is summed over "
                f"edges by an envelope such as o3.PolynomialCutoff({potential.cutoff:g}), after the last bias. "
                "A softmax or a mean over edges also counts such a pair in its divisor: use "
                "edges.target.softmax(scores, envelope), and divide a sum by a constant."
            )
