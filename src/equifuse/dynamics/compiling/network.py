"""A frozen network as one script: its edges, its programs, their gradient, and the forces."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from equifuse.backends.cpu.assembly import Assembly
from equifuse.backends.cpu.target import Tile
from equifuse.backends.script import Array, ScriptStep
from equifuse.block import Block
from equifuse.dynamics.compiling.ghosts import Ghosts
from equifuse.dynamics.compiling.routines.entry import KINDS
from equifuse.dynamics.compiling.routines.forces import Collect, Scatter
from equifuse.dynamics.compiling.routines.pairs import Fill, Reverse, Sort, Spread
from equifuse.potential import Potential
from equifuse.runtime.script_gradients import gradients
from equifuse.runtime.scripts import Input, NoScriptError, Numbers, Scripted
from equifuse.tracing.tape import Parameter
from equifuse.tracing.tracer import record

_MANY_EDGES = range(1024, 1025)  # Plans on edges are chosen for this many. With far fewer, any plan is quick.


class ScriptedNetwork:
    """``script.outside`` holds the job, the species of all rows, and then the arrays of :meth:`weights`.

    ``block`` has the inputs and the result of the ``potential``.
    """

    def __init__(self, block: Block, potential: Potential, dtype: torch.dtype) -> None:
        equation = block.equation()
        assert equation is not None
        with torch.no_grad():
            _, tape = record(block, equation, dict(block.layouts))
        scripted = Scripted(tape)
        self.block, self.script, self.dtype = block, scripted.script, dtype
        self.sources = [source for source in scripted.given if isinstance(source, Parameter | Numbers)]
        if not set(self.script.kinds) <= set(KINDS):
            raise NoScriptError("it has an attention over jets, or rows that are neither atoms, edges nor structures")
        self.script.first_kinds = KINDS

        script, names = self.script, list(potential.layouts)
        inputs = {name: scripted.given[Input(slot)] for slot, name in enumerate(names) if name != "edges"}
        ends = [Input(names.index("edges"), end) for end in (0, 1)]
        sources, targets = (scripted.given.get(end, script.add(Array("edges", (), True))) for end in ends)
        (energies,), vectors, species = scripted.results, inputs["vectors"], inputs["species"]
        assert energies is not None
        (gradient,) = gradients(script, energies, [vectors], keep_on="nodes")

        job = script.add(Array(None, (), True))
        before = [
            ScriptStep(Fill(), (job,), (sources, targets, vectors)),
            ScriptStep(Sort(), (job, sources, vectors), ()),
        ]
        self.ghosts = ghosts = Ghosts(script, job, sources, dtype.itemsize)
        for name, array in inputs.items():
            if not any(array in step.arguments for step in script.steps):
                continue
            if name == "reverse":
                before.append(ScriptStep(Reverse(), (job, sources, vectors), (array,)))
                ghosts.obstacle = "it reads the features of each edge's reverse edge"
            elif name == "batch" or name in potential.info:
                position = -1 if name == "batch" else list(potential.info).index(name)
                before.append(
                    ScriptStep(Spread(script.arrays[array].is_index), (job,), (ghosts.known(array),), (position,))
                )
        script.outside += [job, ghosts.known(species), *(scripted.given[source] for source in self.sources)]

        sums = script.add(Array("sums", (), True))  # Of float64, which is as wide as an index.
        after = [
            ScriptStep(Scatter(), (job, sources, vectors, gradient), (sums,)),
            ScriptStep(Collect(), (job, energies, sums), ()),
        ]
        script.steps = [*before, *ghosts.with_exchanges(script.steps), *after]

    def assembly(self, tile: Tile, atoms: range | None = None) -> Assembly:
        """The script's table. It serves any number of atoms, and is quickest for these."""
        counts = {"edges": _MANY_EDGES, "graphs": range(1, 2)}
        return Assembly(self.script, tile, counts if atoms is None else counts | {"nodes": atoms})

    def weights(self) -> list[Tensor] | None:
        """The block's present weights, or ``None`` if one has changed its shape since the block was traced."""
        tensors = []
        for source in self.sources:
            if isinstance(source, Numbers):
                tensors.append(torch.tensor(source.values, dtype=self.dtype))
                continue
            x: Any = getattr(self.block.get_submodule(".".join(source.path)), source.name)
            if x.shape != source.shape:
                return None
            tensors.append(x.detach().to("cpu", self.dtype).contiguous())
        return tensors
