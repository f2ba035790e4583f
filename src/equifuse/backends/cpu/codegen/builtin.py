"""The generated code of each built-in function of a script, but for attention, whose code depends on its sizes."""

from __future__ import annotations

from equifuse.backends.cpu.codegen import jets, steps
from equifuse.program.builtin import Builtin

ROUTINES: dict[Builtin, steps.SmallStep] = {
    Builtin.LOOKUP: steps.Lookup(),
    Builtin.PAIR: steps.Pair(),
    Builtin.REVERSE: steps.Reverse(),
    Builtin.SPLINE_PIECE: steps.SplinePiece(),
    Builtin.LARGEST: steps.Largest(),
    Builtin.NUMBERING: jets.Numbering(),
    Builtin.TOKEN_BATCH: jets.TokenBatch(),
    Builtin.PARTICLE_PLACES: jets.ParticlePlaces(),
    Builtin.TOKEN_PLACES: jets.TokenPlaces(),
    Builtin.GROUPS_OF_BATCH: jets.GroupsOfBatch(),
    Builtin.GROUPS_OF_OFFSETS: steps.GroupsOfOffsets(),
    Builtin.ONE_GROUP: steps.OneGroup(),
    Builtin.ZEROS: jets.Zeros(),
}
