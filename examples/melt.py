"""Heat a crystal of aluminium until it melts, with SevenNet-0's published weights. Run it with `make demo-dynamics`."""

import argparse
import time
from importlib.resources import files

import numpy as np
import torch
from ase import Atoms, units
from ase.build import bulk
from ase.md.bussi import Bussi
from ase.md.velocitydistribution import thermalize_momenta
from matplotlib.figure import Figure
from report import progress, show

from equifuse.ase import Calculator

WEIGHTS = files("sevenn") / "pretrained_potentials" / "SevenNet_0__11Jul2024" / "checkpoint_sevennet_0.pth"
LATTICE = 4.2  # Å: about the liquid's density, since the volume is fixed.
COLD, HOT = 300.0, 1800.0  # K
STEP = 4.0  # fs


def order(atoms: Atoms) -> float:
    """The strength of the (200) reflections: 1 in the perfect crystal, and near 0 in a liquid."""
    return float(np.abs(np.exp(4j * np.pi * atoms.positions / LATTICE).mean(axis=0)).mean())


def heat(atoms: Atoms, steps: int) -> np.ndarray:
    """Each step's temperature, potential energy per atom, and order."""
    random = np.random.default_rng(0)
    thermalize_momenta(atoms, temperature_K=2 * COLD, rng=random)
    history = []
    for step in progress(steps, "Heating"):
        temperature = COLD + (HOT - COLD) * step / steps
        Bussi(atoms, STEP * units.fs, temperature, taut=50 * units.fs, rng=random).step()
        history.append((temperature, atoms.get_potential_energy() / len(atoms), order(atoms)))
    return np.array(history)


def plot(history: np.ndarray) -> Figure:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    labels = "Potential energy (eV per atom)", "Crystalline order"
    for axes, values, label in zip(figure.subplots(1, 2), history.T[1:], labels, strict=True):
        axes.plot(history[:, 0], values, linewidth=1)
        axes.set(xlabel="Thermostat (K)", ylabel=label)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    steps = parser.parse_args().steps

    atoms = bulk("Al", a=LATTICE, cubic=True).repeat(3)
    atoms.calc = Calculator(str(WEIGHTS))
    atoms.get_forces()
    start = time.perf_counter()
    history = heat(atoms, steps)
    seconds = (time.perf_counter() - start) / steps
    rows = {
        "Simulated": f"{len(atoms)} atoms for {steps * STEP / 1000:.1f} ps",
        f"A step (threads: {torch.get_num_threads()})": f"{1e3 * seconds:.1f} ms",
        "Order at the start and the end": f"{history[0, 2]:.2f}, {history[-1, 2]:.2f}",
    }
    show("Melting aluminium with SevenNet-0", rows, plot(history), "melt.png")


if __name__ == "__main__":
    main()
