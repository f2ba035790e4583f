"""What the tests, the benchmarks and the examples share. It imports none of them, and it is not in the wheel.

on_e3nn/, on_lgatr   our layers, written again on other libraries, as oracles and as peers to time against
hosts/               other libraries' models, built by their own code
structures           crystals and molecules
precision            the default dtype
lammps               starts LAMMPS
timing, pages        the timing loop, and the pages of results
"""
