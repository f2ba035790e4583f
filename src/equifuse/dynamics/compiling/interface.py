"""The structs and statuses that a compiled step reads. Those with a name in ``equifuse_field.h`` mirror it."""

from __future__ import annotations

from ctypes import Structure, c_double, c_int64, c_void_p
from enum import IntEnum
from typing import Any

from equifuse.backends.cpu.codegen import launcher

VERSION = 1
ABSENT = -1  # In place of an atomic number.
ATOMIC_NUMBERS = 119  # They stay below this.
NEEDS_EXACT = -1  # In place of a status, to Python alone: the step needs the exact network, which is not built yet.


class Status(IntEnum):
    """Those of any script, and then those of a force field."""

    OK = launcher.Status.OK
    BAD_INDEX = launcher.Status.BAD_INDEX
    NO_MEMORY = launcher.Status.NO_MEMORY
    BAD_ARGUMENT = launcher.Status.BAD_ARGUMENT
    WRONG_PROCESSOR = launcher.Status.WRONG_PROCESSOR
    UNKNOWN_ELEMENT = 5
    INPUT_NOT_FINITE = 6
    COINCIDENT_ATOMS = 7
    RESULT_NOT_FINITE = 8
    BAD_INFO = 9
    WRONG_COMPOSITION = 10
    NEEDS_ONE_RANK = 11
    HALF_LIST = 12


MESSAGES = {
    Status.OK: "the results are written",
    Status.BAD_INDEX: "a pair names an atom that does not exist, or a ghost names a row that does not exist",
    Status.NO_MEMORY: "there is not enough memory for this many atoms and pairs",
    Status.BAD_ARGUMENT: (
        "a count is negative or too large, an array or a callback that is needed is null, both kinds of list are "
        "given, or an atom is absent although the model sums over the whole structure"
    ),
    Status.WRONG_PROCESSOR: "this processor lacks the instructions that the model was exported for",
    Status.UNKNOWN_ELEMENT: "an atom's element is not among those that the model was exported for",
    Status.INPUT_NOT_FINITE: "a position or a cell vector is not a finite number",
    Status.COINCIDENT_ATOMS: "two atoms are at the same place",
    Status.RESULT_NOT_FINITE: "the model gave an energy or a force that is not a finite number",
    Status.BAD_INFO: "an input for the whole structure is missing, is not finite, or is not among its choices",
    Status.WRONG_COMPOSITION: "the model holds only for the composition and the info that it was exported for",
    Status.NEEDS_ONE_RANK: "this model cannot be divided among ranks",
    Status.HALF_LIST: "a pair is listed in one direction only, but the model needs a full list of neighbours",
}


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class StepRecord(Structure):
    """``equifuse_step``."""

    _fields_ = (
        *_fields(c_int64, "n_own n_ghosts"),
        *_fields(c_void_p, "atomic_numbers positions info"),
        ("n_foreign", c_int64),
        ("ghost_rows", c_void_p),
        ("n_pairs", c_int64),
        *_fields(c_void_p, "pairs shifts cell n_neighbours neighbours"),
        *_fields(c_int64, "flag_bits n_threads"),
        *_fields(c_void_p, "parallel_for forward reverse sum context energies forces virials"),
        ("energy", c_double),
        ("virial", c_double * 9),
        ("culprit", c_int64),
    )


class Area(Structure):
    """Memory from ``malloc`` that only grows."""

    _fields_ = (("memory", c_void_p), ("size", c_int64))


class Workspace(Structure):
    """``equifuse_workspace``. It has an area for the atoms, one for the script's arrays, and the kernels' team."""

    _fields_ = (("atoms", Area), ("arrays", Area), ("team", c_int64 * 12))


class Network(Structure):
    """A script's table, or null, and the addresses of its weights."""

    _fields_ = (("table", c_void_p), ("n_weights", c_int64), ("weights", c_void_p))


class Model(Structure):
    """All that the generated code knows of a model."""

    _fields_ = (
        ("cutoff", c_double),
        ("shortest", c_double),  # A closer pair needs the exact network.
        ("species", c_void_p),  # For each atomic number, its species or -1.
        ("any_species", c_int64),  # One that the model is prepared for.
        ("constants", c_void_p),  # For each species, its energy.
        ("composition", c_void_p),  # Null, or for each atomic number, how many such atoms there must be.
        ("n_info", c_int64),
        ("defaults", c_void_p),
        ("n_choices", c_void_p),  # For each info. 0 if it is any number.
        ("needs_callbacks", c_int64),  # If there are foreign rows.
        ("needs_one_rank", c_int64),
        ("sums_structure", c_int64),
        ("tabulated", Network),
        ("exact", Network),
    )
