"""Seeded random graph networks, fused and with every child run apart. Fusing should never lose, at any depth."""

from __future__ import annotations

import argparse
import copy
import random
import shlex
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import equifuse
from benchmarks import report
from equifuse import ScalarLayout, Scalars, o3, trace
from references import pages
from references.timing import race

SPECIES = 4
HARMONICS = "0e+1o+2e"
Apply = Callable[..., Any]  # Applies a child to its inputs.


@dataclass(frozen=True)
class State:
    """What each layer reads. It updates one of the first three."""

    x: o3.Features  # On nodes.
    f: o3.Features  # On edges, in the same irreps.
    e: Scalars  # On edges.
    harmonics: o3.Features
    species: Any
    edges: Any
    batch: Any


@dataclass(frozen=True)
class Sizes:
    irreps: o3.Irreps
    scalars: int  # The width of ``e``.
    hidden: int


class Layer(nn.ModuleList):
    """Some children, and an equation that takes the state and then one function for each child."""

    def __init__(self, equation: Callable[..., State], *children: nn.Module) -> None:
        super().__init__(children)
        self.equation = equation

    def update(self, state: State) -> State:
        return self.equation(state, *(partial(trace, child) for child in self))


def _mlp(*widths: int) -> nn.Module:
    first, hidden, last = widths
    return nn.Sequential(nn.Linear(first, hidden), nn.SiLU(), nn.Linear(hidden, last))


def convolution(sizes: Sizes) -> Layer:
    def equation(s: State, convolve: Apply, linear: Apply) -> State:
        return replace(s, x=s.x + 0.1 * linear(convolve(s.x, s.harmonics, s.e, s.edges)))

    child = o3.Convolution(sizes.irreps, HARMONICS, [ir for _, ir in sizes.irreps], [sizes.scalars, sizes.hidden])
    return Layer(equation, child, o3.Linear(child.irreps_out, sizes.irreps))


def attention(sizes: Sizes) -> Layer:
    def equation(s: State, query: Apply, radial: Apply) -> State:
        message = s.edges.source.gather(s.x) * radial(s.e)
        logits = message.dot(s.edges.target.gather(query(s.x))).sum() / sizes.irreps.dim
        return replace(s, x=s.x + s.edges.target.sum(message * s.edges.target.softmax(logits)))

    radial = _mlp(sizes.scalars, sizes.hidden, sizes.irreps.num_irreps)
    return Layer(equation, o3.Linear(sizes.irreps, sizes.irreps), radial)


def scalar_update(sizes: Sizes) -> Layer:
    def equation(s: State, update: Apply, gains: Apply) -> State:
        ends = [end.gather(s.x.scalars()) for end in (s.edges.source, s.edges.target)]
        e = s.e + update(Scalars.concat([s.e, *ends])).apply("tanh")
        return replace(s, e=e, x=s.x * gains(s.edges.target.mean(e)).apply("sigmoid") * 2)

    update = _mlp(sizes.scalars + 2 * sizes.irreps.count("0e"), sizes.hidden, sizes.scalars)
    return Layer(equation, update, nn.Linear(sizes.scalars, sizes.irreps.num_irreps))


def edge_update(sizes: Sizes) -> Layer:
    def equation(s: State, linear: Apply, glu: Apply) -> State:
        f = s.f + 0.5 * glu(linear(s.f + s.edges.source.gather(s.x)))
        return replace(s, f=f, x=s.x + s.edges.target.mean(f))

    return Layer(equation, o3.Linear(sizes.irreps, sizes.irreps), o3.EquivariantGLU(sizes.irreps))


def pair_product(sizes: Sizes) -> Layer:
    def equation(s: State, embed: Apply, product: Apply) -> State:
        pair = s.edges.source.gather(s.species).pair(s.edges.target.gather(s.species))
        return replace(s, e=s.e + product(embed(pair), s.e).scalars().apply("tanh"))

    scalars = f"{sizes.scalars}x0e"
    return Layer(equation, Embedding(SPECIES**2, 8), o3.FullyConnectedTensorProduct("8x0e", scalars, scalars))


def by_pairs(sizes: Sizes) -> Layer:
    def equation(s: State, linear: Apply, norm: Apply) -> State:
        pair = s.edges.source.gather(s.species).pair(s.edges.target.gather(s.species))
        return replace(s, f=norm(s.f + linear(s.f, pair)))

    return Layer(equation, o3.SpeciesLinear(sizes.irreps, sizes.irreps, SPECIES**2), o3.RMSNorm(sizes.irreps))


def graph_norm(sizes: Sizes) -> Layer:
    def equation(s: State, linear: Apply, norm: Apply) -> State:
        return replace(s, f=norm(linear(s.f), s.edges.source.gather(s.batch)))

    return Layer(equation, o3.Linear(sizes.irreps, sizes.irreps), o3.GraphNorm(sizes.irreps))


def node_update(sizes: Sizes) -> Layer:
    def equation(s: State, linear: Apply, feed: Apply, norm: Apply) -> State:
        return replace(s, x=norm(s.x + feed(linear(s.x, s.species))))

    irreps = sizes.irreps
    return Layer(equation, o3.SpeciesLinear(irreps, irreps, SPECIES), o3.GLUFeedForward(irreps), o3.RMSNorm(irreps))


