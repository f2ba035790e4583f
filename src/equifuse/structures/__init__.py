"""From atoms to the tensors that a graph network reads. ASE and vesin are imported when first used."""

from equifuse.structures.graph import Graph

__all__ = ["Graph"]
