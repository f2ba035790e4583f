"""Plays a whole tape in one native launch, so that a small call with no gradients pays for Python only once.

A call that breaks a rule of ``checks.py``, or is unusual in any other way, goes step by step instead. There its
tensors are converted, or the mistake gets its name. ``benchmarks/launch.py`` measures what a launch saves.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn

from equifuse import modes
from equifuse.backends.groups import Groups
from equifuse.backends.script import Launch
from equifuse.program.builtin import Builtin
from equifuse.runtime import checks, choice
from equifuse.runtime.scope import Scope
from equifuse.runtime.scripts import Input, Jets, NoScriptError, Numbers, Scripted
from equifuse.tracing.guard import memo_of
from equifuse.tracing.tape import Apply, Parameter, Tape

Leading = dict[str | None, tuple[int, ...]]  # The axes that count each kind of rows.

_requires_grad = attrgetter("requires_grad")
_TAPES = 8  # Of one module, whose scripts are kept.


def launched(module: nn.Module, tape: Tape, inputs: Sequence[Any]) -> list[Tensor | None] | None:
    """The results of a tape on inputs that fit it, or ``None`` if the call must go step by step."""
    if not modes.is_quiet():
        return None
    known: Any = memo_of(module).setdefault("launches", {})  # type: ignore[arg-type]
    if (entry := known.get(id(tape))) is None:
        if len(known) >= _TAPES:
            known.clear()
        entry = known[id(tape)] = tape, _scripted_call(module, tape)  # Keeping the tape keeps its id in use.
    _, call = entry
    return call and call.run(inputs)


def _scripted_call(module: nn.Module, tape: Tape) -> _ScriptedCall | None:
    """A tape as a script that Python can launch, if it has one. Its only indices may be those of jets."""
    indices = [expected for expected in tape.inputs if expected and expected.into is not None]
    has_jets = any(isinstance(step, Apply) and step.function is Builtin.SCOPE for step in tape.steps)
    has_edges = any(expected.ends for expected in indices)
    if has_edges or (indices and not has_jets):
        return None
    try:
        return _ScriptedCall(module, Scripted(tape))
    except NoScriptError:
        return None


class _Weights:
    """Where a module's parameters and buffers lie. There may be hundreds, so no loop of a call is Python's."""

    def __init__(self, module: nn.Module, sources: Sequence[Parameter]) -> None:
        self.names, self.shapes = [x.name for x in sources], [x.shape for x in sources]
        self.tables: list[dict[str, Any]] = []  # For each weight, the dictionary that holds it.
        holders = {}  # For the path of each module on the way to a weight, the dictionary that holds that module.
        for path, name, _ in sources:
            owner: Any = module
            for depth, child in enumerate(path, 1):
                holders[path[:depth]] = owner._modules
                owner = owner._modules[child]
            if name not in owner._parameters and name not in owner._buffers:
                raise NoScriptError("a weight is computed at each call")
            self.tables.append(owner._parameters if name in owner._parameters else owner._buffers)
        self.links = list(holders.values()), [path[-1] for path in holders]
        self.owners = list(map(dict.get, *self.links))
        self.known_forms: dict[tuple[torch.dtype, torch.device], list[checks.Form]] = {}

    def fetch(self) -> list[Any]:
        return list(map(dict.get, self.tables, self.names))

    def have_moved(self) -> bool:
        """Whether a module on the way to a weight has been replaced."""
        return not all(map(is_, map(dict.get, *self.links), self.owners))

    def forms(self, dtype: torch.dtype, device: torch.device) -> list[checks.Form]:
        """What the weights must be for a call in this dtype on this device."""
        if (dtype, device) not in self.known_forms:
            self.known_forms[dtype, device] = [checks.form(shape, dtype, device) for shape in self.shapes]
        return self.known_forms[dtype, device]


class _ScriptedCall:
    """A script, and where a call finds each array that it must give to it."""

    def __init__(self, module: nn.Module, scripted: Scripted) -> None:
        script, given = scripted.script, scripted.given
        if any(isinstance(x, Numbers) for x in given):
            raise NoScriptError("it has a setting that keeps changing")
        inputs = [x for x in given if isinstance(x, Input)]
        floats = [x for x in inputs if not script.arrays[given[x]].is_index]
        indices = [x for x in inputs if x not in floats]
        weights = [x for x in given if isinstance(x, Parameter)]
        jets = [x for x in given if isinstance(x, Jets)]
        if not floats:
            raise NoScriptError("it has no input that holds numbers")
        script.outside += [given[x] for x in floats + indices] + [given[x] for x in weights]
        script.outside += [y for y in scripted.results if y is not None]
        script.outside += [given[x] for x in jets]

        self.script, self.kinds, self.weights = script, script.kinds, _Weights(module, weights)
        self.float_slots, self.index_slots = [x.slot for x in floats], [x.slot for x in indices]
        self.inputs = [script.arrays[given[x]] for x in floats + indices]
        self.targets = [expected.into for x in indices if (expected := scripted.tape.inputs[x.slot])]
        self.jets = {script.arrays[given[x]].rows: x for x in jets}
        self.results = [None if y is None else script.arrays[y] for y in scripted.results]
        self.launches: dict[tuple[str, torch.dtype], Launch | None] = {}

    def run(self, inputs: Sequence[Any]) -> list[Tensor | None] | None:
        """The results, or ``None`` if the call must go step by step."""
        floats, weights = [inputs[slot] for slot in self.float_slots], self.weights.fetch()
        indices = [inputs[slot] for slot in self.index_slots]
        if not modes.is_plain(tensors := floats + indices + weights):
            return None
        if torch.is_grad_enabled() and any(map(_requires_grad, tensors)):
            return None
        if (launch := self._launch(floats)) is None:
            return None

        indices = [x.long() for x in indices]
        leading: Leading = {None: ()}
        for x, array in zip(floats + indices, self.inputs, strict=True):
            if array.rows is not None:
                leading[array.rows] = x.shape[: x.ndim - len(array.shape)]
        if not checks.have_forms(floats + indices, self._input_forms(leading, floats[0])):
            return None
        self._count_other_rows(indices, leading)
        if (groups := self._groups(inputs, leading)) is None:
            return None
        counts = tuple(len(groups[kind].bounds) if kind in groups else math.prod(leading[kind]) for kind in self.kinds)
        if not launch.suits(counts) or self.weights.have_moved():  # A large call ends here, before the costly part.
            return None
        if not checks.have_forms(weights, self.weights.forms(floats[0].dtype, floats[0].device)):
            return None

        results = [y and floats[0].new_empty((*leading[y.rows], *y.shape)) for y in self.results]
        arrays = [x.contiguous() for x in floats + indices] + weights + [y for y in results if y is not None]
        return results if launch(counts, arrays, groups.values()) else None

    def _launch(self, floats: Sequence[Tensor]) -> Launch | None:
        """The script on the back end that these inputs choose, if that runs scripts."""
        backend, dtype = choice.choose(floats)[0], floats[0].dtype
        if (backend, dtype) not in self.launches:
            launch_for = getattr(choice.load(backend), "launch_for", None)
            self.launches[backend, dtype] = launch_for and launch_for(self.script, dtype)
        return self.launches[backend, dtype]

    def _input_forms(self, leading: Leading, first: Tensor) -> list[checks.Form]:
        """What the inputs must be, if they have these rows and are like the first."""
        dtype, device = first.dtype, first.device
        return [
            checks.form((*leading[array.rows], *array.shape), torch.int64 if array.is_index else dtype, device)
            for array in self.inputs
        ]

    def _count_other_rows(self, indices: Sequence[Tensor], leading: Leading) -> None:
        """Add to ``leading`` the rows that no input has: the jets that a batch names, and the rows with tokens."""
        for x, target in zip(indices, self.targets, strict=True):
            if isinstance(target, str) and target not in leading:
                leading[target] = (int(x.numpy(force=True).max(initial=-1)) + 1,)
        for kind, factors in self.script.sums.items():
            leading[kind] = (sum(leading[part][0] * factor for part, factor in factors.items()),)

    def _groups(self, inputs: Sequence[Any], leading: Leading) -> dict[str | None, Groups] | None:
        """Who attends to whom, for each scope among the inputs. ``None`` if one has options that a script lacks."""
        found = {}
        for kind, jets in self.jets.items():
            scope = Scope() if jets.scope is None else inputs[jets.scope]
            queries, keys = leading[jets.queries], leading[jets.keys]
            is_usual = isinstance(scope, Scope) and scope.scale is None
            has_same_jets = queries and keys and queries[:-1] == keys[:-1]
            if not (is_usual and has_same_jets):
                return None
            if (groups := scope.groups(queries[:-1], queries[-1], keys[-1])) is None:
                return None
            found[kind] = groups
        return found
