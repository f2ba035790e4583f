"""One cell of a table: our module against every peer, on the same weights and inputs."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import equifuse
from benchmarks import modes, ways
from benchmarks.cases import Case
from benchmarks.floor import Floor, floor
from benchmarks.peers import peers
from benchmarks.report import duration, times
from references.precision import default_dtype
from references.timing import Timing, compare, interleave

OURS = "equifuse"


@dataclass(frozen=True)
class Cell:
    case: Case
    rows: int
    mode: str
    dtype: torch.dtype = torch.float32
    way: str = "module"

    def __str__(self) -> str:
        return f"{self.case.name}, {self.rows:,} rows, {self.mode}, {self.precision}, {self.way}"

    @property
    def details(self) -> str:
        """What sets it apart from a module in float32."""
        return "".join(f", {x}" for x in (self.precision, self.way) if x not in ("float32", "module"))

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Settings:
    device: torch.device
    backend: str | None = None
    eager_only: bool = False
    warm_only: bool = False
    seconds: float = 2.0

    @property
    def caveat(self) -> str:
        """A sentence to append to the description of a run, if the run left something out."""
        return " Compiled peers were left out of this run." if self.eager_only else ""

    @contextmanager
    def applied(self, dtype: torch.dtype = torch.float32) -> Iterator[None]:
        """e3nn's tables are only as exact as the default dtype under which a layer is built."""
        torch.manual_seed(0)
        with default_dtype(dtype), equifuse.backend(self.backend) if self.backend else nullcontext():
            yield


@dataclass
class Result:
    cell: Cell
    timings: dict[str, Timing] = field(default_factory=dict)
    floor: Floor | None = None
    absent: dict[str, str] = field(default_factory=dict)  # Peers that cannot run the cell, and why.
    error: str | None = None  # Ours failed, or results differ.

    @property
    def ours(self) -> float:
        return self.timings[OURS].seconds

    def fastest(self) -> tuple[str, float] | None:
        """The fastest peer and its time."""
        rivals = [(name, timing.seconds) for name, timing in self.timings.items() if name != OURS]
        return min(rivals, key=lambda rival: rival[1], default=None)

    @property
    def ratio(self) -> float | None:
        fastest = self.fastest()
        return fastest[1] / self.ours if fastest else None

    def row(self) -> dict[str, str]:
        assert self.floor is not None
        fastest = self.fastest()
        bound = "arithmetic" if self.floor.arithmetic > self.floor.copy else "copy"
        caveat = " (a peer could not run)" if self.absent else ""
        return {
            "Case": f"`{self.cell.case.name}`{self.cell.details}",
            "Rows": f"{self.cell.rows:,}",
            "Mode": self.cell.mode,
            OURS: duration(self.ours),
            "Fastest peer": f"{duration(fastest[1])} ({fastest[0]})" if fastest else "none installed",
            "Speed-up": f"**{times(self.ratio)}**{caveat}" if self.ratio else "",
            "Floor": f"{duration(self.floor.seconds)} ({bound})",
            "Over the floor": times(self.ours / self.floor.seconds),
        }


def measure(cell: Cell, settings: Settings) -> Result:
    """Race one cell, and print a line about it. A failure is recorded, so that a long run goes on."""
    result, threads = Result(cell), torch.get_num_threads()
    start = time.perf_counter()
    try:
        torch.set_num_threads(1 if cell.way == "exported" else threads)
        with settings.applied(cell.dtype):
            _race(result, settings)
    except Exception as error:
        result.error = _summary(error)
    torch.set_num_threads(threads)
    outcome = f"FAILED: {result.error}" if result.error else "results agree"
    if result.timings and not result.error:
        outcome = ", ".join(f"{key}: {value.replace('*', '')}" for key, value in list(result.row().items())[3:])
    print(f"{cell}: {outcome} [{time.perf_counter() - start:.0f} s]", flush=True)
    for name, reason in result.absent.items():
        print(f"    {name} cannot run: {reason}", flush=True)
    return result


def problems(results: Sequence[Result]) -> tuple[list[str], list[str]]:
    """The cells that failed, and the peers that could not run."""
    failed = [f"{result.cell}: {result.error}" for result in results if result.error]
    absent = [f"{result.cell}; {name}: {why}" for result in results for name, why in result.absent.items()]
    return failed, absent


def _race(result: Result, settings: Settings) -> None:
    cell, device = result.cell, settings.device
    with_compiler = not settings.eager_only and cell.mode != "forces"  # torch.compile has no double backward.
    if with_compiler or cell.way == "compiled":
        torch.compiler.reset()  # Earlier cells would use up the recompile limit, and add guards to check.
    plain = cell.case.build()
    rivals = peers(cell.case, plain.state_dict(), device)
    ours = ways.enter(cell.way, cell.case, plain, rivals).to(device)
    inputs = cell.case.inputs(cell.rows, device=device)
    cotangents = modes.random_cotangents(plain.to(device), inputs)
    order = next(peer.order for peer in rivals if peer.order is not None) if cell.way == "ir_mul" else None
    steps = {OURS: modes.step(cell.mode, ours, _moved(inputs, order), _moved(cotangents, order))}
    expected = _checked(cell, ours, steps[OURS], order)

    for peer in rivals:
        module = peer.build().to(device)
        entrants = {peer.name: module}
        if with_compiler and peer.compiles:
            entrants[f"{peer.name}, compiled"] = ways.compiled(module)
        eager = None  # The eager peer's results, once they have agreed with ours.
        for name, entrant in entrants.items():
            step = modes.step(cell.mode, entrant, _moved(inputs, peer.order), _moved(cotangents, peer.order))
            try:
                got = _checked(cell, entrant, step, peer.order)
                if eager is not None:  # A difference from those is the compiler's fault.
                    compare({peer.name: partial(list, eager), name: partial(list, got)})
            except Exception as error:
                result.absent[name] = _summary(error)
                continue
            compare({OURS: partial(list, expected), name: partial(list, got)})
            steps[name], eager = step, got

    if not settings.warm_only:
        result.timings = interleave(steps, settings.seconds)
        result.floor = floor(plain, inputs, cell.mode)


def _moved(tensors: Sequence[Any], order: Tensor | None) -> list[Any]:
    return [x if order is None else x[:, order] for x in tensors]


def _checked(cell: Cell, module: nn.Module, step: modes.Step, order: Tensor | None) -> list[Tensor]:
    """The results to compare. Libraries draw their masks differently, so dropout is off for that, and on for timing."""
    if cell.case.is_random:
        step()
        module.eval()
    results = [y.detach() for y in step()]
    module.train()
    if order is not None:  # Such an entrant has one input and one output.
        per_row = 1 if cell.mode == "forward" else 2
        results[:per_row] = _moved(results[:per_row], order.argsort())
    return results


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')[:200]}"
