"""Train a small L-GATr on jets that lie end to end, and export it for tagger.c.

Beside the model, it writes some held-out jets to jets.txt, and their logits from Python to logits.txt.
"""

from pathlib import Path

import numpy as np
import report
import torch
from top_tagger import BATCH, load_data
from torch import Tensor, nn

import equifuse
from equifuse import lorentz


def build() -> nn.Module:
    return lorentz.LGATr(
        num_blocks=2,
        in_mv_channels=1,
        out_mv_channels=1,
        hidden_mv_channels=4,
        in_s_channels=1,
        out_s_channels=1,
        hidden_s_channels=16,
        attention={"num_heads": 2},
        mlp={"mlp_ratio": 2},
    )


def features(particles: Tensor) -> tuple[Tensor, Tensor]:
    """Each four-momentum in units of 20 GeV, and the logarithm of its pT."""
    return lorentz.embed_vector(particles[:, None] / 20).float(), (particles[:, 1:3].norm(dim=1) / 5).log().float()[
        :, None
    ]


def logits(model: nn.Module, momenta: Tensor) -> Tensor:
    """The mean of the particles' votes in each of these padded jets. No padding reaches the model."""
    jet, slot = momenta[..., 0].nonzero(as_tuple=True)
    _, votes = model(*features(momenta[jet, slot]), batch=jet)
    return votes.new_zeros(len(momenta)).index_add(0, jet, votes[:, 0]) / jet.bincount()


def train(model: nn.Module, momenta: Tensor, labels: Tensor, epochs: int = 2) -> None:
    batches = [batch for _ in range(epochs) for batch in torch.randperm(len(labels)).split(BATCH)]
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3, fused=True)
    for step in report.progress(len(batches), "Jets: L-GATr"):
        optimizer.zero_grad()
        batch = batches[step]
        nn.functional.binary_cross_entropy_with_logits(logits(model, momenta[batch]), labels[batch]).backward()
        optimizer.step()


@torch.no_grad()
def write(model: nn.Module, momenta: Tensor, folder: Path) -> None:
    equifuse.export(model.eval(), folder / "tagger")
    with (folder / "jets.txt").open("w") as file:
        for jet in momenta:
            particles = jet[jet[:, 0] > 0, 1:]
            np.savetxt(file, particles, fmt="%.17g", header=str(len(particles)), comments="")
    np.savetxt(folder / "logits.txt", logits(model, momenta), fmt="%.6f")


def main() -> None:
    torch.manual_seed(0)
    momenta, labels = load_data()
    split, model = 3 * len(labels) // 4, build()
    train(model, momenta[:split], labels[:split])
    with torch.no_grad():
        accuracy = ((logits(model, momenta[split:]) > 0) == labels[split:]).float().mean()
    write(model, momenta[split : split + 100], report.PLOTS)
    print(f"Held-out accuracy {accuracy:.3f}. Wrote tagger.o, tagger.h, jets.txt and logits.txt in {report.PLOTS}.")


if __name__ == "__main__":
    main()
