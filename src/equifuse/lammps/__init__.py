"""Force fields in LAMMPS: ``pair_style equifuse`` runs a compiled model, with no Python in any rank."""

from equifuse.lammps.models import compile_model
from equifuse.lammps.plugin import build_plugin, copy_source

__all__ = ["build_plugin", "compile_model", "copy_source"]
