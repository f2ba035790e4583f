"""What runs a model on changing structures. ``equifuse.ase`` presents it as a calculator."""
