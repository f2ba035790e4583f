"""A small call on the CPU that needs no gradient plays its whole tape in one native launch. Python is paid once.

Generated code trusts its pointers. A call with anything unusual goes step by step, where mistakes get their names.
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
from equifuse.program.builtin import Builtin
from equifuse.runtime import choice
from equifuse.runtime.scope import Scope
from equifuse.runtime.scripts import Input, Jets, NoScriptError, Scripted
from equifuse.tracing.guard import memo_of
from equifuse.tracing.tape import Apply, Parameter, Tape

Leading = dict[Any, tuple[int, ...]]  # The axes that count each kind of rows.

_requires_grad, _shape, _kind = attrgetter("requires_grad"), attrgetter("shape"), attrgetter("dtype", "is_cpu")
_TAPES = 8  # Of one module, whose launches are kept.


def launched(module: nn.Module, tape: Tape, inputs: Sequence[Any]) -> list[Tensor | None] | None:
    """The results, or ``None`` if the call must go step by step."""
    if not modes.is_quiet():
        return None
    known: Any = memo_of(module).setdefault("launches", {})  # type: ignore[arg-type]
    if id(tape) not in known:
        if len(known) >= _TAPES:
            known.clear()
        known[id(tape)] = tape, _Launch.of(module, tape)
    _, launch = known.get(id(tape), (None, None))
    return launch and launch.run(inputs)


class _Weights:
    """Where a module's parameters and buffers lie. There may be hundreds, so no loop over them is Python's."""

    def __init__(self, module: Any, sources: Sequence[Parameter]) -> None:
        self.names, self.shapes = [x.name for x in sources], [x.shape for x in sources]
        self.tables: list[dict[str, Any]] = []
        links = {}
        for path, name, _ in sources:
            owner = module
            for depth, child in enumerate(path, 1):
                links[path[:depth]] = owner._modules
                owner = owner._modules[child]
            if name not in owner._parameters and name not in owner._buffers:
                raise NoScriptError("a weight is computed at each call")
            self.tables.append(owner._parameters if name in owner._parameters else owner._buffers)
        self.links = list(links.values()), [path[-1] for path in links]
        self.owners = list(map(dict.get, *self.links))

    def fetch(self) -> list[Any]:
        return list(map(dict.get, self.tables, self.names))

    def have_moved(self) -> bool:
        return not all(map(is_, map(dict.get, *self.links), self.owners))


class _Launch:
    @classmethod
    def of(cls, module: nn.Module, tape: Tape) -> _Launch | None:
        """Not with computed weights, which PyTorch must prepare, and with indices only for jets."""
        indices = [expected for expected in tape.inputs if expected and expected.into is not None]
        has_jets = any(isinstance(step, Apply) and step.function == Builtin.SCOPE for step in tape.steps)
        if indices and (not has_jets or any(expected.ends for expected in indices)):
            return None
        try:
            return cls(module, Scripted(tape))
        except NoScriptError:
            return None

    def __init__(self, module: nn.Module, scripted: Scripted) -> None:
        script, given = scripted.script, scripted.given
        inputs, jets = [x for x in given if isinstance(x, Input)], [x for x in given if isinstance(x, Jets)]
        weights = [x for x in given if isinstance(x, Parameter)]
        if len(inputs) + len(weights) + len(jets) < len(given):
            raise NoScriptError("it has a setting that keeps changing")
        indices = [x for x in inputs if script.arrays[given[x]].is_index]
        floats = [x for x in inputs if x not in indices]
        if not floats:
            raise NoScriptError("it has no input that holds numbers")
        script.outside += [given[x] for x in (*floats, *weights, *indices, *jets)]
        script.outside += [y for y in scripted.results if y is not None]
        self.script, self.kinds, self.weights = script, script.kinds, _Weights(module, weights)
        self.inputs = {x.slot: script.arrays[given[x]] for x in floats}
        self.indices = {x.slot: expected for x in indices if (expected := scripted.tape.inputs[x.slot])}
        self.jets = {script.arrays[given[x]].rows: x for x in jets}
        self.results = [None if y is None else script.arrays[y] for y in scripted.results]
        self.launches: dict[tuple[str, torch.dtype], Any] = {}

    def run(self, inputs: Sequence[Any]) -> list[Tensor | None] | None:
        given, weights = [inputs[slot] for slot in self.inputs], self.weights.fetch()
        if not modes.PLAIN.issuperset(map(type, tensors := given + weights)):
            return None
        if torch.is_grad_enabled() and any(map(_requires_grad, tensors)):
            return None
        if any(x.layout is not torch.strided or x.is_nested for x in given) or not (launch := self._launch(given)):
            return None
        arrays = self.inputs.values()
        leading = {array.rows: x.shape[: x.ndim - len(array.shape)] for x, array in zip(given, arrays, strict=True)}
        leading[None] = torch.Size()
        if (indices := self._indices(inputs, leading)) is None:
            return None
        if (groups := self._groups(inputs, leading)) is None:
            return None
        counts = tuple(len(groups[kind].bounds) if kind in groups else math.prod(leading[kind]) for kind in self.kinds)
        if not launch.suits(counts) or self.weights.have_moved():
            return None

        tensors = [x.contiguous() for x in given] + weights
        shapes = [(*leading[array.rows], *array.shape) for array in arrays] + self.weights.shapes
        if (addresses := _addresses(tensors, shapes)) is None:
            return None
        results = [y and given[0].new_empty((*leading[y.rows], *y.shape)) for y in self.results]
        addresses += [x.data_ptr() for x in indices]
        addresses += [each.bounds.ctypes.data for each in groups.values()]
        addresses += [y.data_ptr() for y in results if y is not None]
        return results if launch(counts, addresses) else None

    def _launch(self, given: Sequence[Tensor]) -> Any:
        """The back end's, if it has one."""
        backend, dtype = choice.choose(given)[0], given[0].dtype
        if (backend, dtype) not in self.launches:
            launch_for = getattr(choice.load(backend), "launch_for", None)
            self.launches[backend, dtype] = launch_for and launch_for(self.script, dtype)
        return self.launches[backend, dtype]

    def _indices(self, inputs: Sequence[Any], leading: Leading) -> list[Tensor] | None:
        """The indices as the script reads them. The rows that only they count are added to ``leading``."""
        found = [inputs[slot] for slot in self.indices]
        if not all(type(x) is Tensor and x.is_cpu and x.data_ptr() for x in found):
            return None
        found = [x.long().resolve_neg().contiguous() for x in found]
        leading.update({expected.rows: x.shape for x, expected in zip(found, self.indices.values(), strict=True)})
        for x, expected in zip(found, self.indices.values(), strict=True):
            if isinstance(expected.into, str) and expected.into not in leading:
                leading[expected.into] = (int(x.numpy().max()) + 1,)
        for kind, factors in self.script.sums.items():
            leading[kind] = (sum(leading[part][0] * factor for part, factor in factors.items()),)
        return found

    def _groups(self, inputs: Sequence[Any], leading: Leading) -> dict[Any, Groups] | None:
        found = {}
        for kind, jets in self.jets.items():
            scope = Scope() if jets.scope is None else inputs[jets.scope]
            queries, keys = leading[jets.queries], leading[jets.keys]
            is_usual = isinstance(scope, Scope) and scope.scale is None
            if not (is_usual and queries and keys and queries[:-1] == keys[:-1]):
                return None
            if (groups := scope.groups(queries[:-1], queries[-1], keys[-1])) is None:
                return None
            found[kind] = groups
        return found


def _addresses(tensors: Sequence[Tensor], shapes: list[tuple[int, ...]]) -> list[int] | None:
    """If all are dense CPU tensors of these shapes and of one dtype, with memory."""
    try:
        is_dense = all(map(Tensor.is_contiguous, tensors)) and not any(map(Tensor.is_neg, tensors))
        fits = list(map(_shape, tensors)) == shapes and {(tensors[0].dtype, True)}.issuperset(map(_kind, tensors))
        addresses = list(map(Tensor.data_ptr, tensors))
    except RuntimeError:  # A sparse or nested tensor.
        return None
    is_freed = 0 in addresses and any(x.numel() for x, address in zip(tensors, addresses, strict=True) if not address)
    return addresses if is_dense and fits and not is_freed else None
