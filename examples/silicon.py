"""Learn silicon's Hamiltonian from small, rattled cells. Then predict the perfect crystal's bands, and 1,000 atoms."""

import sys
from pathlib import Path

import numpy as np
import report
import torch
from ase.build import bulk
from matplotlib.figure import Figure

from equifuse import Graph, matrices
from equifuse.pipeline import Pipeline, load

DATA, RECIPE = Path(__file__).parent / "data" / "silicon", Path(__file__).parent / "recipes" / "silicon.yaml"
ELEMENTS, ORBITALS, CUTOFF, STEPS = ["Si"], ["1s1p"], 7.0, 15000


def targets_of(*folders: Path) -> dict[str, matrices.Targets]:
    data = [matrices.read(folder) for folder in folders]
    graph = Graph.of([x.atoms for x in data], ELEMENTS, CUTOFF)
    return {name: matrices.Targets.of([getattr(x, name) for x in data], graph, ORBITALS) for name in "HS"}


def blocks_of(network: Pipeline, graph: Graph) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    blocks = network(graph.species, graph.edges, graph.vectors, graph.reverse)
    return {name: (blocks[f"{name}_atoms"], blocks[f"{name}_edges"]) for name in "HS"}


def errors_of(network: Pipeline, targets: dict[str, matrices.Targets]) -> list[torch.Tensor]:
    """The mean absolute error of an entry of H in eV, and of one of S."""
    return [targets[name].errors(*x).abs().mean() for name, x in blocks_of(network, targets["H"].graph).items()]


def trained(steps: int) -> Pipeline:
    network, cells = load(RECIPE), [targets_of(folder) for folder in sorted(DATA.glob("train/*"))]
    for name in "HS":
        matrices.Targets.join(cell[name] for cell in cells).fit_heads(*network.stages_with_role(name).values())
    optimizer = torch.optim.Adam(network.parameters(), betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-2, steps, pct_start=0.05, cycle_momentum=False)
    for _ in report.progress(steps, "Silicon"):
        optimizer.zero_grad()
        sum(errors_of(network, cells[torch.randint(len(cells), ())])).backward()
        optimizer.step()
        schedule.step()
    return network.requires_grad_(False)


def predicted(network: Pipeline, graph: Graph) -> matrices.Hamiltonian:
    return matrices.Hamiltonian(
        *(matrices.BlockMatrix.of(graph, ORBITALS, *x) for x in blocks_of(network, graph).values())
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    network, dft = trained(int(sys.argv[1]) if sys.argv[1:] else STEPS), matrices.read(DATA / "perfect")
    path, large = dft.atoms.cell.bandpath("LGXWKG", npoints=200), bulk("Si", a=5.43, cubic=True) * 5
    large.rattle(0.05)
    exact, ours = dft.bands(path.kpts), predicted(network, Graph.of(dft.atoms, ELEMENTS, CUTOFF)).bands(path.kpts)
    levels = predicted(network, Graph.of(large, ELEMENTS, CUTOFF)).bands((0, 0, 0))

    figure, top, energies = Figure((9, 4.5), layout="constrained"), exact[:, :4].max(), np.linspace(-14, 10, 500)
    left, right = figure.subplots(1, 2, sharey=True, width_ratios=[2, 1])
    x, corners, names = path.get_linear_kpoint_axis()
    left.plot(x, exact - top, "silver", x, ours - top, "C0:")
    left.set(xticks=corners, xticklabels=[name.replace("G", "Γ") for name in names], ylabel="energy (eV)")
    left.set(title="The perfect crystal", xlim=x[[0, -1]])
    folded = np.array(list(np.ndindex(10, 10, 10))) @ dft.atoms.cell.T / large.cell[0, 0]  # The large cell's Γ.
    for label, colour, own in [
        ("DFT, perfect crystal", "silver", dft.bands(folded).ravel()),
        ("Predicted", "C0", levels),
    ]:
        peaks = np.exp(-0.5 * ((energies[:, None] - own + top) / 0.2) ** 2) / (0.2 * np.sqrt(2 * np.pi))
        right.plot(8 * peaks.mean(1), energies, colour, label=label)
    right.set(xlabel="states per eV and atom", ylim=energies[[0, -1]], title="1,000 rattled atoms")
    figure.legend(loc="outside lower center", ncols=2)
    hamiltonian, overlap = errors_of(network, targets_of(*sorted(DATA.glob("test/*"))))
    rows = {"H, held-out cells": f"{1e3 * hamiltonian:.2f} meV", "S, held-out cells": f"{overlap:.1e}"}
    rows["Valence bands, perfect crystal"] = f"{1e3 * abs(ours - exact)[:, :4].mean():.1f} meV"
    report.show("Silicon: mean absolute errors", rows, figure, "silicon.png")
