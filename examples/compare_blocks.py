"""Train each O(3) block as the readout of the Hamiltonian example, and plot held-out error against time per step.

To try a block of your own, add it to BLOCKS. Errors are saved under build/ after every run, so that --resume can
finish an interrupted comparison, add a block, or take the times again on an idle machine.
"""

import argparse
import bisect
import json
import shlex
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import hamiltonian
import report
import torch
from e3nn.o3 import Irreps
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter
from torch import nn

from equifuse import Sequential, o3
from equifuse.matrices import BlockMatrix
from equifuse.o3.e3mlp import VARIANTS

sys.path.append(str(Path(__file__).resolve().parents[1]))  # The clone's root, which holds references/.
from references.pages import DOCS, machine, renew_section, table

STEPS, SEEDS = 2000, 3
Block = Callable[[Irreps, Irreps, Irreps], nn.Module]  # builds a readout from its input, hidden and output layouts

# All dense networks are 32 wide.
e3mlp = partial(o3.E3MLP, biases=True)


def bilinear_glu(irreps_in: Irreps, hidden: Irreps, irreps_out: Irreps) -> nn.Module:
    return Sequential(o3.EquivariantGLU(irreps_in, hidden, bilinear=True), o3.Linear(hidden, irreps_out, biases=True))


def feed_forward(irreps_in: Irreps, hidden: Irreps, irreps_out: Irreps) -> nn.Module:
    return Sequential(o3.GLUFeedForward(irreps_in, hidden), o3.Linear(irreps_in, irreps_out, biases=True))


BLOCKS: dict[str, Block] = {
    **{variant: partial(e3mlp, variant=variant) for variant in VARIANTS},
    "film": partial(e3mlp, variant="film", film_hidden=32),
    "basic": partial(e3mlp, variant="basic", nonlinearity="gate_scalars_mlp"),  # by default it would repeat normact
    "smooth GLU": partial(e3mlp, variant="glu", invariants="smooth"),
    "bilinear GLU": bilinear_glu,
    "GLUFeedForward": feed_forward,
}


@dataclass(frozen=True)
class Result:
    name: str
    parameters: int
    errors: list[float]  # mHa, one per seed
    seconds: float  # per training step

    @property
    def error(self) -> float:
        return statistics.mean(self.errors)


def size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def at_width(block: Block, irreps_in: Irreps, irreps_out: Irreps, width: int) -> nn.Module:
    return block(irreps_in, Irreps([(width, ir) for _, ir in irreps_in]), irreps_out)


@cache
@torch.random.fork_rng(devices=[])  # a seed must give the same weights whether or not the width was cached
def matching_width(block: Block, irreps_in: Irreps, irreps_out: Irreps) -> int:
    """The number of hidden copies of each irrep that brings the block closest in size to the example's own readout."""
    budget = size(hamiltonian.glu_readout(irreps_in, irreps_out))

    def excess(width: int) -> int:
        return size(at_width(block, irreps_in, irreps_out, width)) - budget

    above = bisect.bisect(range(budget), 0, lo=2, hi=256, key=excess)
    return min(above - 1, above, key=lambda width: abs(excess(width)))


def matched(block: Block, irreps_in: Irreps, irreps_out: Irreps) -> nn.Module:
    return at_width(block, irreps_in, irreps_out, matching_width(block, irreps_in, irreps_out))


READOUTS = {name: partial(matched, block) for name, block in BLOCKS.items()} | {"Linear": hamiltonian.linear_readout}


def held_out_error(name: str, seed: int, steps: int, data: list[BlockMatrix]) -> float:
    """The mean absolute error in mHa on the last quarter of the molecules, after training on the rest."""
    torch.manual_seed(seed)
    split = 3 * len(data) // 4
    model = hamiltonian.FockModel(READOUTS[name], data[:split])
    hamiltonian.train(model, data[:split], steps, f"{name}, seed {seed}")
    return 1e3 * model.error(model.batch(data[split:])).item()


