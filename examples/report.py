"""What the examples share: a progress bar, a timer, a table of results and a place for plots."""

import copy
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch import Tensor, nn

PLOTS = Path(__file__).resolve().parents[1] / "build"
console = Console(highlight=False)


def progress(steps: int, description: str) -> Iterable[int]:
    """range(steps), with a progress bar."""
    return track(range(steps), f"{description:<24}", console=console)


def step_times(models: Iterable[nn.Module], loss: Callable[[nn.Module], Tensor], rounds: int = 40) -> list[float]:
    """Each model's median seconds per training step (forward, backward, Adam), measured on a copy of it.

    The models take turns, so that other load on the machine falls on all of them alike.
    """
    warm_up = 5  # rounds that pay for compilation
    copies = [copy.deepcopy(model) for model in models]
    optimizers = [torch.optim.Adam(model.parameters(), lr=1e-5, fused=True) for model in copies]
    seconds: list[list[float]] = [[] for _ in copies]
    for _ in range(warm_up + rounds):
        for model, optimizer, record in zip(copies, optimizers, seconds, strict=True):
            start = time.perf_counter()
            optimizer.zero_grad()
            loss(model).backward()
            optimizer.step()
            record.append(time.perf_counter() - start)
    return [statistics.median(record[warm_up:]) for record in seconds]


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
