"""Times each stage from twisted bilayer graphene's atoms to its sparse H(k), and to a smaller cell's levels."""

from __future__ import annotations

import argparse
import resource
from functools import partial

import numpy as np
import torch
from ase import Atoms
from ase.build import graphene, make_supercell

from benchmarks.memory import peak_bytes
from equifuse import Graph, matrices
from equifuse.pipeline import load
from references import pages
from references.timing import best_time, timed

CPU, CUTOFF, K = torch.device("cpu"), 6.45, (1 / 3, 1 / 3, 0)
ELEMENTS, ORBITALS = ["C", "N"], ["2s2p1d"] * 2  # The recipe has two species.


def twisted_bilayer(n: int) -> Atoms:
    """The commensurate cell of ``4 (3n² + 3n + 1)`` atoms. ``n = 30`` is the magic angle."""
    lower, upper = (
        make_supercell(graphene(), [[a + b, a, 0], [-a, b, 0], [0, 0, 1]]) for a, b in ((n, n + 1), (n + 1, n))
    )
    upper.rotate(upper.cell[0], lower.cell[0], rotate_cell=True)
    upper.translate([0, 0, 3.35])
    return lower + upper


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hamiltonians.large", description=__doc__)
    parser.add_argument("--twist", type=int, default=30, help="n for the large cell; 0 leaves it out")
    parser.add_argument("--levels", type=int, default=11, help="n for the cell whose levels are found; 0 leaves it out")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    network = load(pages.ROOT / "examples" / "recipes" / "deeph_e3.yaml", options={"radial": {"cutoff": CUTOFF}})
    graph_of = partial(Graph.of, elements=ELEMENTS, cutoff=CUTOFF, onsite=True)

    def predict(graph: Graph) -> matrices.BlockMatrix:
        blocks = network(graph.species, graph.edges, graph.vectors, graph.reverse, graph.batch)["blocks"]
        return matrices.BlockMatrix.of(graph, ORBITALS, None, blocks)

    print(pages.machine(CPU))
    small = graph_of(twisted_bilayer(2))
    each = best_time(partial(predict, small), 6) / len(small.vectors)
    print(f"{small}: the network takes {1e6 * each:.1f} µs an edge", flush=True)
    if options.twist:
        graph, seconds = timed(partial(graph_of, twisted_bilayer(options.twist)))
        print(f"{graph}: the graph takes {seconds:.2f} s")
        matrix, seconds = timed(partial(predict, graph))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(f"The network takes {seconds:.1f} s, {1e6 * seconds / len(graph.vectors):.1f} µs an edge")
        print(f"The whole process has held at most {peak / 1e9:.2f} GB", flush=True)
        sparse, seconds = timed(partial(matrix.at, K))
        size = sparse.data.nbytes + sparse.indices.nbytes + sparse.indptr.nbytes
        print(f"H(k), of {sparse.shape[0]:,} orbitals and {size / 1e9:.2f} GB, takes {seconds:.2f} s")
        del sparse
        print(f"It needs {peak_bytes(partial(matrix.at, K), CPU) / size:.2f} times its own memory", flush=True)
        del matrix
    if options.levels:
        hamiltonian = matrices.Hamiltonian(predict(graph_of(twisted_bilayer(options.levels))), None)
        levels, seconds = timed(partial(hamiltonian.levels, 0.0, 8))
        print(f"The 8 levels nearest 0 at Γ, of {hamiltonian.size:,}, take {seconds:.1f} s: {np.round(levels, 4)}")


if __name__ == "__main__":
    main()
