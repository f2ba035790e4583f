"""The kinds of work on lines.

A *line* holds one number for each row of a tile. A task's ``level`` exceeds that of every task whose lines it reads.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from equifuse.backends.triton.fusion import Formula
from equifuse.backends.triton.tables import Integers
from equifuse.program.view import View

Lines = Integers

ZERO, ONE = 0, 1  # Constant lines. ZERO pads tables, and as a target it means that nothing is written.


@dataclass(eq=False)
class LineTask:
    """Work that reads some lines and writes others."""

    level: int
    reads: Lines
    writes: Lines


@dataclass(eq=False)
class Load(LineTask):
    """``writes[c] = row[c]`` of a per-row argument."""

    position: int


@dataclass(eq=False)
class Store(LineTask):
    """``row[c] = reads[c]`` of a per-row output."""

    position: int


@dataclass(eq=False)
class Apply(LineTask):
    """``writes[:, e] = formula(reads[:, e])``."""

    formula: Formula
    coefficients: tuple[float, ...]


@dataclass(eq=False)
class Sum(LineTask):
    """``writes[e] = Σ_t coefficients[t] reads[0, t, e] reads[1, t, e]``."""

    coefficients: Sequence[float]


@dataclass(eq=False)
class Mix(LineTask):
    """``writes[v] = Σ_u matrix[u, v] reads[u]``, the terms stacked along ``u``, plus the ``v``-th further line read."""

    terms: tuple[tuple[float, View], ...]


@dataclass(eq=False)
class Outer(LineTask):
    """``matrix[u, v] += Σ_t coefficients[t] Σ_rows reads[u, t] reads[U + v, t]``, for a matrix with ``U`` rows."""

    matrix: View
    coefficients: Sequence[float]


@dataclass(eq=False)
class LibraryMix(LineTask):
    """A mix of several components, on the last axis of ``reads`` and ``writes``, that cuBLAS runs."""

    terms: tuple[tuple[float, View], ...]


@dataclass(eq=False)
class LibraryOuter(LineTask):
    """An :class:`Outer` with one coefficient that cuBLAS runs."""

    matrix: View
    coefficient: float


class Work(NamedTuple):
    """A program as tasks. ``constants`` are the lines that all rows share: numbers, and vectors of weights."""

    tasks: list[LineTask]
    constants: dict[float | View, Lines]
    lines: int


def library_operands(task: LibraryMix | LibraryOuter) -> list[Lines]:
    """The lines of each matrix that cuBLAS reads, copies first and components last."""
    heights = [matrix.shape[0] for _, matrix in task.terms] if isinstance(task, LibraryMix) else task.matrix.shape
    return [part.ravel() for part in np.split(task.reads, np.cumsum(heights)[:-1])]
