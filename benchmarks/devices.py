"""Counts what a training step asks of a GPU on the ``torch`` back end: memory, operators and waits. It needs no GPU.

The back end's operators are PyTorch's own, so they are the same on every device.
"""

from __future__ import annotations

import argparse
import copy
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import equifuse
from benchmarks import report
from benchmarks.peers import e3nn_jit
from equifuse import o3
from equifuse.pipeline import load
from references import on_e3nn, pages
from references.hosts import lgatr

Rows = Iterator[dict[str, str]]

_CONTRACTED = "128x0e+128x1o+128x2e+128x3o", "128x0e+128x1o"
_WAITS = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_consecutive", "bincount")
_FREE = ("empty", "new_empty", "empty_like", "empty_strided", "new_empty_strided", "lift_fresh", "_unsafe_view")


class Counts(TorchDispatchMode):
    """The operators that launch a kernel, the waits for a result, and the most bytes that new tensors hold at once."""

    def __init__(self) -> None:
        super().__init__()
        self.operators: Counter[str] = Counter()
        self.waits = self.bytes = self.peak = 0
        self._storages: set[int] = set()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        name = function.overloadpacket.__name__
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        made = [y for y in tree_leaves(result) if isinstance(y, Tensor)]
        selects_by_mask = name == "index" and any(x.dtype is torch.bool for x in given[1:])
        if name in _WAITS or selects_by_mask:
            self.waits += 1
        if not function.is_view and name not in _FREE and any(y.numel() for y in made):
            self.operators[name] += 1
        old = {id(x.untyped_storage()) for x in given} | self._storages
        for storage in (y.untyped_storage() for y in made):
            if id(storage) not in old:
                self._storages.add(id(storage))
                self.bytes += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.bytes)
        return result

    def _free(self, storage: int, size: int) -> None:
        self._storages.remove(storage)
        self.bytes -= size


@contextmanager
def counting() -> Iterator[Counts]:
    """Count on the ``torch`` back end. equifuse is not told that it is watched, so it runs as in any eager call."""
    counts, to_list = Counts(), Tensor.tolist

    def counted_list(x: Tensor) -> Any:
        counts.waits += 1
        return to_list(x)

    unaware = patch.object(equifuse.modes, "_has_dispatch_mode", lambda: False)
    with unaware, patch.object(Tensor, "tolist", counted_list), equifuse.backend("torch"), counts:
        yield counts


def count(step: Callable[[], Any]) -> Counts:
    """Of the second call, since the first uploads constants."""
    with equifuse.backend("torch"):
        step()
    with counting() as counts:
        step()
    return counts


def training(model: nn.Module, inputs: Sequence[Any], forces: Sequence[Tensor] = ()) -> Any:
    """The gradients of a loss on the outputs, or on their slopes along ``forces``."""
    loss = sum(y.square().sum() for y in tree_leaves(model(*inputs)) if y is not None)
    if forces:
        loss = sum(slope.square().sum() for slope in torch.autograd.grad(loss, forces, create_graph=True))
    leaves = [x for x in (*model.parameters(), *inputs) if isinstance(x, Tensor) and x.requires_grad]
    return torch.autograd.grad(loss, leaves, allow_unused=True)


