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
from equifuse.program import value as v
from equifuse.program.view import View
from equifuse.tracing.features import Features, refuse_array
from equifuse.tracing.scalars import Scalars
from equifuse.tracing.tracer import assume

Matrix = Sequence[Sequence[float]]

_AT_REST = [[float(i == j) for j in range(4)] for i in range(4)]
_FRAME: ContextVar[Matrix] = ContextVar("frame", default=_AT_REST)  # Its columns are the laboratory's axes.


def components(p: Vectors) -> tuple[Scalars, Scalars, Scalars, Scalars]:
    """``E, px, py, pz`` of each channel, as the detector measures them."""
    if not isinstance(p, Vectors):
        got = p.layout if isinstance(p, Features) else type(p).__name__
        raise TypeError(f"lab reads four-vectors, but got {got}. Take them from multivectors with extract_vector(x).")
    frame = _frame()
    tables = [[(0, 0, i, METRIC[axis] * METRIC[i] * frame[i][axis]) for i in range(4)] for axis in range(4)]
    energy, x, y, z = (Scalars(v.project(table, [p.value], 1)) for table in tables)
    return energy, x, y, z


def energy(p: Vectors) -> Scalars:
    """Each channel's energy."""
    return components(p)[0]


def pt(p: Vectors) -> Scalars:
    """Each channel's transverse momentum."""
    _, x, y, _ = components(p)
    return x.hypot(y)


def eta(p: Vectors) -> Scalars:
    """Each channel's pseudorapidity, which is not finite along the beam."""
    return (components(p)[3] / pt(p)).apply("asinh")


def phi(p: Vectors) -> Scalars:
    """Each channel's azimuth, from −π to π."""
    _, x, y, _ = components(p)
    return y.atan2(x)


def delta_phi(p: Vectors, axis: Vectors) -> Scalars:
    """``phi(p) − phi(axis)``, wrapped to lie from −π to π."""
    (_, x, y, _), (_, axis_x, axis_y, _) = components(p), components(axis)
    return (axis_x * y - axis_y * x).atan2(axis_x * x + axis_y * y)


def vector(
    energy: Scalars | View | float, x: Scalars | View | float, y: Scalars | View | float, z: Scalars | View | float
) -> Vectors:
    """The four-vector with these components in the laboratory. ``vector(1, 0, 0, 1)`` is a beam."""
    given = energy, x, y, z
    for component in given:
        refuse_array(component)
    parts = v.broadcast(*(c if isinstance(c, int | float) else Scalars.of(c).value for c in given))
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
    """For tests of the symmetry: meanwhile, this thread's laboratory has been moved by a 4 × 4 Lorentz matrix."""
    token = _FRAME.set([[float(entry) for entry in row] for row in lorentz])
    try:
        yield
    finally:
        _FRAME.reset(token)


def _frame() -> Matrix:
    frame = _FRAME.get()
    assume(lambda: _FRAME.get() is frame)
    return frame
