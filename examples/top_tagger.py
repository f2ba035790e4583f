"""Tell top-quark jets from QCD jets by the four-momenta of their constituents.

    constituents -> EquiLinear -> GLUs that share a weighted mean over the jet -> pooling -> GLUs -> logit

The network is Lorentz invariant. The beams are among its inputs, so it can learn the lesser symmetry of a collider.
For other jets, change load_data.
"""

import copy
import sys
from pathlib import Path

import lgatr
import numpy as np
import report
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from equifuse import Sequential, lorentz

sys.path.append(str(Path(__file__).resolve().parents[1]))  # The clone's root, which holds references/.
from references import on_lgatr

DATA = Path(__file__).parent / "data" / "jets.npz"
METRIC = torch.tensor([1.0, -1, -1, -1], dtype=torch.float64)
BEAMS = torch.tensor([[1.0, 0, 0, 1], [1.0, 0, 0, -1]], dtype=torch.float64)
MV, S = 8, 16  # hidden multivector and scalar channels
EPOCHS, BATCH = 10, 64
TARGET_AUC = 0.98


def load_data() -> tuple[Tensor, Tensor]:
    """Massless four-momenta (jets, constituents, 4) in GeV and float64, padded with zeros, and labels (1 for top)."""
    data = np.load(DATA)
    momenta = torch.from_numpy(data["momenta"]).double()
    return torch.cat([momenta.norm(dim=-1, keepdim=True), momenta], -1), torch.from_numpy(data["is_top"]).float()


def dot(p: Tensor, q: Tensor) -> Tensor:
    return (p * q * METRIC).sum(-1, keepdim=True)


def jet_mass(momenta: Tensor) -> Tensor:
    jet = momenta.sum(-2)
    return dot(jet, jet).clamp(min=1.0).sqrt()  # a floor of 1 GeV: a lone massless particle has no rest frame


def features(momenta: Tensor, beams: Tensor = BEAMS) -> tuple[Tensor, Tensor, Tensor]:
    """Per constituent: four multivectors, five scalars and a pooling weight, which is 0 for padding.

    The vectors are unit directions in the jet's rest frame: of the constituent, the hardest one, and both beams.
    """
    mass = jet_mass(momenta)[:, None]
    velocity = momenta.sum(1, keepdim=True) / mass
    z = dot(momenta, velocity) / mass  # the share of the energy in the rest frame
    hardest = momenta.take_along_dim(z.argmax(1, keepdim=True), 1)
    vectors = torch.stack(torch.broadcast_tensors(momenta, hardest, *beams), -2)
    directions = vectors / dot(vectors, velocity[:, None]).clamp(min=1e-6) - velocity[:, None]

    pt = (dot(momenta, beams[0]) * dot(momenta, beams[1])).clamp(min=1e-2).sqrt()
    # Without this angle to the hardest constituent, training can stall at what the mass alone achieves.
    cosine = -dot(directions[:, :, 0], directions[:, :, 1])
    scalars = [10 * z, z.clamp(min=1e-4).log() + 4, pt.log() - 2, mass / 50 - 2.5, 2 * cosine]  # each of order one
    return lorentz.embed_vector(directions), torch.cat(torch.broadcast_tensors(*scalars), -1), z


