"""Where the time of a model's call goes."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn

from equifuse.hosts.adapter import tree
from equifuse.hosts.classes import title
from equifuse.hosts.report import Entry, Share
from equifuse.hosts.trial import Trial, tensors_in
from equifuse.program.builtin import Builtin
from equifuse.runtime.steps import STEPS


class _Owner(NamedTuple):
    """What a stretch of time counts for."""

    kind: str
    fused: bool
    library: str


_OPERATORS = _Owner("operators", False, "PyTorch's")
_ATTENTION = _Owner("attention", False, "the")
_CALLS = 3  # The first traces again, because of the hooks. Of the others, the quicker counts.


class _Clock:
    """Books time to the module that is running, and that of a backward step to the module that made the step.

    A force field differentiates itself, so most of its call is such steps. A fused module owns only its programs': any
    other step before its results is PyTorch's, and may be the user's, so it goes to the module around.
    """

    def __init__(self, root: _Owner) -> None:
        self.seconds: dict[_Owner, float] = defaultdict(float)
        self.owners = [root]
        self.claimed: set[Any] = set()
        self.last = time.perf_counter()

    def book(self, made: Any = None) -> None:
        """Count the time up to now for the running module. It also gets the new backward steps behind ``made``."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        running = self.owners[-1]
        self.seconds[running] += time.perf_counter() - self.last
        around = next((owner for owner in reversed(self.owners) if not owner.fused), _OPERATORS)
        pending = [x.grad_fn for x in tensors_in("", made).values()]
        while pending:
            node = pending.pop()
            if node is not None and node not in self.claimed and node.next_functions:
                self.claimed.add(node)
                owner = running if hasattr(node, "binding") else around
                node.register_prehook(lambda _, owner=owner: self.enter(owner))
                node.register_hook(lambda *_: self.leave())
                pending += [following for following, _ in node.next_functions]
        self.last = time.perf_counter()

    def enter(self, owner: _Owner, made: Any = None) -> None:
        self.book(made)
        self.owners.append(owner)

    def leave(self, made: Any = None) -> None:
        self.book(made)
        self.owners.pop()


def seconds(trial: Trial) -> float:
    """The time of one call as it is, with no hooks."""
    args, kwargs = trial.inputs()
    with trial.harmless():
        clock = _Clock(_OPERATORS)
        trial.model(*args, **kwargs)
        clock.book()
    return sum(clock.seconds.values())


def profile(trial: Trial, entries: Sequence[Entry], whole: Any) -> tuple[Share, ...]:
    """The time of one call by class. Only modules outside the fused ones are hooked, since a hook ends fusion.

    What no child takes is booked to ``whole``: the model, or its calculator.
    """
    model = trial.model
    roots = {model.get_submodule(entry.name) for entry in entries if entry.fused}
    inside = {module for root in roots for module in root.modules() if module is not root}

    def owner(module: nn.Module) -> _Owner:
        library, kind = title(whole if module is model else module)
        return _Owner(kind, module in roots, library)

    def timed_attention(*inputs: Any) -> Any:
        clock.enter(_ATTENTION, inputs[:3])
        clock.leave(result := attention(*inputs))
        return result

    def entering(module: nn.Module, *arguments: Any) -> None:
        clock.enter(owner(module), arguments)

    clock: _Clock
    calls = []
    with ExitStack() as hooks:
        attention, STEPS[Builtin.ATTENTION] = STEPS[Builtin.ATTENTION], timed_attention
        hooks.callback(STEPS.update, {Builtin.ATTENTION: attention})
        for module in set(tree(model)) - inside - {model}:
            if not isinstance(module, torch.fx.GraphModule):  # Generated code counts as its parent's.
                hooks.enter_context(module.register_forward_pre_hook(entering, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(lambda m, args, result: clock.leave(result)))
        for _ in range(_CALLS):
            args, kwargs = trial.inputs()
            with trial.harmless():
                clock = _Clock(owner(model))
                model(*args, **kwargs)
                clock.book()
                clock.claimed.clear()  # The steps refer to the clock.
            calls.append(clock.seconds)
    times = min(calls[1:], key=lambda call: sum(call.values()))
    return tuple(Share(kind, fused, spent, library) for (kind, fused, library), spent in times.items())
