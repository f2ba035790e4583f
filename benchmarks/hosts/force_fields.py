"""Force fields before and after `accelerate`: their speed, memory, scaling, and shapes that nothing was tuned to."""

from __future__ import annotations

import argparse
import shlex
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from ase.data import chemical_symbols
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks import report
from benchmarks.memory import peak_bytes
from benchmarks.ways import accelerated
from references import pages
from references.hosts import fields
from references.structures import crystal, mixture, molecules
from references.timing import best_time, compare, in_turns, repeated

MODES = {"forces": "Energy, forces and stress", "training": "Training on forces"}
Rows = Iterator[dict[str, object]]


class Shape(NamedTuple):
    options: dict[str, Any]
    atoms: Callable[[int], Any] = crystal


class Model(NamedTuple):
    title: str
    package: str
    distribution: str
    build: Callable[..., fields.Field]
    shapes: dict[str, Shape]


_GAS = {"molecules": Shape({}, molecules)}
_ELEMENTS = {"83 species": Shape({}, mixture)}
_TYPES = {"83 species": Shape({"type_names": chemical_symbols[1:84]}, mixture)}

MODELS = {
    "mace": Model(
        "MACE medium",
        "mace",
        "mace-torch",
        fields.mace,
        {f"{n} channels": Shape({"hidden_irreps": f"{n}x0e+{n}x1o"}) for n in (32, 96)} | _GAS | _ELEMENTS,
    ),
    "sevennet": Model(
        "SevenNet-0",
        "sevenn",
        "sevenn",
        fields.sevennet,
        {"SevenNet-l3i5, l = 3": Shape({"folder": "SevenNet_l3i5"})} | _GAS | _ELEMENTS,
    ),
    "nequip": Model(
        "NequIP M",
        "nequip",
        "nequip",
        fields.nequip,
        {f"{n} channels": Shape({"num_features": n}) for n in (32, 96, [72, 40, 12])} | _GAS | _TYPES,
    ),
    "allegro": Model(
        "Allegro",
        "allegro",
        "nequip-allegro",
        fields.allegro,
        {"12 channels, l = 3": Shape({"num_tensor_features": 12, "l_max": 3})} | _GAS | _TYPES,
    ),
}


def _step(field: fields.Field, model: nn.Module, mode: str) -> Callable[[dict[str, Any]], Any]:
    model.train(mode == "training")
    return partial(fields.training_step, field, model) if mode == "training" else partial(field.predict, model)


def _compiled(step: Callable[..., Any], graph: dict[str, Any]) -> Callable[[], Any]:
    """The whole step, derivatives included, as one graph for Inductor, specialised to these atoms and edges."""
    tensors = {key: x for key, x in graph.items() if isinstance(x, torch.Tensor)}
    traced = make_fx(lambda given: [y.detach() for y in step(graph | given)], _error_on_data_dependent_ops=False)
    return partial(torch.no_grad()(torch.compile(traced(tensors), dynamic=False)), tensors)


