"""Predict the Fock matrix of a water molecule from its geometry.

    a graph -> fixed descriptors of each atom and edge -> GLU readout -> orbital heads -> blocks of the Fock matrix

For other molecules or another basis, change load_data and BASIS.
"""

import copy
import itertools
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import e3nn.o3
import numpy as np
import report
import torch
from ase import Atoms
from e3nn.o3 import Irrep, Irreps, spherical_harmonics, wigner_3j
from matplotlib.figure import Figure
from torch import Tensor, nn

from equifuse import Graph, o3
from equifuse.matrices import BlockMatrix, Targets
from equifuse.pipeline import FeatureSpec, load

sys.path.append(str(Path(__file__).resolve().parents[1]))  # The clone's root, which holds references/.
from references import on_e3nn
from references.precision import default_dtype

DATA = Path(__file__).parent / "data" / "water.npz"
RECIPE = Path(__file__).parent / "recipes" / "hamiltonian_readout.yaml"
BASIS = {"O": "3s2p1d", "H": "2s1p"}  # def2-SVP
ORBITALS, CUTOFF = o3.Orbitals(BASIS.values()), 3.0
RADII, WIDTH = torch.linspace(0.8, 2.0, 4), 0.4  # centres and width of the Gaussians, in ångström
STEPS, BATCH = 16000, 30
TARGET_MHA, TARGET_GAIN = 0.1, 5  # the error to reach, and the factor by which to beat a linear readout

FEATURES = Irreps([(16, str(ir)) for _, ir in ORBITALS.irreps])  # what a readout gives to its head

Copies = dict[Irrep, Tensor]  # each of shape (rows, copies, 2l + 1)
Readout = Callable[[Irreps, Irreps], nn.Module]  # builds a readout from its input and output layouts


def load_data() -> list[BlockMatrix]:
    """The Fock matrices in hartree. The file orders each shell by m, as DeepH does."""
    data = np.load(DATA)
    pairs = zip(data["positions"], data["fock"], strict=True)
    return [BlockMatrix.from_dense(Atoms("OHH", positions), BASIS, fock, "deeph") for positions, fock in pairs]


def targets_of(data: list[BlockMatrix]) -> Targets:
    return Targets.of(data, Graph.of([x.atoms for x in data], BASIS, CUTOFF, dtype=torch.float64), ORBITALS)


def describe(graph: Graph) -> tuple[Copies, Copies]:
    """Descriptors of the atoms and of the edges, from the bonds and each atom's surroundings."""
    radial = torch.exp(-(((graph.vectors.norm(dim=-1, keepdim=True) - RADII) / WIDTH) ** 2))
    (sources, targets), atoms = graph.edges, torch.arange(len(graph.species))
    bonds, around = {}, {}
    for _, ir in Irreps.spherical_harmonics(4):
        bonds[ir] = radial[..., None] * spherical_harmonics(ir.l, graph.vectors, normalize=True)[:, None]
        around[ir] = radial.new_zeros(len(atoms), len(RADII), ir.dim).index_add(0, sources, bonds[ir])
    pairs = graph.species[sources] * len(BASIS) + graph.species[targets]
    on_atoms = describe_pairs(around, atoms, atoms, graph.species, len(BASIS), {})
    return on_atoms, describe_pairs(around, sources, targets, pairs, len(BASIS) ** 2, bonds)


def describe_pairs(around: Copies, first: Tensor, second: Tensor, kinds: Tensor, count: int, bonds: Copies) -> Copies:
    """The bond, both atoms' surroundings, and products of those. Each of ``count`` kinds has copies of its own."""
    found = defaultdict(list, {ir: [x] for ir, x in bonds.items()})
    found[Irrep("0e")].append(torch.ones(len(first), 1, 1, dtype=torch.float64))
    for ir, x in around.items():
        found[ir] += [x[first], x[second]]
    for ir_a, ir_b in itertools.product(list(around)[:3], repeat=2):
        # Pairing each radius with the next keeps the antisymmetric products, such as 1o x 1o -> 1e, from vanishing.
        a, b = around[ir_a][first], around[ir_b][second].roll(1, -2)
        for ir in ir_a * ir_b:
            found[ir].append(torch.einsum("abc,...a,...b->...c", wigner_3j(ir_a.l, ir_b.l, ir.l, a.dtype), a, b))
    is_kind = nn.functional.one_hot(kinds, count)[:, :, None, None]
    return {ir: (is_kind * torch.cat(found[ir], 1)[:, None]).flatten(1, 2) for ir in sorted(found)}