def pool(multivectors: Tensor, scalars: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted mean over each jet's constituents, keeping that axis."""
    return (weights.mT @ multivectors.flatten(-2)).unflatten(-1, (-1, 16)), weights.mT @ scalars


class Tagger(nn.Module):
    """tagger(*features(momenta)) is one logit per jet."""

    def __init__(
        self,
        glu: type[nn.Module] = lorentz.EquivariantGLU,
        linear: type[nn.Module] = lorentz.EquiLinear,
        sequential: type[nn.Module] = Sequential,
        config: type = lorentz.PrimitivesConfig,
    ) -> None:
        super().__init__()
        group = config()
        self.embed = sequential(linear(4, MV, group, 5, S), glu(MV, MV, group, S, S))
        self.share = nn.ModuleList(linear(MV, MV, group, S, S) for _ in range(2))
        self.blocks = nn.ModuleList(glu(MV, MV, group, S, S) for _ in range(2))
        self.head = sequential(glu(MV, MV, group, S, S), glu(MV, MV, group, S, S), linear(MV, 1, group, S, 0))

    def forward(self, multivectors: Tensor, scalars: Tensor, weights: Tensor) -> Tensor:
        x, s = self.embed(multivectors, scalars)
        for share, block in zip(self.share, self.blocks, strict=True):
            jet_x, jet_s = share(*pool(x, s, weights))
            x, s = block(x + jet_x, s + jet_s)
        x, _ = self.head(*pool(x, s, weights))
        return lorentz.extract_scalar(x).flatten()


def lgatr_tagger() -> Tagger:
    return Tagger(on_lgatr.EquivariantGLU, lgatr.layers.EquiLinear, on_lgatr.PairSequential, lgatr.PrimitivesConfig)


def loss(model: nn.Module, inputs: list[Tensor], labels: Tensor, batch: Tensor | slice) -> Tensor:
    return nn.functional.binary_cross_entropy_with_logits(model(*(x[batch] for x in inputs)), labels[batch])


def train(model: nn.Module, inputs: list[Tensor], labels: Tensor, epochs: int = EPOCHS, name: str = "Training") -> None:
    batches: list[Tensor] = []
    for _ in range(epochs):
        batches += torch.randperm(len(labels)).split(BATCH)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=1e-2, total_steps=len(batches))
    for step in report.progress(len(batches), name):
        optimizer.zero_grad()
        loss(model, inputs, labels, batches[step]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        schedule.step()


@torch.no_grad()
def roc(model: nn.Module, inputs: list[Tensor], labels: Tensor) -> tuple[Tensor, Tensor]:
    """The fractions of top jets and of QCD jets that pass, as the cut on the logit is lowered."""
    ranked = labels[model(*inputs).argsort(descending=True)]
    return ranked.cumsum(0) / ranked.sum(), (1 - ranked).cumsum(0) / (1 - ranked).sum()


@torch.no_grad()
def exact_logits(model: Tagger, momenta: Tensor, beams: Tensor = BEAMS) -> Tensor:
    """Logits in float64. In float32, the Minkowski products of boosted momenta lose most of their digits."""
    return copy.deepcopy(model).double()(*features(momenta, beams))


def equivariance_error(model: Tagger, momenta: Tensor) -> float:
    """The largest change of a logit when jets and beams are rotated and boosted together at random."""
    generator = torch.randn(4, 4, dtype=torch.float64) / 2
    transform = torch.linalg.matrix_exp((generator - generator.T) * METRIC)
    moved = exact_logits(model, momenta @ transform.T, BEAMS @ transform.T)
    return (moved - exact_logits(model, momenta)).abs().max().item()


def plot(curves: dict[str, tuple[Tensor, Tensor]]) -> Figure:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for name, (top, qcd) in curves.items():
        axes.semilogy(top[qcd > 0], 1 / qcd[qcd > 0], label=f"{name}: AUC {torch.trapezoid(top, qcd):.3f}")
    axes.set(title="Held-out jets", xlabel="top efficiency", ylabel="QCD rejection", xlim=(0, 1))
    axes.legend()
    return figure


def main() -> None:
    torch.manual_seed(0)
    momenta, labels = load_data()
    split = 3 * len(labels) // 4
    inputs = [x.float() for x in features(momenta)]
    mass = [(jet_mass(momenta) / 50 - 2.5).float()]

    model = Tagger()
    baseline = nn.Sequential(nn.Linear(1, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 1), nn.Flatten(0))
    curves = {}
    for name, network, data in ("GLU tagger", model, inputs), ("Mass alone", baseline, mass):
        train(network, [x[:split] for x in data], labels[:split], name=f"Jets: {name}")
        curves[name] = roc(network, [x[split:] for x in data], labels[split:])
    auc, mass_auc = (torch.trapezoid(*curve) for curve in curves.values())

    peer = lgatr_tagger()
    peer.load_state_dict(model.state_dict(), strict=True)
    seconds = report.step_times([model, peer], lambda m: loss(m, inputs, labels, slice(BATCH)))
    sample = momenta[split : split + 256]
    difference = exact_logits(model, sample) - exact_logits(peer, sample)

    rows = {
        "Held-out AUC": f"{auc:.4f}",
        "  of a learned function of the jet mass": f"{mass_auc:.4f}",
        "Equivariance error (float64)": f"{equivariance_error(model, sample):.1e} in the logit",
        "Difference from lgatr (float64)": f"{difference.abs().max():.1e} in the logit",
        **report.speed_rows("lgatr", *seconds),
    }
    report.show("Top tagging", rows, plot(curves), "top_tagger.png")
    if not auc >= TARGET_AUC:
        sys.exit(f"The held-out AUC should be at least {TARGET_AUC}.")


if __name__ == "__main__":
    main()
