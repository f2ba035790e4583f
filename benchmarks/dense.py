"""Wide matrices: a linear layer on scalars beside PyTorch's own matrix products."""

from __future__ import annotations

import argparse
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import report
from equifuse import o3
from references import pages
from references.timing import race

SHAPES = ((256, 1024), (1024, 256), (1024, 1024))
ROWS = (50, 500, 10_000)
DESCRIPTION = (
    "`o3.Linear` on scalars in float32, in GFLOP/s, Python's share included. Beside it are `torch.mm`, which calls MKL "
    "on this processor, and oneDNN's linear map, both on the same weights already scaled. A weight gradient is one "
    "call of `torch.autograd.grad`."
)


def _gradient(y: Tensor, weight: Tensor, seed: Tensor, scale: float = 1.0) -> Callable[[], Tensor]:
    seed = seed * scale
    return lambda: torch.autograd.grad(y, weight, seed, retain_graph=True)[0].flatten()


def measure(inputs: int, outputs: int, rows: int, seconds: float) -> dict[str, str]:
    layer, x, seed = o3.Linear(f"{inputs}x0e", f"{outputs}x0e"), torch.randn(rows, inputs), torch.randn(rows, outputs)
    scale = inputs**-0.5
    weight = (layer.weight.detach().view(inputs, outputs) * scale).requires_grad_()
    transposed = weight.detach().T.contiguous()
    forward: dict[str, Callable[[], Any]] = {
        "ours": lambda: layer(x),
        "`torch.mm`": lambda: x @ weight,
        "oneDNN": lambda: torch.ops.mkldnn._linear_pointwise(x, transposed, None, "none", [], ""),
    }
    backward = {
        "ours": _gradient(layer(x), layer.weight, seed),
        "`torch.mm`": _gradient(x @ weight, weight, seed, scale),
    }
    row = {"Matrix": f"{inputs:,} × {outputs:,}", "Rows": f"{rows:,}"}
    for mode, entrants in (("Forward", forward), ("Weight gradient", backward)):
        with torch.no_grad():
            timings = race(entrants, seconds, rounds=3)
        rates = {name: 2e-9 * rows * inputs * outputs / timing.seconds for name, timing in timings.items()}
        row[f"{mode}: {', '.join(rates)}"] = ", ".join(f"{rate:.0f}" for rate in rates.values())
        ours = rates.pop("ours")
        row[f"{mode}, ours over the best"] = f"**{report.times(ours / max(rates.values()))}**"
    print(*row.values(), sep=" | ", flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dense", description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.5, help="the least time for each race")
    parser.add_argument("--page", type=Path, default=pages.DOCS / "layers.md")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    rows = [measure(*shape, count, options.seconds) for shape in SHAPES for count in ROWS]
    command = shlex.join([*parser.prog.split(), *sys.argv[1:]])
    origin = f"Measured by `{command}` on {pages.machine(torch.device('cpu'))}."
    pages.renew_section(options.page, ["Wide matrices"], origin, DESCRIPTION, pages.table(rows))


if __name__ == "__main__":
    main()
