"""How time and memory grow with threads, width, depth and rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from benchmarks import modes
from benchmarks.cases import Case, named
from benchmarks.contest import Settings
from benchmarks.floor import floor
from benchmarks.memory import peak_bytes
from benchmarks.peers import peers
from benchmarks.report import Report, duration, times
from references.pages import table
from references.timing import compare, interleave, race

PARTS = ("threads", "width", "memory", "rows")
CASES = ("glu@reference", "e3mlp-film@reference", "equilinear@tagging", "geomlp@tagging")
WIDE_CASES = ("linear@huge", "glu@huge", "equilinear@huge", "geomlp@huge")
ROWS = {"threads": 16_384, "width": 2048, "memory": 16_384, "rows": 30_000}  # The last is past a 32 MB cache.

_BOTH = ("forward", "training")

Record = dict[str, Any]


def run(parts: Sequence[str], names: Sequence[str], rows: int | None, settings: Settings, report: Report) -> bool:
    records: dict[str, list[Record]] = {}
    sections = []
    for part in parts:
        if part == "threads" and settings.device.type != "cpu":
            continue
        title, method, measure = _PARTS[part]
        records[part] = []
        for name in names or (WIDE_CASES if part == "width" else CASES):
            with settings.applied():
                case, count = named(name), rows or ROWS[part]
                for record in measure(case, count, settings):
                    records[part].append({"Case": f"`{name}`", "Rows": f"{count:,}", **record})
                    print(f"{part}:", ", ".join(f"{key} {x}" for key, x in records[part][-1].items()), flush=True)
            report.save(records)
        sections.append(f"### {title}\n\n{method}\n\n{table(records[part])}")
    report.publish(*sections)
    return True


@dataclass(frozen=True)
class Quantity:
    """A number that keeps its full precision in the raw results, and reads well in a table."""

    value: float
    unit: str

    def __str__(self) -> str:
        return {"seconds": duration, "ratio": times, "bytes": lambda n: f"{n / 1e6:,.1f} MB"}[self.unit](self.value)


def _ratio(a: float, b: float) -> Quantity | str:
    return Quantity(a / b, "ratio") if b else "too small to measure"


def _steps(case: Case, rows: int, device: torch.device) -> tuple[nn.Module, Any, Callable[..., modes.Step]]:
    module, inputs = case.build().to(device), case.inputs(rows, device=device)
    return module, inputs, partial(modes.step, inputs=inputs, cotangents=modes.random_cotangents(module, inputs))


def _threads(case: Case, rows: int, settings: Settings) -> list[Record]:
    module, _, step = _steps(case, rows, settings.device)
    before, records = torch.get_num_threads(), []
    counts = [2**i for i in range(max(before, 2).bit_length())]

    def on(threads: int, run: modes.Step) -> Any:
        torch.set_num_threads(threads)
        return run()

    try:
        for mode in _BOTH:
            timings = race({str(n): partial(on, n, step(mode, module)) for n in counts}, settings.seconds)
            one = timings.pop("1").seconds
            gains = {f"Gain on {n} threads": _ratio(one, timing.seconds) for n, timing in timings.items()}
            records.append({"Mode": mode, "One thread": Quantity(one, "seconds"), **gains})
    finally:
        torch.set_num_threads(before)
    return records


def _width(case: Case, rows: int, settings: Settings) -> list[Record]:
    module, inputs, step = _steps(case, rows, settings.device)
    weights, records = sum(p.nbytes for p in module.parameters()), []
    for mode in _BOTH:
        seconds = interleave({mode: step(mode, module)}, settings.seconds)[mode].seconds
        least = floor(module, inputs, mode).seconds
        records.append(
            {
                "Mode": mode,
                "Weights": Quantity(weights, "bytes"),
                "Time": Quantity(seconds, "seconds"),
                "Floor": Quantity(least, "seconds"),
                "Over the floor": _ratio(seconds, least),
            }
        )
    return records


def _memory(case: Case, rows: int, settings: Settings) -> list[Record]:
    case = case.stacked(4)
    module, _, step = _steps(case, rows, settings.device)
    ours, theirs = step("training", module), {}
    for peer in peers(case, module.state_dict(), settings.device):
        if peer.order is None:
            rival = step("training", peer.build().to(settings.device))
            compare({"equifuse": ours, peer.name: rival})
            theirs[peer.name] = peak_bytes(rival, settings.device)
    peak = peak_bytes(ours, settings.device)
    record: Record = {"Blocks": case.depth, "equifuse": Quantity(peak, "bytes")}
    if theirs:
        name = min(theirs, key=theirs.__getitem__)
        record |= {"Leanest peer": name, "Its peak": Quantity(theirs[name], "bytes")}
        record["Share"] = _ratio(peak, theirs[name])
    return [record]


def _rows(case: Case, rows: int, settings: Settings) -> list[Record]:
    sized, records = {"few": _steps(case, rows, settings.device), "many": _steps(case, 10 * rows, settings.device)}, []
    for mode in _BOTH:
        steps = {label: step(mode, module) for label, (module, _, step) in sized.items()}
        few, many = (timing.seconds for timing in interleave(steps, settings.seconds).values())
        small, large = (peak_bytes(step, settings.device) for step in steps.values())
        records.append(
            {
                "Mode": mode,
                "Time": Quantity(few, "seconds"),
                "Time at ten times the rows": _ratio(many, few),
                "Peak": Quantity(small, "bytes"),
                "Peak at ten times the rows": _ratio(large, small),
            }
        )
    return records


_PARTS = {
    "threads": ("Threads", "The same step on one thread and on more, timed in turns.", _threads),
    "width": ("Wide layers", "512 copies of each irrep, or 128 multivector and 128 scalar channels.", _width),
    "memory": (
        "Memory",
        "The peak of a training step through a `Sequential`, above its inputs and weights, beside the eager peers.",
        _memory,
    ),
    "rows": ("Rows", "Time and peak memory, and the factor by which ten times the rows raise them.", _rows),
}