def convolution(library: Any, edges: int, on_forces: bool, device: str = "cpu") -> Callable[[], Any]:
    """That of MACE medium's second layer, with 50 edges for each node."""
    with e3nn_jit("eager"):
        layer = library.Convolution("128x0e+128x1o", "0e+1o+2e+3o", "0e+1o+2e+3o", [8, 64, 64, 64]).to(device)
    with torch.device(device):
        nodes = max(edges // 50, 1)
        floats = [torch.randn(shape, requires_grad=True) for shape in ((nodes, 512), (edges, 16), (edges, 8))]
        index = torch.randint(nodes, (2, edges))
    return partial(training, layer, [*floats, index], floats[1:] if on_forces else ())


def contractions() -> list[Callable[[], Any]]:
    """Ours and MACE's own, in the first layer of MACE medium."""
    from mace.modules.symmetric_contraction import SymmetricContraction  # isort: skip  (first, so that e3nn loads)
    from e3nn.o3 import Irreps

    peer = SymmetricContraction(*map(Irreps, _CONTRACTED), correlation=3, num_elements=4)
    inputs = [torch.randn(8, 128, 16, requires_grad=True), torch.eye(4).repeat(2, 1)]
    return [contraction(), torch.jit.optimized_execution(False)(partial(training, peer, inputs))]


def contraction() -> Callable[[], Any]:
    layer = o3.SymmetricContraction(*_CONTRACTED, 3, species=4)
    return partial(training, layer, [torch.randn(8, 2048, requires_grad=True), torch.randint(4, (8,))])


def linear(species: int | None, rows: int = 50_000, irreps: str = "128x0e+128x1o+128x2e") -> Callable[[], Any]:
    layer = o3.Linear(irreps, irreps) if species is None else o3.SpeciesLinear(irreps, irreps, species)
    with torch.device("meta"):
        x = torch.randn(rows, layer.irreps_in.dim, requires_grad=True)
        inputs = [x] if species is None else [x, torch.randint(species, (rows,))]
    return partial(training, layer.to("meta"), inputs)


def deeph() -> Callable[[], Any]:
    pipeline, edges = load(pages.ROOT / "examples" / "recipes" / "deeph_e3.yaml"), torch.ones(3, 3).nonzero().T
    positions, batch = torch.randn(3, 3), torch.zeros(3, dtype=torch.long)
    graph = {"species": torch.tensor([0, 1, 1]), "edges": edges, "reverse": o3.reverse_edges(edges), "batch": batch}
    graph["vectors"] = positions[edges[1]] - positions[edges[0]]
    return lambda: sum(y.square().sum() for y in pipeline(**graph).values()).backward()


def _memory() -> Rows:
    def row(case: str, ours: Callable[[], Any], beside: str, theirs: Callable[[], Any]) -> dict[str, str]:
        peaks = [f"{count(step).peak / 1e9:.2f} GB" for step in (ours, theirs)]
        return {"Training step": case, "Peak memory": peaks[0], "Beside": beside, "Its peak": peaks[1]}

    ours, theirs = (convolution(library, 250_000, True, "meta") for library in (o3, on_e3nn))
    yield row("A convolution on forces, 250,000 edges", ours, "e3nn", theirs)
    for species in (4, 89):
        yield row(f"`SpeciesLinear`, 50,000 rows of {species} species", linear(species), "`Linear`", linear(None))


def _compared(case: str, peer: str, steps: Sequence[Callable[[], Any]]) -> dict[str, str]:
    ours, theirs = (count(step).operators.total() for step in steps)
    row = {"Training step": case, "Operators": str(ours), "Beside": peer, "Its operators": str(theirs)}
    return row | {"Ratio": report.times(ours / theirs)}


def transformers() -> list[Callable[[], Any]]:
    size = lgatr.SIZES["tagging"]._replace(events=2, particles=5)
    stock, particles = lgatr.full(size), lgatr.particles(size, 16)
    equifuse.accelerate(fused := copy.deepcopy(stock))
    return [partial(training, model, particles) for model in (fused, stock)]


def _operators() -> Rows:
    yield _compared("L-GATr, 2 blocks", "lgatr", transformers())
    for case, on_forces in (("A convolution", False), ("A convolution on forces", True)):
        yield _compared(case, "e3nn", [convolution(library, 100, on_forces) for library in (o3, on_e3nn)])


def _contraction() -> Rows:
    yield _compared("A symmetric contraction", "MACE", contractions())


def _waits() -> Rows:
    yield {"Training step": "DeepH-E3's recipe", "Index tensors": "4", "Waits": str(count(deeph()).waits)}


TABLES = {
    "memory": (_memory, "Memory", "The most that the step's own tensors hold at once, on the meta device."),
    "operators": (_operators, "Operators", "Those that launch a kernel, for one chunk of rows. Views do not count."),
    "contraction": (_contraction, "Operators of a contraction", "Counted likewise, in MACE's environment."),
    "waits": (_waits, "Waits", "The times that Python reads a result, for which a GPU must finish its queue."),
}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.devices", description=__doc__)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--page", type=Path, default=pages.DOCS / "devices.md")
    options = parser.parse_args(argv)
    for name in options.tables:
        measure, heading, meaning = TABLES[name]
        origin = f"Counted in float32 by `{parser.prog} {name}`, with torch {torch.__version__} and no GPU."
        body = "\n\n".join([meaning, pages.table(list(measure())), origin])
        pages.renew_section(options.page, ["What the `torch` back end asks of a device", heading], body)
        print(body, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
