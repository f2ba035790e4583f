"""A frozen force field as one compiled step, from positions to forces. Python, C and LAMMPS run the same code."""
