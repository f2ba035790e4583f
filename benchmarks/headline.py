"""The headline cases against all their peers."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import product
from multiprocessing import get_context

import torch

from benchmarks.cases import VARIANTS, named
from benchmarks.contest import OURS, Cell, Result, Settings, measure, problems
from benchmarks.floor import peak
from benchmarks.modes import MODES
from benchmarks.report import Report, duration, section, times
from references.pages import hardware, table

_BOTH = ("forward", "training")
_BLOCKS = ("feedforward", *(f"e3mlp-{v}" for v in VARIANTS if v != "bilinear"), "glu-bilinear", "e3mlp-bilinear")

# Case, rows and modes.
PLANS: dict[str, list[tuple[str, Sequence[int], Sequence[str]]]] = {
    "cpu": [
        ("glu@reference", [4096], MODES),
        ("glu@reference", [64], ["forward"]),
        ("equilinear@tagging", [6400], _BOTH),
        ("equilinear@tagging", [64], ["forward"]),
        ("geomlp@tagging", [6400], _BOTH),
        ("linear@reference", [4096], _BOTH),
        *((f"{kind}@reference", [4096], _BOTH) for kind in _BLOCKS),
    ],
    "cuda": [
        *((f"glu@{size}", [4096, 262_144], _BOTH) for size in ("reference", "wide")),
        *((f"{kind}@tagging", [6400, 262_144], _BOTH) for kind in ("equilinear", "geomlp")),
    ],
}

METHOD = """\
A speed-up is the fastest peer's time over ours. All entrants hold the same weights and are timed in turns, after their
results have been compared; a time is the lower quartile of the turns. A peer with its *own layout* gets channel-last
inputs, and is not charged for the conversion. The floor is the larger of two times: the programs' multiply-adds,
recomputation included, at the measured peak, and a copy of their inputs and outputs."""


def cells(device: str, cases: Sequence[str] = (), rows: Sequence[int] = (), modes: Sequence[str] = ()) -> list[Cell]:
    """The plan's cells that match. A case, row count or mode that the plan lacks is measured all the same."""
    plan: dict[str, list[tuple[int, str]]] = {}
    for name, counts, uses in PLANS[device]:
        plan.setdefault(name, []).extend(product(counts, uses))
    chosen = []
    for wanted in cases or plan:
        matching = [name for name in plan if wanted in (name, name.partition("@")[0])]
        for name in matching or [wanted]:
            planned = plan.get(name) or list(product([4096], _BOTH))
            chosen += [Cell(named(name), count, mode) for count, mode in _selected(planned, rows, modes)]
    return chosen


def _selected(planned: Sequence[tuple[int, str]], rows: Sequence[int], modes: Sequence[str]) -> list[tuple[int, str]]:
    """The planned pairs of rows and mode that match. If they miss a wanted value, the wanted values replace theirs."""
    replaced: list[tuple[int, str]] = []
    for count, mode in planned:
        replaced += product(rows or [count], modes or [mode])
    matching = [pair for pair in planned if pair in replaced]
    has_all_rows = set(rows) <= {count for count, _ in matching}
    has_all_modes = set(modes) <= {mode for _, mode in matching}
    return matching if has_all_rows and has_all_modes else list(dict.fromkeys(replaced))


def run(chosen: Sequence[Cell], settings: Settings, report: Report, jobs: int) -> bool:
    """With several ``jobs``, that many processes first fill the compilers' caches side by side."""
    if jobs > 1:
        with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
            list(pool.map(partial(_warm, settings=settings), chosen))
    results: list[Result] = []
    for cell in chosen:
        results.append(measure(cell, settings))
        if not settings.warm_only:
            report.save(results)
    failed, absent = problems(results)
    if timed := [result for result in results if result.floor]:
        rate = 2e-9 * peak(settings.device.type, torch.float32, torch.get_num_threads())
        report.publish(
            f"{METHOD} Unless a case says otherwise it is in float32, where the peak was {rate:,.0f} GFLOP/s."
            + settings.caveat,
            table([result.row() for result in timed]),
            _plot(timed, report) if find_spec("matplotlib") else "",
            *(_all_peers(timed, group) for group in ("o3", "lorentz")),
            section("Peers that could not run", absent),
            section("Failures", failed),
        )
    return not failed and not absent  # A missing peer may have been the fastest.


def _warm(cell: Cell, settings: Settings) -> None:
    measure(cell, replace(settings, warm_only=True))
    torch.cuda.empty_cache()  # The other processes share the device.


def _all_peers(results: Sequence[Result], group: str) -> str:
    rows = []
    for result in results:
        if result.cell.case.group == group:
            labels = {key: result.row()[key] for key in ("Case", "Rows", "Mode")}
            rows.append(labels | {name: duration(timing.seconds) for name, timing in result.timings.items()})
    return f"### Every entrant: `{OURS}.{group}`\n\n{table(rows)}" if rows else ""


def _plot(results: Sequence[Result], report: Report) -> str:
    from matplotlib.figure import Figure

    bars = [(r.cell, r.ratio, r.ratio * r.ours / r.floor.seconds) for r in results if r.ratio and r.floor]
    if not bars:
        return ""
    figure = Figure(figsize=(8.5, 1.8 + 0.24 * len(bars)), layout="constrained")
    axes, places = figure.subplots(), range(len(bars))
    for mode, colour in zip(MODES, ("#0072b2", "#e69f00", "#009e73"), strict=True):
        if shown := {i: ratio for i, (cell, ratio, _) in enumerate(bars) if cell.mode == mode}:
            drawn = axes.barh(list(shown), [ratio - 1 for ratio in shown.values()], left=1, color=colour, label=mode)
            axes.bar_label(drawn, [times(ratio) for ratio in shown.values()], padding=2, fontsize=8)
    axes.scatter([limit for *_, limit in bars], places, marker="|", color="black", label="at the floor")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_yticks(places, [f"{cell.case.name}{cell.details}, {cell.rows:,} rows" for cell, *_ in bars], fontsize=8)
    axes.set(xscale="log", ylim=(len(bars), -1))
    axes.set(xlabel="Speed-up over the fastest peer", title=hardware(report.device))
    axes.xaxis.set_major_formatter("{x:g}×")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    report.page.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(report.page.with_name(f"{report.name}.png"), dpi=130)
    return f"![Speed-up over the fastest peer]({report.name}.png)"
