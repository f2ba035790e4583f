"""Predict the Fock matrix of a water molecule from its geometry.

    positions -> fixed descriptors of each atom and pair -> GLU readout -> Clebsch-Gordan assembly -> Fock matrix

For another molecule or basis, change DATA, ORBITALS and BLOCKS. Shells must be ordered m = -l, ..., l.
"""

import copy
import itertools
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import e3nn.o3
import e3nn_peer
import numpy as np
import report
import torch
from e3nn.o3 import Irrep, Irreps, spherical_harmonics, wigner_3j
from matplotlib.figure import Figure
from torch import Tensor, nn

from equifuse import o3
from equifuse.pipeline import FeatureSpec, load

DATA = Path(__file__).parent / "data" / "water.npz"
RECIPE = Path(__file__).parent / "recipes" / "hamiltonian_readout.yaml"
ORBITALS = [Irreps("3x0e+2x1o+1x2e"), Irreps("2x0e+1x1o"), Irreps("2x0e+1x1o")]  # def2-SVP on O, H, H
BLOCKS = {"O": [(0, 0)], "H": [(1, 1), (2, 2)], "OH": [(0, 1), (0, 2)], "HH": [(1, 2), (2, 1)]}  # a head for each
RADII, WIDTH = torch.linspace(0.8, 2.0, 4), 0.4  # centres and width of the Gaussians, in ångström
STEPS, BATCH = 16000, 32
TARGET_MHA, TARGET_GAIN = 0.1, 5  # the error to reach, and the factor by which to beat a linear readout

SCALAR = Irrep("0e")
ENDS = list(itertools.accumulate(orbitals.dim for orbitals in ORBITALS))
SPANS = [slice(end - orbitals.dim, end) for end, orbitals in zip(ENDS, ORBITALS, strict=True)]

Copies = dict[Irrep, Tensor]  # each of shape (..., copies, 2l + 1)
Readout = Callable[[Irreps, Irreps], nn.Module]  # builds a head from its input and output layouts


def load_data() -> tuple[Tensor, Tensor]:
    """Positions (molecules, atoms, 3) in ångström and Fock matrices in hartree, both in float64."""
    data = np.load(DATA)
    positions = torch.from_numpy(data["positions"])[..., [1, 2, 0]]  # m = -1, 0, 1 is y, z, x
    return positions, torch.from_numpy(data["fock"]).double()


def describe(positions: Tensor, pairs: list[tuple[int, int]]) -> Copies:
    """Descriptors of the given pairs of atoms: the bond, both atoms' surroundings, and products of those."""
    vectors = positions[:, None] - positions[:, :, None]
    radial = torch.exp(-(((vectors.norm(dim=-1, keepdim=True) - RADII) / WIDTH) ** 2))
    radial = radial * (1 - torch.eye(len(ORBITALS)))[..., None]  # no atom is its own neighbour
    i, j = map(list, zip(*pairs, strict=True))

    found, first, second = defaultdict(list), {}, {}
    for _, ir in Irreps.spherical_harmonics(4):
        edges = radial[..., None] * spherical_harmonics(ir.l, vectors, normalize=True)[..., None, :]
        atoms = edges.sum(2)
        found[ir] += [edges[:, i, j], atoms[:, i], atoms[:, j]]
        if ir.l <= 2:
            # Pairing each radius with the next keeps the antisymmetric products, such as 1o x 1o -> 1e, from vanishing.
            first[ir], second[ir] = atoms[:, i], atoms[:, j].roll(1, -2)
    for (ir_a, a), (ir_b, b) in itertools.product(first.items(), second.items()):
        for ir in ir_a * ir_b:
            found[ir].append(torch.einsum("abc,...a,...b->...c", wigner_3j(ir_a.l, ir_b.l, ir.l, a.dtype), a, b))
    return {ir: torch.cat(found[ir], -2) for ir in sorted(found)}


def block_basis(rows: Irreps, columns: Irreps) -> Copies:
    """An orthonormal basis of one orbital block, by irrep: each of shape (rows.dim, columns.dim, copies, 2l + 1)."""
    shells = [Irreps([ir for mul, ir in side for _ in range(mul)]) for side in (rows, columns)]
    found = defaultdict(list)
    for ((_, a), row), ((_, b), column) in itertools.product(*(zip(s, s.slices(), strict=True) for s in shells)):
        for ir in a * b:
            element = torch.zeros(rows.dim, columns.dim, ir.dim, dtype=torch.float64)
            element[row, column] = ir.dim**0.5 * wigner_3j(a.l, b.l, ir.l, torch.float64)
            found[ir].append(element)
    return {ir: torch.stack(found[ir], -2) for ir in sorted(found)}


def flatten(copies: Copies) -> Tensor:
    return torch.cat([x.flatten(-2) for x in copies.values()], -1)