def compare(names: list[str], steps: int, seeds: int, saved: Path, resume: bool) -> list[Result]:
    """One result per readout, the most accurate first."""
    data = hamiltonian.load_data()
    errors = json.loads(saved.read_text()) if resume and saved.exists() else {}
    saved.parent.mkdir(parents=True, exist_ok=True)
    for seed in range(seeds):
        for name in names:
            if len(errors.setdefault(name, [])) <= seed:
                errors[name].append(held_out_error(name, seed, steps, data))
                saved.write_text(json.dumps(errors, indent=1))

    models = [hamiltonian.FockModel(READOUTS[name], data[: 3 * len(data) // 4]) for name in names]
    batch = models[0].batch(data[: hamiltonian.BATCH])
    seconds = report.step_times(models, lambda model: model.error(batch), rounds=200)
    results = map(Result, names, map(size, models), (errors[name][:seeds] for name in names), seconds)
    return sorted(results, key=lambda result: result.error)


def plot(results: list[Result]) -> Figure:
    figure = Figure(figsize=(8, 4.8), layout="constrained")
    axes = figure.subplots()
    for i, result in enumerate(results):
        spread = [[result.error - min(result.errors)], [max(result.errors) - result.error]]
        style = {"marker": "osD^"[i % 4], "color": colormaps["tab10"](i % 10), "linestyle": "none", "capsize": 3}
        axes.errorbar(1e3 * result.seconds, result.error, spread, label=result.name, **style)
    axes.set(xlabel="time per training step (ms)", ylabel="held-out mean absolute error (mHa)", yscale="log")
    axes.set(title="The Fock matrix of water: mean and range over seeds")
    ticks = LogLocator(subs=(1, 1.5, 2, 3, 4, 5, 7))
    axes.yaxis.set(major_locator=ticks, major_formatter="{x:g}", minor_formatter=NullFormatter())
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", title="most accurate first")
    return figure


def section(results: list[Result], steps: int, seeds: int) -> str:
    rows = [
        {
            "Readout": result.name,
            "Parameters": f"{result.parameters:,}",
            "Held-out error (mHa)": f"{result.error:.3f}",
            "Range over seeds": f"{min(result.errors):.3f}–{max(result.errors):.3f}",
            "Step (ms)": f"{1e3 * result.seconds:.2f}",
        }
        for result in results
    ]
    command = shlex.join(["python", "examples/compare_blocks.py", *sys.argv[1:]])
    return f"""\
Measured by `{command}` on {machine(torch.device("cpu"))}.

Each readout was trained for {steps:,} steps from each of {seeds} seeds. A step is the whole model's forward pass,
backward pass and Adam update on {hamiltonian.BATCH} molecules in float32; its time is a median.
Lower-case names are `E3MLP` variants.

{table(rows)}

![Held-out error against time per step](variants.png)"""


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but got {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=count, default=STEPS, help="training steps per run (%(default)s)")
    parser.add_argument("--seeds", type=count, default=SEEDS, help="runs per block (%(default)s)")
    parser.add_argument("--resume", action="store_true", help="reuse the saved errors of runs with as many steps")
    parser.add_argument("--out", type=Path, default=DOCS, help="folder for the page and its plot (docs/results)")
    args = parser.parse_args()

    torch.set_num_threads(1)  # a batch is only 32 or 64 rows
    saved = report.PLOTS / f"variants-{args.steps}.json"
    results = compare(list(READOUTS), args.steps, args.seeds, saved, args.resume)
    text = section(results, args.steps, args.seeds)
    renew_section(args.out / "hamiltonians.md", ["O(3) blocks on the Hamiltonian example"], text)
    plot(results).savefig(args.out / "variants.png", dpi=130)
    print(f"\n{text}\nWrote a section of hamiltonians.md, and variants.png in {args.out}")


if __name__ == "__main__":
    main()
