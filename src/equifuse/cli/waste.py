"""What a pipeline computes in vain, proved from its traced program: zero outputs, unread inputs, unused stages."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from equifuse import lorentz, o3
from equifuse.o3.irreps import Irrep, Irreps, distinct
from equifuse.pipeline.module import Pipeline, Slots, gather, store, trace_stage
from equifuse.pipeline.specs import width_of
from equifuse.pipeline.wiring import Stage, Wiring
from equifuse.program.ops import Read
from equifuse.tracing.rules import Equation
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.tape import Run
from equifuse.tracing.tracer import record


class Waste(NamedTuple):
    """``kind`` is ``zero-output``, ``unread-input`` or ``unused-stage``. ``parts`` names the terms concerned."""

    kind: str
    stage: str | None
    slot: str | None
    parts: list[str]
    message: str


def find_waste(pipeline: Pipeline) -> list[Waste]:
    """List what a pipeline computes in vain. A stage that is not traced counts as reading all, and giving no zeros."""
    wiring = pipeline.wiring
    traced = {name for program in pipeline.programs for name in program}
    opaque = [stage for stage in wiring.stages if stage.id not in traced]
    from_opaque = [slot for stage in opaque for slot in stage.outputs]
    given = [slot for slot in (*wiring.inputs, *from_opaque) if slot in wiring.layouts]
    needed = [*wiring.outputs.values(), *(slot for stage in opaque for slot in stage.inputs)]
    slots: Slots = {}

    def through(*inputs: Any) -> tuple[Any, ...]:
        store(wiring, slots, given, inputs)
        for stage in wiring.stages:
            if stage.id in traced:
                trace_stage(wiring, stage, pipeline.transforms[stage.id], slots)
        return gather(slots, [slot for slot in needed if slot in slots])

    _, tape = record(pipeline, Equation(through), dict(wiring.named(given)))
    read = {
        Read(source, x.op.start)
        for step in tape.steps
        if isinstance(step, Run)
        for x in step.program.program.values
        if isinstance(x.op, Read) and isinstance(source := step.sources[x.op.argument], int)
    }
    return [*_zero_outputs(pipeline, slots), *_unread_inputs(wiring, read), *_unused_stages(wiring)]


def _zero_outputs(pipeline: Pipeline, slots: Slots) -> Iterator[Waste]:
    for stage in pipeline.wiring.stages:
        for slot in stage.outputs:
            zero = [(name, x) for name, x in _parts(slots.get(slot, ())) if x.copies and x.is_zero]
            if zero:
                names, size = [name for name, _ in zero], sum(x.copies * x.dim for _, x in zero)
                share = f"{size} of {width_of(pipeline.specs[slot])} components"
                advice = _how_to_fill(stage, pipeline.transforms[stage.id], slots, slots[slot][0])
                message = f"In {slot!r}, {', '.join(names)} ({share}) will always be zero. {advice}"
                yield Waste("zero-output", stage.id, slot, names, message)


def _parts(features: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    for x in features:
        if isinstance(x, o3.Features):
            yield from zip(map(str, x.irreps), x.blocks, strict=True)
        elif isinstance(x, lorentz.Multivectors):
            yield from ((f"grade {k}", value) for k, value in enumerate(x.grades))
        elif isinstance(x, Scalars):
            yield "the scalars", x.value


def _how_to_fill(stage: Stage, module: Any, slots: Slots, output: Any) -> str:
    if not isinstance(output, o3.Features):
        return "A grade is only made from multivectors that have it, and scalars from scalars or grades 0 and 4."
    inputs = [x for slot in stage.inputs for x in slots.get(slot, ()) if isinstance(x, o3.Features)]
    terms = [(ir, x) for features in inputs for ir, x in features.terms if x.copies]
    alive = {ir for ir, x in terms if not x.is_zero}
    wanted = sorted({ir for ir, x in output.terms if x.copies and x.is_zero})
    zero = {ir for ir, x in terms if x.is_zero}
    inherited = [ir for ir in wanted if ir in zero]
    absent = [ir for ir in wanted if ir not in alive and ir not in inherited]
    hidden = distinct(Irreps(getattr(module, "irreps_hidden", output.irreps)))
    advice = []
    if inherited:
        advice.append(f"Its input is already zero in {_listed(inherited)}: repair the stage that writes it.")
    if absent:
        advice.append(f"Its input has no {_listed(absent)}: add that to the input, or drop it from irreps_out.")
    if products := [ir for ir in absent if any(ir in a * b for a in alive for b in alive)]:
        how = "set bilinear: true" if isinstance(module, o3.EquivariantGLU) else "put a bilinear equivariant_glu first"
        advice.append(f"Or {how}, whose products of the input give {_listed(products)}.")
    if narrow := [ir for ir in wanted if ir not in hidden]:
        advice.append(f"Add {_listed(narrow)} to irreps_hidden.")
    return " ".join(advice) or "The stage has no path into them."


def _unread_inputs(wiring: Wiring, read: set[Read]) -> Iterator[Waste]:
    position = 0
    for slot in wiring.inputs:
        unread = []
        for layout in wiring.layouts.get(slot, ()):
            names = map(str, layout.irreps) if isinstance(layout, o3.Layout) else [str(layout)]
            blocks = zip(names, layout.argument.read(position), strict=not layout.argument.is_index)
            unread += [name for name, x in blocks if x.copies and x.op not in read]
            position += 1
        if slot not in wiring.required:
            message = f"No stage reads the input {slot!r}. Wire it to one, or remove it."
            yield Waste("unread-input", None, slot, unread, message)
        elif unread:
            message = (
                f"No output depends on {', '.join(unread)} of the input {slot!r}. Keep that in the stages' outputs, "
                "let a nonlinear stage read it, or remove it."
            )
            yield Waste("unread-input", None, slot, unread, message)


def _unused_stages(wiring: Wiring) -> Iterator[Waste]:
    needed = set(wiring.outputs.values())
    for stage in reversed(wiring.stages):
        if needed.isdisjoint(stage.outputs):
            message = "No output depends on this stage. List one of its slots under outputs, or remove it."
            yield Waste("unused-stage", stage.id, None, [], message)
        else:
            needed.update(stage.inputs)


def _listed(irreps: Sequence[Irrep]) -> str:
    return ", ".join(map(str, irreps))
