"""Whole Lorentz transformers: jets end to end, one small jet from Python and from C, and the conditional network."""

from __future__ import annotations

import argparse
import ctypes
import shlex
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import lgatr
import torch
from torch import Tensor, nn

import equifuse
from benchmarks import floor, modes, report, ways
from references import pages
from references.timing import compare, interleave

BLOCKS = 12
HEADS, MLP = {"num_heads": 8, "attn_ratio": 2}, {"mlp_ratio": 2}
DESCRIPTION = (
    f"In float32. The networks have {BLOCKS} blocks and 8 heads. L-GATr has 16 multivector and 32 scalar channels, "
    "with MLP and attention ratio 2; the slim one has 32 vector and 96 scalar channels. Ours are lgatr's after "
    "`accelerate`. The floor is the programs' and the attentions' multiply-adds at one core's measured peak. For "
    "batches against lgatr compiled, see [the batches](#batches-of-jets)."
)

Row = tuple[str, dict[str, float]]  # The case, and the seconds of ours and then of each peer.


def _models(kind: str) -> tuple[nn.Module, nn.Module]:
    """Ours and the stock one."""
    torch.manual_seed(0)
    if kind == "L-GATr":
        stock = lgatr.LGATr(BLOCKS, 1, 1, 16, 8, 1, 32, HEADS, MLP)
    elif kind == "slim":
        stock = lgatr.LGATrSlim(BLOCKS, 1, 1, 32, 8, 1, 96, num_heads=8)
    else:
        stock = lgatr.ConditionalLGATr(BLOCKS, 1, 1, 1, 16, 8, 8, 1, 32, HEADS, HEADS, MLP)
    return ways.accelerated(stock), stock


def _particles(kind: str, *rows: int) -> list[Tensor]:
    return [torch.randn(*rows, 1, 4 if kind == "slim" else 16), torch.randn(*rows, 8)]


def _seconds(entrants: dict[str, Callable[[], Any]]) -> dict[str, float]:
    compare(entrants)
    return {name: timing.seconds for name, timing in interleave(entrants, seconds=5).items()}


def _training(model: nn.Module, run: Callable[[], Tensor]) -> Callable[[], Any]:
    weights = [x for x in modes.parameters(model) if x.requires_grad]

    def step() -> Any:
        y = run()
        return y, torch.autograd.grad(y.square().sum(), weights, materialize_grads=True)

    return step


def concatenated(kind: str) -> Iterator[Row]:
    ours, _ = _models(kind)
    sizes = torch.randint(10, 81, (32,))
    real = torch.arange(int(sizes.max())) < sizes[:, None]
    padded, batch = _particles(kind, *real.shape), torch.repeat_interleave(sizes)
    joined, mask = [x[real][None] for x in padded], batch[:, None] == batch
    for name, options in {"a `batch` vector": {"batch": batch}, "a block-diagonal mask": {"attn_mask": mask}}.items():
        entrants = {
            "ours": _training(ours, lambda options=options: ours(*joined, **options)[1][0]),
            "ours, padded": _training(ours, lambda: ours(*padded, attn_mask=real[:, None, None])[1][real]),
        }
        yield f"{kind}, 32 jets of 10 to 80 particles under {name}, training", _seconds(entrants)


def one_jet(kind: str) -> Iterator[Row]:
    models = dict(zip(("ours", "eager lgatr"), _models(kind), strict=True))
    torch.set_num_threads(1)
    for particles in (8, 32):
        inputs = _particles(kind, 1, particles)
        entrants = {name: modes.step("forward", model.eval(), inputs, ()) for name, model in models.items()}
        yield f"{kind}, one jet of {particles} from Python, one thread", _seconds(entrants)


def from_c(kind: str) -> Iterator[Row]:
    import onnxruntime

    particles = 32
    ours, stock = _models(kind)
    inputs = _particles(kind, 1, particles)
    torch.set_num_threads(1)
    results, offsets = [torch.empty_like(inputs[0]), torch.empty(1, particles, 1)], torch.tensor([0, particles])
    words = map(ctypes.c_int64, [particles, 1, *(x.data_ptr() for x in (*inputs, offsets, *results))])
    run = partial(ways.c_function(ours.eval()), *words)

    graph = pages.BUILD / f"tagger-{BLOCKS}.onnx"
    if not graph.exists():  # Exporting takes most of this command's time. The weights are seeded, and are compared.
        graph.parent.mkdir(parents=True, exist_ok=True)
        stock.eval()(*inputs)  # Fills lgatr's caches with real tensors.
        torch.onnx.export(stock, tuple(inputs), graph, input_names=["x", "s"], verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, feed = onnxruntime.InferenceSession(graph, options), {"x": inputs[0].numpy(), "s": inputs[1].numpy()}
    entrants = {
        "ours": lambda: (run(), results),
        "onnxruntime on stock lgatr": lambda: list(map(torch.from_numpy, session.run(None, feed))),
    }
    seconds = _seconds(entrants)

    work = equifuse.explain(ours, *inputs).total_multiply_adds
    case, least = f"{kind}, one jet of {particles} from C", work / floor.peak("cpu", torch.float32, 1)
    yield case, seconds
    yield case, {"ours": seconds["ours"], "the floor": least}


def conditional(kind: str) -> Iterator[Row]:
    (x, s), (y, t) = _particles(kind, 32, 30), _particles(kind, 32, 30)
    models = zip(("ours", "eager lgatr"), _models(kind), strict=True)
    entrants = {name: _training(model, lambda model=model: model(x, y, s, t)[1]) for name, model in models}
    yield "Conditional L-GATr, 32 jets of 30 on conditions of 30, training", _seconds(entrants)


CASES = {
    "concatenated": partial(concatenated, "L-GATr"),
    "concatenated-slim": partial(concatenated, "slim"),
    "one-jet": partial(one_jet, "L-GATr"),
    "one-jet-slim": partial(one_jet, "slim"),
    "c": partial(from_c, "L-GATr"),
    "conditional": partial(conditional, "conditional"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.transformers", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; only a run of all writes the page")
    parser.add_argument("--threads", type=int, default=2)
    options, rows = parser.parse_args(), []
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"Unknown case {unknown[0]!r}. The choices are {', '.join(CASES)}.")
    for name in options.cases or CASES:
        torch.set_num_threads(options.threads)
        for case, seconds in CASES[name]():
            (_, ours), (peer, theirs) = seconds.items()
            row = {"Case": case, "Ours": report.duration(ours), "Against": f"{report.duration(theirs)} ({peer})"}
            rows.append(row | {"Speed-up": f"**{report.times(theirs / ours)}**"})
            print(*rows[-1].values(), sep=" | ", flush=True)
    if not options.cases:
        torch.set_num_threads(options.threads)
        command = shlex.join([*parser.prog.split(), *sys.argv[1:]])
        origin = f"Measured by `{command}` on {pages.machine(torch.device('cpu'))}."
        pages.renew_section(pages.DOCS / "jets.md", ["Lorentz transformers"], origin, DESCRIPTION, pages.table(rows))


if __name__ == "__main__":
    main()
