"""Layers under ``torch.func`` and in batched backward passes, beside their peers in the same mode."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, func, nn

from benchmarks import cases
from benchmarks.contest import Settings
from benchmarks.peers import peers
from benchmarks.report import Report, duration, times
from references.pages import table
from references.timing import race

CASES = ("glu@reference", "geomlp@tagging")

_BATCH = 64  # Events, or cotangents. Each has its share of the rows.


def _first(model: Callable[..., Any], *inputs: Tensor) -> Tensor:
    result = model(*inputs)
    return result[0] if isinstance(result, tuple) else result


def _events(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [x.unflatten(0, (_BATCH, -1)) for x in inputs]


@torch.no_grad()
def _jvp(model: nn.Module, inputs: Sequence[Tensor]) -> Any:
    return func.jvp(model, tuple(inputs), tuple(inputs))


@torch.no_grad()
def _vmap(model: nn.Module, inputs: Sequence[Tensor]) -> Any:
    return func.vmap(model)(*_events(inputs))


@torch.no_grad()
def _gradient_for_each_event(model: nn.Module, inputs: Sequence[Tensor]) -> Any:
    def loss(weights: dict[str, Tensor], event: list[Tensor]) -> Tensor:
        return _first(lambda *x: func.functional_call(model, weights, x), *event).square().sum()

    weights = dict(sorted(model.named_parameters()))
    return func.vmap(func.grad(loss), (None, 0))(weights, _events(inputs))


def _rows_of_a_hessian(model: nn.Module, inputs: Sequence[Tensor]) -> Any:
    directions, *others = _events(inputs)
    x = directions[0].clone().requires_grad_()
    energy = _first(model, x, *[other[0] for other in others]).square().sum()
    (slope,) = torch.autograd.grad(energy, x, create_graph=True)
    return torch.autograd.grad(slope, x, directions, is_grads_batched=True)


TRANSFORMS = {
    "`jvp`": _jvp,
    "`vmap`": _vmap,
    "`vmap(grad)` of the weights": _gradient_for_each_event,
    "Hessian, `is_grads_batched`": _rows_of_a_hessian,
}


def run(names: Sequence[str], rows: int, settings: Settings, report: Report) -> bool:
    records, lines = [], []
    for case in map(cases.named, names):
        ours = case.build().to(settings.device)
        others = [peer for peer in peers(case, ours.state_dict(), settings.device) if peer.order is None]
        models = {"equifuse": ours, **{peer.name: peer.build().to(settings.device) for peer in others}}
        inputs = [x for x in case.inputs(-(-rows // _BATCH) * _BATCH, device=settings.device) if x is not None]
        for label, transform in TRANSFORMS.items():
            entrants = {name: partial(transform, model, inputs) for name, model in models.items()}
            able = {name: call for name, call in entrants.items() if name == "equifuse" or _can_run(call)}
            seconds = {name: timing.seconds for name, timing in race(able, settings.seconds).items()}
            records.append({"case": case.name, "transform": label, "seconds": dict(seconds)})
            own, best = seconds.pop("equifuse"), min(seconds, key=seconds.__getitem__)
            cells = {"equifuse": duration(own), "Fastest peer": f"{duration(seconds[best])} ({best})"}
            lines.append({"Case": case.name, "Transform": label, **cells, "Speed-up": times(seconds[best] / own)})
    report.save(records)
    note = f"{rows:,} rows in float32, as {_BATCH} events or directions. Peers run eagerly, if they have the transform."
    report.publish(note, table(lines))
    return True


def _can_run(call: Callable[[], Any]) -> bool:
    try:
        call()
    except RuntimeError:  # A peer's own `autograd.Function` may lack a rule.
        return False
    return True
