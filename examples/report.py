"""What the examples share: a progress bar, a timer, a table of results and a place for plots."""

import copy
import statistics
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch import Tensor, nn

sys.path.append(str(Path(__file__).resolve().parents[1]))  # The clone's root, which holds references/.
from references.timing import in_turns

PLOTS = Path(__file__).resolve().parents[1] / "build"
console = Console(highlight=False)


def progress(steps: int, description: str) -> Iterable[int]:
    """range(steps), with a progress bar."""
    return track(range(steps), f"{description:<24}", console=console)


def step_times(models: Iterable[nn.Module], loss: Callable[[nn.Module], Tensor], rounds: int = 40) -> list[float]:
    """Each model's median seconds per training step (forward, backward, Adam), measured on a copy of it.

    The models take turns, so that other load on the machine falls on all of them alike.
    """

    def step(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()

    steps = {}
    for number, model in enumerate(map(copy.deepcopy, models)):
        steps[f"model {number}"] = partial(step, model, torch.optim.Adam(model.parameters(), lr=1e-5, fused=True))
    in_turns(steps, rounds=5)  # These pay for compilation.
    return [statistics.median(timing.samples) for timing in in_turns(steps, rounds).values()]


def speed_rows(peer: str, ours: float, theirs: float) -> dict[str, str]:
    """Table rows for two step times in seconds."""
    return {
        f"Training step, equifuse (threads: {torch.get_num_threads()})": f"{1e3 * ours:.1f} ms",
        f"Training step, {peer} (eager)": f"{1e3 * theirs:.1f} ms ({theirs / ours:.1f}× as long)",
    }


def show(title: str, rows: dict[str, str], figure: Figure, filename: str) -> None:
    """Print the results as a table, and save the figure under build/."""
    table = Table(title=title, show_header=False)
    for row in rows.items():
        table.add_row(*row)
    console.print(table)
    PLOTS.mkdir(exist_ok=True)
    figure.savefig(PLOTS / filename, dpi=150)
    console.print(f"Plot: {PLOTS / filename}\n", markup=False, soft_wrap=True)
