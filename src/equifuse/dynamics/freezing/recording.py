"""A potential's whole equation as one expression, in which moves between atoms and edges are operations too."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from equifuse.dynamics.errors import UnsupportedModelError
from equifuse.potential import Potential
from equifuse.program import value as v
from equifuse.program.ops import Read
from equifuse.program.program import in_order
from equifuse.program.value import Value
from equifuse.tracing.indices import Edges
from equifuse.tracing.state import Tracer
from equifuse.tracing.symbols import Gathered, Returned, Written
from equifuse.tracing.tape import CallChild, Parameter


@dataclass(frozen=True)
class Store:
    """The operand as read back from memory. With an ``index``, its sums through that index."""

    rows: str
    index: int | None


@dataclass(frozen=True)
class Gather:
    """The operand in the row that an index names."""

    index: int


class Recording:
    """What tracing a potential once has shown. It no longer depends on the potential's Python code.

    Attributes:
        symbols: those of the trace. Indices, weights and inputs are known by their positions here.
        energies: each atom's energy.
        tensors: the values of each tensor that a step other than a program reads, such as a softmax's logits.
        species, source, target: the positions of those indices.
        vectors: the edges' vectors.
    """

    def __init__(self, potential: Potential) -> None:
        self.potential = potential
        tracer, equation = Tracer(potential), potential.equation()

        def noting_inputs(species: Any, vectors: Any, edges: Edges, *others: Any) -> Any:
            self.species, self.source, self.target = species.position, edges.source.position, edges.target.position
            (self.vectors,) = vectors.blocks
            return equation.trace(species, vectors, edges, *others)

        result = tracer.apply(equation._replace(trace=noting_inputs), potential.layouts.values())
        self.symbols = tracer.symbols
        self._refuse_calls()
        self._whole: dict[Value, Value] = {}
        self.tensors: dict[int, tuple[Value, ...]] = {}
        for position, symbol in enumerate(self.symbols):
            if isinstance(symbol.origin, Written):
                values = tuple(map(self._unfolded, self._written_values(position)))
                if position not in self.symbols.kept:
                    self.tensors[position] = values
        self.energies = self._unfolded(result.as_scalars().value)

    @property
    def roots(self) -> list[Value]:
        """All that the equation computes."""
        return [self.energies, *(x for values in self.tensors.values() for x in values)]

    def weights(self) -> dict[int, Tensor]:
        """The present numbers of every weight that the equation reads, by its position."""
        found = {}
        for position, symbol in enumerate(self.symbols):
            if isinstance(source := symbol.origin, Parameter):
                with torch.no_grad():
                    found[position] = getattr(self.potential.get_submodule(".".join(source.path)), source.name).detach()
        return found

    def _refuse_calls(self) -> None:
        for symbol in self.symbols:
            if isinstance(symbol.origin, Returned) and isinstance(step := symbol.origin.step, CallChild):
                name = ".".join(step.path)
                kind = type(self.potential.get_submodule(name)).__name__
                raise UnsupportedModelError(
                    f"its part {name} ({kind}) is hooked or has no equation. Remove the hook, or write that part as "
                    "an equifuse.Block"
                )

    def _written_values(self, position: int) -> tuple[Value, ...]:
        origin = self.symbols[position].origin
        assert isinstance(origin, Written)
        return (self.symbols.kept[position][0],) if position in self.symbols.kept else origin.values

    def _unfolded(self, root: Value) -> Value:
        """The value with each read of an earlier result replaced by that result. Earlier symbols come first."""
        whole = self._whole
        for x in in_order([root], lambda x: x not in whole):
            if x in whole:
                continue
            if isinstance(x.op, Read):
                whole[x] = self._read(x.op.argument, x.op.start, x.shape)
            else:
                whole[x] = v.node(x.op, [whole[arg] for arg in x.args], *x.shape)
        return whole[root]

    def _read(self, position: int, start: int, shape: tuple[int, int]) -> Value:
        origin = self.symbols[position].origin
        if isinstance(origin, Gathered):
            return _moved(Gather(origin.index), self._read(origin.source, start, shape))
        if not isinstance(origin, Written) or position in self.tensors:
            return v.node(Read(position, start), (), *shape)
        (kept,) = self._written_values(position)
        whole = _moved(Store(origin.rows, origin.index), self._whole[kept])
        return whole if whole.shape == shape else v.components(whole, [start // whole.copies])


def _moved(move: Any, x: Value) -> Value:
    return v.node(move, [x], *x.shape)
