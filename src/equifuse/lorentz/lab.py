"""The laboratory's frame: the one way for a block's equation to break the Lorentz symmetry on purpose.

The beams run along z. A block that uses these functions is equivariant only if the laboratory is transformed together
with the particles, and that is what :func:`equifuse.testing.assert_equivariant` checks.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from equifuse.lorentz.algebra import BLADES, METRIC
from equifuse.lorentz.features import Multivectors
from equifuse.lorentz.interface import embed_vector
from equifuse.lorentz.slim.features import Vectors
from equifuse.lorentz.spurions import spurion_slots
from equifuse.program import functions
from equifuse.program import value as v
from equifuse.program.view import View
from equifuse.tracing.features import Features, refuse_array
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.tracer import assume

Matrix = Sequence[Sequence[float]]

#: The share of the energy below which a momentum counts as rounding noise. Summing a balanced event of a hundred
#: particles in float32 leaves up to 5e-8.
_NOISE = 1e-6

_AT_REST = [[float(i == j) for j in range(4)] for i in range(4)]
_FRAME: ContextVar[Matrix] = ContextVar("frame", default=_AT_REST)  # Its columns are the laboratory's axes.


def components(p: Vectors) -> tuple[Scalars, Scalars, Scalars, Scalars]:
    """``E, px, py, pz`` of each channel, as the detector measures them."""
    if not isinstance(p, Vectors):
        if not isinstance(p, Features):
            raise TypeError(f"lab reads four-vectors inside a block's trace, but got {type(p).__name__}.")
        advice = " Take them with lorentz.extract_vector(x)." if isinstance(p, Multivectors) else ""
        raise TypeError(f"lab reads four-vectors, but got {p.layout}.{advice}")
    frame = _frame()
    tables = [[(0, 0, i, METRIC[axis] * METRIC[i] * frame[i][axis]) for i in range(4)] for axis in range(4)]
    energy, x, y, z = (Scalars(v.project(table, [p.value], 1)) for table in tables)
    return energy, x, y, z


def energy(p: Vectors) -> Scalars:
    """Each channel's energy."""
    return components(p)[0]


def pt(p: Vectors) -> Scalars:
    """Each channel's transverse momentum, but at least 1e-6 of its energy, since less may be rounding noise."""
    _, x, y, _ = components(p)
    return x.hypot(y).clamp(min=_noise(p))


def eta(p: Vectors) -> Scalars:
    """Each channel's pseudorapidity, which is 0 at rest, and ±14.5 for a massless particle along the beam."""
    _, x, y, z = components(p)
    return (_unless_noise(z, x.hypot(y).hypot(z), p) / pt(p)).apply("asinh")


def phi(p: Vectors) -> Scalars:
    """Each channel's azimuth, from −π to π. With no transverse momentum, it is 0."""
    x, y = _transverse(p)
    return y.atan2(x)


def delta_phi(p: Vectors, axis: Vectors) -> Scalars:
    """``phi(p) − phi(axis)``, wrapped to lie from −π to π. If either has no transverse momentum, it is 0."""
    (x, y), (axis_x, axis_y) = _transverse(p), _transverse(axis)
    return (axis_x * y - axis_y * x).atan2(axis_x * x + axis_y * y)


def vector(
    energy: Scalars | View | float, x: Scalars | View | float, y: Scalars | View | float, z: Scalars | View | float
) -> Vectors:
    """The four-vector with these components in the laboratory. ``vector(1, 0, 0, 1)`` is a beam."""
    given = energy, x, y, z
    for component in given:
        refuse_array(component)
    numbers = [c if isinstance(c, int | float) else Scalars.of(c).value for c in given]
    parts = v.broadcast(*numbers)
    frame = _frame()
    return Vectors(v.project([(i, axis, 0, frame[i][axis]) for i in range(4) for axis in range(4)], parts, 4))


def spurions(
    beam_spurion: str | None = "xyplane", add_time_spurion: bool = True, beam_mirror: bool = True
) -> list[Multivectors]:
    """The multivectors of :func:`equifuse.lorentz.get_spurions`, each as one channel."""
    axes = [embed_vector(vector(*direction)) for direction in _AT_REST]

    def term(slot: int, factor: float) -> Multivectors:
        first, *others = (axes[i] for i in BLADES[slot])
        return math.prod(others, start=first).grade(len(BLADES[slot])) * factor

    found = []
    for slots in spurion_slots(beam_spurion, add_time_spurion, beam_mirror):
        first, *others = (term(slot, factor) for slot, factor in slots.items())
        found.append(sum(others, start=first))
    return found


@contextmanager
def transformed(lorentz: Matrix) -> Iterator[None]:
    """Move this thread's laboratory by a 4 × 4 Lorentz matrix while the context lasts. Tests of symmetry use it."""
    token = _FRAME.set([[float(entry) for entry in row] for row in lorentz])
    try:
        yield
    finally:
        _FRAME.reset(token)


def _noise(p: Vectors) -> Scalars:
    return energy(p).apply("abs") * _NOISE


def _unless_noise(component: Scalars, length: Scalars, p: Vectors) -> Scalars:
    """A component of a part of ``p`` with this length, or 0 if the whole part is noise, which has no direction."""
    return Scalars(functions.where((length - _noise(p)).value, component.value, 0))


def _transverse(p: Vectors) -> tuple[Scalars, Scalars]:
    _, x, y, _ = components(p)
    length = x.hypot(y)
    return _unless_noise(x, length, p), _unless_noise(y, length, p)


def _frame() -> Matrix:
    frame = _FRAME.get()
    assume(lambda: _FRAME.get() is frame)
    return frame
