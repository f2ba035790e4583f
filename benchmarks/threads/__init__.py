"""A training step on a whole node, projected from any machine."""
