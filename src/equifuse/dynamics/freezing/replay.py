"""Writes a recorded equation, or part of it, into the trace of another block."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from equifuse.dynamics.freezing.recording import Gather, Recording, Store
from equifuse.program import value as v
from equifuse.program.ops import Mix, Read, Shared
from equifuse.program.program import in_order, view_of
from equifuse.program.value import Value
from equifuse.program.view import View
from equifuse.tracing.state import current
from equifuse.tracing.symbols import Returned, Written
from equifuse.tracing.tape import Apply, Parameter
from equifuse.tracing.tracer import parameter


class Weights(nn.Module):
    """Copies of a recording's weights in one dtype, each named after its position."""

    def __init__(self, tensors: Mapping[int, Tensor], dtype: torch.dtype) -> None:
        super().__init__()
        self.positions = tuple(tensors)
        for position, x in tensors.items():
            self.register_buffer(f"w{position}", x.to(dtype, copy=True, memory_format=torch.contiguous_format))

    def equal(self, tensors: Mapping[int, Tensor]) -> bool:
        return all(torch.equal(self.get_buffer(f"w{position}"), tensors[position]) for position in self.positions)

    def update(self, tensors: Mapping[int, Tensor]) -> None:
        """Take new numbers, in place."""
        for position in self.positions:
            self.get_buffer(f"w{position}").copy_(tensors[position])


class Replay:
    """Rebuilds recorded values in the current trace, whose block has the same inputs as the recorded potential.

    ``substitute`` gives the value that takes another's place, or ``None`` to rebuild that one from its operands.
    """

    def __init__(
        self, recording: Recording, weights: Weights, substitute: Callable[[Value], Value | None] = lambda x: None
    ) -> None:
        self.recording, self.weights, self.substitute = recording, weights, substitute
        self.symbols = current().symbols
        self._values: dict[Value, Value] = {}
        self._positions: dict[int, int] = {}

    def values(self, roots: Sequence[Value]) -> tuple[Value, ...]:
        done = self._values

        def needs_operands(x: Value) -> bool:
            if x not in done and (other := self.substitute(x)) is not None:
                done[x] = other
            return x not in done

        for x in in_order(roots, needs_operands):
            if x not in done:
                done[x] = self.rebuilt(x, [done[arg] for arg in x.args])
        return tuple(done[x] for x in roots)

    def rebuilt(self, x: Value, operands: list[Value]) -> Value:
        op = x.op
        if isinstance(op, Store):
            if op.index is None and not self.symbols.reads(operands):
                return operands[0]
            return self.symbols.store(operands[0], op.rows, None if op.index is None else self.position(op.index))
        if isinstance(op, Gather):
            return self.symbols.gather(operands[0], self.position(op.index))
        if isinstance(op, Read):
            op = Read(self.position(op.argument), op.start)
        elif (view := view_of(x)) is not None:
            choice = view.choice and view.choice._replace(argument=self.position(view.choice.argument))
            view = View(self.position(view.argument), view.shape, view.strides, view.offset, choice)
            op = Mix(view) if isinstance(op, Mix) else Shared(view)
        return v.node(op, operands, *x.shape)

    def position(self, recorded: int) -> int:
        """The position in the current trace of a recorded input, weight, index or tensor."""
        if recorded not in self._positions:
            self._positions[recorded] = position = self.added(recorded)
            if recorded in self.recording.symbols.targets:
                self.symbols.targets[position] = self.recording.symbols.targets[recorded]
        return self._positions[recorded]

    def added(self, recorded: int) -> int:
        symbol = self.recording.symbols[recorded]
        match origin := symbol.origin:
            case Parameter():
                return parameter(self.weights, f"w{recorded}").argument
            case Written():
                index = None if origin.index is None else self.position(origin.index)
                values = self.values(self.recording.tensors[recorded])
                return self.symbols.write(symbol.argument, replace(origin, values=values, index=index))
            case Returned(Apply() as step):
                sources = tuple(self.position(x) if isinstance(x, int) else x for x in step.sources)
                return self.symbols.applied(step._replace(sources=sources), symbol.argument, symbol.rows)
        assert isinstance(origin, int)  # An input, which has the same place in both.
        return recorded
