"""The one timing loop, :func:`in_turns`, and races of callables that must all compute the same thing."""

from __future__ import annotations

import gc
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

T = TypeVar("T")
Entrants = Mapping[str, Callable[[], Any]]

# Root-mean-square error over the tensor's own size. It leaves room for rounding in sums over 10⁵ rows, and for the
# rare row that rounding puts on the other side of a kink. lgatr rounds one constant to float32.
TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 1e-1}

_SAMPLE = 0.02  # Seconds: long enough to hide the clock and the cold caches that the previous entrant left.
_SLOW, _FAR_BEHIND = 0.1, 1.5  # Seconds for a call, and a ratio. Such calls are too long for noise to explain the gap.


class MismatchError(AssertionError):
    """Two entrants compute different things, so their times cannot be compared."""


@dataclass(frozen=True)
class Timing:
    """Seconds per call, one sample per round."""

    samples: tuple[float, ...]

    @property
    def seconds(self) -> float:
        """The lower quartile: noise only ever adds time, but a minimum would reward one lucky sample."""
        return sorted(self.samples)[len(self.samples) // 4]

    @property
    def best(self) -> float:
        return min(self.samples)


def race(
    entrants: Entrants, seconds: float = 1.0, rounds: int = 5, tolerance: float | None = None
) -> dict[str, Timing]:
    """Compare the entrants' results, then time them with :func:`interleave`."""
    compare(entrants, tolerance)
    return interleave(entrants, seconds, rounds)


def compare(entrants: Entrants, tolerance: float | None = None) -> None:
    """Call each entrant once. Raise unless all return the same tensors as the first, in any nesting."""
    (first, run), *others = entrants.items()
    expected = [x.clone() for x in _tensors(run())]
    if not expected:
        raise MismatchError(f"{first} must return the tensors to compare, but returned none.")
    sizes = [_size(x) for x in expected]
    for name, run in others:
        results = _tensors(run())
        wanted, got = ([(tuple(x.shape), x.dtype) for x in tensors] for tensors in (expected, results))
        if wanted != got:
            raise MismatchError(f"{first} returns {wanted}, but {name} returns {got}.")
        for i, (x, y) in enumerate(zip(expected, results, strict=True)):
            # A gradient that is zero in exact arithmetic holds only rounding noise from its larger neighbours.
            size, error = max(sizes[i], 1e-3 * max(sizes)), _size(x - y)
            if not error <= size * (TOLERANCES.get(x.dtype, 0.0) if tolerance is None else tolerance) < math.inf:
                raise MismatchError(f"Result {i} of {name} is off {first}'s by {error:.2g}, at a size of {size:.2g}.")


def interleave(entrants: Entrants, seconds: float = 1.0, rounds: int = 5) -> dict[str, Timing]:
    """Warm the entrants up, then time them in turns, with quick ones called many times in each turn.

    The first is ours. Another that is slow and far behind the best of the rest keeps the time of its warm-up.
    """
    # TorchScript and CUDA graphs only settle on their third call.
    warm = {name: best_time(repeated(run, 1), 3) for name, run in entrants.items()}
    first, *rivals = entrants
    limit = max(_SLOW, _FAR_BEHIND * min((warm[name] for name in rivals), default=0))
    racing = [first, *(name for name in rivals if warm[name] <= limit)]
    calls = {name: math.ceil(_SAMPLE / warm[name]) for name in racing}
    turns = {name: repeated(entrants[name], calls[name]) for name in racing}

    timings = {name: Timing((warm[name],)) for name in entrants}
    for name, timing in in_turns(turns, rounds, seconds, back_and_forth=True).items():
        timings[name] = Timing(tuple(sample / calls[name] for sample in timing.samples))
    return timings


def in_turns(entrants: Entrants, rounds: int, seconds: float = 0.0, back_and_forth: bool = False) -> dict[str, Timing]:
    """Time one call of each entrant in turn, for at least this many rounds and this long.

    A slow spell of the machine then hits all alike. ``back_and_forth`` reverses the order after each round, so that no
    entrant always inherits the same rival's heap and caches.
    """
    samples: dict[str, list[float]] = {name: [] for name in entrants}
    order, end = list(entrants), time.perf_counter() + seconds
    while len(samples[order[0]]) < rounds or time.perf_counter() < end:
        for name in order:
            samples[name].append(timed(entrants[name])[1])
        if back_and_forth:
            order.reverse()
    return {name: Timing(tuple(times)) for name, times in samples.items()}


def best_time(run: Callable[[], Any], calls: int) -> float:
    """The seconds of the quickest of so many calls."""
    return in_turns({"run": run}, calls)["run"].best


def timed(run: Callable[[], T]) -> tuple[T, float]:
    """The result of one call, and its seconds."""
    start = _now()
    result = run()
    return result, _now() - start


def repeated(run: Callable[[], Any], calls: int) -> Callable[[], None]:
    """A function that makes so many calls while Python's garbage collector is off, as ``timeit`` does."""

    def run_all() -> None:
        collecting = gc.isenabled()
        gc.disable()
        try:
            for _ in range(calls):
                run()
        finally:
            if collecting:
                gc.enable()

    return run_all


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _tensors(result: Any) -> list[Tensor]:
    return [x.detach() for x in tree_leaves(result) if isinstance(x, Tensor)]


def _size(x: Tensor) -> float:
    return float(x.double().square().mean().sqrt()) if x.numel() else 0.0
