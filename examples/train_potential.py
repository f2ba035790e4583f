"""Train a force field with GLUs on molten salt that SevenNet-0 has labelled, then run dynamics with it.

Run it with `make demo-dynamics`.
"""

import argparse
import time
from collections.abc import Iterator
from importlib.resources import files

import numpy as np
import torch
from ase import Atoms, units
from ase.build import bulk
from ase.calculators.singlepoint import SinglePointCalculator
from ase.md.langevin import Langevin
from ase.neighborlist import neighbor_list
from matplotlib.figure import Figure
from report import progress, show
from torch import nn

import equifuse
from equifuse import o3, trace
from equifuse.ase import Calculator

TEMPERATURE, LATTICE = 1500.0, 6.5  # K and Å: a liquid at about its own density.
BATCH = 4


class SaltPotential(equifuse.Potential):
    """Two rounds of messages between neighbours, each followed by a gated linear unit."""

    def __init__(self, energies: dict[str, float], width: int = 32, cutoff: float = 5.0) -> None:
        super().__init__(list(energies), cutoff, energies)
        hidden, radial = f"{width}x0e+{width}x1o", [8, 64, 64]
        self.embedding = nn.Embedding(len(energies), width)
        self.harmonics = o3.SphericalHarmonics([0, 1, 2], normalize=True, normalization="component")
        self.basis, self.envelope = o3.BesselBasis(8, cutoff), o3.PolynomialCutoff(cutoff)
        self.first = o3.Convolution(f"{width}x0e", "0e+1o+2e", keep="0e+1o+2e", radial=radial)
        self.first_glu = o3.EquivariantGLU(f"{width}x0e+{self.first.irreps_out}", hidden, invariants="smooth")
        self.second = o3.Convolution(hidden, "0e+1o+2e", keep="0e+1o", radial=radial)
        self.second_glu = o3.EquivariantGLU(f"{hidden}+{self.second.irreps_out}", f"{width}x0e", invariants="smooth")
        self.readout = nn.Linear(width, 1)

    def trace(self, species, vectors, edges):  # noqa: ANN001, ANN201
        lengths, harmonics = vectors.norms(), trace(self.harmonics, vectors)
        radial = trace(self.basis, lengths) * trace(self.envelope, lengths)
        x = trace(self.embedding, species)
        for convolution, glu in (self.first, self.first_glu), (self.second, self.second_glu):
            messages = trace(convolution, x, harmonics, radial, edges)
            x = trace(glu, o3.Features.concat([x, messages]))
        return trace(self.readout, x)


def snapshots(calculator: Calculator, lattice: float, kelvin: float, count: int, repeat: int = 2) -> Iterator[Atoms]:
    """Labelled structures from a crystal that melts in this heat, one every 10 steps of 4 fs."""
    atoms = bulk("NaCl", "rocksalt", a=lattice, cubic=True).repeat(repeat)
    atoms.calc = calculator
    random = np.random.default_rng(0)
    dynamics = Langevin(atoms, 4 * units.fs, temperature_K=kelvin, friction=0.01 / units.fs, fixcm=False, rng=random)
    for _ in progress(count, f"{len(atoms)} atoms at {kelvin:.0f} K"):
        dynamics.run(10)
        labels = {name: calculator.get_property(name, atoms) for name in ("energy", "forces", "stress")}
        snapshot = atoms.copy()
        snapshot.calc = SinglePointCalculator(snapshot, **labels)
        yield snapshot


def train(structures: list[Atoms], steps: int) -> SaltPotential:
    per_atom = np.mean([atoms.get_potential_energy() / len(atoms) for atoms in structures])
    potential = SaltPotential({"Na": per_atom, "Cl": per_atom})
    graphs = [potential.graph(atoms, info=["energy"], arrays=["forces"]) for atoms in structures]
    optimiser = torch.optim.Adam(potential.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=steps)
    for _ in progress(steps, "Training"):
        batch = equifuse.Graph.join(graphs[i] for i in torch.randperm(len(graphs))[:BATCH])
        predicted = potential(batch)
        energy_error = (predicted.energy - batch.info["energy"]) / batch.batch.bincount()
        loss = (predicted.forces - batch.arrays["forces"]).square().mean() + 10 * energy_error.square().mean()
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(potential.parameters(), 1.0)
        optimiser.step()
        schedule.step()
    return potential


def pair_distribution(structures: list[Atoms]) -> tuple[np.ndarray, np.ndarray]:
    """Distances from Na to Cl, and their density over that in an ideal gas."""
    bins = np.linspace(1.5, 6.4, 50)
    counts = sum(np.histogram(neighbor_list("d", atoms, {("Na", "Cl"): 6.4}), bins)[0] for atoms in structures)
    ideal = len(structures[0]) ** 2 / 2 / structures[0].cell.volume * 4 / 3 * np.pi * np.diff(bins**3)
    return (bins[1:] + bins[:-1]) / 2, counts / len(structures) / ideal


def plot(expected: np.ndarray, found: np.ndarray, runs: dict[str, list[Atoms]]) -> Figure:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    forces, pairs = figure.subplots(1, 2)
    forces.plot(expected.ravel(), found.ravel(), ".", markersize=1)
    forces.set(xlabel="SevenNet-0's force (eV/Å)", ylabel="Trained force (eV/Å)", title="A held-out run")
    for name, structures in runs.items():
        pairs.plot(*pair_distribution(structures), label=f"{name}, {len(structures[0])} atoms")
    pairs.set(xlabel="Distance from Na to Cl (Å)", ylabel="g(r)", title=f"The liquid at {TEMPERATURE:.0f} K")
    pairs.legend()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--snapshots", type=int, default=60, help="from each run of dynamics")
    parser.add_argument("--steps", type=int, default=1500, help="of training")
    options = parser.parse_args()
    torch.manual_seed(0)
    count = options.snapshots

    teacher = Calculator(str(files("sevenn") / "pretrained_potentials/SevenNet_0__11Jul2024/checkpoint_sevennet_0.pth"))
    conditions = (6.1, 2600), (6.4, 1800), (6.8, 2200)
    labelled = [atoms for lattice, kelvin in conditions for atoms in snapshots(teacher, lattice, kelvin, count)]
    held_out = list(snapshots(teacher, LATTICE, TEMPERATURE, count))[count // 2 :]

    start = time.perf_counter()
    calculator = Calculator(train(labelled, options.steps))
    trained = time.perf_counter()
    own = list(snapshots(calculator, LATTICE, TEMPERATURE, count, repeat=4))[count // 2 :]
    microseconds = 1e6 * (time.perf_counter() - trained) / (10 * count * len(own[0]))

    expected = np.array([atoms.get_forces() for atoms in held_out])
    found = np.array([calculator.get_forces(atoms) for atoms in held_out])
    energies = [(calculator.get_potential_energy(x) - x.get_potential_energy()) / len(x) for x in held_out]
    rows = {
        "Training": f"{len(labelled)} structures, in {trained - start:.0f} s",
        "Held-out error of the forces": f"{1e3 * np.abs(found - expected).mean():.0f} meV/Å",
        "Their mean size": f"{1e3 * np.abs(expected).mean():.0f} meV/Å",
        "Held-out error of the energy": f"{1e3 * np.abs(energies).mean():.1f} meV per atom",
        f"A step of dynamics (threads: {torch.get_num_threads()})": f"{microseconds:.0f} µs per atom",
    }
    figure = plot(expected, found, {"SevenNet-0": held_out, "Trained": own})
    show("A potential with GLUs for molten salt", rows, figure, "potential.png")


if __name__ == "__main__":
    main()
