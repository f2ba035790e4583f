"""Train a whole Hamiltonian network on one to three water molecules, and test it on five and six.

The network is recipes/water_clusters.yaml. This script only feeds it, trains it, and compares it with the same
network without its GLUs.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
import report
import scipy.linalg
import torch
from matplotlib.figure import Figure
from ruamel.yaml import YAML
from torch import Tensor, nn

from equifuse import o3
from equifuse.pipeline import load

DATA = Path(__file__).parent / "data" / "clusters.npz"
RECIPE = Path(__file__).parent / "recipes" / "water_clusters.yaml"
ORBITALS = o3.Orbitals(["2s1p", "1s"])  # STO-3G on O and H
BATCH = {1: 1, 2: 3, 3: 4}  # clusters of each size in one step
STEPS, OCCUPIED = 60000, 5  # occupied orbitals per molecule
UNIT = 0.1  # hartree per unit of the network's output

Graph = dict[str, Tensor]


def graph_of(sizes: list[int]) -> Graph:
    """Clusters of so many molecules, side by side. Within each, every atom has an edge to every other."""
    cluster = torch.arange(len(sizes)).repeat_interleave(3 * torch.tensor(sizes))
    joined = cluster[:, None] == cluster
    edges = joined.fill_diagonal_(False).nonzero().T
    return {"species": torch.tensor([0, 1, 1] * sum(sizes)), "edges": edges, "reverse": o3.reverse_edges(edges)}


class Clusters(NamedTuple):
    """All of one size in one split. Each tensor's first axis counts the clusters."""

    size: int
    vectors: Tensor
    fock: Tensor
    onsite: Tensor
    offsite: Tensor
    overlap: Tensor | None


def load_clusters(split: str, size: int) -> Clusters:
    data = np.load(DATA)

    def matrices(name: str) -> Tensor:
        upper = torch.from_numpy(data[f"{split}_{size}_{name}"])
        return upper + upper.triu(1).mT

    graph, positions, fock = graph_of([size]), torch.from_numpy(data[f"{split}_{size}_positions"]), matrices("fock")
    vectors = positions[:, graph["edges"][1]] - positions[:, graph["edges"][0]]
    blocks = ORBITALS.split(fock, graph["species"], graph["edges"])
    return Clusters(size, vectors, fock, *blocks, matrices("overlap") if split == "test" else None)


class FockModel(nn.Module):
    """The recipe predicts how the blocks differ from those of the average atom."""

    def __init__(self, monomers: Clusters, with_glus: bool = True) -> None:
        super().__init__()
        recipe = YAML(typ="safe").load(RECIPE)
        for stage in recipe["stages"]:
            if stage["transform"] == "equivariant_glu" and not with_glus:
                stage |= {"transform": "irrep_linear", "options": {"irreps_out": stage["options"]["irreps_out"]}}
        self.pipeline = load(recipe)
        average = ORBITALS.to_irreps(monomers.onsite[:, :2].mean(0))
        average[:, ORBITALS.irreps.count("0e") :] = 0  # Only scalars may be constant.
        self.average = nn.Buffer(ORBITALS.to_blocks(average))

    def forward(self, graph: Graph, vectors: Tensor) -> tuple[Tensor, Tensor]:
        blocks = self.pipeline(vectors=vectors, **graph)
        return self.average[graph["species"]] + UNIT * blocks["onsite"], UNIT * blocks["offsite"]


def train(model: FockModel, data: dict[int, Clusters], steps: int, name: str) -> None:
    graph = graph_of([size for size, count in BATCH.items() for _ in range(count)])
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 2e-2, total_steps=steps, pct_start=0.1, cycle_momentum=False
    )
    for _ in report.progress(steps, name):
        drawn = [(data[size], torch.randint(len(data[size].fock), (count,))) for size, count in BATCH.items()]
        vectors = torch.cat([clusters.vectors[rows].flatten(0, 1) for clusters, rows in drawn])
        onsite = torch.cat([clusters.onsite[rows].flatten(0, 1) for clusters, rows in drawn])
        offsite = torch.cat([clusters.offsite[rows].flatten(0, 1) for clusters, rows in drawn])
        optimizer.zero_grad()
        pairs = zip(model(graph, vectors), (onsite, offsite), strict=True)
        loss = sum((predicted - target).abs().sum() for predicted, target in pairs)
        loss.backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def predict(model: FockModel, clusters: Clusters) -> Tensor:
    graph = graph_of([clusters.size])
    return torch.stack(
        [ORBITALS.assemble(*model(graph, x), graph["species"], graph["edges"]) for x in clusters.vectors]
    )


def occupied_energies(fock: Tensor, clusters: Clusters) -> np.ndarray:
    pairs = zip(fock.double().numpy(), clusters.overlap.double().numpy(), strict=True)
    return np.concatenate([scipy.linalg.eigvalsh(*pair)[: OCCUPIED * clusters.size] for pair in pairs])


def matrix_error(model: FockModel, split: list[Clusters]) -> float:
    """The mean absolute error of an entry, in mHa."""
    errors = [(predict(model, clusters) - clusters.fock).flatten() for clusters in split]
    return 1e3 * torch.cat(errors).abs().mean().item()


def plot(exact: np.ndarray, errors: dict[str, np.ndarray]) -> Figure:
    figure = Figure(figsize=(9, 4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True, width_ratios=[1, 3])
    for axes, title, shown in zip(panels, ("Core", "Valence"), (exact < -10, exact > -10), strict=True):
        for name, error in reversed(errors.items()):
            axes.scatter(exact[shown], error[shown], s=4, label=f"{name}: {np.abs(error).mean():.2f} mHa")
        axes.set(title=f"{title} orbitals", xlabel="energy (Ha)")
    panels[0].locator_params("x", nbins=3)
    panels[0].set_ylabel("error in clusters of 5 and 6 (mHa)")
    panels[1].legend(title="mean over all occupied")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS, help="for each of the two networks")
    steps = parser.parse_args().steps
    training = {size: load_clusters("train", size) for size in BATCH}
    validation, test = [load_clusters("validation", n) for n in (2, 3)], [load_clusters("test", n) for n in (5, 6)]
    exact = np.concatenate([occupied_energies(x.fock, x) for x in test])

    rows, errors = {}, {}
    for name, with_glus in (("With GLUs", True), ("Without GLUs", False)):
        torch.manual_seed(0)
        model = FockModel(training[1], with_glus)
        train(model, training, steps, name)
        errors[name] = 1e3 * (np.concatenate([occupied_energies(predict(model, x), x) for x in test]) - exact)
        rows |= {
            f"{name}: matrix, validation (2 and 3 molecules)": f"{matrix_error(model, validation):.3f} mHa",
            f"{name}: matrix, test (5 and 6 molecules)": f"{matrix_error(model, test):.3f} mHa",
            f"{name}: occupied orbital energies, test": f"{np.abs(errors[name]).mean():.2f} mHa",
        }
    report.show("Water clusters: mean absolute errors", rows, plot(exact, errors), "water_clusters.png")


if __name__ == "__main__":
    main()
