"""Constant inputs that tell a network about the beams and the laboratory's time, and so break its symmetry."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from equifuse.lorentz.algebra import BLADES
from equifuse.tracing.options import check_choice, check_flag

_TIME, _BEAM, _PLANE = (BLADES.index(blade) for blade in [(0,), (3,), (1, 2)])
_ENERGIES = {"lightlike": 1.0, "spacelike": 0.0, "timelike": math.sqrt(2)}


def get_spurions(
    beam_spurion: str | None = "xyplane",
    add_time_spurion: bool = True,
    beam_mirror: bool = True,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Make the constant multivectors that tell a network about the beam and the laboratory's time.

    The result is ``(spurions, 16)``: the beam, then the time axis ``e0``. Append it as particles or channels.

    The beam is the bivector ``e12`` for ``"xyplane"``. Otherwise it is the vector ``(E, 0, 0, 1)``, followed with
    ``beam_mirror`` by ``(E, 0, 0, −1)``, where ``E`` is 1 for ``"lightlike"``, 0 for ``"spacelike"`` and √2 for
    ``"timelike"``.
    """
    spurions = spurion_slots(beam_spurion, add_time_spurion, beam_mirror)
    numbers = [spurion.get(slot, 0.0) for spurion in spurions for slot in range(16)]
    return torch.tensor(numbers, device=device, dtype=dtype).view(len(spurions), 16)


def get_num_spurions(
    beam_spurion: str | None = "xyplane", add_time_spurion: bool = True, beam_mirror: bool = True
) -> int:
    """How many :func:`get_spurions` gives."""
    return len(spurion_slots(beam_spurion, add_time_spurion, beam_mirror))


def spurion_slots(beam: str | None, add_time: bool, mirror: bool) -> list[dict[int, float]]:
    """For each spurion, its slots that are not zero."""
    time = [{_TIME: 1.0}] if check_flag("add_time_spurion", add_time) else []
    if beam is None:
        return time
    if check_choice("beam_spurion", beam, ["xyplane", *_ENERGIES]) == "xyplane":
        return [{_PLANE: 1.0}, *time]
    directions = (1.0, -1.0) if check_flag("beam_mirror", mirror) else (1.0,)
    return [{_TIME: _ENERGIES[beam], _BEAM: z} for z in directions] + time