def _seconds(entrants: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Each one's best time, in turns. A stock call takes seconds, so a round has one of those and three of ours."""
    calls = {name: repeated(run, 1) for name, run in entrants.items()}
    again = dict.fromkeys(["ours, second call", "ours, third call"], calls["ours"])
    timings = in_turns({"ours": calls["ours"]} | again | calls, rounds)
    best = {name: timings[name].best for name in entrants}
    best["ours"] = min(timings[name].best for name in ("ours", *again))
    return best


def _race(field: fields.Field, atoms: Any, options: argparse.Namespace) -> Rows:
    ours, graph = accelerated(field.model), field.graph(atoms)
    for mode in options.modes:
        stock = _step(field, field.model, mode)
        entrants = {"ours": partial(_step(field, ours, mode), graph), "stock": partial(stock, graph)}
        if options.compiled:
            entrants["compiled"] = _compiled(stock, graph)
        compare(entrants)
        seconds = _seconds(entrants, options.rounds)
        row: dict[str, object] = {name.title(): report.duration(t) for name, t in seconds.items()}
        after = seconds.pop("ours")
        yield {"Mode": MODES[mode], **row, "Speed-up": f"**{report.times(min(seconds.values()) / after)}**"}


def _speed(model: Model, options: argparse.Namespace) -> Rows:
    for dtype in options.dtypes:
        for row in _race(model.build(getattr(torch, dtype)), crystal(options.repeat), options):
            yield {"dtype": dtype, **row}


def _memory(model: Model, options: argparse.Namespace) -> Rows:
    field, atoms = model.build(torch.float32), crystal(options.repeat)
    graph, pair = field.graph(atoms), (accelerated(field.model), field.model)
    for mode in options.modes:
        ours, stock = (peak_bytes(partial(_step(field, each, mode), graph), torch.device("cpu")) for each in pair)
        per_atom = {name: f"{size / len(atoms) / 1e6:.2f} MB" for name, size in (("Ours", ours), ("Stock", stock))}
        yield {"Mode": MODES[mode], **per_atom, "Share": f"**{ours / stock:.3f}**"}


def _scaling(model: Model, options: argparse.Namespace) -> Rows:
    field = model.build(torch.float32)
    step = _step(field, accelerated(field.model), "forces")
    for repeat in options.sizes:
        atoms = crystal(repeat)
        run, row = partial(step, field.graph(atoms)), {"Atoms": f"{len(atoms):,}"}
        row["Memory per atom"] = f"{peak_bytes(run, torch.device('cpu')) / len(atoms) / 1e6:.2f} MB"
        seconds = {}
        for threads in (1, options.threads) if repeat == options.sizes[0] else (options.threads,):
            torch.set_num_threads(threads)
            seconds[threads] = best_time(repeated(run, 1), max(2000 // len(atoms), 1))
        row["Time per atom"] = report.duration(seconds[options.threads] / len(atoms))
        if 1 in seconds:
            row["Over one thread"] = report.times(seconds[1] / seconds[options.threads])
        yield row


def _shapes(model: Model, options: argparse.Namespace) -> Rows:
    for name, shape in model.shapes.items():
        for row in _race(model.build(torch.float32, **shape.options), shape.atoms(2), options):
            yield {"Shape": name, **row}


TABLES = {
    "speed": (_speed, "{atoms} atoms of rattled MgO"),
    "memory": (_memory, "peak memory per atom, at {atoms} atoms in float32"),
    "scaling": (_scaling, "energy, forces and stress in float32, by atoms and threads"),
    "shapes": (_shapes, "other shapes, at 64 atoms in float32"),
}


def main(argv: list[str]) -> None:
    installed = [name for name, model in MODELS.items() if find_spec(model.package)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hosts.force_fields", description=__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=installed)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--dtypes", nargs="+", choices=["float32", "float64"], default=["float32", "float64"])
    parser.add_argument("--repeat", type=int, default=3, help="the crystal has 8 repeat³ atoms")
    parser.add_argument("--sizes", type=int, nargs="+", default=[3, 6, 14], help="the repeats for scaling")
    parser.add_argument("--rounds", type=int, default=2, help="timed calls of the stock model, after a first one")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--compiled", action="store_true", help="also race Inductor, which takes minutes to compile")
    parser.add_argument("--page", type=Path, default=pages.DOCS / "force-fields.md")
    options = parser.parse_args(argv)
    group = "Beside the compiled models" if options.compiled else "Before and after `accelerate`"
    measure, subject = TABLES[options.table]
    for name in options.models:
        torch.set_num_threads(options.threads)
        model = MODELS[name]
        table = pages.table(list(measure(model, options)))
        origin = f"Measured by `{parser.prog} {shlex.join(argv)}` on {pages.machine(torch.device('cpu'))}"
        origin += f", {model.distribution} {metadata.version(model.distribution)}."
        title = f"{model.title}: {subject.format(atoms=8 * options.repeat**3)}"
        pages.renew_section(options.page, [group, title], table, origin)
        print(f"\n{title}\n\n{table}\n", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
