"""Putting geometric objects into multivectors of shape ``(..., 16)``, and taking them out."""

from __future__ import annotations

from typing import overload

import torch
from torch import Tensor

from equifuse.lorentz.algebra import DUAL, GRADES
from equifuse.lorentz.features import Multivectors
from equifuse.lorentz.slim.features import Vectors
from equifuse.program import value as v
from equifuse.runtime.checks import misfit, trailing_shape
from equifuse.tracing.tape import Expected


def embed_scalar(scalars: Tensor) -> Tensor:
    """``(..., 1)`` into slot 0."""
    return _embed("scalar", scalars, 0)


@overload
def embed_vector(vectors: Tensor) -> Tensor: ...
@overload
def embed_vector(vectors: Vectors) -> Multivectors: ...
def embed_vector(vectors: Tensor | Vectors) -> Tensor | Multivectors:
    """``(..., 4)``, ordered (t, x, y, z), into slots 1 to 4. Inside ``trace``, it takes ``Vectors``."""
    if isinstance(vectors, Vectors):
        zeros = [v.zeros(len(vectors), len(slots)) for slots in GRADES]
        return Multivectors((zeros[0], vectors.value, *zeros[2:]))
    return _embed("vector", vectors, 1)


def embed_bivector(bivectors: Tensor) -> Tensor:
    """``(..., 6)``, ordered (tx, ty, tz, xy, xz, yz), into slots 5 to 10."""
    return _embed("bivector", bivectors, 2)


def embed_axialvector(axialvectors: Tensor) -> Tensor:
    """``(..., 4)``, ordered (t, x, y, z), as that vector times ``I``: slots 11 to 14 hold (z, −y, x, t)."""
    return _embed("axialvector", _signed(checked("embed_axialvector", "axialvectors", axialvectors, 4)).flip(-1), 3)


def embed_pseudoscalar(pseudoscalars: Tensor) -> Tensor:
    """``(..., 1)`` into slot 15."""
    return _embed("pseudoscalar", pseudoscalars, 4)


def extract_scalar(multivectors: Tensor) -> Tensor:
    """Slot 0, as ``(..., 1)``."""
    return _extract("scalar", multivectors, 0)


@overload
def extract_vector(multivectors: Tensor) -> Tensor: ...
@overload
def extract_vector(multivectors: Multivectors) -> Vectors: ...
def extract_vector(multivectors: Tensor | Multivectors) -> Tensor | Vectors:
    """Slots 1 to 4, as (t, x, y, z). Inside ``trace``, it takes ``Multivectors``."""
    if isinstance(multivectors, Multivectors):
        return Vectors(multivectors.grades[1])
    return _extract("vector", multivectors, 1)


def extract_bivector(multivectors: Tensor) -> Tensor:
    """Slots 5 to 10, as (tx, ty, tz, xy, xz, yz)."""
    return _extract("bivector", multivectors, 2)


def extract_axialvector(multivectors: Tensor) -> Tensor:
    """The (t, x, y, z) that :func:`embed_axialvector` would put in slots 11 to 14."""
    return _signed(_extract("axialvector", multivectors, 3).flip(-1))


def extract_pseudoscalar(multivectors: Tensor) -> Tensor:
    """Slot 15, as ``(..., 1)``."""
    return _extract("pseudoscalar", multivectors, 4)


def _embed(kind: str, x: Tensor, grade: int) -> Tensor:
    slots = GRADES[grade]
    return torch.nn.functional.pad(checked(f"embed_{kind}", f"{kind}s", x, len(slots)), (slots[0], 15 - slots[-1]))


def _extract(kind: str, multivectors: Tensor, grade: int) -> Tensor:
    slots = GRADES[grade]
    # A copy, so that writing to the result never changes the multivectors.
    return checked(f"extract_{kind}", "multivectors", multivectors, 16)[..., slots[0] : slots[-1] + 1].clone()


def _signed(vectors: Tensor) -> Tensor:
    return torch.stack([x * DUAL[slot][1] for x, slot in zip(vectors.unbind(-1), GRADES[1], strict=True)], -1)


def checked(owner: str, name: str, x: Tensor, width: int) -> Tensor:
    if trailing_shape(owner, name, 1, x) != (width,):
        raise misfit(owner, Expected(name, (width,), True, ""), x)
    return x
