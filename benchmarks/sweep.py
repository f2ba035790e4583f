"""A random sample of layers, sizes, ways in, modes, precisions and row counts, ranked from the worst."""

from __future__ import annotations

import random
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

import torch

from benchmarks import ways
from benchmarks.cases import CHANNELS, LAYOUTS, NAMED_SIZES, Case, UnknownCaseError, lorentz_cases, o3_cases
from benchmarks.contest import Cell, Result, Settings, measure, problems
from benchmarks.modes import MODES
from benchmarks.report import Report, section, times
from references.pages import table

ROWS = (1, 64, 4096, 100_000)
SIZES = (*NAMED_SIZES, "random", "random")  # Twice, so that about half of a layer's draws are random.
DTYPES = {"float32": torch.float32, "float64": torch.float64}

# Peers hold up to a hundred tensors the size of their input in a forces step, so larger inputs exhaust 16 GB.
_MOST_INPUT_BYTES = 150e6
# The peers of these hold ten times as many.
_DENSE_PRODUCTS = (
    "glu-bilinear",
    "e3mlp-bilinear",
    "skip-product",
    "species-linear",
    "factored-product",
    "convolution",
)
_WORST = 25


@dataclass(frozen=True)
class Space:
    """What a sweep draws from. No ``kinds`` means all."""

    kinds: Sequence[str] = ()
    sizes: Sequence[str] = SIZES
    ways: Sequence[str] = ways.WAYS
    modes: Sequence[str] = MODES
    dtypes: Sequence[str] = tuple(DTYPES)
    rows: Sequence[int] = ROWS


def draw(space: Space, seed: int) -> Iterator[Cell]:
    """Endless cells. Each round visits every layer once, so that a short run misses none."""
    rng = random.Random(seed)
    known = [*o3_cases(LAYOUTS["toy"]), *lorentz_cases(CHANNELS["toy"])]
    if unknown := set(space.kinds) - set(known):
        raise UnknownCaseError(f"There is no layer {min(unknown)!r}. The choices are {', '.join(known)}.")
    kinds = list(space.kinds or known)
    while True:
        cells = (_draw(kind, space, rng) for kind in rng.sample(kinds, len(kinds)))
        if not (found := [cell for cell in cells if cell]):
            raise UnknownCaseError("None of these layers supports any of these sizes, ways, modes and row counts.")
        yield from found


def _draw(kind: str, space: Space, rng: random.Random) -> Cell | None:
    for _ in range(200):
        if case := _case(kind, rng.choice(space.sizes), rng):
            way, dtype = rng.choice(space.ways), DTYPES[rng.choice(space.dtypes)]
            case = case.stacked(2) if way == "sequential" else case
            cell = Cell(case, rng.choice(space.rows), rng.choice(space.modes), dtype, way)
            if _is_supported(cell):
                return cell
    return None


def _case(kind: str, size: str, rng: random.Random) -> Case | None:
    if kind in lorentz_cases(CHANNELS["toy"]):
        if size != "random":
            return lorentz_cases(CHANNELS[size], size)[kind] if size in CHANNELS else None
        has_scalars = kind.startswith(("geo", "slim")) or rng.random() < 0.7  # lgatr needs them for these.
        return lorentz_cases((rng.randint(1, 48), rng.randint(1, 70) * has_scalars))[kind]
    if size != "random":
        return o3_cases(LAYOUTS[size], size)[kind] if size in LAYOUTS else None
    # Odd multiplicities, unsorted and unmerged; a third of the layouts have no scalars.
    degrees = range(rng.random() < 1 / 3, 4)
    terms = [f"{rng.randint(1, 70)}x{rng.choice(degrees)}{rng.choice('eo')}" for _ in range(rng.randint(1, 6))]
    return o3_cases("+".join(terms))[kind]


def _is_supported(cell: Cell) -> bool:
    width = cell.case.width
    if cell.mode == "forces" and (cell.way == "compiled" or cell.case.is_random):  # Dropout has no second derivative.
        return False
    if cell.way == "exported" and (cell.mode != "forward" or cell.dtype != torch.float32):
        return False
    if cell.case.kind in _DENSE_PRODUCTS:
        width *= 10
    return ways.supports(cell.way, cell.case) and cell.rows * width * cell.dtype.itemsize <= _MOST_INPUT_BYTES


def run(space: Space, seed: int, budget: float, count: int | None, settings: Settings, report: Report) -> bool:
    """Starts no cell after ``budget`` seconds, or after ``count`` cells."""
    print(f"Seed {seed}", flush=True)
    results: list[Result] = []
    end = time.monotonic() + budget
    for cell in draw(space, seed):
        results.append(measure(cell, settings))
        report.save({"seed": seed, "results": results})
        if time.monotonic() >= end or len(results) == count:
            break
    ranked = sorted((result for result in results if result.floor and result.ratio), key=lambda r: r.ratio or 0)
    failed, absent = problems(results)
    report.publish(
        f"Seed {seed} drew {len(results)} cases, and {len(ranked)} of them were timed beside a peer. Of those, "
        f"{sum((result.ratio or 0) < 1 for result in ranked)} were slower than their fastest peer. Inputs above "
        f"{_MOST_INPUT_BYTES / 1e6:.0f} MB (a tenth of that for dense tensor products) are not drawn, since the "
        "peers run out of memory. Exported code runs on one thread, and so do its peers." + settings.caveat,
        table(_summary(ranked)),
        table([result.row() for result in ranked[:_WORST]]),
        section("Peers that could not run", absent),
        section("Failures", failed),
    )
    return not failed


def _summary(ranked: Sequence[Result]) -> list[dict[str, str]]:
    groups: dict[tuple[str, str], list[float]] = defaultdict(list)
    for result in ranked:
        cell = result.cell
        kind = "blocks" if cell.case.is_block else "single layers"
        groups[kind, "from 1,000" if cell.rows >= 1000 else "under 1,000"].append(result.ratio or 0)
    return [
        {
            "Layers": kind,
            "Rows": rows,
            "Cases": str(len(ratios)),
            "Worst": times(min(ratios)),
            "Median": times(median(ratios)),
            **{f"Under {bound}×": str(sum(ratio < bound for ratio in ratios)) for bound in (1, 2, 5)},
        }
        for (kind, rows), ratios in sorted(groups.items())
    ]
