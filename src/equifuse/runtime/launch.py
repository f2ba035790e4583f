"""A small call on the CPU that needs no gradient plays its whole tape in one native launch. Python is paid once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from equifuse import modes
from equifuse.runtime import choice
from equifuse.runtime.scope import Scope
from equifuse.runtime.scripts import Input, Jets, NoScriptError, Scripted
from equifuse.tracing.guard import memo_of
from equifuse.tracing.tape import Parameter, Tape

_requires_grad, _shape, _kind = attrgetter("requires_grad"), attrgetter("shape"), attrgetter("dtype", "is_cpu")
_TAPES = 8  # Of one module, whose launches are kept.


def launched(module: nn.Module, tape: Tape, inputs: Sequence[Any]) -> list[Tensor | None] | None:
    """The results, or ``None`` if the call must go step by step. The inputs fit the tape, and have been broadcast."""
    if not modes.is_quiet():
        return None
    known: Any = memo_of(module).setdefault("launches", {})  # type: ignore[arg-type]
    if id(tape) not in known:
        if len(known) >= _TAPES:
            known.clear()
        known[id(tape)] = tape, _Launch.of(module, tape)
    _, launch = known.get(id(tape), (None, None))
    return launch and launch.run(inputs)


class _Launch:
    @classmethod
    def of(cls, module: nn.Module, tape: Tape) -> _Launch | None:
        """Not with indices or computed weights, which PyTorch must prepare."""
        if any(expected and expected.into is not None for expected in tape.inputs):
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
        self.script, self.kinds, self.jets = script, script.kinds, jets
        self.slots, self.names = [x.slot for x in inputs], [x.name for x in weights]
        self.tables = [_holder(module, source) for source in weights]
        self.inputs = [script.arrays[given[x]] for x in inputs]
        self.shapes = [x.shape for x in weights]
        self.results = [None if y is None else script.arrays[y] for y in scripted.results]
        self.counters = [script.arrays[given[x]].rows for x in jets]
        script.outside += [given[x] for x in (*inputs, *weights, *jets)] + [
            y for y in scripted.results if y is not None
        ]
        self.launches: dict[tuple[str, torch.dtype], Any] = {}

    def run(self, inputs: Sequence[Any]) -> list[Tensor | None] | None:
        given = [inputs[slot] for slot in self.slots]
        weights = list(map(dict.get, self.tables, self.names))
        if not modes.PLAIN.issuperset(map(type, tensors := given + weights)):
            return None
        if torch.is_grad_enabled() and any(map(_requires_grad, tensors)):
            return None
        leading = {
            array.rows: x.shape[: x.ndim - len(array.shape)] for x, array in zip(given, self.inputs, strict=True)
        }
        if (launch := self._launch(given)) is None or (groups := self._groups(inputs, leading)) is None:
            return None
        rows = {kind: math.prod(axes) for kind, axes in leading.items()}
        rows |= {kind: len(each.bounds) for kind, each in zip(self.counters, groups, strict=True)}
        if not launch.suits(counts := tuple(rows[kind] for kind in self.kinds)) or not self._fit(
            weights, given[0].dtype
        ):
            return None
        tensors = [x.resolve_neg().contiguous() for x in given] + weights
        addresses = list(map(Tensor.data_ptr, tensors))
        if 0 in addresses and any(x.numel() for x, address in zip(tensors, addresses, strict=True) if not address):
            return None
        results = [y and given[0].new_empty((*leading[y.rows], *y.shape)) for y in self.results]
        addresses += [each.bounds.ctypes.data for each in groups] + [y.data_ptr() for y in results if y is not None]
        launch(counts, addresses)
        return results

    def _launch(self, given: Sequence[Tensor]) -> Any:
        """The back end's, if it has one for these inputs."""
        dtype = given[0].dtype
        if any(_kind(x) != (dtype, True) for x in given):
            return None
        if (key := (choice.choose(given)[0], dtype)) not in self.launches:
            launch_for = getattr(choice.load(key[0]), "launch_for", None)
            self.launches[key] = launch_for and launch_for(self.script, dtype)
        return self.launches[key]

    def _groups(self, inputs: Sequence[Any], leading: dict[Any, torch.Size]) -> list[Any] | None:
        found = []
        for slot, *kinds in self.jets:
            scope, (queries, keys) = Scope() if slot is None else inputs[slot], (leading[kind] for kind in kinds)
            if not (
                isinstance(scope, Scope) and scope.scale is None and queries and keys and queries[:-1] == keys[:-1]
            ):
                return None
            found.append(scope.groups(queries[:-1], queries[-1], keys[-1]))
        return None if None in found else found

    def _fit(self, weights: Sequence[Any], dtype: torch.dtype) -> bool:
        """Whether the weights are dense and as the programs take them. There are hundreds, so no loop is Python's."""
        try:
            is_dense = all(map(Tensor.is_contiguous, weights)) and not any(map(Tensor.is_neg, weights))
            has_shapes = list(map(_shape, weights)) == self.shapes
        except RuntimeError:  # A sparse or nested tensor.
            return False
        return is_dense and has_shapes and {(dtype, True)}.issuperset(map(_kind, weights))


def _holder(module: Any, source: Parameter) -> dict[str, Any]:
    for child in source.path:
        module = module._modules[child]
    for table in (module._parameters, module._buffers):
        if source.name in table:
            return table
    raise NoScriptError("a weight is computed at each call")
