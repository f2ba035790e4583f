"""What one native launch saves a small call without gradients, against playing its steps one by one from Python."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import nn

from benchmarks import report
from benchmarks.taggers import PARTICLES, SIZES
from equifuse import lorentz, o3
from equifuse.runtime import play
from references import pages
from references.timing import race

Case = tuple[nn.Module, tuple[Any, ...]]  # A module and its inputs.


def slim(size: str, particles: int) -> Case:
    """L-GATr-slim on one jet."""
    blocks, vectors, scalars, heads = SIZES[size]
    network = lorentz.LGATrSlim(blocks, 1, 0, vectors, 7, 1, scalars, heads)
    return network, (torch.randn(particles, 1, 4), torch.randn(particles, 7))


def convolution(nodes: int = 8, edges: int = 48) -> Case:
    """A graph block. A call with an edge index is never launched, so this shows what it costs to find that out."""
    layer = o3.Convolution("8x0e+8x1o", "0e+1o", "0e+1o", [8, 16])
    edge_index = torch.randint(nodes, (2, edges))
    return layer, (torch.randn(nodes, 32), torch.randn(edges, 4), torch.randn(edges, 8), edge_index)


CASES: dict[str, Callable[[], Case]] = {
    "slim-s-10": partial(slim, "s", 10),
    f"slim-s-{PARTICLES}": partial(slim, "s", PARTICLES),
    f"slim-m-{PARTICLES}": partial(slim, "m", PARTICLES),
    "convolution": convolution,
}
DESCRIPTION = """\
A small call without gradients runs all its steps in one native launch. Here that is timed beside the same kernels,
called one by one from Python. A tagger's name gives its size and its particles. A call with an edge index is never
launched, so the convolution shows only what it costs to find that out."""


@torch.no_grad()
def measure(case: str, seconds: float) -> dict[str, str]:
    """Time one case with launches allowed and with none, in turns."""
    torch.manual_seed(0)
    module, inputs = CASES[case]()
    module.eval()
    usual = play.FEWEST_STEPS_TO_LAUNCH

    def call(fewest_steps: Any) -> Any:
        play.FEWEST_STEPS_TO_LAUNCH = fewest_steps
        return module(*inputs)

    try:
        timings = race({"launch": partial(call, usual), "steps": partial(call, math.inf)}, seconds)
    finally:
        play.FEWEST_STEPS_TO_LAUNCH = usual
    with mock.patch.object(play, "execute", wraps=play.execute) as execute:
        module(*inputs)
    launch, steps = timings["launch"].seconds, timings["steps"].seconds
    return {
        "Case": case,
        "Launched": "no" if execute.called else "yes",
        "As usual": report.duration(launch),
        "Step by step": report.duration(steps),
        "Speed-up": f"{steps / launch:.2f}×",
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.launch", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each case")
    parser.add_argument("--threads", type=int, default=1, help="a call that is worth several threads is not launched")
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"Unknown case {unknown[0]!r}. The choices are {', '.join(CASES)}.")
    torch.set_num_threads(options.threads)
    table = pages.table([measure(case, options.seconds) for case in options.cases or CASES])
    print(table)
    if not options.cases and options.threads == 1:
        origin = f"Measured by `{parser.prog}` on {pages.machine(torch.device('cpu'))}."
        pages.renew_section(pages.DOCS / "jets.md", ["One launch"], origin, DESCRIPTION, table)


if __name__ == "__main__":
    main()
