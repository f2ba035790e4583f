"""Other libraries' force fields, frozen into one tape each. ``equifuse.ase`` and ``equifuse.lammps`` run them."""

from equifuse.dynamics.table import Table

__all__ = ["Table"]
