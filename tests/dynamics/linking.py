"""Exported force fields, linked by the C compiler and called as a C program calls them."""

import ctypes
import subprocess
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_double, c_int, c_int64, c_void_p

import numpy as np

from equifuse.dynamics.compiling.interface import StepRecord, Workspace


class Info(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("key", c_char_p),
        ("default_value", c_double),
        ("n_choices", c_int64),
        ("choices", POINTER(c_char_p)),
    )


class Field(ctypes.Structure):
    _fields_ = (
        ("version", c_int64),
        *((name, c_char_p) for name in ("name", "written_by", "hash", "length_unit", "energy_unit")),
        ("cutoff", c_double),
        ("n_elements", c_int64),
        ("atomic_numbers", POINTER(c_int64)),
        ("symbols", POINTER(c_char_p)),
        ("composition", POINTER(c_int64)),
        ("n_info", c_int64),
        ("info", POINTER(Info)),
        ("real_bytes", c_int64),
        ("widest_row_bytes", c_int64),
        ("needs_one_rank", c_char_p),
        ("n_messages", c_int64),
        ("messages", POINTER(c_char_p)),
        ("compute", CFUNCTYPE(c_int, POINTER(StepRecord), POINTER(Workspace))),
        ("release", CFUNCTYPE(None, POINTER(Workspace))),
    )


def linked(files):
    """The description in an exported object."""
    library = files.object.with_suffix(".so")
    subprocess.run(["cc", "-shared", files.object, "-lm", "-o", library], check=True)
    return Field.in_dll(ctypes.CDLL(library), "equifuse_exported_field")


class Call:
    """A step with room for all results. Arrays and callbacks are kept alive, and passed by their addresses."""

    def __init__(self, n_own, n_foreign=0, **given):
        rows = n_own + n_foreign
        self.energies, self.forces, self.virials = (
            np.full(shape, np.nan) for shape in (n_own, (rows, 3), (rows, 3, 3))
        )
        self.given = {"energies": self.energies, "forces": self.forces, "virials": self.virials} | given
        self.step = StepRecord(n_own=n_own, n_foreign=n_foreign, **{k: _word(x) for k, x in self.given.items()})

    @classmethod
    def of(cls, atoms, candidates, **given):
        usual = {"atomic_numbers": atoms.numbers.astype(np.int32), "positions": atoms.positions.copy()}
        usual |= {"n_pairs": len(candidates.pairs), **candidates._asdict()}
        return cls(**{"n_own": len(atoms)} | usual | given)

    def on(self, field):
        workspace = Workspace()
        status = field.compute(self.step, workspace)
        field.release(workspace)
        return status


def _word(x):
    if isinstance(x, np.ndarray):
        assert x.flags.c_contiguous
        return x.ctypes.data
    return ctypes.cast(x, c_void_p) if callable(x) else x
