"""Times training steps of Hamiltonian networks and their layers. It needs the environment of `make test-hosts`."""

from __future__ import annotations

import argparse
import math
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from ase.build import bulk, graphene
from ase.neighborlist import neighbor_list
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import equifuse
from benchmarks import report
from benchmarks.floor import peak
from benchmarks.hamiltonians import peers
from benchmarks.memory import peak_bytes
from benchmarks.peers import e3nn_jit
from benchmarks.ways import accelerated, compiled
from equifuse import o3
from equifuse.pipeline import load
from equifuse.program.derive import backward
from equifuse.runtime import play
from references import pages
from references.hosts.deeptb import trained_slem
from references.on_e3nn.recipes import OnE3nn, filled
from references.timing import Entrants, compare, interleave

CPU = torch.device("cpu")
Rows = Iterator[dict[str, str]]


@cache
def silicon(self_edges: bool) -> dict[str, Tensor]:
    """64 rattled atoms with a cutoff of 6 Å. The two sublattices count as two species."""
    atoms = bulk("Si", cubic=True).repeat(2)
    atoms.rattle(0.03, seed=0)
    target, source, shifts, vectors = map(
        torch.from_numpy, neighbor_list("ijSD", atoms, 6.0, self_interaction=self_edges)
    )
    edges, nodes = torch.stack([source, target]), torch.arange(len(atoms))
    graph = {"species": nodes % 2, "edges": edges, "reverse": o3.reverse_edges(edges, shifts), "batch": 0 * nodes}
    return graph | {"vectors": vectors.float()}


def training(
    predict: Callable[[], Any], compared: Sequence[Tensor], others: Sequence[Tensor] = ()
) -> Callable[[], Any]:
    """A step that takes the gradients of both lists of tensors, and returns the outputs with those of the first."""
    seeds: list[Tensor] = []

    def step() -> Any:
        outputs = tree_leaves(predict())
        if not seeds:
            seeds.extend(torch.randn(y.shape, generator=torch.Generator().manual_seed(0)) for y in outputs)
        slopes = torch.autograd.grad(outputs, [*compared, *others], seeds, materialize_grads=True)
        return *outputs, *slopes[: len(compared)]

    return step


def raced(case: str, entrants: Entrants, options: argparse.Namespace, notes: Mapping[str, str] = {}) -> Rows:
    compare(entrants)
    if not options.warm_only:
        seconds = {name: timing.seconds for name, timing in interleave(entrants, options.seconds, 3).items()}
        yield from beside(case, seconds.pop("equifuse"), seconds, notes)


def beside(case: str, ours: float, others: Mapping[str, float], notes: Mapping[str, str] = {}) -> Rows:
    for name, seconds in others.items():
        times = {"equifuse": report.duration(ours), "Beside": name, "Its time": report.duration(seconds)}
        yield {"Case": case, **times, "Its time over ours": report.times(seconds / ours), "Note": notes.get(name, "")}


def deeph(options: argparse.Namespace) -> Rows:
    pipeline, graph = load(pages.ROOT / "examples" / "recipes" / "deeph_e3.yaml"), silicon(self_edges=True)
    peer = OnE3nn(pipeline)
    entrants = {
        "equifuse": training(partial(pipeline, **graph), filled(pipeline)),
        "e3nn": training(partial(peer, **graph), peer.weights),
    }
    if options.compile_network:
        with e3nn_jit("eager"):  # The compiler cannot see into TorchScript.
            plain = OnE3nn(pipeline)
        entrants["e3nn, compiled"] = training(partial(torch.compile(plain, dynamic=False), **graph), plain.weights)
    compare(entrants)
    ours, theirs = (peak_bytes(entrants[name], CPU) / 1e6 for name in ("equifuse", "e3nn"))
    notes = {"e3nn": f"peak memory {ours:.0f} MB beside {theirs:.0f} MB"}
    yield from raced(f"DeepH-E3's shape, {len(graph['vectors']):,} edges", entrants, options, notes)


def mandala(options: argparse.Namespace) -> Rows:
    """Beside the forward pass's multiply-adds at the peak. Training needs three times as many."""
    # First, since threads that still spin after a call would take a core from this measurement.
    speed = math.inf if options.warm_only else peak("cpu", torch.float32, torch.get_num_threads())
    atoms = graphene(size=(6, 6, 1), vacuum=10)
    atoms.rattle(0.02, seed=0)
    pipeline = load(pages.ROOT / "examples" / "recipes" / "mandala_graphene.yaml")
    graph = equifuse.Graph.of(atoms, ["C"], 6.35, onsite=True)
    predict = partial(pipeline, graph.species, graph.edges, graph.vectors, graph.reverse)
    entrants = {"forward": torch.no_grad()(lambda: predict()), "training": training(predict, filled(pipeline))}
    multiply_adds = work_of(entrants["forward"])
    entrants["training"]()
    if options.warm_only:
        return
    least = multiply_adds / speed
    for (mode, timing), floor in zip(interleave(entrants, options.seconds, 3).items(), (least, 3 * least), strict=True):
        case = f"MANDALA's graphene shape, 72 atoms, {len(graph.vectors):,} edges, {mode}"
        note = f"ours is {report.times(timing.seconds / floor)} the floor"
        yield from beside(case, timing.seconds, {"the floor": floor}, {"the floor": note})


