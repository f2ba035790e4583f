"""Finds the tensors that each step of a tape reads: inputs, earlier results and the module's weights."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor, nn

from equifuse import modes
from equifuse.program import registry
from equifuse.program.registry import Key
from equifuse.runtime import checks, halves
from equifuse.tracing.tape import CallChild, Expected, Parameter, StridedPart, Tape, name_of

Source = int | Parameter


class Operands:
    """The tensors of one call. ``slots`` holds its inputs, and then the results of the steps so far."""

    def __init__(self, module: nn.Module, tape: Tape, slots: list[Any]) -> None:
        self.module = module
        self.tape = tape
        self.slots = slots
        self.is_widened = False  # Whether a float16 call runs in float32.
        self.computed: dict[Hashable, Tensor] = {}  # What this call has evaluated: properties, and copies of tensors.

    def fetch(self, sources: Sequence[Any]) -> list[Any]:
        """What lies at each source now, unchecked."""
        tensors = []
        for source in sources:
            if type(source) is int:  # Several times quicker than `isinstance` where it is false.
                tensors.append(self.slots[source])
                continue
            owner: Any = self.module
            for child in source.path:
                owner = owner._modules[child]
            tensor = owner._parameters.get(source.name)
            tensors.append(self._attribute(owner, source) if tensor is None else tensor)
        if self.is_widened:
            for position, source in enumerate(sources):
                if isinstance(source, Parameter):
                    tensors[position] = self.computed.get((source.path, source.name), tensors[position])
        return tensors

    def checked(self, sources: Sequence[Source]) -> list[Any]:
        """What lies at each source. Raises if a parameter has been replaced by one of another shape."""
        tensors = self.fetch(sources)
        for source, x in zip(sources, tensors, strict=True):
            if not isinstance(source, int) and not (isinstance(x, Tensor) and x.shape == source.shape):
                expected = Expected(name_of(source, self.tape.names), source.shape, False, "")
                raise checks.misfit(self.tape.owner, expected, x)
        return tensors

    def conformed(self, sources: Sequence[Source], indices: Sequence[int] = ()) -> list[Tensor]:
        """A program's tensors, broadcast and converted as far as the rules allow. Else an error that names one.

        ``indices`` are the positions of those that hold integers.
        """
        tape = self.tape
        if len(tape.steps) == 1 and not tape.is_graph:  # Any other tape's inputs were broadcast before its first step.
            checks.broadcast_rows(tape.owner, tape.inputs, self.slots)
        names = [name_of(source, tape.names) for source in sources]
        return checks.unify(tape.owner, names, self.checked(sources), indices)

    def for_child(self, source: int | StridedPart | None) -> Any:
        """One argument of a child that is called as usual."""
        if not isinstance(source, StridedPart):
            return None if source is None else self.slots[source]
        (whole,) = self.checked([source.whole])
        return whole.flatten().clone().as_strided(source.shape, source.strides, source.offset)

    def widen_halves(self) -> None:
        """From now on, give a float16 call's inputs and weights in float32."""
        tape = self.tape
        sources = [source for step in tape.steps if not isinstance(step, CallChild) for source in step.sources]
        weights = [source for source in sources if isinstance(source, Parameter)]
        not_indices = [slot for slot, expected in enumerate(tape.inputs) if expected and expected.into is None]
        floats = [slot for slot in not_indices if isinstance(self.slots[slot], Tensor)]
        tensors = self.conformed([*floats, *weights])  # A mix of dtypes must be refused before it is hidden.
        for source, x in zip(weights, tensors[len(floats) :], strict=True):
            self.computed[source.path, source.name] = x.float()
        self.slots[:] = halves.widened(self.slots)
        self.is_widened = True

    def with_saved_inputs_copied(self, key: Key, sources: Sequence[Source], tensors: list[Tensor]) -> list[Tensor]:
        """A program's tensors, with a copy of each input that its backward pass reads and the caller may write to."""
        wanted = tuple([x.requires_grad for x in tensors])
        if True not in wanted:
            return tensors
        tensors = list(tensors)
        for position, is_saved in enumerate(registry.saved(key, wanted)):
            source, argument, x = sources[position], key.program.arguments[position], tensors[position]
            is_input = argument.is_index or (isinstance(source, int) and source < len(self.tape.inputs))
            # As in a host, autograd refuses a write to an index or a shared input, unless hooks hide it.
            may_be_written = bool(argument.blocks) or modes.hooks_saved_tensors()
            is_protected = x.requires_grad and x.is_leaf  # PyTorch refuses to write to it.
            if is_saved and is_input and may_be_written and not is_protected:
                if source not in self.computed:
                    self.computed[source] = x.clone()
                tensors[position] = self.computed[source]
        return tensors

    def _attribute(self, owner: nn.Module, source: Parameter) -> Any:
        """A weight that is no parameter: a buffer, or a property, which a call evaluates once."""
        if (buffer := owner._buffers.get(source.name)) is not None:
            return buffer
        if (place := (source.path, source.name)) not in self.computed:
            self.computed[place] = getattr(owner, source.name)
        return self.computed[place]