class Whitening:
    """Mixes the copies of each irrep so that they are uncorrelated in the given data, which keeps the symmetry."""

    def __init__(self, data: Copies) -> None:
        self.mixes = {}
        for ir, x in data.items():
            samples = x.mT.flatten(0, 1)
            variances, directions = torch.linalg.eigh(samples.T @ samples / len(samples))
            keep = variances > 1e-7  # tiny ones repeat other descriptors, or vanish by symmetry
            self.mixes[ir] = directions[:, keep] / variances[keep].sqrt()
        self.irreps = Irreps([(mix.shape[1], ir) for ir, mix in self.mixes.items()]).simplify()

    def __call__(self, copies: Copies) -> Tensor:
        return torch.cat([(mix.T @ copies[ir]).flatten(1) for ir, mix in self.mixes.items()], 1)


class Batch(NamedTuple):
    """Some molecules' blocks and descriptors. These do not change in training, so they are computed once."""

    targets: Targets
    descriptors: list[Tensor]


class FockModel(nn.Module):
    """A readout and a head for the atoms, and the same for the edges. Both are normalised on the given molecules."""

    def __init__(self, readout: Readout, data: list[BlockMatrix]) -> None:
        super().__init__()
        targets = targets_of(data)
        self.whitenings = [Whitening(copies) for copies in describe(targets.graph)]
        self.readouts = nn.ModuleList(readout(whitening.irreps, FEATURES) for whitening in self.whitenings)
        self.on_atoms, self.on_edges = (o3.OrbitalHead(FEATURES, ORBITALS, onsite=onsite) for onsite in (True, False))
        targets.fit_heads(self)

    def batch(self, data: list[BlockMatrix]) -> Batch:
        targets, dtype = targets_of(data), self.on_atoms.scale.dtype
        pairs = zip(self.whitenings, describe(targets.graph), strict=True)
        return Batch(targets.to(dtype), [whitening(copies).to(dtype) for whitening, copies in pairs])

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        graph = batch.targets.graph
        atoms, edges = (readout(x) for readout, x in zip(self.readouts, batch.descriptors, strict=True))
        return self.on_atoms(atoms, graph.species), self.on_edges(edges, graph.species, graph.edges, graph.reverse)

    def error(self, batch: Batch) -> Tensor:
        """The mean absolute error of an entry, in hartree."""
        return batch.targets.errors(*self(batch)).abs().mean()


def hidden_layout(irreps_in: Irreps) -> Irreps:
    return Irreps([(24, ir) for _, ir in irreps_in])


class RecipeReadout(nn.Module):
    """The stages of RECIPE, with the layouts of one head."""

    def __init__(self, irreps_in: Irreps, irreps_out: Irreps) -> None:
        super().__init__()
        inputs = {"descriptors": FeatureSpec("block", irreps=str(irreps_in))}
        options = {"glu": {"irreps_out": hidden_layout(irreps_in)}, "linear": {"irreps_out": irreps_out}}
        self.pipeline = load(RECIPE, inputs, options=options)

    def forward(self, x: Tensor) -> Tensor:
        return self.pipeline(descriptors=x)["coefficients"]


class E3nnReadout(nn.Module):
    """The same function on e3nn, with the same state dict."""

    def __init__(self, irreps_in: Irreps, irreps_out: Irreps) -> None:
        super().__init__()
        hidden = hidden_layout(irreps_in)
        glu = on_e3nn.EquivariantGLU(irreps_in, hidden, hidden=32)
        linear = e3nn.o3.Linear(hidden, irreps_out, biases=True)
        self.pipeline = nn.ModuleDict({"transforms": nn.Sequential(OrderedDict(glu=glu, linear=linear))})

    def forward(self, x: Tensor) -> Tensor:
        return self.pipeline["transforms"](x)


glu_readout, e3nn_readout = RecipeReadout, E3nnReadout
linear_readout = partial(o3.Linear, biases=True)


