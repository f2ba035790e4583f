"""Train a top tagger that goes from four-momenta to a score, and export it for the C++ program in tagger/.

Beside the model, it writes some held-out jets to jets.txt, and their scores from Python to scores.txt.
"""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import equifuse
from equifuse import Scalars, lorentz, parameter, trace
from equifuse.lorentz import lab

DATA = Path(__file__).parent / "data" / "jets.npz"
BUILD = Path(__file__).parents[1] / "build"
JETS_IN_A_STEP = 64


class Tagger(equifuse.Block):
    """L-GATr-slim on each jet's particles, both beams, the time axis, and a token from which the score is read."""

    def __init__(self, blocks: int = 2, vectors: int = 8, scalars: int = 32, heads: int = 4) -> None:
        super().__init__(momenta=lorentz.VectorLayout(1), batch=equifuse.Batch())
        self.net = lorentz.LGATrSlim(
            num_blocks=blocks,
            in_v_channels=1,
            out_v_channels=0,
            hidden_v_channels=vectors,
            in_s_channels=7,
            out_s_channels=1,
            hidden_s_channels=scalars,
            num_heads=heads,
        )
        self.token_features = nn.Parameter(torch.randn(4, 7))

    def trace(self, momenta, batch):  # noqa: ANN001, ANN201
        jet = batch.gather(batch.sum(momenta))
        log_pt, log_energy = lab.pt(momenta).apply("log"), lab.energy(momenta).apply("log")
        delta_phi, delta_eta = lab.delta_phi(momenta, jet), lab.eta(momenta) - lab.eta(jet)
        features = [  # Each is shifted and scaled to be of order one.
            log_pt - 2,
            log_energy - 2,
            log_pt - lab.pt(jet).apply("log") + 4,
            log_energy - lab.energy(jet).apply("log") + 4,
            4 * delta_phi,
            4 * delta_eta,
            4 * delta_phi.hypot(delta_eta),
        ]
        tokens = equifuse.Tokens(batch, 4)
        spurions = lab.vector(1, 0, 0, 1), lab.vector(1, 0, 0, -1), lab.vector(1, 0, 0, 0)
        vectors = tokens.join(momenta / 20, [None, *spurions])
        scalars = tokens.join(Scalars.concat(features), parameter(self, "token_features"))
        _, scores = trace(self.net, vectors, scalars)
        return tokens.read(scores, 0)


def load_jets() -> tuple[list[Tensor], Tensor]:
    """Each jet's massless four-momenta in GeV, of shape (particles, 1, 4), and the labels (1 for top)."""
    data = np.load(DATA)
    padded = torch.from_numpy(data["momenta"]).float()
    padded = torch.cat([padded.norm(dim=-1, keepdim=True), padded], -1)
    return [jet[jet[:, 0] > 0, None] for jet in padded], torch.from_numpy(data["is_top"]).float()


def scores(model: nn.Module, jets: list[Tensor]) -> Tensor:
    """The jets go in end to end, so no padding reaches the model."""
    batch = torch.repeat_interleave(torch.tensor([len(jet) for jet in jets]))
    return model(torch.cat(jets), batch)[:, 0]


def train(model: nn.Module, jets: list[Tensor], labels: Tensor, epochs: int = 4) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, fused=True)
    for _ in range(epochs):
        for chosen in torch.randperm(len(jets)).split(JETS_IN_A_STEP):
            optimizer.zero_grad()
            logits = scores(model, [jets[i] for i in chosen])
            nn.functional.binary_cross_entropy_with_logits(logits, labels[chosen]).backward()
            optimizer.step()


@torch.no_grad()
def write(model: nn.Module, jets: list[Tensor], folder: Path, target: str | None = None) -> None:
    equifuse.export(model.eval(), folder / "tagger", outputs=["score"], target=target)
    with (folder / "jets.txt").open("w") as file:
        for jet in jets:
            np.savetxt(file, jet[:, 0], fmt="%.9g", header=str(len(jet)), comments="")
    np.savetxt(folder / "scores.txt", scores(model, jets), fmt="%.6f")


def main() -> None:
    torch.manual_seed(0)
    jets, labels = load_jets()
    split, model = 3 * len(jets) // 4, Tagger()
    train(model, jets[:split], labels[:split])
    with torch.no_grad():
        accuracy = ((scores(model, jets[split:]) > 0) == labels[split:]).float().mean()
    write(model, jets[split : split + 100], BUILD)
    print(f"Held-out accuracy {accuracy:.3f}. Wrote tagger.o, tagger.h, jets.txt and scores.txt in {BUILD}.")


if __name__ == "__main__":
    main()
