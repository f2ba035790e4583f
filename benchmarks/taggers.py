"""A whole L-GATr-slim tagger, from four-momenta to scores, against its floor and against compiled lgatr."""

from __future__ import annotations

import argparse
import copy
import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import lgatr
import torch
from torch import Tensor, nn

import equifuse
from benchmarks import floor, report, ways
from examples.export_tagger import Tagger
from references import pages
from references.timing import compare, interleave

SIZES = {"s": (6, 16, 64, 4), "m": (8, 32, 128, 8), "l": (12, 64, 256, 8)}  # Blocks, vectors, scalars and heads.
PARTICLES, TRAINING_JETS = 50, 16
DESCRIPTION = (
    "One thread, float32. Ours is the tagger of `examples/export_tagger.py`: seven features, four tokens, the network "
    f"and the score, on jets of {PARTICLES} particles. The peer is the network alone, lgatr's with `compile=True`, on "
    "features that were computed beforehand. The floor is the time of the forward pass's multiply-adds, attention "
    "included, at the core's measured peak; for training it is three times that. The sizes s, m and l have "
    + "; ".join("{} blocks, {} vectors, {} scalars and {} heads".format(*size) for size in SIZES.values())
    + "."
)

Entrants = dict[str, Callable[[], Any]]


@cache
def _models(size: str) -> tuple[Tagger, nn.Module]:
    torch.manual_seed(0)
    blocks, vectors, scalars, heads = SIZES[size]
    ours = Tagger(*SIZES[size])
    peer = lgatr.LGATrSlim(blocks, 1, 0, vectors, 7, 1, scalars, heads, compile=True, compile_kwargs={"dynamic": False})
    peer.load_state_dict(ours.net.state_dict())
    return ours, peer


def _jets(count: int) -> tuple[Tensor, Tensor]:
    """Massless particles around the x axis, and their batch."""
    directions = torch.tensor([1.0, 0, 0]) + 0.2 * torch.randn(count * PARTICLES, 1, 3)
    momenta = directions * (1 + 20 * torch.rand(count * PARTICLES, 1, 1))
    energies = momenta.norm(dim=-1, keepdim=True)
    return torch.cat([energies, momenta], -1), torch.arange(count).repeat_interleave(PARTICLES)


@torch.no_grad()
def _network_inputs(model: Tagger, jets: tuple[Tensor, Tensor]) -> list[Tensor]:
    """What the tagger gives its network, with an axis of jets."""
    twin, seen = copy.deepcopy(model), []
    twin.net.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[:2]))
    with equifuse.backend("torch"):
        twin(*jets)
    return [x.unflatten(0, (int(jets[1][-1]) + 1, -1)) for x in seen]


def from_python(ours: Tagger, peer: nn.Module, jets: tuple[Tensor, Tensor]) -> Entrants:
    inputs = _network_inputs(ours, jets)
    return {"ours": torch.no_grad()(lambda: ours(*jets)), "peer": torch.no_grad()(lambda: peer(*inputs)[1][:, 0])}


def from_c(ours: Tagger, peer: nn.Module, jets: tuple[Tensor, Tensor]) -> Entrants:
    offsets, score = torch.tensor([0, PARTICLES]), torch.empty(1, 1)
    tensors = jets[0], offsets, score
    function = ways.c_function(ours)
    words = [ctypes.c_int64(word) for word in (PARTICLES, 1, *(x.data_ptr() for x in tensors))]

    def run() -> Tensor:
        function(*words)
        return tensors[-1]  # The score. Naming all the tensors here keeps their addresses valid.

    return from_python(ours, peer, jets) | {"ours": run}


def training(ours: Tagger, peer: nn.Module, jets: tuple[Tensor, Tensor]) -> Entrants:
    inputs = _network_inputs(ours, jets)
    names = [name for name, x in peer.named_parameters() if x.requires_grad]

    def step(network: nn.Module, scores: Callable[[], Tensor]) -> Callable[[], Any]:
        weights = list(map(network.get_parameter, names))
        return lambda: torch.autograd.grad(scores().square().sum(), weights, materialize_grads=True)

    return {"ours": step(ours.net, lambda: ours(*jets)), "peer": step(peer, lambda: peer(*inputs)[1][:, 0])}


# What is timed, on how many jets, and in how many passes over the multiply-adds.
WAYS = {
    "python": ("One jet, from Python", from_python, 1, 1),
    "c": ("One jet, from C", from_c, 1, 1),
    "training": (f"Training on {TRAINING_JETS} jets", training, TRAINING_JETS, 3),
}
CASES = ["c-s", *(f"{way}-{size}" for way in ("python", "training") for size in SIZES)]


def measure(case: str, seconds: float) -> dict[str, str]:
    way, size = case.split("-")
    title, entrants_of, count, passes = WAYS[way]
    ours, peer = _models(size)
    jets = _jets(count)
    entrants = entrants_of(ours, peer, jets)
    compare(entrants)
    own, theirs = (timing.seconds for timing in interleave(entrants, seconds, rounds=3).values())
    least = passes * equifuse.explain(ours, *jets).total_multiply_adds / floor.peak("cpu", torch.float32, 1)
    row = {"Case": title, "Size": size, "Ours": report.duration(own), "Over the floor": report.times(own / least)}
    return row | {"Compiled lgatr": report.duration(theirs), "Speed-up": f"**{report.times(theirs / own)}**"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.taggers", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; only a run of all writes the page")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each case")
    options, rows = parser.parse_args(), []
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"Unknown case {unknown[0]!r}. The choices are {', '.join(CASES)}.")
    torch.set_num_threads(1)
    for case in options.cases or CASES:
        rows.append(measure(case, options.seconds))
        print(*rows[-1].values(), sep=" | ", flush=True)
    if not options.cases:
        origin = f"Measured by `{parser.prog}` on {pages.machine(torch.device('cpu'))}."
        pages.renew_section(pages.DOCS / "jets.md", ["Taggers"], origin, DESCRIPTION, pages.table(rows))


if __name__ == "__main__":
    main()
