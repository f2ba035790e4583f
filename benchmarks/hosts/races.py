"""Times lgatr's networks on batches of jets, before and after `accelerate`."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks import modes, report, ways
from references import pages
from references.hosts import lgatr
from references.timing import best_time, compare, interleave, repeated

OURS = "accelerated"
TITLE = "Batches of jets"

Races = Iterator[tuple[str, dict[str, Callable[[], Any]]]]  # What is timed, and the entrants with ours first.


def _transformer(peers: dict[str, nn.Module], inputs: list[Tensor], compiled: bool) -> Races:
    first = next(iter(peers.values()))
    for peer in peers.values():
        peer.load_state_dict(first.state_dict())
    entrants = {OURS: ways.accelerated(first), **peers}
    if compiled:
        entrants |= {f"{name}, compiled": ways.compiled(peer) for name, peer in peers.items()}
    cotangents = modes.random_cotangents(first, inputs)
    for mode in ("forward", "training"):
        torch.compiler.reset()
        yield mode, {name: modes.step(mode, model, inputs, cotangents) for name, model in entrants.items()}


def _lgatr(size: lgatr.Size, compiled: bool) -> Races:
    peers = {
        f"sparse_linear={linear}, sparse_gp={gp}": lgatr.full(size, linear, gp)
        for linear, gp in product((False, True), repeat=2)
    }
    return _transformer(peers, lgatr.particles(size, 16), compiled)


def _slim(compiled: bool) -> Races:
    return _transformer({"stock": lgatr.slim()}, lgatr.particles(lgatr.SIZES["tagging"], 4), compiled)


class Model(NamedTuple):
    title: str
    description: str
    races: Callable[[bool], Races]


def _sized(name: str) -> Model:
    size = lgatr.SIZES[name]
    description = (
        f"{lgatr.BLOCKS} blocks, {size.mv_channels} multivector and {size.s_channels} scalar channels, 8 heads, "
        f"MLP and attention ratio 2; {size.events} events of {size.particles} particles."
    )
    return Model(f"L-GATr, {name} size", description, partial(_lgatr, size))


MODELS = {
    "tagging": _sized("tagging"),
    "amplitude": _sized("amplitude"),
    "slim": Model(
        "L-GATr-slim",
        f"{lgatr.BLOCKS} blocks, 32 vector and 96 scalar channels, 8 heads; 128 events of 50 particles.",
        _slim,
    ),
}


def _finalists(entrants: dict[str, Callable[[], Any]]) -> dict[str, Callable[[], Any]]:
    """Ours, the two fastest peers and the fastest eager one. A full race of eight peers would take minutes."""
    peers = [name for name in entrants if name != OURS]
    if len(peers) > 2:
        peers.sort(key=lambda name: best_time(repeated(entrants[name], 1), 2))
    eager = next(name for name in peers if "compiled" not in name)
    return {name: entrants[name] for name in (OURS, *peers[:2], eager)}


def _rows(model: Model, options: argparse.Namespace) -> Iterator[dict[str, str]]:
    torch.manual_seed(0)
    for mode, entrants in model.races(not options.eager_only):
        compare(entrants)
        if options.warm_only:
            continue
        seconds = {name: timing.seconds for name, timing in interleave(_finalists(entrants), options.seconds).items()}
        print(f"{model.title}, {mode}:", *(f"\n    {report.duration(t):>8}  {name}" for name, t in seconds.items()))
        ours, fastest = seconds.pop(OURS), min(seconds, key=seconds.__getitem__)
        row = {
            "Mode": mode,
            "Accelerated": report.duration(ours),
            "Fastest without": f"{report.duration(seconds[fastest])} ({fastest})",
            "Speed-up": f"**{report.times(seconds[fastest] / ours)}**",
        }
        if len(seconds) > 1:
            eager = min(t for name, t in seconds.items() if "compiled" not in name)
            row["Over the fastest eager"] = report.times(eager / ours)
        yield row


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hosts", description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)}; by default all")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=5.0, help="the least time for each row")
    parser.add_argument("--eager-only", action="store_true", help="leave out the peers under torch.compile")
    parser.add_argument("--warm-only", action="store_true", help="compile and compare, and time nothing")
    parser.add_argument("--page", type=Path, default=pages.DOCS / "jets.md")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.models if name not in MODELS]:
        parser.error(f"Unknown model {unknown[0]!r}. The choices are {', '.join(MODELS)}.")
    torch.set_num_threads(options.threads)
    for name in options.models or MODELS:
        model = MODELS[name]
        if rows := list(_rows(model, options)):
            command = f"{parser.prog} {name}" + (" --eager-only" if options.eager_only else "")
            origin = f"Measured in float32 by `{command}` on {pages.machine(torch.device('cpu'))}."
            pages.renew_section(options.page, [TITLE, model.title], model.description, pages.table(rows), origin)
            print(f"\n{pages.table(rows)}\n", flush=True)
