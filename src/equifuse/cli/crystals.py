"""The part of ``equifuse check`` that runs a whole recipe on perfect crystals."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from equifuse.o3.irreps import EVEN
from equifuse.pipeline.module import Pipeline
from equifuse.pipeline.specs import MultivectorSpec, global_irreps, has_global_irreps, is_index, layouts_of
from equifuse.pipeline.wiring import Stage, Wiring
from equifuse.testing.crystals import TOLERANCE, Noise, is_supported, noises

_REMEDIES = {
    "values": "Do not divide a term or a copy by its own size, as per_term: true and pre_norm: copy do, nor give a "
    "length to an activation that is not 0 at 0, such as sigmoid.",
    "forces": "It has a kink there. Use a smooth function of the squared norm.",
}


class Finding(NamedTuple):
    """The first stage that follows the noise. It is ``excused`` if it has no scalars to tell the noise by."""

    stage: str
    message: str
    excused: bool


def measure(pipeline: Pipeline) -> tuple[float | None, Finding | None]:
    """The outputs' error, which is ``None`` if a crystal has nothing to give some input, and its cause if too large."""
    wiring = pipeline.wiring
    outputs = [slot for slot in wiring.outputs.values() if _is_on_crystals(wiring, slot)]
    can_be_given = [slot in wiring.layouts and is_supported(wiring.layouts[slot][0]) for slot in wiring.required]
    if not outputs or not can_be_given or not all(can_be_given):
        return None, None
    worst = max(_noises(pipeline, outputs), key=lambda noise: noise.error)
    if worst.error <= TOLERANCE:
        return worst.error, None
    writers = {slot: stage for stage in wiring.stages for slot in stage.outputs if _is_on_crystals(wiring, slot)}
    first = next((noise for noise in _noises(pipeline, list(writers)) if noise.error > TOLERANCE), worst)
    return worst.error, _finding(wiring, writers[str(first.output)], first)


def _is_on_crystals(wiring: Wiring, slot: str) -> bool:
    return slot in wiring.layouts and not isinstance(wiring.specs[slot], MultivectorSpec)


def _noises(pipeline: Pipeline, slots: Sequence[str]) -> Iterator[Noise]:
    wiring = pipeline.wiring
    showing = Wiring(wiring.inputs, wiring.stages, {slot: slot for slot in slots}, wiring.specs)
    layouts = {slot: (layouts_of(wiring.specs[slot], on_graph=True) or ())[0] for slot in wiring.required}
    return noises(Pipeline(showing, dict(pipeline.transforms.items())), layouts)


def _finding(wiring: Wiring, stage: Stage, noise: Noise) -> Finding:
    message = (
        f"In {noise.crystal}, where symmetry makes terms vanish, rounding the positions moves its {noise.quantity} by "
        f"{noise.error:.1e} of their size, over {TOLERANCE:g}. "
    )
    features = [wiring.specs[slot] for slot in stage.inputs if not is_index(wiring.specs[slot])]
    if all(has_global_irreps(spec) and not global_irreps(spec).count(EVEN) for spec in features):
        return Finding(stage.id, message + "Its whole input can vanish. Give it some 0e.", excused=True)
    return Finding(stage.id, message + _REMEDIES[noise.quantity], excused=False)
