"""Clebsch–Gordan products: the maths of their paths, the tables that checkpoints save, and the layers."""
