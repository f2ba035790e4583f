"""What an input script of LAMMPS calls before it loads a model that ``equifuse lammps`` has prepared."""

import os
import sys
from typing import Any

__all__ = ["connect"]


def connect(instance: Any) -> None:
    """Takes LAMMPS's ``SELF``, or a ``lammps`` object. ML-IAP alone tells neither the atoms' IDs nor the ranks."""
    from lammps import lammps

    # LAMMPS has loaded OpenBLAS. Unless PyTorch prefers its own symbols, it calls that for MKL, and crashes.
    flags = sys.getdlopenflags()
    sys.setdlopenflags(flags | getattr(os, "RTLD_DEEPBIND", 0))
    try:
        import torch  # noqa: F401
    finally:
        sys.setdlopenflags(flags)
    from equifuse.dynamics.pair_style import connected

    connected[:] = [instance if isinstance(instance, lammps) else lammps(ptr=instance)]
