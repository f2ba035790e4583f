"""What the exported function takes and gives, and the weights that it holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from equifuse.backends.cpu.objects import MOST_DATA_BYTES
from equifuse.backends.script import Array, ScriptStep
from equifuse.deployment.models import Traced
from equifuse.program.builtin import Builtin
from equifuse.runtime import checks, script_gradients, scripts
from equifuse.runtime.scripts import Input, Jets, Numbers, Scripted
from equifuse.tracing.tape import Expected, Parameter

JETS = "jets"
_OFFSETS = "0, then where each jet stops"


class Argument(NamedTuple):
    role: str  # "in", "out", "gradient" or "offsets".
    name: str
    array: int
    meaning: str


class Interface:
    """``script.outside`` lists the arrays of ``arguments``, and then those of ``weights``."""

    def __init__(self, traced: Traced, gradients: Sequence[str], gradient_of: str | None = None) -> None:
        scripted = Scripted(traced.tape)
        self.script, self.traced = scripted.script, traced
        weights = [*traced.root.parameters(), *traced.root.buffers()]
        floats = [x.dtype for x in weights if x.is_floating_point()]
        self.dtype = torch.float64 if floats[:1] == [torch.float64] else torch.float32
        given = scripted.given.items()
        inputs = sorted((source, array) for source, array in given if isinstance(source, Input))
        arguments = [self._input(source, array) for source, array in inputs if array not in scripted.jets]
        arguments += [
            self._batch_as_offsets(array, scripted.jets[array]) for _, array in inputs if array in scripted.jets
        ]
        self.jets = set(scripted.jets.values())  # The kinds of rows that offsets count.
        self.is_one_jet = any(isinstance(source, Jets) and source.scope is None for source in scripted.given)
        arguments += self._offsets([(source, array) for source, array in given if isinstance(source, Jets)])
        outputs = [
            Argument("out", name, array, str(layout))
            for (name, layout), array in zip(traced.results, scripted.results, strict=True)
            if array is not None
        ]
        wanted = list(dict.fromkeys(gradients))
        arguments += outputs + self._gradients(wanted, arguments, self._chosen(outputs, gradient_of))
        self.arguments = [x for x in arguments if self.script.arrays[x.array].row_bytes(1)]

        tensors = {array: self._weight(source) for source, array in given if isinstance(source, Parameter | Numbers)}
        if (size := sum(x.nbytes for x in tensors.values())) > MOST_DATA_BYTES:
            raise scripts.NoScriptError(f"its weights take {size >> 20} MiB, and the limit is {MOST_DATA_BYTES >> 20}")
        self.weights = {array: x.numpy(force=True).tobytes() for array, x in tensors.items()}
        self.script.outside += [*(x.array for x in self.arguments), *self.weights]

    def _input(self, source: Input, array: int) -> Argument:
        expected = self.traced.tape.inputs[source.slot]
        assert expected is not None
        if source.end is None:
            return Argument("in", expected.name, array, expected.meaning)
        end = ("source", "target")[source.end]
        return Argument("in", f"{expected.name} {end}", array, f"each edge's {end} node")

    def _offsets(self, scopes: list[tuple[Jets, int]]) -> list[Argument]:
        """Add an argument of offsets for each kind of rows, and the steps that make the attentions' groups of it."""
        script, offsets = self.script, {}
        for (slot, *kinds), groups in scopes:
            script.arrays[groups] = script.arrays[groups]._replace(rows=None if slot is None else JETS)
            if slot is None:
                script.steps.insert(0, ScriptStep(Builtin.ONE_GROUP, (), (groups,), tuple(kinds)))
                continue
            for kind in kinds:
                if kind not in offsets:
                    offsets[kind] = script.add(Array(JETS, (), is_index=True, extra_rows=1))
            script.steps.insert(
                0,
                ScriptStep(Builtin.GROUPS_OF_OFFSETS, tuple(offsets[kind] for kind in kinds), (groups,), tuple(kinds)),
            )
        return [Argument("offsets", kind, array, _OFFSETS) for kind, array in offsets.items()]

    def _batch_as_offsets(self, batch: int, jets: str) -> Argument:
        """A batch that must be sorted follows from offsets, which a C program has at hand."""
        script, kind = self.script, str(self.script.arrays[batch].rows)
        offsets, groups = script.add(Array(jets, (), is_index=True, extra_rows=1)), script.add(Array(jets, (4,), True))
        script.steps[:0] = [
            ScriptStep(Builtin.GROUPS_OF_OFFSETS, (offsets, offsets), (groups,), (kind, kind)),
            ScriptStep(Builtin.TOKEN_BATCH, (groups,), (batch,), (0,)),
        ]
        return Argument("offsets", kind, offsets, _OFFSETS)

    def _chosen(self, outputs: list[Argument], name: str | None) -> Argument | None:
        """The output to differentiate. One without channels is no output."""
        choices = {x.name: x for x in outputs if self.script.arrays[x.array].row_bytes(1)}
        if name is not None and name not in choices:
            raise ValueError(f"There is no output {name!r} to differentiate. The choices are {', '.join(choices)}.")
        return next(iter(choices.values()), None) if name is None else choices[name]

    def _gradients(self, names: list[str], inputs: list[Argument], output: Argument | None) -> list[Argument]:
        arrays = {x.name: x.array for x in inputs if not self.script.arrays[x.array].is_index}
        if unknown := [name for name in names if name not in arrays]:
            raise ValueError(f"There is no input {unknown[0]!r} to differentiate. The choices are {', '.join(arrays)}.")
        if not names:
            return []
        if output is None:
            raise scripts.NoScriptError("it has no output to differentiate")
        found = script_gradients.gradients(self.script, output.array, [arrays[name] for name in names])
        meaning = f"the gradient of the sum of the output {output.name}"
        return [Argument("gradient", name, array, meaning) for name, array in zip(names, found, strict=True)]

    def _weight(self, source: Parameter | Numbers) -> Tensor:
        if isinstance(source, Numbers):
            return torch.tensor(source.values, dtype=self.dtype)
        x = getattr(self.traced.root.get_submodule(".".join(source.path)), source.name)
        if not isinstance(x, Tensor) or x.shape != source.shape:
            expected = Expected(".".join((*source.path, source.name)), source.shape, False, "")
            raise checks.misfit(self.traced.tape.owner, expected, x)
        return x.to(self.dtype)