def work_of(call: Callable[[], Any]) -> int:
    """The multiply-adds of the programs that a call runs, each on its own number of rows."""
    with mock.patch.object(play, "execute", wraps=play.execute) as execute:
        call()
    runs = [(binding.key.program, tensors) for (binding, tensors, *_), _ in execute.call_args_list]
    return sum(program.multiply_adds * len(tensors[program.first_row_argument]) for program, tensors in runs)


def so2(options: argparse.Namespace) -> Rows:
    vectors = silicon(self_edges=False)["vectors"]
    for lmax in (4, 6):
        irreps = o3.Irreps([(32, ir) for _, ir in o3.Irreps.spherical_harmonics(lmax)])
        layer, x = o3.SO2Convolution(irreps, irreps, reflections=False), torch.randn(len(vectors), irreps.dim)
        modules = {"equifuse": layer, "DeePTB": peers.DeePTB(layer), "tidy PyTorch": peers.Tidy(layer, vectors)}
        if not options.eager_only:
            modules["tidy PyTorch, compiled"] = compiled(modules["tidy PyTorch"])
        x.requires_grad_()
        entrants = {
            name: training(partial(module, x, vectors), [x], filled(module)) for name, module in modules.items()
        }
        compare(entrants)
        if options.warm_only:
            continue
        seconds = {name: timing.seconds for name, timing in interleave(entrants, options.seconds, 3).items()}
        ours, seconds["the floor"] = seconds.pop("equifuse"), so2_floor(layer, x, vectors)
        notes = {"the floor": f"ours is {report.times(ours / seconds['the floor'])} the floor"}
        yield from beside(f"SO(2) convolution, 32 copies of each l ≤ {lmax}", ours, seconds, notes)


def so2_floor(layer: nn.Module, x: Tensor, vectors: Tensor) -> float:
    """The multiply-adds of the program and of its backward program at the peak. The vectors take no gradient."""
    (explained,) = equifuse.explain(layer, x, vectors).programs
    program = explained.program
    slopes = backward(program, [i for i, argument in enumerate(program.arguments) if argument.shape != (3,)], [0])
    return len(x) * (program.multiply_adds + slopes.multiply_adds) / peak("cpu", x.dtype, torch.get_num_threads())


def deeptb(options: argparse.Namespace) -> Rows:
    import_module("examples.accelerate_deeptb")
    stock, predict = trained_slem()
    fused = accelerated(stock)
    entrants = {
        name: training(partial(predict, model), [x for x in filled(model) if x.requires_grad])
        for name, model in (("equifuse", fused), ("stock", stock))
    }
    yield from raced("DeePTB's trained SLEM, on its own cell", entrants, options)


def pairs(options: argparse.Namespace) -> Rows:
    edges, irreps, entrants = silicon(self_edges=False)["edges"], o3.Irreps("64x0e+32x1o+16x2e+8x3o+8x4e"), {}
    x = torch.randn(edges.shape[1], irreps.dim, requires_grad=True)
    for count in (8, 2):
        layer, (first, second) = o3.SpeciesLinear(irreps, irreps, count**2), torch.randint(count, (64,))[edges]
        entrants[count] = training(partial(layer, x, first * count + second), [x, layer.weight])
        entrants[count]()
    if not options.warm_only:
        many, few = (timing.seconds for timing in interleave(entrants, options.seconds).values())
        notes = {"4 pairs": f"64 pairs take {report.times(many / few)} the time"}
        yield from beside("A linear map by 64 pairs of species", many, {"4 pairs": few}, notes)


CASES = {case.__name__: case for case in (deeph, mandala, so2, deeptb, pairs)}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hamiltonians", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=3.0, help="the least time for each race")
    parser.add_argument("--eager-only", action="store_true", help="leave out the compiled SO(2) convolution")
    parser.add_argument("--compile-network", action="store_true", help="add e3nn's network compiled, which takes long")
    parser.add_argument("--warm-only", action="store_true", help="compile and compare, and time nothing")
    parser.add_argument("--page", type=Path, help="default: docs/results, or build/benchmarks for a partial run")
    options = parser.parse_args(argv)
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    if rows := [row for name in options.cases for row in CASES[name](options)]:
        page = options.page or (pages.DOCS if options.cases == list(CASES) else pages.BUILD) / "hamiltonians.md"
        origin = f"Measured in float32 by `{shlex.join([*parser.prog.split(), *argv])}` on {pages.machine(CPU)}."
        what = "A training step on 64 silicon atoms: the outputs, and the gradients of all weights."
        pages.renew_section(page, ["Training steps"], origin, what, pages.table(rows))
        print(f"{pages.table(rows)}\nWrote {page}")