class Head(nn.Module):
    """Predicts one kind of orbital block. Its inputs and outputs are normalised on the given training molecules."""

    def __init__(self, readout: Readout, pairs: list[tuple[int, int]], positions: Tensor, fock: Tensor) -> None:
        super().__init__()
        self.pairs = pairs
        basis = block_basis(*(ORBITALS[atom] for atom in pairs[0]))

        # Whiten by mixing copies of one irrep and shifting scalars only, which keeps the symmetry.
        terms, centres, whiteners = [], [], []
        for ir, x in describe(positions, pairs).items():
            centre = x.mean((0, 1)) * (ir == SCALAR)
            samples = (x - centre).mT.flatten(0, -2)
            variances, directions = torch.linalg.eigh(samples.T @ samples / len(samples))
            keep = (variances > 1e-7) & (ir in basis)  # tiny ones repeat other descriptors, or vanish by symmetry
            terms.append((int(keep.sum()), ir))
            centres.append(centre.flatten())
            whiteners.append(torch.kron((directions / variances.sqrt())[:, keep].contiguous(), torch.eye(ir.dim)))

        # Scale each output copy by its spread in the data, around the mean of the scalars.
        blocks = torch.cat([fock[:, SPANS[i], SPANS[j]] for i, j in pairs])
        mean = torch.einsum("ab,abum,cdum->cd", blocks.mean(0), basis[SCALAR], basis[SCALAR])
        for ir, elements in basis.items():
            targets = torch.einsum("nab,abum->num", blocks - mean, elements)
            basis[ir] = elements * targets.square().mean((0, 2)).sqrt()[:, None]

        # These stay in float64, so that model.double() is equivariant to float64 rounding.
        self.centre, self.whiten = nn.Buffer(torch.cat(centres)), nn.Buffer(torch.block_diag(*whiteners))
        self.mean, self.basis = nn.Buffer(mean), nn.Buffer(flatten(basis))
        irreps_out = Irreps([(elements.shape[-2], ir) for ir, elements in basis.items()])
        self.readout = readout(Irreps(terms).simplify(), irreps_out)

    def inputs(self, positions: Tensor) -> Tensor:
        return (flatten(describe(positions, self.pairs)) - self.centre) @ self.whiten

    def forward(self, x: Tensor) -> Tensor:
        return self.mean.to(x) + torch.einsum("npk,abk->npab", self.readout(x), self.basis.to(x))


class FockModel(nn.Module):
    """model(model.inputs(positions)) is the Fock matrix. The inputs do not change in training: compute them once."""

    def __init__(self, readout: Readout, positions: Tensor, fock: Tensor) -> None:
        super().__init__()
        self.heads = nn.ModuleList(Head(readout, pairs, positions, fock) for pairs in BLOCKS.values())

    def inputs(self, positions: Tensor) -> list[Tensor]:
        return [head.inputs(positions).to(next(self.parameters())) for head in self.heads]

    def forward(self, inputs: list[Tensor]) -> Tensor:
        blocks = {}
        for head, x in zip(self.heads, inputs, strict=True):
            blocks.update(zip(head.pairs, head(x).unbind(1), strict=True))
        blocks = {(j, i): block.mT for (i, j), block in blocks.items()} | blocks
        atoms = range(len(ORBITALS))
        fock = torch.cat([torch.cat([blocks[i, j] for j in atoms], -1) for i in atoms], -2)
        return (fock + fock.mT) / 2


def hidden_layout(irreps_in: Irreps) -> Irreps:
    return Irreps([(16, ir) for _, ir in irreps_in])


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
        glu = e3nn_peer.EquivariantGLU(irreps_in, hidden, hidden=32)
        linear = e3nn.o3.Linear(hidden, irreps_out, biases=True)
        self.pipeline = nn.ModuleDict({"transforms": nn.Sequential(OrderedDict(glu=glu, linear=linear))})

    def forward(self, x: Tensor) -> Tensor:
        return self.pipeline["transforms"](x)


glu_readout, e3nn_readout = RecipeReadout, E3nnReadout
linear_readout = partial(o3.Linear, biases=True)


def train(model: FockModel, positions: Tensor, fock: Tensor, steps: int = STEPS, name: str = "Training") -> None:
    inputs, fock = model.inputs(positions), fock.float()
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=1e-2, total_steps=steps)
    for _ in report.progress(steps, name):
        batch = torch.randperm(len(fock))[:BATCH]
        optimizer.zero_grad()
        nn.functional.l1_loss(model([x[batch] for x in inputs]), fock[batch]).backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def predict(model: FockModel, positions: Tensor) -> Tensor:
    return model(model.inputs(positions))


def equivariance_error(model: FockModel, positions: Tensor) -> float:
    """The largest entry of F(Rx) - D(R) F(x) D(R)ᵀ in hartree, in float64, for a rotation and a reflection R."""
    model = copy.deepcopy(model).double()
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)  # e3nn builds its Wigner matrices in the default dtype
    matrices = e3nn.o3.rand_matrix(2) * torch.tensor([1, -1])[:, None, None]
    wigners = [sum(ORBITALS, Irreps()).D_from_matrix(matrix) for matrix in matrices]
    torch.set_default_dtype(default)
    fock = predict(model, positions)
    moved = [predict(model, positions @ r.T) - d @ fock @ d.T for r, d in zip(matrices, wigners, strict=True)]
    return torch.stack(moved).abs().max().item()


def plot(errors: dict[str, Tensor]) -> Figure:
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
    positions, fock = load_data()
    split = 3 * len(fock) // 4
    training, held_out = (positions[:split], fock[:split]), positions[split:]

    model, baseline = FockModel(glu_readout, *training), FockModel(linear_readout, *training)
    train(model, *training, name="Water: GLU readout")
    train(baseline, *training, steps=2000, name="Water: linear readout")  # a convex fit, converged by then
    error, linear_error = (1e3 * (predict(m, held_out) - fock[split:]).abs() for m in (model, baseline))

    peer = FockModel(e3nn_readout, *training)
    peer.load_state_dict(model.state_dict(), strict=True)
    inputs, target = model.inputs(positions[:BATCH]), fock[:BATCH].float()
    seconds = report.step_times([model, peer], lambda m: nn.functional.l1_loss(m(inputs), target))
    difference = predict(copy.deepcopy(model).double(), held_out) - predict(peer.double(), held_out)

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