def feed_forward(sizes: Sizes) -> Layer:
    def equation(s: State, mlp: Apply) -> State:
        return replace(s, e=s.e + mlp(s.e))

    return Layer(equation, _mlp(sizes.scalars, 4 * sizes.hidden, sizes.scalars))


LAYERS = [
    *(convolution, attention, scalar_update, edge_update, pair_product),
    *(by_pairs, graph_norm, node_update, feed_forward),
]


class Embedding(equifuse.Block):
    def __init__(self, count: int, width: int) -> None:
        super().__init__(species=equifuse.Species(count))
        self.table = nn.Parameter(torch.randn(count, width))

    def trace(self, species: Any) -> Scalars:
        return Scalars.of(species.choose(equifuse.parameter(self, "table")))


class Network(equifuse.Block):
    """``depth`` random layers, and then the same kinds of layers again, ``repeats`` times in all."""

    def __init__(self, seed: int, depth: int = 4, repeats: int = 1) -> None:
        rng = random.Random(seed)
        irreps = o3.Irreps(rng.choice(["8x0e+4x1o+2x2e", "16x0e+16x1o+16x2e", "64x0e+32x1o+8x2e", "64x0e+64x1o"]))
        sizes = Sizes(irreps, rng.choice([8, 32, 128]), rng.choice([16, 64, 128]))
        super().__init__(
            x=o3.Layout(irreps),
            f=o3.Layout(irreps, rows="edges"),
            e=ScalarLayout(sizes.scalars, rows="edges"),
            vectors=o3.Layout("1o", rows="edges"),
            species=equifuse.Species(SPECIES),
            edges=equifuse.EdgeIndex(),
            batch=equifuse.Batch(),
        )
        self.sizes, self.kinds = sizes, rng.choices(LAYERS, k=depth)
        self.harmonics = o3.SphericalHarmonics(HARMONICS, normalize=True)
        self.layers = nn.ModuleList(kind(sizes) for kind in self.kinds * repeats)

    def trace(self, x: Any, f: Any, e: Any, vectors: Any, species: Any, edges: Any, batch: Any) -> Any:
        state = State(x, f, e, trace(self.harmonics, vectors), species, edges, batch)
        for layer in self.layers:
            state = layer.update(state)
        return state.x, batch.sum(edges.target.sum(state.f)), edges.target.sum(state.e)

    def inputs(self, nodes: int, edges: int) -> list[Tensor]:
        dim, batch = self.sizes.irreps.dim, 4 * torch.arange(nodes) // nodes
        features = [torch.randn(nodes, dim), torch.randn(edges, dim), torch.randn(edges, self.sizes.scalars)]
        indices = [torch.randint(SPECIES, (nodes,)), torch.randint(nodes, (2, edges)), batch]
        return [*features, torch.randn(edges, 3), *indices]

    def apart(self) -> Network:
        """A copy whose children are hooked, so that each is called on its own. So is each layer of an MLP."""
        twin = copy.deepcopy(self)
        for child in (twin.harmonics, *(child for layer in twin.layers for child in layer)):
            child.register_forward_hook(lambda *_: None)
        return twin


def step(network: Network, inputs: list[Tensor], mode: str) -> Any:
    with torch.set_grad_enabled(mode == "training"):
        results = network(*inputs)
    if mode == "forward":
        return results
    loss = sum(y.square().mean() for y in results)
    return results, torch.autograd.grad(loss, list(network.parameters()), materialize_grads=True)


def rows(options: argparse.Namespace) -> Iterator[dict[str, object]]:
    for seed in options.seeds:
        torch.manual_seed(seed)
        network = Network(seed)
        inputs = network.inputs(options.nodes, 32 * options.nodes)
        row: dict[str, object] = {"Seed": seed, "Irreps": network.sizes.irreps}
        row["Layers"] = ", ".join(kind.__name__.replace("_", " ") for kind in network.kinds)
        for mode in ("forward", "training"):
            entrants = {"fused": network, "apart": network.apart()}
            timings = race({name: partial(step, x, inputs, mode) for name, x in entrants.items()}, options.seconds, 3)
            fused, apart = (timing.seconds for timing in timings.values())
            row[mode.title()] = f"{report.duration(fused)}, **{fused / apart:.2f}×**"
        deep = race({"deep": partial(step, Network(seed, repeats=options.repeats), inputs, "training")}, 0, 3)
        row[f"{options.repeats} times as deep"] = report.times(deep["deep"].seconds / fused)
        yield row


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.networks", description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(12)))
    parser.add_argument("--nodes", type=int, default=128, help="each has 32 edges")
    parser.add_argument("--repeats", type=int, default=4, help="how many times deeper the last column's networks are")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.3, help="the least time for each race")
    parser.add_argument("--page", type=Path, default=pages.DOCS / "devices.md")
    options = parser.parse_args(argv)
    torch.set_num_threads(options.threads)
    table = pages.table(list(rows(options)))
    command = shlex.join([*parser.prog.split(), *argv])
    origin = f"Measured in float32 by `{command}` on {pages.machine(torch.device('cpu'))}."
    what = (
        f"Each network has four random layers, and runs on {options.nodes} nodes with {32 * options.nodes:,} edges. "
        "The bold figure is its time fused, over its time with every child called on its own. "
        "The last column is how many times longer a training step takes with the layers repeated."
    )
    pages.renew_section(options.page, ["Random networks"], origin, what, table)
    print(table)


if __name__ == "__main__":
    main(sys.argv[1:])
