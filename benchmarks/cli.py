"""Measures equifuse's speed and memory beside its peers. Use an idle machine."""

from __future__ import annotations

import argparse
import os
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import equifuse
from benchmarks import cases, headline, scaling, startup, sweep, transforms, ways
from benchmarks.contest import Settings
from benchmarks.modes import MODES
from benchmarks.report import Report
from equifuse.runtime.choice import NAMES
from references.pages import BUILD, DOCS

_SELECTIONS = ("cases", "rows", "modes", "eager_only", "backend", "sizes", "ways", "dtypes", "parts")

# The page and the heading for each run's name.
_SECTIONS = {
    "headline": ("layers.md", "Headline speed"),
    "layouts": ("layers.md", "Layouts and precisions"),
    "transforms": ("layers.md", "Transforms"),
    "sweep-eager": ("layers.md", "The worst cases against eager peers"),
    "sweep": ("layers.md", "The worst cases against all peers"),
    "scaling": ("layers.md", "Scaling"),
    "startup": ("layers.md", "Time to the first training step"),
    "headline-torch": ("devices.md", "The `torch` back end on a CPU"),
}


def main(argv: Sequence[str]) -> int:
    """The exit status: 1 if a case failed, results differed, or a headline peer could not run."""
    parser = _parser()
    args = parser.parse_args(argv)
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU and a CUDA build of PyTorch.")
    device = torch.device(args.device)
    if args.threads:
        torch.set_num_threads(args.threads)
    report = _report(args, device)
    switches = {name: value for name, value in vars(args).items() if name in ("eager_only", "warm_only", "seconds")}
    try:
        return 0 if args.run(args, Settings(device, args.backend, **switches), report) else 1
    except cases.UnknownCaseError as error:
        parser.error(str(error))


def _report(args: argparse.Namespace, device: torch.device) -> Report:
    is_partial = any(vars(args).get(name) for name in _SELECTIONS)
    folder = args.results or (args.raw if is_partial else DOCS)  # A partial run must not replace a published section.
    on_gpu = device.type == "cuda"
    name = args.name or (f"{args.command}-cuda" if on_gpu else args.command)
    page, heading = _SECTIONS.get(name, ("devices.md" if on_gpu else "layers.md", f"`{name}`"))
    return Report(name, folder / page, (heading,), args.raw, device)


def _headline(args: argparse.Namespace, settings: Settings, report: Report) -> bool:
    jobs = 1
    if args.device == "cuda" and not args.eager_only:  # Compiling its peers one by one would take a quarter of an hour.
        jobs = min(6, (os.cpu_count() or 2) // 2)
    cells = [
        replace(cell, dtype=sweep.DTYPES[dtype], way=way)
        for cell in headline.cells(args.device, args.cases, args.rows, args.modes)
        for dtype in args.dtypes or ["float32"]
        for way in args.ways or ["module"]
        if ways.supports(way, cell.case)
    ]
    return headline.run(cells, settings, report, args.jobs or jobs)


def _startup(args: argparse.Namespace, settings: Settings, report: Report) -> bool:
    chosen = [cases.named(name) for name in args.cases]
    if not chosen:
        everything = cases.at_sizes(args.sizes or cases.NAMED_SIZES)
        chosen = [case for case in everything if case.is_block or case.kind in ("linear", "equilinear")]
    return startup.run([case.name for case in chosen], args.rows or 4096, settings.backend, report)


def _sweep(args: argparse.Namespace, settings: Settings, report: Report) -> bool:
    narrowed = {name: vars(args)[name] for name in ("sizes", "ways", "modes", "dtypes", "rows") if vars(args)[name]}
    seed = random.randrange(10**6) if args.seed is None else args.seed
    return sweep.run(sweep.Space(args.cases, **narrowed), seed, args.budget, args.count, settings, report)


def _scaling(args: argparse.Namespace, settings: Settings, report: Report) -> bool:
    return scaling.run(args.parts or scaling.PARTS, args.cases, args.rows, settings, report)


def _transforms(args: argparse.Namespace, settings: Settings, report: Report) -> bool:
    with equifuse.backend(settings.backend):
        return transforms.run(args.cases or transforms.CASES, args.rows or 4096, settings, report)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive whole number, but got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    sizes = list(dict.fromkeys([*cases.LAYOUTS, *cases.CHANNELS]))
    many: dict[str, Any] = {"nargs": "+", "default": ()}
    on = {}
    runs = {headline: _headline, startup: _startup, sweep: _sweep, scaling: _scaling, transforms: _transforms}
    for module, run in runs.items():
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=run)
        add = on[name] = command.add_argument
        example = "glu geomlp" if module is sweep else "glu@wide geomlp@tagging"
        add("--cases", **many, help=f"only these, such as: {example}")
        add("--device", choices=("cpu", "cuda"), default="cpu")
        add("--backend", choices=NAMES, help="force this back end")
        add("--threads", type=_positive, help="default: PyTorch's")
        add("--results", type=Path, help="the page's folder (default: docs/results, or --raw for a partial run)")
        add("--name", help="of the section, its plot and the raw numbers (default: the command's)")
        add("--raw", type=Path, default=BUILD, help="the raw numbers' folder (default: build/benchmarks)")
        if module in (headline, sweep):
            add("--rows", **many, type=_positive)
            add("--modes", **many, choices=MODES)
            add("--ways", **many, choices=ways.WAYS)
            add("--dtypes", **many, choices=list(sweep.DTYPES))
            add("--eager-only", action="store_true", help="leave out the peers under torch.compile")
        else:
            add("--rows", type=_positive)
        if module is not startup:
            add("--seconds", type=float, default=0.5 if module is sweep else 2.0, help="the least time for one race")

    on["headline"]("--warm-only", action="store_true", help="compile and compare, but time nothing")
    on["headline"]("--jobs", type=_positive, help="processes that compile beforehand (default: several on a GPU)")
    on["startup"]("--sizes", **many, choices=sizes)
    on["scaling"]("--parts", **many, choices=scaling.PARTS)
    on["sweep"]("--sizes", **many, choices=[*sizes, "random"])
    on["sweep"]("--seed", type=int, help="default: a fresh one")
    on["sweep"]("--budget", type=float, default=600, help="start no case after this many seconds (default: 600)")
    on["sweep"]("--count", type=_positive, help="stop after this many cases")
    return parser