def train(model: FockModel, data: list[BlockMatrix], steps: int = STEPS, name: str = "Training") -> None:
    batches = [model.batch(data[start : start + BATCH]) for start in range(0, len(data), BATCH)]
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=1e-2, total_steps=steps)
    for _ in report.progress(steps, name):
        optimizer.zero_grad()
        model.error(batches[torch.randint(len(batches), ())]).backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def in_float64(model: FockModel, data: list[BlockMatrix]) -> Tensor:
    """All the predicted blocks."""
    model = copy.deepcopy(model).double()
    return torch.cat(model(model.batch(data)))


def equivariance_error(model: FockModel, data: list[BlockMatrix]) -> float:
    """The largest entry of F(Rx) - D(R) F(x) D(R)ᵀ in hartree, in float64, for a rotation and a reflection R."""
    with default_dtype(torch.float64):  # e3nn builds its Wigner matrices in the default dtype
        matrices = e3nn.o3.rand_matrix(2) * torch.tensor([1, -1])[:, None, None]
        wigners = Irreps(str(ORBITALS.shell_irreps)).D_from_matrix(matrices)
    blocks, errors = in_float64(model, data), []
    for matrix, wigner in zip(matrices.numpy(), wigners, strict=True):
        # A prediction reads only the atoms, so the stored blocks need not turn with them.
        moved = [replace(fock, atoms=Atoms(fock.atoms.symbols, fock.atoms.positions @ matrix.T)) for fock in data]
        errors.append(in_float64(model, moved) - wigner @ blocks @ wigner.T)
    return torch.stack(errors).abs().max().item()


@torch.no_grad()
def errors_by_entry(model: FockModel, data: list[BlockMatrix]) -> np.ndarray:
    """The absolute error in mHa of each molecule's matrix."""
    batch = model.batch(data)
    blocks = model(batch)
    predicted = [BlockMatrix.of(batch.targets.graph, ORBITALS, *blocks, structure=i) for i in range(len(data))]
    return 1e3 * np.array(
        [abs(ours.at() - theirs.at()).toarray() for ours, theirs in zip(predicted, data, strict=True)]
    )


def plot(errors: dict[str, np.ndarray]) -> Figure:
    """Each model's held-out error in mHa, entry by entry, on one colour scale."""
    figure = Figure(figsize=(9, 4), layout="constrained")
    panels = figure.subplots(1, len(errors))
    for axes, (name, error) in zip(panels, errors.items(), strict=True):
        image = axes.imshow(error.mean(0), norm="log", vmin=1e-2, vmax=1e1)
        axes.set(title=f"{name}: {error.mean():.3f} mHa", xlabel="orbital", ylabel="orbital")
    figure.colorbar(image, ax=panels, label="held-out mean absolute error (mHa)", extend="both")
    return figure


def main() -> None:
    torch.manual_seed(0)
    data = load_data()
    split = 3 * len(data) // 4
    training, held_out = data[:split], data[split:]

    model, baseline = FockModel(glu_readout, training), FockModel(linear_readout, training)
    train(model, training, name="Water: GLU readout")
    train(baseline, training, steps=2000, name="Water: linear readout")  # a linear fit, converged by then
    error, linear_error = errors_by_entry(model, held_out), errors_by_entry(baseline, held_out)

    peer = FockModel(e3nn_readout, training)
    peer.load_state_dict(model.state_dict(), strict=True)
    batch = model.batch(training[:BATCH])
    seconds = report.step_times([model, peer], lambda m: m.error(batch))
    difference = in_float64(model, held_out) - in_float64(peer, held_out)

    rows = {
        "Held-out mean absolute error": f"{error.mean():.3f} mHa",
        "  of a linear readout": f"{linear_error.mean():.3f} mHa",
        "Equivariance error (float64)": f"{equivariance_error(model, held_out):.1e} Ha",
        "Difference from e3nn (float64)": f"{difference.abs().max():.1e} Ha",
        **report.speed_rows("e3nn", *seconds),
    }
    figure = plot({"Linear readout": linear_error, "GLU readout": error})
    report.show("The Fock matrix of water", rows, figure, "hamiltonian.png")
    if not error.mean() <= min(TARGET_MHA, linear_error.mean() / TARGET_GAIN):
        sys.exit(f"The error should be at most {TARGET_MHA} mHa, and at most 1/{TARGET_GAIN} of the linear readout's.")


if __name__ == "__main__":
    main()
